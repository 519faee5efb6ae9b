import json
import re

import pytest

from ctxstream.processors import ConfigError, History, RenderCache, build_context
from ctxstream.processors.testing import assistant, call, play, result, system, user, violations
from tests.support.counting import tokens_of_request
from tests.support.histories import tool_loop
from tests.support.sessions import Driver

SETTINGS = {"max_context_tokens": 1500, "history_tool": True}
LOG = "\n".join(f"  09:{minute:02} kiln {minute % 7} held {600 + 9 * minute} degrees 窑温🏺" for minute in range(60))
HISTORY = [user("Why did it crack?"), assistant(None, call("log", "read_log")), result("log", LOG), *tool_loop(30)[2:]]


def reading(**arguments):
    return assistant(None, call("read", "read_history", **arguments))


def answer(history=HISTORY, settings=SETTINGS, /, **arguments):
    built = build_context([*history, reading(**arguments)], settings)
    assert violations(built.request) == [] and tokens_of_request(built.request) <= settings["max_context_tokens"]
    assert built.messages[-1]["tool_call_id"] == "read"
    return built.messages[-1]["content"]


def pages(history, settings, footer, **arguments):
    offset = 0
    while offset is not None:
        page, *more = re.split(footer, answer(history, settings, **arguments, offset=offset))
        offset = int(more[0]) if more else None
        yield page


def test_the_tool_is_offered_unchanged_from_the_first_request_and_named_only_then():
    requests = list(play(HISTORY, SETTINGS))
    [tools] = {json.dumps(built.request["tools"]) for built in requests}
    assert [tool["function"]["name"] for tool in json.loads(tools)] == ["read_history"]
    assert "read_history" in requests[-1].messages[1]["content"]
    for settings in ({"history_tool": False}, {"supports_tools": False}):
        assert not any(b"read_history" in built.request_json for built in play(HISTORY, SETTINGS | settings))


def test_a_placeholder_gives_the_id_that_reads_its_result():
    settings = SETTINGS | {"max_context_tokens": 1200, "summary_max_tokens": 50}
    history = [*HISTORY[:5], assistant("Hm."), user("And?")]
    placeholder = next(one for one in build_context(history, settings).messages if one["role"] == "tool")["content"]
    [id] = re.findall(r'read_history has it as id "(.+?)"', placeholder)
    assert LOG.startswith(answer(history, settings, id=id).partition("\n[…")[0])


@pytest.mark.parametrize("prompt", ["Be brief.", "rule " * 1130], ids=["roomy", "hardly any room"])
def test_the_pages_of_a_message_are_exactly_its_text(prompt):
    found = list(pages([system(prompt), *HISTORY], SETTINGS, r"\n\[… \d+ more .* offset (\d+) …]$", id="#3"))
    assert len(found) > 2 and "".join(found) == LOG


@pytest.mark.parametrize("id", ["#4", "4", 4, "c0"])
def test_a_result_is_found_by_its_number_or_its_call(id):
    assert answer(id=id) == HISTORY[4]["content"]


@pytest.mark.parametrize("query", ["09:31 kiln 3", '"KILN  3 held 879"', "879 degree kilns"])
def test_a_search_gives_the_line_with_its_surroundings(query):
    assert "\n".join(LOG.split("\n")[30:33]) in answer(query=query)


def test_the_pages_of_a_search_hold_every_match():
    found = "\n".join(pages(HISTORY, SETTINGS, r"\n\[… \d+ more .* offset (\d+) …]$", query="窑温"))
    assert all(line in found for line in LOG.split("\n"))


def test_a_match_in_a_very_long_line_is_shown_with_the_offset_to_read_on_from():
    text = "clay " * 9000 + "the flue was blocked " + "slip " * 9000
    history = [*HISTORY[:2], result("log", text)]
    [offset] = re.findall(r"@(\d+):", page := answer(history, SETTINGS, query="flue was blocked"))
    assert "the flue was blocked" in page and "the flue was blocked" in answer(
        history, SETTINGS, id="#2", offset=offset
    )


def test_a_line_is_found_whole_after_letters_whose_lower_case_is_longer():
    history = [*HISTORY[:2], result("log", "İİİİ İzmir\n\n\n\nThe flue was BLOCKED by soot.")]
    assert answer(history, SETTINGS, query="soot blocked").endswith("@12:\n\n\nThe flue was BLOCKED by soot.")


