"""Put a session's history together from the pages that a worker returns, newest first."""

from collections.abc import Awaitable, Callable

from ctxstream.streams.client.errors import HistoryGap
from ctxstream.streams.records.reply import Reply, StoredHistory

Ask = Callable[[int | None, str | None], Awaitable[Reply]]
"""Sends one `read` with this `limit` and `before`."""


async def read_history(ask: Ask, limit: int | None, before: str | None) -> StoredHistory:
    """Turns that arrive meanwhile add nothing to the result. If one removes what was read, reading starts over."""
    found = await _page(ask, limit, before)
    while found.more and len(found.messages) != limit:
        try:
            older = await _page(ask, limit and limit - len(found.messages), found.messages[0]["id"])
        except HistoryGap:
            found = await _page(ask, limit, before)
        else:
            found = found.model_copy(update={"messages": older.messages + found.messages, "more": older.more})
    return found


async def _page(ask: Ask, limit: int | None, before: str | None) -> StoredHistory:
    page = (await ask(limit, before)).history
    assert page is not None
    return page
