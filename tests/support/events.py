"""Events for a `Driver` in property tests. Each is a function that delivers one, and returns the reply."""

import re

from hypothesis import strategies as st

from ctxstream.processors.testing import user
from ctxstream.streams.records.events import ExpireEvent, SummaryEvent
from tests.support.histories import arbitrary_histories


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
