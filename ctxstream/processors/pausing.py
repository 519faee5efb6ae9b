"""Places in long work at which whoever runs the engine may let other work go first."""

from collections.abc import Callable
from contextvars import ContextVar

pause_hook: ContextVar[Callable[[], None] | None] = ContextVar("pause_hook", default=None)


def may_pause() -> None:
    """Call it in loops that grow with a history or a text. What sessions share must be consistent here."""
    if (hook := pause_hook.get()) is not None:
        hook()
