import hypothesis
import pytest
from hypothesis import strategies as st
from msgspec import msgpack

from ctxstream.processors.engine import cache
from ctxstream.processors.messages.sdk_objects import plain
from ctxstream.processors.testing import assistant, call, result, user
from ctxstream.streams.session import snapshot
from tests.support.events import INTERRUPTIONS, summary_arrives, turn, without_counts
from tests.support.histories import arbitrary_histories, chat, tool_loop
from tests.support.native_histories import CONVERSATIONS, conversations
from tests.support.sessions import WITH_LLM, Driver, stored_state, texts

TARGETS = [
    {"target": "openai"},
    {"target": "openai", "model": "mistral-large-latest"},
    {"target": "openai_responses"},
    {"target": "anthropic", "model": "claude-unknown-9"},
    {"target": "gemini"},
    {"target": "bedrock"},
]
HISTORIES = st.one_of(
    arbitrary_histories(120),
    *(conversations(format, most_turns=12).map(lambda one: plain(one.history)) for format in CONVERSATIONS),
)


def restart_from(driver, saved):
    session = snapshot.restore("s", saved)
    assert session.offset == (msgpack.decode(saved)["offset"] if saved else -1), "the snapshot was passed over"
    driver.session = session.load(row for row in sorted(driver.rows.items()) if row[0] > session.offset)


@pytest.fixture
def read(monkeypatch):
    """The position of every stored message that the engine reads from now on."""
    positions, original = [], cache.read
    monkeypatch.setattr(cache, "read", lambda stored: positions.append(stored.position) or original(stored))
    return positions


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    messages=HISTORIES,
    interruptions=st.lists(st.tuples(st.integers(0, 119), INTERRUPTIONS), max_size=4),
    target=st.sampled_from(TARGETS),
    budget=st.sampled_from([1500, 4000, 100_000]),
    history_tool=st.booleans(),
    interval=st.sampled_from([1, 3, 7]),
)
def test_a_session_that_starts_from_a_snapshot_answers_as_the_live_one(
    messages, interruptions, target, budget, history_tool, interval
):
    config = {**target, "max_context_tokens": budget, "history_tool": history_tool, **WITH_LLM}
    live, restarted, saved = Driver(**config), Driver(**config), None

    def play(event):
        nonlocal saved
        if live.offset % interval == 0:
            saved = snapshot.take(restarted.session)
        if live.offset % 4 != 3:
            restart_from(restarted, saved)
        assert event(live) == event(restarted) and without_counts(live.rows) == without_counts(restarted.rows)
        assert stored_state(restarted.session) == stored_state(live.session)
        saved = None if live.outputs.obsolete else saved

    for index, message in enumerate(messages):
        play(turn({"message": message}))
        if live.outputs.summary_request:
            play(summary_arrives("PROSE"))
        for place, interruption in interruptions:
            if place % len(messages) == index:
                play(interruption)


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("budget", [3000, 100_000])
@pytest.mark.parametrize("history", [chat(150), tool_loop(150, 10), tool_loop(30, 300)], ids=["chat", "tools", "long"])
def test_a_turn_after_a_snapshot_reads_only_a_few_messages(read, target, budget, history):
    live, restarted = (Driver(**target, max_context_tokens=budget) for _ in range(2))
    for driver in (live, restarted):
        driver.send(op="replace", messages=history)
    expected = live.send(messages=[assistant("Done."), user("Thanks.")])
    read.clear()
    restart_from(restarted, snapshot.take(restarted.session))
    assert restarted.send(messages=[assistant("Done."), user("Thanks.")]) == expected
    assert 2 < len(read) < 25


def test_a_late_result_reaches_a_frozen_call_and_a_new_call_does_not_take_its_id():
    driver = Driver()
    driver.send(op="replace", messages=[*tool_loop(20), assistant(None, call("late")), *chat(20)[1:]])
    restart_from(driver, saved := snapshot.take(driver.session))
    reply = driver.send(messages=[assistant(None, call("c9")), result("c9", "again")])
    ids = [one["id"] for message in reply.request["messages"] for one in message.get("tool_calls", ())]
    assert len(set(ids)) == len(ids) == 22
    restart_from(driver, saved)
    assert texts(driver.send(result("late", "at last"), emit=True))[43] == "at last"


