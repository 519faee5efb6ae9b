import json

import pytest

from ctxstream.streams.config import Configuration
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import Record
from ctxstream.streams.session import Session
from ctxstream.streams.worker.poison.sandbox import Sandbox
from tests.streams.worker.backend import texts, user


@pytest.mark.slow
async def test_a_long_turn_that_makes_progress_is_not_taken_for_stuck(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    crawl = {"use": "tests.streams.worker.plugins:Crawl", "options": {"path": str(tmp_path / "gate")}, "timeout": 300}
    config = Configuration({"pipelines": {"default": {"processors": [crawl]}}})
    turn = {"op": "replace", "messages": [user("wait")] * 400}  # The plugin takes 10 ms for each.
    event = ingest(Record(0, 0, 1_800_000_000_000, b"s", json.dumps(turn).encode())).event
    sandbox = Sandbox(width=1, patience=2, folder=tmp_path)
    try:
        _, outputs = await sandbox.step(Session("s"), 0, event, config)
    finally:
        await sandbox.close()
    assert texts(json.loads(outputs.reply.value)) == ["wait"] * 400
