"""Write and read topics directly, as a backend in any language would."""

import asyncio
import json

from ctxstream.streams.kafka.connection import new_producer
from ctxstream.streams.kafka.reader import open_reader, read_topic
from tests.support.waiting import TIMEOUT


async def produce(service, topic, records):
    """Each record is `(key, value)` in bytes, or a dict of the producer's `send` arguments. Returns their positions."""
    async with new_producer(service) as producer:
        sends = [record if isinstance(record, dict) else {"key": record[0], "value": record[1]} for record in records]
        return await asyncio.gather(*[await producer.send(topic, **send) for send in sends])


async def send_turns(service, turns):
    """Turns as dicts, each keyed by its `session_id`."""
    records = [(turn["session_id"].encode(), json.dumps(turn).encode()) for turn in turns]
    return await produce(service, service.names.turns, records)


async def read_all(service, topic):
    """Every `Record` that the topic holds now."""
    return [record async for record in read_topic(service, topic)]


async def read_until(service, topic, enough, timeout=TIMEOUT):
    """Records from the beginning, until there are `enough`: a count, or a function of the list so far."""
    satisfied = enough if callable(enough) else lambda records: len(records) >= enough
    records = []
    async with open_reader(service, topic) as reader:
        deadline = asyncio.get_running_loop().time() + timeout
        while not satisfied(records):
            assert asyncio.get_running_loop().time() < deadline, f"only {len(records)} on {topic} after {timeout} s"
            records += await reader.poll()
    return records


async def read_replies(service, count, timeout=TIMEOUT):
    """Replies as dicts, copies included, once `count` different turns have been answered."""
    answered = set()
    replies = []

    def enough(records):
        for record in records[len(replies) :]:
            replies.append(json.loads(record.value))
            answered.add((replies[-1]["session_id"], replies[-1]["turn_id"]))
        return len(answered) >= count

    await read_until(service, service.names.contexts, enough, timeout)
    return replies
