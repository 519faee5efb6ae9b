"""What holds for any history, at any budget."""

import copy
import random
from itertools import pairwise

import pytest

from ctxstream.processors import CannotFit, ContextEngine, History, Memory, RenderCache, build_context, default_engine
from ctxstream.processors.formats import count_request
from ctxstream.processors.testing import ScriptedSummarizer, play, violations
from tests.support.histories import arbitrary, chat, tool_loop

SEEDS = range(60)


def scenario(seed):
    chance = random.Random(seed)
    settings = {
        "target": chance.choice(["openai", "anthropic"]),
        "max_context_tokens": chance.choice([400, 700, 1500, 4000, 100_000]),
        "tool_response_retention_strategy": chance.choice(["progressive", "keep_all", {"turns": 1}]),
        **chance.choice([{}, {}, {"max_turns": 3}, {"history_count": 7}, {"supports_tools": False}, {"recall": True}]),
        **chance.choice([{}, {}, {"system_prompt": "You help potters."}, {"input_template": "Q: {{text}}"}]),
    }
    return chance, arbitrary(chance, chance.randint(1, 70)), settings


def attempt(engine, history, settings, **options):
    try:
        return engine.process(history, settings, **options)
    except CannotFit as error:
        assert error.needed > error.budget
        return None


def every_step(seed):
    """A request after each message, due or not, with an LLM that is absent, slow or failing."""
    chance, messages, settings = scenario(seed)
    summarizer = chance.choice([None, ScriptedSummarizer("The potter asked for much.", 2), ScriptedSummarizer(None)])
    engine, history, memory, cache = default_engine(), History(), Memory(), RenderCache()
    for message in messages:
        history = history.add(message)
        options = {"memory": memory, "knowledge": ["Cone six is 1222 °C."] * (len(history) // 9 % 2)}
        options |= {"summary_wait_ms": 1000} if summarizer else {}
        built = attempt(engine, history, settings, cache=cache, **options)
        yield history, settings, options, built
        if built:
            memory = summarizer.answer(built) if summarizer else built.memory


@pytest.mark.parametrize("seed", SEEDS)
def test_every_request_is_valid_and_within_budget(seed):
    for _, settings, _, built in every_step(seed):
        if built:
            assert violations(built.request, settings["target"]) == []
            assert count_request(built.request, settings["target"]) <= built.tokens.context
            assert built.tokens.context <= settings["max_context_tokens"]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_cache_and_the_incremental_path_change_nothing(seed):
    oracle = ContextEngine(default_engine().processors, incremental=False)
    for history, settings, options, built in every_step(seed):
        plain = attempt(oracle, history, settings, **options)
        assert (built and (built.request, built.tokens, built.memory)) == (
            plain and (plain.request, plain.tokens, plain.memory)
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_no_message_is_lost_silently(seed):
    for history, settings, options, built in list(every_step(seed))[::-7]:
        if not built:
            continue
        request = built.request_json.decode()
        for fate in default_engine().process(history, settings, explain=True, **options).explanation.messages:
            if f"<{fate.id}>" in fate.text and f"<{fate.id}>" not in request:
                marks = {"summarized": "<summary>", "cleared": "[result cleared", "cut": "characters cut"}
                marks["recalled"] = "<recalled>"  # Of a long message, only some passages.
                assert marks[fate.fate] in request


@pytest.mark.parametrize("seed", SEEDS)
def test_the_input_is_left_alone_and_gives_the_same_bytes_again(seed):
    _, messages, settings = scenario(seed)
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
