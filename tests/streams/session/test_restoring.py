import hypothesis
from hypothesis import strategies as st

from ctxstream.processors.testing import assistant, user, violations
from tests.support.events import INTERRUPTIONS, SETTINGS, summary_arrives, turn, without_counts
from tests.support.histories import arbitrary_histories, chat
from tests.support.sessions import WITH_LLM, Driver, restore, stored_state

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


def test_recall_does_not_go_on_quoting_what_a_late_result_has_brought_back():
    driver = Driver(target="openai_responses", recall=True, max_context_tokens=1500)
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Tenmoku is due."}]}
    order = {"type": "function_call", "call_id": "c", "name": "order", "arguments": "{}", "async": True}
    driver.send(messages=[*chat(3), said, order, *chat(60)[1:], assistant("Done.")], emit=True)
    assert "<recalled>" in str(driver.send(user("Is tenmoku due?")).request)
    live = driver.send({"type": "function_call_output", "call_id": "c", "output": "Sent."}, emit=True)
    driver.restart()
    assert driver.send(emit=True).request == live.request
