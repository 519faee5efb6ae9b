"""A restore against a real changelog, with some of the broker's answers changed on their way."""

from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
from aiokafka.protocol.fetch import FetchRequest

from ctxstream.streams.kafka.client import Client, with_failover
from ctxstream.streams.kafka.connection import client_options
from ctxstream.streams.kafka.fetcher import Fetcher
from ctxstream.streams.kafka.topics import ensure_topics
from ctxstream.streams.storage.rows import Checkpoint, row_key
from ctxstream.streams.worker import restore
from tests.support.topics import produce

pytestmark = pytest.mark.kafka
ROW = row_key("s", 0), b"a row"


class Disk:
    def __init__(self):
        self.checkpoints, self.rows = {0: Checkpoint()}, []

    def open(self, partition):
        return self.checkpoints[partition]

    def write(self, partition, changes, checkpoint):
        self.rows += changes
        self.checkpoints[partition] = checkpoint


@pytest.fixture
async def services(service):
    names = service.names
    await ensure_topics(service, only=[names.history])
    await produce(service, names.history, [{"key": ROW[0], "value": ROW[1], "partition": 0}])
    client = with_failover(Client(**client_options(service)))
    await client.bootstrap()
    await client.set_topics([names.history])
    topology = SimpleNamespace(names=names)
    yield SimpleNamespace(client=client, topology=topology, store=Disk(), cache=Mock(), metrics=MagicMock())
    await client.close()


def spoil_fetches(client, count, code=0, stable=1):
    """The next `count` fetches come back with no records."""
    send, remaining = client.send, iter(range(count))

    async def send_and_spoil(node, request, **options):
        response = await send(node, request, **options)
        if isinstance(request, FetchRequest) and next(remaining, None) is not None:
            [(_, shares)] = response.topics
            shares[:] = [(number, code, end, stable, *rest[:-1], b"") for number, _, end, _, *rest in shares]
        return response

    client.send = send_and_spoil


async def test_a_few_empty_fetches_skip_nothing(services):
    spoil_fetches(services.client, 3)
    await restore.restore(services, 0, at_least=0, report=Mock())
    assert services.store.rows == [ROW]


async def test_rows_beyond_the_last_stable_offset_are_waited_for_however_long(services, monkeypatch):
    monkeypatch.setattr(restore, "_PATIENCE_SECONDS", 0)
    spoil_fetches(services.client, 3, stable=0)
    await restore.restore(services, 0, at_least=0, report=Mock())
    assert services.store.rows == [ROW]


async def test_a_stable_tail_that_stays_empty_is_skipped_and_logged(services, monkeypatch, caplog):
    monkeypatch.setattr(restore, "_PATIENCE_SECONDS", 0.3)
    spoil_fetches(services.client, 1000)
    await restore.restore(services, 0, at_least=1, report=Mock())
    assert (services.store.rows, services.store.checkpoints[0].position) == ([], 1)
    assert "compacted away" in caplog.text


async def test_a_fetch_error_is_logged_once_and_reported_while_it_lasts(services, monkeypatch, caplog):
    fetcher = Fetcher(services.client, services.topology.names.history)
    spoil_fetches(services.client, 2, code=2)
    for _ in range(2):
        assert await fetcher.fetch(fetcher.leader(0), {0: 0}, wait_ms=0) == []
    assert [record.code for record in caplog.records if record.message == "a fetch failed"] == [2]
    assert fetcher.failures.lasting() is None

    monkeypatch.setattr("ctxstream.streams.kafka.fetcher._LASTING_SECONDS", 0)
    assert "error 2 (CORRUPT_MESSAGE)" in fetcher.failures.lasting()
    assert len(await fetcher.fetch(fetcher.leader(0), {0: 0}, wait_ms=0)) == 1
    assert fetcher.failures.lasting() is None
