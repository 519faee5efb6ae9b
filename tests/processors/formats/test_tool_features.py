"""Async, deferred and changing tools, thinking, and the providers' own compaction."""

import json

import pytest

from ctxstream.processors import CannotFit, History, RenderCache, build_context
from ctxstream.processors.testing import assistant, call, play, result, user, violations

CLAUDE = {"target": "anthropic", "model": "claude-sonnet-5-5", "cache_breakpoints": False}
RESPONSES = {"target": "openai_responses"}
JOB = {"type": "function_call", "call_id": "job", "name": "bake", "arguments": "{}", "async": True}
DONE = {"type": "function_call_output", "call_id": "job", "output": "The bread is ready."}
ADDITION = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "tool_0"}}


def use(key, name="bake"):
    return {"type": "tool_use", "id": key, "name": name, "input": {}}


def answer(key, content, **more):
    return {"type": "tool_result", "tool_use_id": key, "content": content, **more}


STARTED = [assistant([use("job")]), user([answer("job", "Started.", status="running")])]
FINISHED = [
    assistant([use("wait", "wait")]),
    user([answer("wait", "Waited."), answer("job", "The bread is ready.", status="completed")]),
]


def chat(turns):
    said = ((assistant(f"Answer {n}: " + "flour and water " * 30), user(f"And step {n}?")) for n in range(turns))
    return [message for pair in said for message in pair]


def tools(count, **more):
    about = "Looks up an order in the bakery's books. " * 20
    return [{"name": f"tool_{n}", "description": about, "parameters": {"type": "object"}, **more} for n in range(count)]


@pytest.mark.parametrize("is_custom", [False, True])
def test_an_async_call_stays_open_and_its_output_stays_where_it_arrived(is_custom):
    custom = {"type": "custom_tool_call", "call_id": "job", "name": "bake", "input": "rye", "async": True}
    job, done = (custom, DONE | {"type": "custom_tool_call_output"}) if is_custom else (JOB, DONE)
    items = [user("Bake."), job, user("Meanwhile, hello."), assistant("Hello."), done]
    assert [built.request["input"] for built in play(items, RESPONSES)] == [items[:1], items[:3], items]


def test_a_running_result_and_the_final_one_both_stay_in_place():
    messages = [user("Bake."), *STARTED, *FINISHED]
    assert [built.messages for built in play(messages, CLAUDE)] == [messages[:1], messages[:3], messages]


def test_a_late_result_gets_no_request_while_an_ordinary_call_waits():
    history = History.of([user("Bake."), JOB, user("Weigh it."), assistant(None, call("scale")), DONE])
    grouping = RenderCache().grouping(history)
    assert grouping.awaited() == grouping.awaited_unless_due() == ["scale"]
    assert RenderCache().grouping(history.add(result("scale", "900 g"))).awaited_unless_due() is None


@pytest.mark.parametrize("target", ["openai", "openai_responses", "anthropic", "gemini", "bedrock"])
@pytest.mark.parametrize(("start", "end"), [([JOB, user("Go on.")], [assistant("Soon."), DONE]), (STARTED, FINISHED)])
def test_async_calls_stay_paired_through_compaction_on_every_target(target, start, end):
    messages = [user("Bake."), *chat(3), *start, *chat(25), *end, *chat(25)]
    requests = [built.request for built in play(messages, {"target": target, "max_context_tokens": 2000})]
    assert [violations(request, target) for request in requests] == [[]] * len(requests)
    assert any("The bread is ready." in json.dumps(request) for request in requests)
    assert not any("returned no result" in json.dumps(request) for request in requests)


@pytest.mark.parametrize("settings", [CLAUDE, RESPONSES])
def test_deferred_tools_take_no_room(settings):
    messages, settings = [user("Hi"), *chat(6)], settings | {"max_context_tokens": 3000}
    built = build_context(messages, settings | {"tools": tools(60, defer_loading=True)})
    assert built.messages == messages
    assert [tool["defer_loading"] for tool in built.request["tools"]] == [True] * 60


@pytest.mark.parametrize(
    "loading",
    [
        [assistant([use("find")]), user([answer("find", [{"type": "tool_reference", "tool_name": "tool_0"}])])],
        [{"role": "system", "content": [ADDITION]}],
    ],
)
def test_a_deferred_tool_counts_once_it_is_loaded(loading):
    def tokens(definitions):
        return build_context([user("Hi"), *loading], CLAUDE | {"tools": definitions}).tokens.context

    loaded, other = tools(2, defer_loading=True)
    assert tokens([loaded, other]) == tokens([loaded]) > tokens([other]) + 200


@pytest.mark.parametrize(
    "directive",
    [
        {"content": [{"type": "text", "text": "Use it."}, ADDITION]},
        {"content": [ADDITION | {"type": "tool_removal"}]},
        {"content": "Be brief.", "clear_at": "next_user_message"},
        {"output_config": {"effort": "low"}},
    ],
)
def test_a_system_message_with_tool_changes_or_options_is_sent_unchanged(directive):
    message = {"role": "system", **directive}
    built = build_context([user("Hi"), message], CLAUDE | {"cache_breakpoints": True})
    assert built.messages[1:] == [message] and "cache_control" in built.messages[0]["content"][0]
    assert violations(build_context([user("Hi"), message]).request) == []


