import random

import pytest

from ctxstream.processors.testing import user, violations
from ctxstream.streams.records.events import ExpireEvent, SummaryEvent
from tests.support.histories import arbitrary
from tests.support.sessions import WITH_LLM, Driver, restore


def arbitrary_event(chance, driver, message):
    known = [stored.id for stored in driver.session.history] or ["none"]
    kind = chance.choices(["append", "other", "summary", "tick"], [30, 8, 3, 1])[0]
    if kind == "summary" and driver.summary_requests and driver.summary_requests[-1].kind == "summarize":
        return lambda one: one.deliver(SummaryEvent("s", one.summary_requests[-1].id, one.now, "PROSE"))
    if kind == "tick":
        later = chance.choice([0, 0, 10**9])
        return lambda one: one.deliver(ExpireEvent("s", one.session.offset, one.now + later))
    others = [
        {"op": "edit", "message_id": chance.choice(known), "message": message},
        {"op": "delete", "message_id": chance.choice(known), "emit": True},
        {"parent_id": chance.choice(known[-4:]), "rewind": True},
        {"op": "replace", "messages": arbitrary(chance, chance.randint(0, 30)), "if_absent": chance.random() < 0.7},
        {"settings": {"target": chance.choice(["openai", "anthropic"]), "recall": chance.random() < 0.5}},
        {"settings": {"max_context_tokens": chance.choice([500, 900, 2000])}, "emit": True},
        {"overrides": {"max_context_tokens": 600}, "knowledge": [{"text": "FACT"}], "emit": True},
        {"id": chance.choice("abc"), "message": user("retried")},
        {"message": {"role": "wizard"}},
        {"op": "forget"} if chance.random() < 0.2 else {"emit": True},
    ]
    turn = chance.choice(others) if kind == "other" else {"message": message | {"id": None}}
    return lambda one: one.send(**turn)


@pytest.mark.parametrize("seed", range(25))
def test_a_session_restored_before_every_event_behaves_as_one_that_never_stopped(seed):
    chance = random.Random(seed)
    config = {"max_context_tokens": 900, "window": {"max_messages": chance.choice([8, 20, 1000])}, **WITH_LLM}
    steady, restarted, never_collected = Driver(**config), Driver(**config), {}
    for message in arbitrary(chance, 90):
        event = arbitrary_event(chance, steady, message)
        restarted.restart()
        reply = event(steady)
        assert reply == event(restarted) and steady.rows == restarted.rows
        assert restore(steady.rows).snapshot() == steady.session.snapshot()
        if reply and reply.request:
            assert violations(reply.request, "anthropic" if "max_tokens" in reply.request else "openai") == []
        assert not (reply and reply.error and reply.error.code == "processor_failed")
        never_collected = never_collected | steady.rows if steady.rows else {}
    half_collected = {offset: row for offset, row in never_collected.items() if offset in steady.rows or offset % 2}
    assert restore(half_collected).snapshot() == steady.session.snapshot()


def test_rows_that_a_crash_left_under_the_floor_are_collected_by_the_next_event():
    driver = Driver()
    driver.send(user("SECRET"))
    leftover = dict(driver.rows)
    driver.send(op="forget")
    driver.rows |= leftover
    driver.restart()
    driver.offset -= 1
    driver.send(op="forget")
    assert "SECRET" not in driver.stored_text()
