"""Ten times as many of anything in one turn is about ten times the work, counted in lines of Python that run."""

import sys

import pytest

from benchmarks.speed.wide import SHAPES, prepared
from ctxstream.processors.compaction import local_summary


def lines_run(shape, size):
    offline, turn = prepared(shape, "recall and masking" if "read_history" in shape else "anthropic", size)
    lines, earlier = 0, sys.gettrace()

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        offline.play(turn)
    finally:
        sys.settrace(earlier)
    return lines


@pytest.mark.parametrize("shape", SHAPES)
def test_work_grows_in_step_with_the_turn(shape):
    lines_run(shape, 10)  # The first run loads modules and fills caches.
    assert lines_run(shape, 400) <= 12 * lines_run(shape, 40)


def test_the_request_is_searched_only_for_values_that_the_summary_has_room_for(monkeypatch):
    searches = []

    class Searched(str):
        def __contains__(self, value):
            searches.append(value)
            return super().__contains__(value)

    missing_from = local_summary.missing_from
    monkeypatch.setattr(local_summary, "missing_from", lambda text, *rest: missing_from(Searched(text), *rest))
    offline, turn = prepared("JSON results", "openai", 1000)
    offline.play(turn)
    assert 0 < len(searches) < 1000  # The results hold 8,000 values.
