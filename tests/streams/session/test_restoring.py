import re

import hypothesis
from hypothesis import strategies as st

from ctxstream.processors.testing import user, violations
from ctxstream.streams.records.events import ExpireEvent, SummaryEvent
from tests.support.histories import arbitrary_histories
from tests.support.sessions import WITH_LLM, Driver, restore, stored_state


def without_counts(rows):
    """Which token counts a row repeats depends on what was in memory."""
    return {offset: re.sub(rb',"counts":"[^"]*"}$', b"}", row) for offset, row in rows.items()}


def summary_arrives(text):
    def deliver(driver):
        pending = driver.session.memory.pending
        return driver.deliver(SummaryEvent("s", pending.id if pending else "stale", driver.now, text, "timeout"))

    return deliver


def tick(later):
    return lambda driver: driver.deliver(ExpireEvent("s", driver.session.offset, driver.now + later))


def turn(fields, refers_by=None, back=0):
    """`refers_by` is a field that names the message `back` places from the end."""

    def send(driver):
        ids = [stored.id for stored in reversed(driver.session.history)] or ["none"]
        return driver.send(**fields, **({refers_by: ids[back % len(ids)]} if refers_by else {}))

    return send


def turns(refers_by=None, **fields):
    drawn = {name: one if isinstance(one, st.SearchStrategy) else st.just(one) for name, one in fields.items()}
    return st.builds(turn, st.fixed_dictionaries(drawn), st.just(refers_by), st.integers(0, 30))


SETTINGS = {
    "target": st.sampled_from(["openai", "anthropic"]),
    "recall": st.booleans(),
    "history_tool": st.booleans(),
    "redact": st.booleans(),
    "max_context_tokens": st.sampled_from([500, 900, 2000]),
}
INTERRUPTIONS = st.one_of(
    st.builds(summary_arrives, st.sampled_from(["PROSE", None])),
    turns(settings=st.fixed_dictionaries({}, optional=SETTINGS), emit=True),
    turns("message_id", op="edit", message=arbitrary_histories(3).map(lambda history: history[-1])),
    turns("message_id", op="delete", emit=True),
    turns("parent_id", rewind=True),
    turns(op="replace", messages=arbitrary_histories(30), if_absent=st.booleans()),
    turns(op="sync", messages=arbitrary_histories(30)),
    turns(overrides={"max_context_tokens": 600}, knowledge=[{"text": "FACT"}], emit=True),
    turns(id=st.sampled_from("abc"), message=user("retried")),
    turns(message={"role": "wizard"}),
    st.sampled_from([tick(0), tick(10**9), turn({"op": "forget"})]),
)
MOST_MESSAGES = 90


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    messages=arbitrary_histories(MOST_MESSAGES),
    interruptions=st.lists(st.tuples(st.sampled_from(range(MOST_MESSAGES)), INTERRUPTIONS), min_size=8, max_size=20),
    settings=st.fixed_dictionaries(SETTINGS),
    window=st.sampled_from([8, 20, 1000]),
    llm_answers=st.booleans(),
)
def test_a_session_restored_after_any_event_answers_as_the_live_one(
    messages, interruptions, settings, window, llm_answers
):
    config = {**settings, "window": {"max_messages": window}, **WITH_LLM}
    live, restored, every_row = Driver(**config), Driver(**config), {}

    def play(event):
        nonlocal every_row
        restored.restart()
        reply = event(live)
        assert reply == event(restored) and without_counts(live.rows) == without_counts(restored.rows)
        assert stored_state(restore(live.rows)) == stored_state(live.session)
        if reply and reply.request:
            assert violations(reply.request, live.outputs.result.settings.target) == []
        assert not (reply and reply.error and reply.error.code == "processor_failed")
        every_row = every_row | live.rows if live.rows else {}

    for index, message in enumerate(messages):
        play(turn({"message": message | {"id": None}}))
        if llm_answers and live.outputs.summary_request:
            play(summary_arrives("PROSE"))
        for place, interruption in interruptions:
            if place % len(messages) == index:
                play(interruption)
    half_collected = {offset: row for offset, row in every_row.items() if offset in live.rows or offset % 2}
    assert stored_state(restore(half_collected)) == stored_state(live.session)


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
