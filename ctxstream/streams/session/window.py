"""Keep a session within its caps on messages and bytes. What leaves the window is summarized first."""

from ctxstream.processors.state.history import History
from ctxstream.streams.config import Configuration
from ctxstream.streams.config.service import WindowConfig
from ctxstream.streams.records.refusal import Refusal
from ctxstream.streams.session.answering import agent_state
from ctxstream.streams.session.change import Change

_SHARE_KEPT = 0.75  # Trimming costs a base row, so it takes a quarter at a time.


def overflows(history: History, window: WindowConfig) -> bool:
    """Whether the history is over either cap."""
    return len(history) > window.max_messages or history.size > window.max_bytes


async def trim(change: Change, config: Configuration) -> None:
    """Drop the oldest messages from the change, which makes its row a base row."""
    session = change.session
    boundary = max(_boundary(change.history, config.service.window), change.memory.floor)
    state = agent_state(change, session.resolve(config, change.settings), None)
    engine = config.engines[state.settings.pipeline]
    change.memory, still_needed = await engine.release(state, change.memory, session.cache, boundary)
    change.history = History(one for one in change.history if one.position >= boundary or one.position in still_needed)
    change.first = boundary
    if change.base_from is None:
        rows = [mark for mark in session.rows if mark.offset >= session.floor]
        reaching = [mark.offset for mark in rows if mark.start <= boundary]
        change.base_from = reaching[-1] if reaching else rows[0].offset if rows else change.row.offset


def _boundary(history: History, window: WindowConfig) -> int:
    """The oldest position to keep."""
    permanent = History(message for message in history if message.permanent)
    if overflows(permanent, window):
        raise Refusal("too_large", "pinned and system messages alone exceed the session's window")
    messages = (window.max_messages - len(permanent)) * _SHARE_KEPT
    size = (window.max_bytes - permanent.size) * _SHARE_KEPT
    boundary = None
    for message in reversed(history):
        if not message.permanent:
            messages, size = messages - 1, size - len(message.body)
            if boundary is not None and (messages < 0 or size < 0):
                break
            boundary = message.position
    return boundary or 0
