"""A client's links: one for each event loop that uses it, since a connection cannot move between loops."""

import asyncio
import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress

from ctxstream.streams.client.errors import ClientClosed
from ctxstream.streams.client.link import Link

OpenLink = Callable[[], AbstractAsyncContextManager[Link]]


class Connections:
    """Callers share one attempt to connect, and each may stop waiting for it without disturbing the others."""

    def __init__(self, open_link: OpenLink) -> None:
        self._open_link = open_link
        # A forked child keeps its parent's entries and never touches them: their sockets are the parent's.
        self._holders: dict[tuple[int, asyncio.AbstractEventLoop], _Holder] = {}
        self._closed = False

    async def link(self) -> Link:
        """The running loop's link. If the last attempt failed, this makes a new one."""
        if self._closed:
            raise ClientClosed("the client is closed")
        key = os.getpid(), asyncio.get_running_loop()
        holder = self._holders.get(key)
        if holder is None or holder.task.done():
            self._drop_closed_loops()
            holder = self._holders[key] = _Holder(self._open_link)
        return holder.link.result() if holder.link.done() else await asyncio.shield(holder.link)

    async def disconnect(self) -> None:
        """Close the running loop's link, or give up its attempt to connect. A later call connects again."""
        if holder := self._holders.get((os.getpid(), asyncio.get_running_loop())):
            holder.stop()
            await asyncio.wait([holder.task])

    async def close(self) -> None:
        """Wait for the running loop's link to close, and tell those of other threads' loops to."""
        self._closed = True
        for (pid, loop), holder in self._holders.copy().items():
            if pid == os.getpid():
                with suppress(RuntimeError):  # That loop has closed.
                    loop.call_soon_threadsafe(holder.stop)
        await self.disconnect()

    def _drop_closed_loops(self) -> None:
        for pid, loop in self._holders.copy():
            if pid == os.getpid() and loop.is_closed():
                self._holders.pop((pid, loop), None)


class _Holder:
    """Keeps a link open in a task. `asyncio.run` cancels that as it ends, which closes the link in good order."""

    def __init__(self, open_link: OpenLink) -> None:
        self.link: asyncio.Future[Link] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._hold(open_link))
        self.task.add_done_callback(self._fail_callers)

    def stop(self) -> None:
        if not self.task.cancelling():  # A second cancellation would interrupt the closing.
            self.task.cancel()

    async def _hold(self, open_link: OpenLink) -> None:
        async with open_link() as link:
            self.link.set_result(link)
            await asyncio.Event().wait()

    def _fail_callers(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if not self.link.done():
            self.link.set_exception(error or ClientClosed("the client was closed before it had connected"))
            self.link.exception()  # Every caller may have timed out; asyncio need not log this one.
