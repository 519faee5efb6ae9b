"""What holds for any history, at any budget."""

import copy
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxstream.processors import CannotFit, ContextEngine, History, Memory, RenderCache, build_context, default_engine
from ctxstream.processors.testing import ScriptedSummarizer, play, violations
from tests.support.counting import tokens_of_request
from tests.support.histories import arbitrary_histories, chat, tool_loop
from tests.support.sdk_types import TARGETS


@st.composite
def scenarios(draw):
    """A history, settings, and an LLM that is absent, slow or failing."""
    settings = {
        "target": draw(st.sampled_from(TARGETS)),
        "max_context_tokens": draw(st.sampled_from([400, 700, 1500, 4000, 100_000])),
        "tool_response_retention_strategy": draw(st.sampled_from(["progressive", "keep_all", {"turns": 1}])),
        **draw(st.sampled_from([{}, {}, {"max_turns": 3}, {"history_count": 7}])),
        **draw(st.sampled_from([{}, {}, {"supports_tools": False}, {"recall": True}, {"history_tool": True}])),
        **draw(st.sampled_from([{}, {"system_prompt": "You help potters."}, {"input_template": "Q: {{text}}"}])),
    }
    llm = draw(st.sampled_from([None, ("The potter asked for much.", 2), (None, 0)]))
    return draw(arbitrary_histories(70)), settings, llm


def attempt(engine, history, settings, **options):
    try:
        return engine.process(history, settings, **options)
    except CannotFit as error:
        assert error.needed > error.budget
        return None


def every_step(scenario):
    """A request after each message, due or not."""
    messages, settings, llm = scenario
    summarizer = llm and ScriptedSummarizer(*llm)
    engine, history, memory, cache = default_engine(), History(), Memory(), RenderCache()
    for message in messages:
        history = history.add(message)
        options = {"memory": memory, "knowledge": ["Cone six is 1222 °C."] * (len(history) // 9 % 2)}
        options |= {"summary_wait_ms": 1000} if summarizer else {}
        built = attempt(engine, history, settings, cache=cache, **options)
        yield history, settings, options, built
        if built:
            memory = summarizer.answer(built) if summarizer else built.memory


@given(scenarios())
def test_every_request_is_valid_and_within_budget(scenario):
    for _, settings, _, built in every_step(scenario):
        if built:
            assert violations(built.request, settings["target"]) == []
            assert tokens_of_request(built.request) <= built.tokens.context
            assert built.tokens.context <= settings["max_context_tokens"]


@given(scenarios())
def test_the_cache_and_the_incremental_path_change_nothing(scenario):
    oracle = ContextEngine(default_engine().processors, incremental=False)
    for history, settings, options, built in every_step(scenario):
        plain = attempt(oracle, history, settings, **options)
        assert (built and (built.request, built.tokens, built.memory)) == (
            plain and (plain.request, plain.tokens, plain.memory)
        )


@given(scenarios())
def test_no_message_is_lost_silently(scenario):
    for history, settings, options, built in list(every_step(scenario))[::-7]:
        if not built:
            continue
        request = built.request_json.decode()
        for fate in default_engine().process(history, settings, explain=True, **options).explanation.messages:
            if f"<{fate.id}>" in fate.text and f"<{fate.id}>" not in request:
                marks = {"summarized": "<summary>", "cleared": "[result cleared", "cut": "characters cut"}
                marks["recalled"] = "<recalled>"  # Of a long message, only some passages.
                assert marks[fate.fate] in request


@given(scenarios())
def test_the_input_is_left_alone_and_gives_the_same_bytes_again(scenario):
    messages, settings, _ = scenario
    settings["max_context_tokens"] *= 3
    original = copy.deepcopy(messages)
    first, second = build_context(messages, settings), default_engine().process(messages, settings)
    assert first.request_json == second.request_json
    assert messages == original


@pytest.mark.parametrize("budget", [150, 211, 300, 487, 800, 1333, 2100])
@pytest.mark.parametrize("messages", [chat(60), tool_loop(40)], ids=["chat", "tool loop"])
def test_between_compactions_each_request_starts_with_the_previous_one(messages, budget):
    requests = list(play(messages, {"max_context_tokens": budget}))
    assert any(built.actions for built in requests)
    for earlier, later in pairwise(requests):
        if not later.actions:
            assert later.messages[: len(earlier.messages)] == earlier.messages
            assert later.reused_tokens == earlier.tokens.context
