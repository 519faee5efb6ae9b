"""Which processors are responsible for a request."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

import orjson

from ctxstream.processors.errors import CtxstreamError
from ctxstream.processors.history import History
from ctxstream.processors.messages import SYSTEM_ROLES
from ctxstream.streams.config import Configuration
from ctxstream.streams.session import Session, explain

_LEFT_OUT = ("summarized", "dropped")
_ALWAYS_SENT = ("head", *SYSTEM_ROLES)


class Attribution:
    """For one session under one configuration."""

    def __init__(self) -> None:
        self.left_out_by: list[str] = []
        """The processors that have kept messages out of its requests."""
        self._explained_cut = 0

    async def authors(
        self, session: Session, config: Configuration, overrides: Mapping[str, Any] | None
    ) -> Sequence[Sequence[str]]:
        """For each message of the request just built, the processors that made or changed it."""
        view = self._without_old_messages(session)
        if overrides:
            view.settings = orjson.dumps({**orjson.loads(session.settings), **overrides})
        self._explained_cut = session.memory.cut
        with suppress(CtxstreamError):  # A plugin that fails on a second run costs the report only these names.
            explanation = await explain(view, config)
            left_out = (message for message in explanation.messages if message.fate in _LEFT_OUT)
            self.left_out_by = sorted({*self.left_out_by, *(name for one in left_out for name in one.processors[-1:])})
            return explanation.authors
        return ()

    def _without_old_messages(self, session: Session) -> Session:
        """Explaining renders every message afresh, so those already seen to be summarized are left out."""
        memory, view = session.memory, copy(session)
        first = min(self._explained_cut, memory.cut)
        needed = {memory.held, *(position for position, _ in memory.recalled)}
        view.history = History(
            message
            for message in session.history
            if message.position >= first or message.position in needed or message.pinned or message.kind in _ALWAYS_SENT
        )
        return view
