import gc
import json
import os
from typing import NamedTuple

import pytest

from ctxstream.cli import main
from tests.replay.traffic import support_chat, write_lines
from tests.support.llm_server import LlmServer


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def ctxstream(capsys, monkeypatch, tmp_path, tmp_path_factory):
    """Runs the command in this process, which saves loading the vocabulary each time."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("CTXSTREAM_")]:
        monkeypatch.delenv(name)
    # Answers are cached by the model's address, so an earlier run's server on the same port would seem to answer.
    monkeypatch.setenv("CTXSTREAM_DATA_DIR", str(tmp_path_factory.mktemp("data")))
    thresholds = gc.get_threshold()

    def run(*arguments):
        return Ran(main([str(argument) for argument in arguments]), *capsys.readouterr())

    yield run
    gc.set_threshold(*thresholds)


@pytest.fixture
def chats(tmp_path):
    return write_lines(tmp_path / "chats.jsonl", [support_chat("ada"), support_chat("bo"), support_chat("cy", 1)])


@pytest.fixture
def model():
    with LlmServer() as server:
        yield server


@pytest.fixture
def probe(ctxstream, model, tmp_path):
    """Replays these conversations with `--probe`, asking `model`. Keywords go into the `[probe]` table."""

    def run(chats, count, *arguments, **settings):
        file, table = write_lines(tmp_path / "probed.jsonl", chats), json.dumps(model.settings(**settings))
        return ctxstream("replay", file, "--probe", count, "--data-dir", "data", "--set", f"probe={table}", *arguments)

    return run
