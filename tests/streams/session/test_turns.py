import gc
import json
import weakref

import pytest

from ctxstream.processors import BaseProcessor
from ctxstream.processors.testing import assistant, call, result, system, user
from ctxstream.streams.observability.logs import log_failure
from tests.support.histories import chat
from tests.support.sessions import WITH_LLM, Driver, texts


def error(reply):
    return reply.error.code, reply.error.applied


@pytest.fixture
def talk():
    """A session with the messages t0, t1 and t2."""
    driver = Driver()
    driver.play([user("one"), assistant("two"), user("three")])
    return driver


def test_a_request_is_due_after_a_user_message_or_a_complete_set_of_results():
    replies = Driver().play(
        [system("Role."), user("Go"), assistant(None, call("a"), call("b")), result("b", "B"), result("a", "A")]
    )
    assert [(reply.status, reply.pending_tool_call_ids) for reply in replies] == [
        ("stored", []),
        ("ok", []),
        ("stored", ["a", "b"]),
        ("stored", ["a"]),
        ("ok", []),
    ]
    assert (replies[-1].seq, replies[-1].head_id, texts(replies[-1])[-2:]) == (5, "t4", ["A", "B"])


def test_emit_forces_or_suppresses_the_request(talk):
    assert talk.send(user("four"), emit=False).status == "stored"
    assert texts(talk.send(emit=True))[-1] == "four"


def test_metadata_and_the_reply_partition_are_passed_on(talk):
    assert talk.send(user("x"), metadata={"a": [1, None]}, reply_partition=3).metadata == {"a": [1, None]}
    assert talk.outputs.reply.partition == 3


def test_several_messages_are_named_after_their_turn(talk):
    assert talk.send(id="t", messages=[assistant("a"), user("b")]).head_id == "t.1"


def test_a_turn_sent_again_adds_nothing_and_is_answered_again(talk):
    first = talk.send(user("four"), id="t3")
    talk.restart()
    assert talk.send(user("four"), id="t3") == first
    assert error(talk.send(user("three"), id="t2")) == ("superseded", False)


def test_a_rejected_turn_does_not_use_up_its_id(talk):
    assert error(talk.send(user("x"), id="t9", settings={"max_context_tokens": -1})) == ("invalid_turn", False)
    assert texts(talk.send(user("four"), id="t9")) == ["one", "two", "three", "four"]


def test_ingests_repeats_are_dropped_even_those_of_a_refused_turn(talk):
    assert error(talk.send(user("late"), parent_id="t9")) == ("history_gap", False)
    refused = talk.event
    talk.send(assistant("now it exists"), id="t9")
    talk.restart()
    assert talk.deliver(refused) is None and len(talk.session.history) == 4


def test_a_redelivered_log_record_is_dropped(talk):
    talk.offset -= 1
    assert talk.send(user("other")) is None


def test_the_parent_must_be_the_latest_message_unless_rewinding(talk):
    assert error(talk.send(user("x"), parent_id="t1")) == ("conflict", False)
    assert texts(talk.send(user("THREE"), parent_id="t1", rewind=True)) == ["one", "two", "THREE"]
    regenerated = talk.send(parent_id="t0", rewind=True)
    assert (texts(regenerated), regenerated.head_id) == (["one"], "t0")


def test_parallel_results_from_different_senders_may_share_a_parent(talk):
    talk.send(assistant(None, call("a"), call("b")), id="calls")
    assert talk.send(result("b", "B"), parent_id="calls").pending_tool_call_ids == ["a"]
    assert error(talk.send(user("Hurry"), parent_id="calls")) == ("conflict", False)
    assert texts(talk.send(result("a", "A"), parent_id="calls"))[-2:] == ["A", "B"]


def test_a_reply_cancelled_midway_does_not_hold_up_the_next_question(talk):
    talk.send(assistant("Let me ch", call("a")))
    assert texts(talk.send(user("Stop.")))[-3:] == ["Let me ch", "(This call returned no result.)", "Stop."]


def test_edit_and_delete(talk):
    assert talk.send(user("ONE"), op="edit", message_id="t0").status == "stored"
    assert texts(talk.send(op="delete", message_id="t1", emit=True)) == ["ONE", "three"]
    assert error(talk.send(op="delete", message_id="t1")) == ("history_gap", False)


def test_a_message_id_is_used_once(talk):
    assert error(talk.send(user("again", id="t0"))) == ("conflict", False)
    assert error(talk.send(messages=[user("a", id="x"), user("b", id="x")])) == ("invalid_turn", False)


def test_replace_overwrites_unless_told_not_to(talk):
    assert texts(talk.send(op="replace", if_absent=True, messages=[user("new")])) == ["one", "two", "three"]
    assert texts(talk.send(op="replace", messages=[user("new")])) == ["new"]
    assert "three" not in talk.stored_text()
    assert texts(Driver().send(op="replace", if_absent=True, messages=[user("new")])) == ["new"]


