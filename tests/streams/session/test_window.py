import json

import pytest

from ctxstream.processors.testing import assistant, system, user, violations
from ctxstream.streams.records.events import ExpireEvent
from ctxstream.streams.storage.codec import peek
from ctxstream.streams.storage.rows import Status
from tests.support.histories import chat, tool_loop
from tests.support.sessions import Driver, texts


def tick(driver, after_seconds, newest=None):
    driver.now += after_seconds * 1000
    driver.deliver(ExpireEvent("s", driver.session.offset if newest is None else newest, driver.now))


@pytest.fixture
def brief():
    driver = Driver(window={"idle_seconds": 60, "expired_seconds": 600})
    driver.send(user("SECRET"), id="first", settings={"system_prompt": "SECRET"})
    return driver


@pytest.mark.parametrize("window", [{"max_messages": 20}, {"max_bytes": 4000}])
@pytest.mark.parametrize("talk", [chat(80), tool_loop(80)], ids=["chat", "tool loop"])
def test_the_window_is_capped_and_what_leaves_it_is_summarized(talk, window):
    driver = Driver(window=window)
    pinned = user("Never order cobalt.", pinned=True)
    for message in [talk[0], pinned, *talk[1:]]:
        reply = driver.send(message)
        assert len(driver.session.history) <= window.get("max_messages", 60) and len(driver.rows) <= 60
        assert driver.session.history.size <= window.get("max_bytes", 10**6)
        assert not reply.request or violations(reply.request) == []
    question = next(message for message in reversed(talk) if message["role"] == "user")
    assert {talk[0]["content"], pinned["content"], question["content"]} <= set(texts(reply))
    assert reply.summary.source == "local"
    assert any("KS-060" in text or "GLZ-0060" in text for text in texts(reply) if text and "<summary>" in text)


@pytest.mark.parametrize(("settings", "is_whole"), [({}, True), ({"max_context_tokens": 900_000}, False)])
def test_with_no_budget_the_window_holds_what_the_model_could_take(settings, is_whole):
    driver, talk = Driver(**settings), [user("Go"), assistant("Yes")] * 2501
    for _ in range(2):
        assert driver.send(messages=talk, emit=False).error is None
    assert (len(driver.session.history) == 10_004) is is_whole


def test_the_opening_request_outlives_every_trim():
    driver, talk = Driver(window={"max_messages": 12}), chat(60)
    assert texts(driver.play(talk)[-1])[:2] == [talk[0]["content"], talk[1]["content"]]


def test_a_later_system_message_does_not_become_the_prompt_when_the_start_is_trimmed():
    driver = Driver(window={"max_messages": 8}, system_prompt="Role.")
    reply = driver.play([user("Hi"), system("Closed today."), *chat(10)[1:]])[-1]
    assert texts(reply)[0] == "Role." and "Closed today." in texts(reply)


def test_pinned_messages_cannot_outgrow_the_window():
    replies = Driver(window={"max_messages": 4}).play([user("x", pinned=True)] * 5)
    assert [reply.error and reply.error.code for reply in replies] == [None] * 4 + ["too_large"]


def test_rows_of_endless_regeneration_are_collected():
    driver = Driver()
    driver.send(user("Again"), id="question")
    for _ in range(300):
        driver.send(assistant("word " * 2000), parent_id="question", rewind=True)
    assert len(driver.stored_text()) < 700_000


def test_the_changelog_grows_with_the_turns_and_not_with_the_history():
    driver = Driver(max_context_tokens=4000, window={"max_messages": 200})
    messages = chat(500)
    driver.play(messages)
    assert driver.written <= sum(2.5 * len(json.dumps({"message": message})) + 300 for message in messages)


def test_an_idle_session_expires_without_text_and_says_so_when_resumed(brief):
    tick(brief, 61)
    assert brief.outputs.ended == "expired" and "SECRET" not in brief.stored_text()
    assert peek(brief.rows[brief.offset]) == Status(brief.now, brief.session.seq, "expired")
    brief.restart()
    assert brief.send(user("Back")).error.code == "history_gap"
    assert texts(brief.send(op="replace", if_absent=True, messages=[user("old"), user("Back")])) == ["old", "Back"]


def test_a_turn_that_comes_too_late_finds_the_session_expired_even_without_a_tick(brief):
    brief.now += 60_000
    assert brief.send(user("Back", created_at=0)).error.code == "history_gap"
    assert brief.outputs.ended == "expired" and "SECRET" not in brief.stored_text()


def test_a_tick_is_ignored_if_it_is_early_or_the_session_has_moved_on(brief):
    tick(brief, 30)
    brief.send(user("Still here"))
    tick(brief, 61, newest=0)
    assert brief.session.ended is None


def test_an_ended_session_is_remembered_for_the_stated_time_and_then_purged(brief):
    tick(brief, 61)
    tick(brief, 599)
    assert brief.send(user("SECRET"), id="first").error.code == "history_gap"
    tick(brief, 1)
    assert brief.rows == {} and not brief.session.rows