@pytest.mark.parametrize(
    ("target", "change"), [("anthropic", ADDITION), ("bedrock", {"toolRemoval": {"tool": {"name": "tool_0"}}})]
)
def test_a_tool_change_keeps_a_valid_place_through_compaction(target, change):
    message = {"role": "system", "content": [change]}
    messages = [user("Hi"), *chat(3), message, *chat(30)]
    for built in list(play(messages, {"target": target, "max_context_tokens": 2000}))[4:]:
        assert message in built.messages and violations(built.request, target) == []


@pytest.mark.parametrize(
    ("target", "change"), [("anthropic", ADDITION), ("bedrock", {"toolRemoval": {"tool": {"name": "tool_0"}}})]
)
@pytest.mark.parametrize(
    ("following", "knowledge"), [([user("Bake."), user("Now.")], []), ([user("Bake.")], ["Rye takes an hour."])]
)
def test_a_tool_change_moves_past_all_of_the_users_turn(target, change, following, knowledge):
    message = {"role": "system", "content": [change]}
    messages = [user("Hi"), assistant("Hello."), message, *following]
    built = build_context(messages, {"target": target}, knowledge=knowledge)
    assert built.messages[-1] == message and violations(built.request, target) == []


def test_an_instruction_for_one_turn_is_not_moved_into_the_next():
    once = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    assert build_context([user("Hi"), once, user("Hello?")], CLAUDE).messages == [user("Hi"), user("Hello?")]


@pytest.mark.parametrize("target", ["anthropic", "bedrock"])
@pytest.mark.parametrize(
    ("model", "binds"),
    [("claude-haiku-4-5", False), ("claude-opus-5", False), ("claude-fable-5-1", True), ("claude-sonnet-5-5", True)],
)
def test_compaction_takes_thinking_only_from_models_that_bind_it(target, model, binds):
    keep = {"type": "clear_tool_uses_20250919"}
    edits = [{"type": "clear_thinking_20251015"}, keep]
    params = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "context_management": {"edits": edits}}
    messages = [user("Bake.")]
    for n in range(12):
        thought = {"type": "thinking", "thinking": "Hm.", "signature": f"signed{n}"}
        messages += [assistant([thought, use(f"c{n}")]), user([answer(f"c{n}", f"Oven {n} is warm. " * 60)])]
    sent = {"additionalModelRequestFields": params} if target == "bedrock" else params
    settings = {"target": target, "model": model, "max_context_tokens": 3000, "request_params": sent}
    request = build_context(messages, settings).request
    fields = request.get("additionalModelRequestFields", request)
    assert ("signed11" in json.dumps(request)) is not binds
    assert fields["thinking"]["type"] == ("disabled" if binds else "enabled")
    assert fields["context_management"]["edits"] == ([keep] if binds else edits)


@pytest.mark.parametrize(
    ("settings", "last"),
    [
        (CLAUDE | {"request_params": {"compaction": {"type": "summarize"}}}, user("Sum up.")),
        (RESPONSES, {"type": "compaction_trigger"}),
    ],
)
def test_a_request_for_the_providers_compaction_is_whole_if_the_model_takes_it(settings, last):
    messages, budget = [user("Hi"), *chat(30)], {"max_context_tokens": 2000}
    memory = build_context(messages, settings | budget | {"request_params": {}}).memory
    built = build_context([*messages, last], settings | budget, memory=memory)
    assert built.messages == [*messages, last] and built.memory.cut == memory.cut > 0
    small = {"model": "small", "models": {"small": {"context_window": 2500}}}
    assert len(build_context([*messages, last], settings | budget | small).messages) < 30


def test_a_signed_compaction_block_that_must_be_masked_becomes_text():
    block = {"type": "compaction", "content": "The key is rye-1234.", "signature": "signed"}
    built = build_context([assistant([block]), user("Go on.")], CLAUDE | {"redact_patterns": [r"rye-\d+"]})
    assert assistant([{"type": "text", "text": "The key is [redacted]."}]) in built.messages
    assert build_context([assistant([block]), user("Go on.")], CLAUDE | {"redact": True}).messages[0]["content"] == [
        block
    ]


def test_without_repairs_the_history_is_shortened_beside_tools_that_exceed_the_budget():
    messages, settings = [user("Hi"), *chat(60)], {"max_context_tokens": 2000, "tools": tools(20)}
    with pytest.raises(CannotFit):
        build_context(messages, settings)
    fixed = build_context([user("Hi")], {"tools": tools(20)}).tokens.context
    built = build_context(messages, settings | {"repair": False})
    assert built.tokens.context <= fixed + 1010 and built.messages[-1] == messages[-1]
    assert any("budget" in warning for warning in built.warnings)


@pytest.mark.parametrize("first", [[{"status": "running", "is_error": True}], [{"status": "running"}, {}]])
def test_a_late_result_of_a_call_that_has_failed_or_finished_is_not_sent_as_one(first):
    def answer(content, **fields):
        return user([{"type": "tool_result", "tool_use_id": "a", "content": content, **fields}])

    early = [answer("Started.", **fields) for fields in first]
    messages = [user("Go"), assistant(None, call("a")), *early, assistant("Wait."), answer("900 g")]
    built = build_context(messages, {"target": "anthropic"})
    assert b"900 g" in built.request_json and not violations(built.request, "anthropic")
