"""A backend made of confluent-kafka alone, and ways to look at what a worker did."""

import asyncio
import itertools
import json
import re

from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from ctxstream.streams.kafka.topics import ensure_topics
from ctxstream.streams.storage.rows import split_row_key
from tests.support.topics import read_all
from tests.support.waiting import TIMEOUT, wait_until

QUICK_FAILOVER = ("--set", "worker.session_timeout_seconds=3")
IN_ORDER = {"enable.idempotence": True}


def user(text, **more):
    return {"role": "user", "content": text, **more}


def texts(reply):
    return [message["content"] for message in reply["request"]["messages"]]


def error_code(reply):
    return (reply.get("error") or {}).get("code")


def metric(worker, name):
    """The sum over its labels."""
    lines = re.findall(rf"^ctxstream_{name}(?:{{.*}})? (.+)$", worker.get("/metrics").text, re.MULTILINE)
    assert lines, f"no metric {name}"
    return sum(map(float, lines))


def last_words(worker):
    """Wait for the worker to refuse to go on, and return the line that says why."""
    assert worker.wait(TIMEOUT) == 2, worker.output()
    assert "Traceback" not in worker.output()
    return worker.output().splitlines()[-1]


class Backend:
    def __init__(self, service):
        self.service, self.names = service, service.names
        self.partitions = asyncio.run(ensure_topics(service)).partitions
        self.client = {"bootstrap.servers": service.brokers, "log_level": 0, "reconnect.backoff.max.ms": 200}
        self.admin = AdminClient(self.client)
        self._producer = Producer(self.client | {"message.max.bytes": 2**25, "linger.ms": 1, **IN_ORDER})
        self._consumer = self.consumer("backend")
        contexts = self.names.contexts
        self._consumer.assign([TopicPartition(contexts, number, 0) for number in range(self.partitions[contexts])])
        self._numbers = itertools.count()
        self.replies = []
        """Every record read from `contexts` so far, parsed, with its `partition` and `headers` added."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._consumer.close()

    def consumer(self, group, **options):
        timings = {"fetch.wait.max.ms": 50, "fetch.queue.backoff.ms": 10}
        return Consumer(self.client | timings | {"group.id": group, "enable.auto.commit": False, **options})

    def write(self, topic, key, value, **options):
        self._producer.produce(topic, value, key, **options)
        assert self._producer.flush(TIMEOUT) == 0

    def send(self, session, message=None, *, headers=None, **turn):
        """Returns the turn's id. Text stands for a user message."""
        if message is not None:
            turn["message"] = user(message) if isinstance(message, str) else message
        turn.setdefault("id", f"t{next(self._numbers)}")
        self.write(self.names.turns, session, json.dumps(turn), headers=headers)
        return turn["id"]

    def send_backlog(self, sessions, turns):
        """Turn `n` of each session says `n`."""
        for number, session in itertools.product(turns, range(sessions)):
            turn = {"id": str(number), "message": user(str(number))}
            self._producer.produce(self.names.turns, json.dumps(turn), f"s{session}")
        assert self._producer.flush(TIMEOUT) == 0

    def ask(self, session, message=None, **turn):
        since = len(self.replies)
        return self.reply_to(session, self.send(session, message, **turn), since)

    def reply_to(self, session, turn_id=None, since=0):
        def matching():
            candidates = (reply for reply in self.poll()[since:] if reply["session_id"] == session)
            return next((reply for reply in candidates if turn_id in (None, reply["turn_id"])), None)

        return wait_until(matching, f"a reply to {session} {turn_id}")

    def await_answers(self, count):
        """Until this many different turns have been answered."""
        wait_until(lambda: len({(r["session_id"], r["turn_id"]) for r in self.poll()}) >= count, f"{count} replies")

    def poll(self):
        while records := self._consumer.consume(1000, 0.02):
            for record in records:
                if not record.error():
                    where = {"partition": record.partition(), "headers": record.headers() or []}
                    self.replies.append(json.loads(record.value()) | where)
        return self.replies

    def read(self, topic):
        return asyncio.run(read_all(self.service, topic))

    def dead_letters(self, session=None):
        letters = [json.loads(record.value) for record in self.read(self.names.dead_letters)]
        return [letter for letter in letters if session in (None, letter["session_id"])]

    def stored_rows(self, session):
        """What compaction will leave of the session on the changelog."""
        rows = {record.key: record.value for record in self.read(self.names.history)}
        return [value for key, value in sorted(rows.items()) if value and split_row_key(key)[0] == session]

    def lag(self, topic):
        """By the group's committed offsets."""
        consumer = self.consumer(self.names.process_group)
        partitions = consumer.committed([TopicPartition(topic, n) for n in range(self.partitions[topic])], TIMEOUT)
        lag = sum(consumer.get_watermark_offsets(tp, TIMEOUT)[1] - max(tp.offset, 0) for tp in partitions)
        consumer.close()
        return lag

    def await_committed(self):
        wait_until(lambda: self.lag(self.names.turns) == self.lag(self.names.session_log) == 0, "commits")

    def configure(self, topic, name, value):
        change = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
        [altered] = self.admin.incremental_alter_configs(
            [ConfigResource("topic", topic, incremental_configs=[change])]
        ).values()
        altered.result()

        def in_force():
            [described] = self.admin.describe_configs([ConfigResource("topic", topic)]).values()
            return described.result()[name].value == str(value)

        wait_until(in_force, f"{name} to change")

    def recreate(self, *topics):
        for deleted in self.admin.delete_topics(list(topics)).values():
            deleted.result()
        wait_until(lambda: not self.admin.list_topics(timeout=TIMEOUT).topics.keys() & set(topics), "the deletion")
        asyncio.run(ensure_topics(self.service))


def assert_counted_once(replies, sessions, turns):
    """For `send_backlog`: each turn was answered, and every copy holds exactly the turns up to it."""
    assert {(reply["session_id"], reply["turn_id"]) for reply in replies} == {
        (f"s{session}", str(number)) for session in range(sessions) for number in range(turns)
    }
    for reply in replies:
        count = int(reply["turn_id"]) + 1
        assert (reply["seq"], texts(reply)) == (count, [str(number) for number in range(count)])