def test_a_replace_that_only_adds_keeps_the_compaction():
    messages = [message | {"id": str(index)} for index, message in enumerate(chat(31))]
    driver = Driver(max_context_tokens=1000)
    first = driver.send(op="replace", messages=messages[:-2])
    assert first.summary and texts(driver.send(op="replace", messages=messages))[:-2] == texts(first)


def test_forget_leaves_no_text_tells_the_llm_worker_and_cannot_be_undone_by_a_retry(talk):
    talk.send(settings={"system_prompt": "three"}, knowledge=[{"text": "three"}])
    assert talk.send(op="forget").head_id is None
    assert "three" not in talk.stored_text() and talk.outputs.summary_request.kind == "forget"
    talk.restart()
    assert error(talk.send(user("three"), id="t2")) == ("superseded", False)
    assert texts(talk.send(user("fresh"))) == ["fresh"]


def test_settings_last_overrides_do_not_and_null_resets():
    driver = Driver(model="file")
    models = [
        driver.send(user("x"), **turn).request["model"]
        for turn in (
            {},
            {"settings": {"model": "set"}},
            {"overrides": {"model": "once"}},
            {},
            {"settings": {"model": None}},
        )
    ]
    assert models == ["file", "set", "once", "set", "file"]


def test_compaction_for_an_overridden_budget_is_not_remembered():
    driver = Driver()
    driver.play(chat(20))
    assert driver.send(emit=True, overrides={"max_context_tokens": 300}).summary
    assert driver.send(emit=True).request["messages"] == chat(20)


def test_knowledge_is_shown_until_the_next_user_message(talk):
    talk.send(user("four"), knowledge=[{"text": "FACT"}])
    talk.send(assistant(None, call("a")))
    assert "FACT" in str(talk.send(user([{"type": "tool_result", "tool_use_id": "a", "content": "A"}])).request)
    assert "FACT" not in str(talk.send(user("five")).request)


def test_a_message_that_cannot_fit_is_kept_and_the_numbers_are_given():
    driver = Driver(max_context_tokens=100)
    driver.send(system("rule " * 200))
    reply = driver.send(user("Hi"))
    assert error(reply) == ("cannot_fit", True) and "is 100" in reply.error.message
    assert texts(driver.send(emit=True, settings={"max_context_tokens": 900}))[-1] == "Hi"


class Touchy(BaseProcessor):
    def process(self, context):
        if context.messages[-1].text == "boom":
            raise RuntimeError("exploded")
        return context.abort("flagged") if context.messages[-1].text == "rude" else context


def touchy_driver():
    return Driver(pipeline="p", pipelines={"p": {"processors": ["default", "tests.streams.session.test_turns:Touchy"]}})


def test_a_failing_plugin_dead_letters_the_turn_and_leaves_the_session_as_it_was():
    driver = touchy_driver()
    driver.send(user("one"))
    reply = driver.send(user("boom"), settings={"model": "other"})
    assert (error(reply), reply.seq) == (("processor_failed", False), 1)
    letter = driver.outputs.dead_letter
    assert "Touchy failed" in letter.reason and json.loads(letter.original().value)["message"] == user("boom")
    assert driver.send(user("two")).request == {"model": "gpt-5.4", "messages": [user("one"), user("two")]}


def test_a_failing_plugins_stack_is_logged(caplog):
    driver = touchy_driver()
    driver.send(user("boom"))
    log_failure(driver.outputs.failure)
    logged = caplog.records[-1]
    assert (logged.processor, logged.error) == ("Touchy", "RuntimeError") and "test_turns.py:" in logged.stack[-1]


@pytest.mark.parametrize("field", ["settings", "overrides"])
def test_a_forgotten_sessions_prompt_leaves_memory(field):
    driver = Driver()
    driver.send(user("Hi"), **{field: {"system_prompt": "The patient has gout."}})
    settings = weakref.ref(driver.outputs.result.settings)
    driver.send(op="forget")
    gc.collect()
    assert settings() is None


def test_an_aborted_pipeline_gives_no_request():
    reply = touchy_driver().send(user("rude"))
    assert (error(reply), reply.error.message) == (("aborted", True), "flagged")


def test_a_backfill_without_emit_asks_no_llm():
    driver = Driver(max_context_tokens=500, window={"max_messages": 40}, **WITH_LLM)
    for message in chat(60):
        driver.send(message, emit=False)
    assert driver.summary_requests == []


def test_settings_that_add_up_to_too_much_are_refused_and_the_earlier_ones_stay():
    driver, half = Driver(), "a" * 2**20
    driver.send(settings={"system_prompt": half})
    assert error(driver.send(settings={"inbox_guide": half})) == ("too_large", False)
    assert driver.send(op="read").history.settings == {"system_prompt": half}
