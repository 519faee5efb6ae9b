import pytest

from ctxstream.streams.kafka.names import Names
from ctxstream.streams.kafka.producer import open_writer
from ctxstream.streams.kafka.topics import ensure_topics


@pytest.fixture
async def writer(service):
    await ensure_topics(service, only=[Names.of(service).turns])
    async with open_writer(service, Names.of(service).turns) as writer:
        yield writer
