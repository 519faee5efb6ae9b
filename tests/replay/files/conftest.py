import io
import json
from contextlib import redirect_stderr
from typing import NamedTuple

import pytest

from ctxstream.replay.files import read_turns
from tests.replay.conftest import ctxstream  # noqa: F401
from tests.replay.files.recordings import as_lines

WARNING = "ctxstream: "


class Read(NamedTuple):
    sessions: dict[str, list[dict]]
    """Each session's turns."""
    account: str
    warnings: list[str]

    @property
    def turns(self):
        (only,) = self.sessions.values()
        return only

    @property
    def messages(self):
        return [turn["message"] for turn in self.turns]

    @property
    def contents(self):
        """Of each session."""
        return [[turn["message"]["content"] for turn in turns] for turns in self.sessions.values()]


@pytest.fixture
def read(tmp_path):
    """Reads entries, or the paths that are given."""

    def read(*entries, paths=None, format=None):
        (tmp_path / "log.jsonl").write_text(as_lines(entries))
        sessions = {}
        with redirect_stderr(io.StringIO()) as told:
            for turn in read_turns(paths or tmp_path / "log.jsonl", format=format):
                sessions.setdefault(turn.key.decode(), []).append(json.loads(turn.value))
        lines = told.getvalue().splitlines()
        warnings = [line.removeprefix(WARNING) for line in lines if line.startswith(WARNING)]
        account = "\n".join(line for line in lines if not line.startswith(WARNING))
        return Read(sessions, account.partition(": ")[2], warnings)

    return read
