import pytest

from ctxstream.processors.testing import user
from tests.support.histories import chat
from tests.support.sessions import Driver


def read(driver, **options):
    return driver.send(op="read", **options).history


def ids(page):
    return [message["id"] for message in page.messages]


def test_messages_come_back_as_they_were_sent_or_edited_and_can_be_sent_again():
    driver = Driver(redact=True, max_context_tokens=300)
    first = user("password=hunter22") | {"mine": {"number": 2**70}}
    driver.send(first, id="a", settings={"max_turns": 1})
    driver.send(user("Wrong") | {"pinned": True}, id="b")
    driver.send(user("Unwanted"), id="c")
    driver.send(user("Right"), op="edit", message_id="b")
    driver.send(op="delete", message_id="c")

    page = read(driver)

    assert page.messages == [first | {"id": "a"}, user("Right") | {"id": "b", "pinned": True}]
    assert (page.state, page.settings, page.more, page.trimmed) == ("active", {"max_turns": 1}, False, False)
    copy = Driver()
    copy.send(op="replace", messages=page.messages)
    assert read(copy).messages == page.messages


def test_reading_stores_nothing_and_keeps_no_session_alive():
    driver = Driver(window={"idle_seconds": 5})
    assert (read(driver).state, driver.rows) == ("unknown", {})
    driver.send(user("Hello"), id="last")
    rows, written_at = dict(driver.rows), driver.now

    pages = [read(driver) for _ in range(6)]

    assert [page.state for page in pages] == ["active"] * 5 + ["expired"]
    assert (pages[4].active_at, pages[5].messages, driver.rows) == (written_at, [], rows)
    driver.send(op="forget")
    assert read(driver).state == "forgotten"


def test_a_retry_after_a_read_is_still_the_latest_turn():
    driver = Driver()
    first = driver.send(user("Hello"), id="a")
    read(driver)
    assert driver.send(user("Hello"), id="a").request == first.request


def test_pages_go_back_from_the_newest():
    driver = Driver()
    driver.send(op="replace", messages=[user(name) | {"id": name} for name in "abcde"])

    pages = [read(driver, limit=2), read(driver, limit=2, before="d"), read(driver, limit=2, before="b")]

    assert [(ids(page), page.more) for page in pages] == [(["d", "e"], True), (["b", "c"], True), (["a"], False)]
    assert (ids(page := read(driver, before="a")), page.more) == ([], False)
    assert driver.send(op="read", before="z").error.code == "history_gap"


def test_a_page_stays_under_a_megabyte_unless_one_message_is_larger():
    driver = Driver()
    sizes = {"a": 2_000_000, "b": 200_000, "c": 200_000, "d": 200_000}
    driver.send(messages=[user("x" * size) | {"id": name} for name, size in sizes.items()], emit=False)
    assert [ids(read(driver, before=before)) for before in (None, "c", "b")] == [["c", "d"], ["b"], ["a"]]


def test_it_says_when_the_window_has_dropped_messages():
    driver = Driver(window={"max_messages": 8})
    driver.play(chat(10))
    page = read(driver)
    assert page.trimmed and not page.more and page.messages[0]["role"] == "system" and len(page.messages) <= 8


@pytest.mark.parametrize(
    ("turn", "reason"),
    [
        ({"op": "read", "message": user("Hello")}, "message: read takes none"),
        ({"op": "read", "settings": {"model": "x"}}, "settings: read takes none"),
        ({"op": "read", "limit": 0}, "limit"),
        ({"message": user("Hello"), "limit": 1}, "limit: applies to read only"),
    ],
)
def test_fields_that_do_not_suit_are_refused(turn, reason):
    assert reason in Driver().send(**turn).error.message


def test_a_lookup_that_cannot_be_answered_says_why_and_stores_nothing():
    driver = Driver(max_context_tokens=50)
    assert driver.send(op="read", lookup={"query": "x"}).error.code == "history_gap"
    driver.send(user("Hello"), settings={"system_prompt": "word " * 200})
    error = driver.send(op="read", lookup={"query": "x"}).error
    assert error.code == "processor_failed" and "max_context_tokens is 50" in error.message
    assert len(driver.rows) == 1
