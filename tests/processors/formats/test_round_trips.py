"""What holds for any valid conversation, from each target's format to each."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxstream.processors import CannotFit, ContextEngine, History, Memory, RenderCache, build_context, default_engine
from ctxstream.processors.testing import violations
from tests.support.counting import tokens_of_request
from tests.support.native_histories import conversations
from tests.support.sdk_types import TARGETS, assert_sdk_accepts

PAIRS = list(product(TARGETS, repeat=2))


def history_in(request):
    """The messages of a request, with its system prompt as the first."""
    messages = request.get("messages") or request.get("input") or request["contents"]
    if instruction := request.get("config", {}).get("systemInstruction"):
        return [{"role": "system", **instruction}, *messages]
    return [{"role": "system", "content": request["system"]}, *messages] if "system" in request else messages


def tools_in(request):
    return (request.get("config") or request.get("toolConfig") or request)["tools"]


@pytest.mark.parametrize("format", TARGETS)
@pytest.mark.parametrize("is_named", [False, True], ids=["recognised", "named"])
@given(data=st.data())
def test_a_valid_history_comes_out_as_it_went_in(format, is_named, data):
    chat = data.draw(conversations(format, with_unknown=is_named))
    history = History.of(chat.history, format if is_named else None)
    built = build_context(history, {"target": format, "tools": chat.tools, "cache_breakpoints": False})
    assert history_in(built.request) == chat.history
    assert (tools_in(built.request), built.warnings) == (chat.tools, [])


@pytest.mark.parametrize(("format", "target"), PAIRS)
@settings(max_examples=12)
@given(data=st.data())
def test_every_target_gets_a_valid_request_with_all_that_was_said(format, target, data):
    chat = data.draw(conversations(format, with_unknown=format != target))
    built = build_context(History.of(chat.history, format), {"target": target, "tools": chat.tools})
    assert violations(built.request, target) == []
    assert_sdk_accepts(built.request, target)
    sent = built.request_json.decode()
    assert sorted(chat.said, key=sent.index) == sorted(chat.said, key=str(chat.history).index)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=5)
@given(data=st.data(), budget=st.sampled_from([900, 2500, 100_000]), more=st.sampled_from(["recall", "history_tool"]))
def test_a_session_of_mixed_formats_stays_valid_through_compaction(target, data, budget, more):
    chats = [data.draw(conversations(format, most_turns=2)) for format in data.draw(st.permutations(TARGETS))[:3]]
    config = {"target": target, "max_context_tokens": budget, more: True}
    oracle = ContextEngine(default_engine().processors, incremental=False)
    history, memory, cache = History(), Memory(), RenderCache()
    for message in [message for chat in chats for message in chat.messages]:
        history = history.add(message)
        try:
            built = build_context(history, config, memory=memory, cache=cache)
        except CannotFit:
            continue
        assert violations(built.request, target) == []
        assert tokens_of_request(built.request) <= built.tokens.context <= budget
        afresh = oracle.process(history, config, memory=memory)
        assert (built.request, built.tokens, built.warnings) == (afresh.request, afresh.tokens, afresh.warnings)
        memory = built.memory
        assert memory == afresh.memory
    assert_sdk_accepts(built.request, target)