def test_a_late_result_is_joined_to_the_frozen_message_that_follows_its_call():
    history = [*chat(10), assistant(None, call("late")), *chat(20)[1:]]
    live, restarted = (Driver(model="mistral-large-latest", repair=False) for _ in range(2))
    for driver in (live, restarted):
        driver.send(op="replace", messages=history)
    restart_from(restarted, snapshot.take(restarted.session))
    assert restarted.send(result("late", "7"), emit=True) == live.send(result("late", "7"), emit=True)


def test_the_previous_turn_keeps_its_cache_mark_when_the_question_is_joined_to_a_result():
    history = [*tool_loop(20), user("And now?"), assistant("Wait.")]
    live, restarted = (Driver(target="bedrock") for _ in range(2))
    for driver in (live, restarted):
        driver.send(op="replace", messages=history, emit=True)
    restart_from(restarted, snapshot.take(restarted.session))
    assert restarted.send(emit=True) == live.send(emit=True)


def test_a_call_that_takes_an_early_result_is_joined_to_an_answer_from_before_the_snapshot():
    history = [*chat(20), user("And now?"), assistant(None, call("c0")), result("c0", "0"), assistant("One.")]
    history += [user("Go on."), assistant(None, call("c1")), result("c1", "1"), assistant(None, call("c2"))]
    history += [result("c2", "2"), assistant("Two."), assistant(" "), assistant(" "), result("early", "7")]
    live, restarted = (Driver(target="gemini") for _ in range(2))
    for driver in (live, restarted):
        driver.send(op="replace", messages=history, emit=True)
    restart_from(restarted, snapshot.take(restarted.session))
    late_call = assistant(None, call("early"))
    assert restarted.send(late_call, emit=True) == live.send(late_call, emit=True)


def test_a_snapshot_does_not_keep_what_a_new_configuration_would_render_otherwise():
    driver = Driver()
    driver.send(op="replace", messages=chat(20))
    saved, driver.config = snapshot.take(driver.session), Driver(redact_patterns=["KS-\\d+"]).config
    restart_from(driver, saved)
    assert "KS-0" not in str(driver.send(user("Hello?")).request)


@pytest.mark.parametrize("damage", [lambda saved: saved[:-9], lambda saved: saved.replace(b'"seq"', b'"sex"'), None])
def test_a_snapshot_that_is_damaged_or_from_other_code_is_passed_over(monkeypatch, damage):
    driver = Driver()
    driver.send(op="replace", messages=chat(20))
    saved = snapshot.take(driver.session)
    assert snapshot.restore("s", saved).offset == driver.offset
    if damage is None:
        monkeypatch.setattr(snapshot, "_CODE", b"another release")
    assert snapshot.restore("s", damage(saved) if damage else saved).offset == -1


def test_snapshots_are_taken_rarely_but_soon_after_a_compaction():
    def taken_at(**settings):
        driver, lengths = Driver(**settings), []
        for message in chat(300):
            driver.send(message)
            if snapshot.is_due(driver.session, driver.outputs):
                lengths.append(len(driver.session.history))
                snapshot.take(driver.session)
        return lengths

    assert taken_at() == [256, 384, 512]
    assert 4 < len(taken_at(max_context_tokens=3000)) <= 1 + (600 - 256) // 32


def test_the_snapshot_after_a_trim_waits_for_the_next_request(read):
    driver = Driver(window={"max_messages": 400})
    for messages in (chat(10), chat(190)[1:]):
        driver.send(messages=messages)
    driver.send(messages=[assistant("Done."), user("And the glaze?")])
    assert driver.outputs.obsolete and not snapshot.is_due(driver.session, driver.outputs)
    driver.send(assistant("It is dry."))
    assert not snapshot.is_due(driver.session, driver.outputs)
    driver.send(user("Good."))
    assert snapshot.is_due(driver.session, driver.outputs)
    read.clear()
    restart_from(driver, snapshot.take(driver.session))
    assert driver.send(emit=True).request and len(read) < 25


def test_the_order_of_warnings_does_not_depend_on_earlier_requests():
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "abc"}
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}
    driver = Driver()
    history = [user("One."), thought, user("Two."), search, user("Three."), thought | {"id": "rs_2"}]
    driver.send(messages=history, emit=True)
    live = driver.send({"type": "function_call", "call_id": "c", "name": "stock", "arguments": "{}"}, emit=True)
    driver.restart()
    assert driver.send(emit=True).warnings == live.warnings
    assert live.warnings[:2] == ["left out: reasoning", "left out: server tools' calls and results"]
