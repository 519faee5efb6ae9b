"""Keep a session within its window: trim a history that has outgrown it, and end a session that is idle."""

import math

from ctxstream.processors import History, SessionConfig
from ctxstream.processors.state.memory import DIVERGED
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.config.service import DAY_SECONDS, WindowConfig
from ctxstream.streams.records.events import ExpireEvent
from ctxstream.streams.records.wire import Refusal
from ctxstream.streams.session.ops import Change
from ctxstream.streams.session.outputs import Outputs
from ctxstream.streams.session.settings import after_expiry
from ctxstream.streams.session.state import BLANK_MEMORY, Session
from ctxstream.streams.storage.rows import Row

_SHARE_KEPT = 0.75  # Trimming costs a base row, so it takes a quarter at a time.
_SHORT_MESSAGE_TOKENS, _MOST_MESSAGES = 10, 100_000


def seconds_allowed(ended: str | None, resends: bool, service: ServiceConfig) -> float:
    """Return how long a live session may be idle before it expires, or an ended one is kept before it is purged."""
    window, hours = service.window, service.kafka.retention_hours
    if not ended:
        return window.idle_seconds
    if ended == "expired":
        return window.ended_seconds if resends else window.expired_seconds or math.inf
    # Erased text is hidden by this mark or by the record on `summary-requests`, so one of them must outlast the text.
    text_hours = max(hours.turns, hours.session_log, hours.dead_letters)
    needed = text_hours * 3600 + DAY_SECONDS if text_hours > hours.summary_requests else 0
    return max(window.ended_seconds, needed)


def take_tick(session: Session, offset: int, event: ExpireEvent, config: Configuration) -> tuple[Row | None, Outputs]:
    allowed = seconds_allowed(session.ended, session.resends, config.service)
    if event.newest_offset != session.offset or event.at - session.active_at < allowed * 1000:
        return None, Outputs()
    if session.ended or not session.seq:
        return None, Outputs(obsolete=session.rows_below(offset))
    change = Change(session, offset)
    expire(change, event.at, config)
    return change.finish(), Outputs(ended="expired")


def expire(change: Change, at: int, config: Configuration) -> None:
    """Drop all text. The session keeps its owner, its profile and its masking for a backfill."""
    change.clear_history()
    change.settings, change.memory = after_expiry(change.settings, config), BLANK_MEMORY
    change.row.ended, change.row.active_at = "expired", at


def overflows(history: History, window: WindowConfig) -> bool:
    return len(history) > window.max_messages or history.size > window.max_bytes


async def trim(change: Change, config: Configuration) -> None:
    """Summarize the oldest messages and drop them, in a base row."""
    session, history = change.session, change.history
    settings = session.resolve(config, change.settings).settings
    if not overflows(history, window := _widened(config.service.window, settings)):
        return
    permanent = History(message for message in history if message.permanent)
    if overflows(permanent, window):
        raise Refusal("too_large", "pinned and the opening system messages alone exceed the session's window")
    state = change.agent_state(settings)
    engine = config.engines[settings.pipeline]
    boundary = max(_boundary(history, permanent, window), change.memory.floor)
    if state.history:
        memory, needed = await engine.release(state, change.memory, session.cache, boundary)
    else:  # Every message was aborted, so there is nothing to summarize.
        memory, needed = change.memory._replace(floor=boundary, cut=boundary), frozenset()
    staying = History(one for one in history if one.permanent or (one.position < boundary and one.position in needed))
    if needed and overflows(_from(history, boundary, needed), window):
        # What stays from before the boundary needs room too. If that is most of the window, it is summarized instead.
        fits = 2 * (staying.size - permanent.size) <= window.max_bytes - permanent.size
        boundary = max(_boundary(history, staying if fits else permanent, window), boundary)
        memory, needed = await engine.release(state, change.memory, session.cache, boundary, keeps_more=fits)
    if memory.sent and memory.cut > change.memory.cut:
        memory = memory._replace(sent=DIVERGED)
    change.memory, change.history = memory, _from(history, boundary, needed)
    change.first = max(boundary, change.first)
    if change.base_from is None:
        rows = [mark for mark in session.rows if mark.offset >= session.floor]
        reaching = [mark.offset for mark in rows if mark.start <= boundary]
        change.base_from = reaching[-1] if reaching else rows[0].offset if rows else change.row.offset


def _widened(window: WindowConfig, settings: SessionConfig) -> WindowConfig:
    """If neither a budget nor a cap on messages was set, the window holds as many as the model could take."""
    if settings.has_budget or "max_messages" in window.model_fields_set:
        return window
    fitting = min(settings.max_context_tokens // _SHORT_MESSAGE_TOKENS, _MOST_MESSAGES)
    return window.model_copy(update={"max_messages": max(window.max_messages, fitting)})


def _from(history: History, boundary: int, needed: frozenset[int]) -> History:
    return History(one for one in history if one.position >= boundary or one.position in needed)


def _boundary(history: History, staying: History, window: WindowConfig) -> int:
    """Find the oldest position to keep, beside the messages that stay in any case."""
    messages = (window.max_messages - len(staying)) * _SHARE_KEPT
    size = (window.max_bytes - staying.size) * _SHARE_KEPT
    boundary = None
    for message in reversed(history):
        if not message.permanent:
            messages, size = messages - 1, size - len(message.json)
            if boundary is not None and (messages < 0 or size < 0):
                break
            boundary = message.position
    return boundary or 0
