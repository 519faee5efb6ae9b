import pytest

from ctxstream.processors.testing import assistant, system, user
from ctxstream.streams.records.events import SummaryEvent
from tests.support.histories import chat
from tests.support.sessions import WITH_LLM, Driver

SECRET = user("Remember that I decided on the door code DC-99417 for the heron statue.")


def with_pending_request(**settings):
    driver = Driver(max_context_tokens=1000, **WITH_LLM, **settings)
    prompt, *talk = chat(18)
    driver.play([prompt, SECRET, assistant("Noted."), *talk])
    [request] = driver.summary_requests
    return driver, request


def answer(driver, request, text, reason=None):
    return driver.deliver(SummaryEvent("s", request.id, driver.now, text, reason))


def test_the_answer_is_swapped_in_at_the_next_request_also_after_a_restart():
    driver, request = with_pending_request()
    assert answer(driver, request, "PROSE") is None and driver.outputs.summary_wait_ms >= 0
    driver.restart()
    reply = driver.send(user("Next"))
    assert reply.summary.source == "llm" and "PROSE" in str(reply.request)


def test_a_failure_is_reported_with_the_local_summary():
    driver, request = with_pending_request()
    answer(driver, request, None, "quota")
    summary = driver.send(user("Next")).summary
    assert (summary.source, summary.reason) == ("local", "quota")


def test_changing_a_covered_message_cancels_the_pending_request():
    driver, request = with_pending_request()
    driver.send(op="delete", message_id="t1")
    answer(driver, request, "The code is DC-99417.")
    assert "DC-99417" not in str(driver.send(user("Next")).request)


@pytest.mark.parametrize("prose", ["The heron code is DC-99417.", None], ids=["llm", "local"])
@pytest.mark.parametrize(
    "change",
    [
        {"op": "delete", "message_id": "t1"},
        {"op": "edit", "message_id": "t1", "message": user("Nothing.")},
        {"parent_id": "t0", "rewind": True},
    ],
    ids=["delete", "edit", "rewind"],
)
def test_a_changed_message_leaves_the_summary_the_index_recall_and_later_llm_requests(change, prose):
    driver, request = with_pending_request(recall=True)
    answer(driver, request, prose, "failed")
    assert "DC-99417" in str(driver.send(user("What was the door code?")).request)
    driver.send(**change)
    later = [driver.send(user("What was the door code?")), *driver.play(chat(30)[2:])]
    for text in [str(reply.request) for reply in later] + [str(driver.summary_requests[1:])]:
        assert "DC-99417" not in text and "heron" not in text


def test_editing_the_system_prompt_keeps_the_summary():
    driver, request = with_pending_request()
    answer(driver, request, "PROSE")
    driver.send(user("Next"))
    assert "PROSE" in str(driver.send(system("New rules."), op="edit", message_id="t0", emit=True).request)
