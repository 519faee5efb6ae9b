"""Cost control."""

import asyncio

import pytest

from ctxstream.streams.config import Configuration
from tests.support.llm_server import Failure, Text
from tests.support.summaries import metric, summary_request


async def reasons(summaries, count, **fields):
    return [(await summaries.answer(summary_request(**fields))).reason for _ in range(count)]


@pytest.mark.parametrize(("share", "at_once"), [(1, 6), (0.5, 3), (0.01, 1)])
async def test_many_calls_run_at_once_up_to_this_workers_share(open_summaries, llm, share, at_once):
    summaries = await open_summaries(concurrency=6)
    summaries.set_share(share, {})
    llm.hold()

    events = asyncio.gather(*(summaries.answer(summary_request()) for _ in range(12)))
    await asyncio.to_thread(llm.wait_for_calls, at_once)
    assert metric(summaries.metrics.render(ready=True), "llm_running_requests") == at_once
    llm.release()

    assert all(event.text for event in await events)
    assert llm.most_at_once == at_once


async def test_a_request_that_falls_due_in_the_queue_is_skipped(open_summaries, llm):
    summaries = await open_summaries(concurrency=1)
    llm.hold()
    first = asyncio.create_task(summaries.answer(summary_request()))
    await asyncio.to_thread(llm.wait_for_calls, 1)

    assert await reasons(summaries, 1, seconds=0.125) == ["overdue"]

    llm.release()
    assert (await first).text
    assert len(llm.calls) == 1


async def test_the_daily_limit_stops_calls_until_the_next_day(open_summaries, llm, monkeypatch):
    monkeypatch.setattr("ctxstream.streams.summarizer.limits.today", lambda: 1)
    summaries = await open_summaries(tokens_per_day=2000)
    llm.default = Text("Leeks.", usage=(900, 50))

    assert await reasons(summaries, 3) == [None, None, "daily_limit"]
    assert metric(summaries.metrics.render(ready=True), "llm_daily_budget_use_ratio") == 0.95

    monkeypatch.setattr("ctxstream.streams.summarizer.limits.today", lambda: 2)
    assert await reasons(summaries, 1) == [None]


async def test_calls_under_way_count_against_the_daily_limit(open_summaries, llm):
    summaries = await open_summaries(tokens_per_day=3000)

    events = await asyncio.gather(*(summaries.answer(summary_request(max_tokens=1000)) for _ in range(5)))

    assert [event.reason for event in events] == [None] * 2 + ["daily_limit"] * 3


async def test_failed_calls_spend_nothing(open_summaries, llm):
    summaries = await open_summaries(tokens_per_day=2000)
    llm.default = Failure(503)

    assert await reasons(summaries, 1) == ["unavailable"]
    assert summaries.spent_today() == {"default": 0}


async def test_a_reload_changes_the_limit_but_not_what_was_spent(open_summaries, llm):
    summaries = await open_summaries(tokens_per_day=10_000)
    llm.default = Text("Leeks.", usage=(900, 50))
    await reasons(summaries, 1)

    summaries.configure(Configuration({"summarizer": llm.settings(tokens_per_day=1000)}))

    assert await reasons(summaries, 1) == ["daily_limit"]


async def test_half_the_partitions_come_with_half_of_what_is_left(open_summaries, llm):
    summaries = await open_summaries(tokens_per_day=10_000)
    summaries.set_share(0.5, {"default": 6000})
    llm.default = Text("Leeks.", usage=(900, 50))

    assert await reasons(summaries, 3) == [None, None, "daily_limit"]


async def test_a_full_minute_makes_the_next_call_wait(open_summaries, llm, monkeypatch):
    monkeypatch.setattr("ctxstream.streams.summarizer.limits._MINUTE", 0.5)
    summaries = await open_summaries(tokens_per_minute=1000)
    llm.default = Text("Leeks.", usage=(900, 50))
    started = asyncio.get_running_loop().time()

    assert await reasons(summaries, 2) == [None, None]
    assert llm.calls[1].at - started >= 0.5


async def test_a_call_that_the_minute_has_no_room_for_in_time_is_not_made(open_summaries, llm):
    summaries = await open_summaries(tokens_per_minute=1000)
    llm.default = Text("Leeks.", usage=(900, 50))

    assert await reasons(summaries, 1, max_tokens=5000) == ["rate_limited"]
    assert await reasons(summaries, 1) + await reasons(summaries, 1, seconds=1) == [None, "rate_limited"]
    assert len(llm.calls) == 1
