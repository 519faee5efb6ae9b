"""Nothing is paid for twice, and nothing is kept of a forgotten session."""

import asyncio
import time

import pytest

from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.events import ForgetRequest
from ctxstream.streams.summarizer import Summaries, cache_directory
from ctxstream.streams.summarizer.cache import FILE_NAME
from tests.support.llm_server import Failure, Text
from tests.support.summaries import metric, now_ms, summary_request


def stored_bytes(folder):
    return b"".join(file.read_bytes() for file in folder.iterdir())


def forget(summaries, session="greenhouse"):
    summaries.forget([ForgetRequest(session_id=session, at=now_ms())])


async def test_a_repeat_is_free_at_once_after_a_restart_and_when_overdue(open_summaries, llm):
    summaries, request = await open_summaries(), summary_request()

    events = await asyncio.gather(summaries.answer(request), summaries.answer(request))
    events.append(await (await open_summaries()).answer(request.model_copy(update={"deadline": 0})))

    assert [event.text for event in events] == ["Scripted summary 1."] * 3
    assert metric(summaries.metrics.render(ready=True), "llm_cache_lookups_total", result="hit") == 1


async def test_by_default_it_is_private_and_not_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config = Configuration({"prefix": "shop"})

    async with Summaries(config, cache_directory(config.service)):
        folder = tmp_path / "ctxstream/summarize/shop"
        assert (folder / FILE_NAME).exists() and folder.stat().st_mode & 0o777 == 0o700


async def test_another_session_other_content_or_another_model_is_no_repeat(open_summaries, llm):
    summaries, request = await open_summaries(), summary_request()

    for change in ({}, {"session_id": "orchard"}, {"previous": "Leeks."}, {"max_tokens": 50}):
        await summaries.answer(request.model_copy(update=change))
    for settings in ({"model": "other"}, {"prompt": "Be brief."}):
        await (await open_summaries(**settings)).answer(request)

    assert len(llm.calls) == 6


async def test_a_rejected_reply_is_not_paid_for_again_unless_the_session_asks_again(open_summaries, llm):
    summaries, request = await open_summaries(), summary_request()
    llm.script(Text("Le", finish="length"))
    again = request.model_copy(update={"requested_at": request.requested_at + 1})

    assert [(await summaries.answer(each)).reason for each in (request, request, again)] == ["cut_off", "cut_off", None]
    assert len(llm.calls) == 2


async def test_an_outage_is_not_cached(open_summaries, llm):
    summaries, request = await open_summaries(max_attempts=1), summary_request()
    llm.script(Failure(503))

    assert [(await summaries.answer(request)).reason for _ in range(2)] == ["unavailable", None]


async def test_an_expired_summary_is_not_used_and_leaves_the_disk(open_summaries, llm, tmp_path, monkeypatch):
    summaries, request = await open_summaries(cache_seconds=100), summary_request()
    await summaries.answer(request)
    later = time.time() + 101
    monkeypatch.setattr(time, "time", lambda: later)

    assert (await summaries.answer(request.model_copy(update={"deadline": 0}))).reason == "overdue"
    summaries.cache.drop_expired()
    assert b"Scripted summary" not in stored_bytes(tmp_path)


async def test_the_cache_is_bounded_and_drops_the_oldest(open_summaries, llm):
    summaries, requests = await open_summaries(cache_bytes=2000), [summary_request() for _ in range(30)]
    for request in requests:
        await summaries.answer(request)

    assert 1000 < metric(summaries.metrics.render(ready=True), "llm_cache_bytes") <= 2000
    assert (await summaries.answer(requests[-1])).text == "Scripted summary 30."
    assert (await summaries.answer(requests[0])).text == "Scripted summary 31."


async def test_forget_leaves_no_trace_of_the_session_on_disk_and_spares_the_others(open_summaries, llm, tmp_path):
    summaries, other = await open_summaries(), summary_request(session="orchard")
    llm.script(Text("The key is under the fern. " * 300), Text("Pears are ripe."))
    await summaries.answer(summary_request(max_tokens=5000))
    await summaries.answer(other)
    assert b"under the fern" in stored_bytes(tmp_path)

    forget(summaries)

    assert b"under the fern" not in stored_bytes(tmp_path)
    assert b"greenhouse" not in stored_bytes(tmp_path)
    assert (await summaries.answer(other)).text == "Pears are ripe."


async def test_forget_ends_a_call_under_way(open_summaries, llm):
    summaries = await open_summaries()
    llm.hold()
    pending = asyncio.create_task(summaries.answer(summary_request()))
    await asyncio.to_thread(llm.wait_for_calls, 1)

    forget(summaries)

    assert ((await pending).text, (await pending).reason) == (None, "forgotten")
    assert summaries.cache.size == 0


async def test_after_forget_an_older_request_is_refused_even_after_a_restart_but_a_newer_one_is_not(open_summaries):
    older = summary_request()
    forget(await open_summaries())
    restarted = await open_summaries()

    assert (await restarted.answer(older)).reason == "forgotten"
    assert (await restarted.answer(summary_request(requested_at=now_ms() + 1))).text == "Scripted summary 1."


async def test_a_damaged_cache_is_replaced_by_one_that_only_its_owner_can_read(open_summaries, tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"not a database" * 1000)

    assert (await (await open_summaries()).answer(summary_request())).text
    assert (tmp_path / FILE_NAME).stat().st_mode & 0o077 == 0


def test_an_unusable_directory_is_one_line(tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(CtxstreamError, match=r"cannot keep the summary cache in .*: Not a directory"):
        Summaries(Configuration(), tmp_path / "file" / "data")
