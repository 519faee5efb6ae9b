"""Token counts are stored with a session, and only ever save work."""

import pytest

from ctxstream.processors import SessionConfig
from ctxstream.processors.testing import system, user
from ctxstream.processors.tokens.costs import Costs
from ctxstream.streams.config import Configuration
from tests.support.counting import tokens_of_request, tokens_of_text
from tests.support.histories import chat, tool_loop
from tests.support.sessions import Driver

HISTORY = [system("Be brief."), *chat(30), *tool_loop(30)]


@pytest.fixture
def tokenized(monkeypatch):
    """Every text that the default model's tokenizer is given from now on."""
    texts, counter = [], Costs(SessionConfig()).counter
    count = counter._count
    monkeypatch.setattr(counter, "_count", lambda text: texts.append(text) or count(text))
    return texts


@pytest.mark.parametrize("budget", [3000, 100_000])
@pytest.mark.parametrize("how", ["append", "replace"])
def test_a_restored_session_tokenizes_only_the_new_message(tokenized, budget, how):
    driver = Driver(max_context_tokens=budget)
    driver.play(HISTORY)
    if how == "replace":
        driver.send(op="replace", messages=HISTORY)
    driver.restart()
    tokenized.clear()
    driver.send(user("What now?"))
    assert [text for text in tokenized if text != "user"] == ["What now?"]


def test_counts_of_another_tokenizer_are_not_used():
    driver, fresh = Driver(), Driver(tokenizer="cl100k_base")
    history = [user("窑温正在上升，请检查通风口。" * 20)]
    before = driver.play(history)[-1].tokens.context
    driver.config = Configuration({"tokenizer": "cl100k_base"})
    driver.restart()
    assert driver.send(emit=True).tokens.context == fresh.play(history)[-1].tokens.context != before


@pytest.mark.parametrize("budget", [8000, 100_000])
def test_most_of_a_message_that_must_be_cut_is_never_tokenized(tokenized, budget):
    text = "".join(f"Line {number} of the kiln's log.\n" for number in range(120_000))
    reply = Driver(max_context_tokens=budget).send(user(text))
    assert sum(map(len, tokenized)) < len(text) / 4
    assert tokens_of_request(reply.request) <= budget
    assert reply.tokens.history == pytest.approx(tokens_of_text(text), rel=0.05)


def test_the_count_of_a_huge_message_allows_for_a_middle_unlike_its_ends():
    prose = "The kiln reached its temperature without any trouble.\n" * 4000
    table = "".join(f"0x{number:04X},{number % 7};\n" for number in range(40_000))
    text = prose + table + prose
    reply = Driver(max_context_tokens=8000).send(user(text))
    assert reply.tokens.history == pytest.approx(tokens_of_text(text), rel=0.05)


def test_a_message_that_was_estimated_is_counted_exactly_once_it_fits():
    driver, text = Driver(), "word " * 60_000 + "x7/" * 20_000
    driver.send(user(text), settings={"max_context_tokens": 8000})
    reply = driver.send(emit=True, settings={"max_context_tokens": 200_000})
    assert reply.request["messages"] == [user(text)] and reply.tokens.context >= tokens_of_text(text)
