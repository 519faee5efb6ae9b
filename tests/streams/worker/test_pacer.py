import asyncio
import threading
from unittest.mock import AsyncMock, Mock

import pytest

from ctxstream.processors import ContextEngine, MessageTransform, default_engine
from ctxstream.processors.pausing import pause_hook
from ctxstream.processors.testing import assistant, user
from ctxstream.processors.tokens import count_text
from ctxstream.streams.worker.pacer import Pacer

CHAT = [user("Where is parcel A-17? " * 20), assistant("In Lisbon.")] * 20 + [user("Thanks.")]


async def side_by_side(engine, chats):
    """The results when every place that allows a pause takes one, and the most that were paused at once."""
    pacer, results, most_paused = Pacer(), {}, 0
    pacer.slice_seconds = -1

    async def build(number):
        results[number] = await pacer.paced(engine.aprocess(chats[number], {"max_context_tokens": 600}))

    tasks = asyncio.gather(*(pacer.run(build, number) for number in range(len(chats))))
    while not tasks.done():
        most_paused = max(most_paused, pacer.paused)
        await asyncio.sleep(0.001)
    await tasks
    return [results[number] for number in range(len(chats))], most_paused


async def test_work_that_is_paused_and_interleaved_gives_the_same_requests():
    chats = [CHAT, CHAT[2:], [user("ticket B-9 " * 5000)]]
    results, most_paused = await side_by_side(default_engine(), chats)
    assert most_paused == len(chats)
    expected = [default_engine().process(chat, {"max_context_tokens": 600}).request for chat in chats]
    assert [result.request for result in results] == expected


async def test_the_built_in_processors_can_pause_at_every_place_that_they_offer(monkeypatch):
    def build():
        return default_engine().aprocess(CHAT, {"max_context_tokens": 600})

    async def count_places():
        pause_hook.set(places := Mock())
        assert (await build()).summary
        return places.call_count

    await build()  # The first run also fills caches.
    places = await asyncio.create_task(count_places())
    monkeypatch.setattr("ctxstream.streams.worker.pacer.rest", rest := AsyncMock())
    pacer = Pacer()
    pacer.slice_seconds = -1
    await pacer.run(lambda: pacer.paced(build()))
    assert rest.await_count == places // 2 > 0  # One place starts a slice, and the next ends it.


async def test_a_plugin_is_not_paused_while_it_calls_the_engine():
    class Locking(MessageTransform):
        lock = threading.Lock()

        def transform_message(self, message, scope):
            assert self.lock.acquire(blocking=False)
            count_text("word " * 10_000)
            self.lock.release()
            return message

    assert (await side_by_side(ContextEngine([Locking()]), [CHAT[-3:]] * 2))[1] == 2


async def test_paused_work_can_be_cancelled():
    pacer = Pacer()
    pacer.slice_seconds = -1
    task = asyncio.create_task(pacer.run(lambda: pacer.paced(default_engine().aprocess(CHAT))))
    await asyncio.sleep(0)
    assert pacer.paused == 1
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert pacer.paused == 0
