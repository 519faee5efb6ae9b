"""A session's weight is what `worker.cache_bytes` counts, so it must be near the memory that the session takes."""

import gc
import tracemalloc

import pytest

from ctxstream.processors.testing import assistant, user
from ctxstream.streams.session import Session
from tests.support.sessions import Driver

TEXTS = {
    "short": "Is the kiln free?",
    "a paragraph": "glaze " * 150,
    "long": "glaze " * 1500,
    "long, with one dash": "glaze " * 1500 + "—",
    "long, with one emoji": "glaze " * 1500 + "🏺",
    "long, in Chinese": "窑温正在上升。" * 400,
}


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_a_session_weighs_about_what_dropping_it_frees(text):
    driver = Driver(max_context_tokens=200_000)
    tracemalloc.start()
    for number in range(31):
        driver.send((user, assistant)[number % 2](f"{number} {text}"))
    driver.outputs = driver.event = None
    gc.collect()
    weight, (with_session, _) = driver.session.weight, tracemalloc.get_traced_memory()
    driver.session = Session("other")
    gc.collect()
    freed = with_session - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert freed == pytest.approx(weight, rel=0.25)
