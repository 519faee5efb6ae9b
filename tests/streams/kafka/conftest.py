import pytest

from ctxstream.streams.kafka.producer import open_writer
from ctxstream.streams.kafka.topics import ensure_topics


@pytest.fixture
async def writer(service):
    await ensure_topics(service, only=[service.names.turns])
    async with open_writer(service, service.names.turns) as writer:
        yield writer
