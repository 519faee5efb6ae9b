"""`python -m tests.soak.verifier EVIDENCE.json`: check a finished run against the pure replay of its session log.

It reads the topics with librdkafka and the disks with RocksDB, and uses none of the runtime's code.
"""

import asyncio
import hashlib
import json
import os
import sys
from collections import Counter, defaultdict
from pathlib import Path

import rocksdict
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition
from msgspec import msgpack
from msgspec.structs import replace

from ctxstream.streams.config import ConfigSources, Configuration
from ctxstream.streams.records.events import ExpireEvent, RejectedEvent, TurnEvent
from ctxstream.streams.records.wire import Record
from ctxstream.streams.session import Session, step
from ctxstream.streams.storage.codec import decode_event
from ctxstream.streams.storage.rows import split_row_key
from tests.soak.driver import NUMBER_HEADER
from tests.soak.plugins import REPLAYING

MUST_HAVE_HAPPENED = (
    "llm summaries",
    "expiries by tick",
    "purges",
    "trims",
    "forgets",
    "live sessions at the end",
    "snapshots on the disks",
)
"""A run that exercised none of one of these proves too little."""
AFTER_REPARTITION = 10**12
"""Added to later offsets, so that each session's keep rising although it has changed partition."""


class Topics:
    """Reads whole topics, and the workers' offsets."""

    def __init__(self, brokers, names):
        options = {"enable.auto.commit": False, "enable.partition.eof": True, "fetch.queue.backoff.ms": 10}
        self._consumer = Consumer({"bootstrap.servers": brokers, "group.id": names.process_group, **options})

    def partitions(self, topic):
        """The topic's partition numbers."""
        return sorted(self._consumer.list_topics(topic, 60).topics[topic].partitions)

    def committed(self, topic):
        """The workers' offsets, by partition."""
        offsets = self._consumer.committed([TopicPartition(topic, number) for number in self.partitions(topic)], 60)
        return {one.partition: one.offset for one in offsets}

    def read(self, topic):
        """Every record, in order within each partition."""
        unfinished = set(self.partitions(topic))
        self._consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in unfinished])
        while unfinished:
            for one in self._consumer.consume(5000, 0.2):
                if not one.error():
                    place = one.partition(), one.offset(), one.timestamp()[1]
                    yield Record(*place, one.key(), one.value(), one.headers() or ())
                elif one.error().code() == KafkaError._PARTITION_EOF:
                    unfinished.discard(one.partition())
        self._consumer.unassign()