@pytest.mark.parametrize("arguments", [{"query": "cone six"}, {"id": "slow"}])
def test_a_page_lacks_what_came_after_its_call(arguments):
    history = [user("Fire it."), assistant(None, call("slow")), reading(**arguments), result("slow", "It is cone six.")]
    messages = build_context(history, {"history_tool": True}).messages
    [page] = [message["content"] for message in messages if message.get("tool_call_id") == "read"]
    assert page.startswith(("Nothing matches", "No message"))


def test_a_search_skips_the_tools_own_calls_and_results():
    earlier = [*HISTORY, assistant(None, call("first", "read_history", query="held 879 unicorns"))]
    assert answer(earlier, SETTINGS, query="unicorns").startswith("Nothing matches")
    assert answer(earlier, SETTINGS, query="held 879").count("held 879") == 1


@pytest.mark.parametrize(
    ("arguments", "start"),
    [
        ({}, "Give"),
        ({"query": ["kiln"]}, "Give"),
        ({"id": "#2", "offset": -1}, "Give"),
        ({"id": "#900"}, "No message"),
        ({"id": "#2", "offset": 10**9}, "There is nothing"),
        ({"query": "(((*"}, "Nothing matches"),
    ],
)
def test_a_bad_call_gets_a_plain_answer(arguments, start):
    assert answer(**arguments).startswith(start)


def test_it_reads_after_redaction():
    history = [*HISTORY[:2], result("log", "password=hunter2-Kiln-77 opens the door")]
    settings = SETTINGS | {"redact": True}
    assert "hunter2" not in answer(history, settings, id="#2") + answer(history, settings, query="opens the door")


def test_a_page_stays_the_same_in_later_requests():
    history, cache = History.of([*HISTORY[:5], reading(query="held 879")]), RenderCache()
    first = build_context(history, {"history_tool": True}, cache=cache)
    later = history.add(assistant("It held 879.")).add(user("Thanks."))
    for own_cache in (cache, RenderCache()):
        assert build_context(later, {"history_tool": True}, cache=own_cache).messages[:-2] == first.messages


def test_a_tool_of_the_same_name_is_refused():
    tools = [{"type": "function", "function": {"name": "read_history"}}]
    with pytest.raises(ConfigError, match="its own tool named read_history"):
        build_context([user("Hi")], SETTINGS | {"tools": tools})


def test_a_session_answers_the_call_at_once_and_the_backend_carries_on_from_its_own_message():
    driver = Driver(**SETTINGS)
    driver.play(HISTORY)
    reply = driver.send(reading(query="held 879"), id="reading")
    assert reply.status == "ok" and "held 879 degrees" in reply.request["messages"][-1]["content"]
    assert driver.send(assistant("It overheated."), parent_id="reading").status == "stored"


def test_beside_the_backends_calls_only_those_are_pending():
    driver = Driver(**SETTINGS)
    driver.play(HISTORY)
    reply = driver.send(assistant(None, call("read", "read_history", id="#4"), call("own")))
    assert (reply.status, reply.pending_tool_call_ids) == ("stored", ["own"])
    shown = driver.send(result("own", "Done.")).request["messages"]
    assert [message["content"] for message in shown[-2:]] == [HISTORY[4]["content"], "Done."]


@pytest.mark.parametrize("change", [{"op": "delete"}, {"op": "edit", "message": user("The code is on the door.")}])
def test_text_that_was_edited_or_deleted_leaves_the_pages_that_quoted_it(change):
    driver = Driver(history_tool=True)
    driver.play([user("Hello."), assistant("Hello.")])
    driver.send(user("The door code is 4471."), id="secret")
    assert "4471" in driver.send(reading(query="door code")).request["messages"][-1]["content"]
    reply = driver.send(**change, message_id="secret", emit=True)
    assert reply.status == "ok" and "4471" not in json.dumps(reply.request)


def test_text_that_has_left_the_window_gets_a_plain_answer():
    driver = Driver(history_tool=True, window={"max_messages": 20})
    driver.play(HISTORY)
    assert "too old to be kept" in driver.send(reading(id="#2")).request["messages"][-1]["content"]


def test_among_responses_items_the_page_comes_before_what_the_model_said_next():
    asked = {"type": "function_call", "call_id": "r", "name": "read_history", "arguments": '{"query": "kiln"}'}
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Cone six."}]}
    history = [user("The kiln is at cone six."), asked, said, user("Thanks.")]
    items = build_context(history, {"target": "openai_responses", "history_tool": True}).messages
    assert [item.get("role") or item["type"] for item in items[1:4]] == [
        "function_call",
        "function_call_output",
        "assistant",
    ]
