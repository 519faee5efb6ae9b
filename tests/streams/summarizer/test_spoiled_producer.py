import asyncio

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition

from ctxstream.streams.config import Configuration
from ctxstream.streams.kafka.producer import open_writer
from ctxstream.streams.kafka.topics import ensure_topics
from ctxstream.streams.records.events import SummaryRequest
from ctxstream.streams.storage.codec import decode_event
from ctxstream.streams.summarizer.worker import run_worker
from tests.support.topics import read_until

pytestmark = pytest.mark.kafka


async def test_the_worker_outlives_a_hole_in_its_producers_sequence(service, tmp_path, monkeypatch):
    """A batch that expires during an outage leaves such a hole."""
    names, send, holes = service.names, AIOKafkaProducer.send, []

    async def send_and_leave_one_hole(producer, topic, *arguments, **options):
        sent = await send(producer, topic, *arguments, **options)
        if topic == names.session_log and not holes:
            holes.append(TopicPartition(topic, (await sent).partition))
            producer._txn_manager.increment_sequence_number(holes[0], 5)
        return sent

    monkeypatch.setattr(AIOKafkaProducer, "send", send_and_leave_one_hole)
    await ensure_topics(service)
    config = Configuration({"brokers": service.brokers, "prefix": service.prefix, "data_dir": tmp_path})
    worker = asyncio.create_task(run_worker(config))
    try:
        async with open_writer(service, names.summary_requests) as requests:
            for wanted in ("first", "second"):
                line = {"role": "user", "text": "Hi"}
                request = SummaryRequest(
                    session_id="s", id=wanted, transcript=[line], max_tokens=9, requested_at=0, deadline=0
                )
                await (await requests.write(b"s", request.encode()))
                await read_until(
                    service,
                    names.session_log,
                    lambda records, wanted=wanted: wanted in [decode_event(one).request_id for one in records],
                )
        assert holes and not worker.done()
    finally:
        worker.cancel()
        await asyncio.gather(worker, return_exceptions=True)