class Verifier:
    """Counts what happened in `seen`, and what went wrong in `faults`."""

    def __init__(self, evidence):
        assignments = (f"brokers={evidence['brokers']}", f"prefix={evidence['prefix']}")
        self._config = Configuration.load(ConfigSources(Path(evidence["config"]), assignments, {}))
        self._names = self._config.service.names
        self._topics = Topics(evidence["brokers"], self._names)
        self._sent, self._disks = evidence["sent"], [Path(disk) for disk in evidence["disks"]]
        self._old_ends = dict(enumerate(evidence["ends_before_repartition"]))
        self._sessions = {}
        self._replies = {}
        self._dead_letters = set()
        self._last_number = defaultdict(lambda: -1)
        self.seen, self.faults = Counter(turns=len(self._sent)), Counter()

    async def verify(self):
        """Run all checks."""
        committed = self._topics.committed(self._names.session_log)
        for shift in (0, AFTER_REPARTITION) if self._old_ends else (0,):
            for record in self._topics.read(self._names.session_log):
                is_later = bool(self._old_ends) and record.offset >= self._old_ends.get(record.partition, 0)
                # A last tick may have come after the workers stopped.
                if is_later == bool(shift) and record.offset < committed[record.partition]:
                    await self._replay(record, shift)
        self._fault("turns that never reached their session", set(range(len(self._sent))) - self._replies.keys())
        self._check_replies()
        self._check_dead_letters()
        self._check_state()
        self._fault("things that never happened", [name for name in MUST_HAVE_HAPPENED if not self.seen[name]])

    async def _replay(self, record, shift):
        event = decode_event(record)
        session = self._sessions.setdefault(event.session_id, Session(event.session_id))
        if shift and isinstance(event, ExpireEvent) and event.newest_offset >= 0:
            is_untouched = session.offset < shift  # Then its rows have offsets here that no worker knows.
            event = replace(event, newest_offset=session.offset if is_untouched else event.newest_offset + shift)
        row, outputs = await step(session, record.offset + shift, event, self._config)
        session.apply(row, outputs.obsolete)
        is_turn = isinstance(event, TurnEvent | RejectedEvent)
        self.seen["repeats dropped from the session log"] += is_turn and outputs.reply is None
        self.seen["llm summaries"] += outputs.summary_wait_ms is not None and event.text is not None
        self.seen["expiries by tick"] += outputs.ended == "expired" and not is_turn
        self.seen["plugins' time-outs"] += outputs.failure is not None
        self.seen["forgets"] += outputs.ended == "forgotten"
        self.seen["purges"] += bool(outputs.obsolete) and not session.rows
        self.seen["trims"] += bool(row and row.base and row.base.floor < row.offset)
        if outputs.reply is not None and _is_drivers(event.source):
            self._expect(event, outputs)

    def _expect(self, event, outputs):
        number = _number(event.source)
        misplaced = self._sent[number] != event.session_id or number < self._last_number[event.session_id]
        self._fault("turns applied twice", [number] if number in self._replies else [])
        self._fault("turns out of their session's order", [number] if misplaced else [])
        self._last_number[event.session_id] = number
        self._replies[number] = _digest(event.session_id.encode(), outputs.reply.value)
        if isinstance(event, RejectedEvent) or outputs.dead_letter:
            self._dead_letters.add((event.source.partition, event.source.offset))

    def _check_replies(self):
        copies, wrong, first_copies, disagreeing = Counter(), [], {}, []
        for record in filter(_is_drivers, self._topics.read(self._names.contexts)):
            copies[number := _number(record)] += 1
            if _digest(record.key, record.value) != self._replies.get(number):
                wrong.append(number)
            if first_copies.setdefault(number, hash(record.value)) != hash(record.value):
                disagreeing.append(number)
            self.seen["deltas"] += b',"delta":' in record.value
        self.seen["repeated replies"] = copies.total() - len(copies)
        self._fault("turns with no reply", set(range(len(self._sent))) - copies.keys())
        self._fault("replies that differ from the replay", wrong)
        self._fault("copies of a reply that differ", disagreeing)

    def _check_dead_letters(self):
        letters = (json.loads(record.value) for record in self._topics.read(self._names.dead_letters))
        found = {(letter["partition"], letter["offset"]) for letter in letters}
        self.seen["dead letters"] = len(found)
        self._fault("dead letters missing or unexpected", found ^ self._dead_letters)

    def _check_state(self):
        changelog = defaultdict(list)
        for record in self._topics.read(self._names.history):
            changelog[record.partition].append(record)
        for disk in self._disks:
            for partition, position, rows, snapshots in _read_disk(disk):
                self.seen["snapshots on the disks"] += len(snapshots)
                stale = [
                    prefix
                    for prefix, offsets in snapshots
                    if any(prefix + b"%016d" % one not in rows for one in offsets)
                ]
                self._fault("snapshots that outlived a row", stale)
                prefix = _compacted(record for record in changelog[partition] if record.offset < position)
                self._fault("disks that are no prefix of the changelog", [] if rows == prefix else [disk.name])
        restored = {}
        for _, _, rows, _ in _read_disk(self._disks[-1]):
            for key, value in rows.items():
                session_id, offset = split_row_key(key)
                restored.setdefault(session_id, Session(session_id)).load([(offset, value)])
        states = [{id: _state(one) for id, one in both.items() if one.rows} for both in (restored, self._sessions)]
        differing = [id for id in states[0].keys() | states[1].keys() if states[0].get(id) != states[1].get(id)]
        self._fault("restored sessions that differ from the replay", differing)
        self.seen["live sessions at the end"] = sum(bool(one.history) for one in restored.values())

    def _fault(self, what, cases):
        self.faults[what] += len(cases)
        if cases:
            print(f"{what}, for example: {sorted(cases)[:5]}")


def _state(session):
    """Without the offsets of rows, which a repartition changes."""
    counters = (session.seq, session.active_at, session.ended, session.next_position, len(session.rows))
    content = (tuple(session.history), session.settings, session.snippets, session.memory)
    return counters, content, session.sources, list(session.turns)


def _is_drivers(record):
    """The probes' turns have no number. They check their own replies."""
    return NUMBER_HEADER in dict(record.headers)


def _number(record):
    return int(dict(record.headers)[NUMBER_HEADER])


def _digest(key, value):
    """Equal for a whole reply and a delta with its request's checksum. The follower checks that deltas give that."""
    opening, _, request = value.partition(b',"request":')
    checksum = hashlib.sha256(request[:-1]).hexdigest()
    if not request and b',"delta":' in value:
        opening, checksum = value.partition(b',"delta":')[0], json.loads(value)["delta"]["sha256"]
    return hashlib.sha256(b"\0".join([key, opening, checksum.encode()])).digest()


def _compacted(records):
    return {key: value for key, value in {record.key: record.value for record in records}.items() if value is not None}


def _read_disk(disk):
    """Each partition's number, changelog position, rows in key order, and which rows each snapshot repeats."""
    for path in disk.glob("history-*.db"):
        with rocksdict.Rdict(str(path), rocksdict.Options(raw_mode=True)) as db:
            checkpoint = db.get(b"\xff" * 64)
            rows = {key: value for key, value in db.items() if key[0] != 0xFF}
            saved = {key[65:]: msgpack.decode(value) for key, value in db.items() if key[0] == 0xFF and key[65:]}
        snapshots = [(prefix, [mark[0] for mark in one["marks"]]) for prefix, one in saved.items()]
        position = json.loads(checkpoint)["position"] if checkpoint else 0
        yield int(path.stem.rpartition("-")[2]), position, rows, snapshots


def main():
    os.environ[REPLAYING] = "1"
    verifier = Verifier(json.loads(Path(sys.argv[1]).read_text()))
    asyncio.run(verifier.verify())
    for what, count in (*verifier.seen.items(), *verifier.faults.items()):
        print(f"{count:8} {what}")
    sys.exit(1 if verifier.faults.total() else 0)


if __name__ == "__main__":
    main()
