"""The workers that are compared, each with topics of its own on one real broker."""

import asyncio
import pickle
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
from confluent_kafka import Consumer, Message, Producer, TopicPartition

from benchmarks.speed.measuring import check_replies, require
from benchmarks.speed.offline import Offline
from benchmarks.speed.workloads import Workload
from ctxstream.cli.local.child import Child
from ctxstream.replay.files import FileTurn
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.kafka.layout import MAX_TURN_BATCH_BYTES
from ctxstream.streams.kafka.topics import ensure_topics
from tests.soak.stack import PARTITIONS, Stack, running_stack
from tests.support.waiting import TIMEOUT, wait_until


class Drained(NamedTuple):
    cpu_seconds: list[float]
    """For each worker."""
    seconds: float
    """Until the last reply."""
    requests: int
    reply_bytes: int


class Contender(Stack):
    """The same broker under another prefix, and the workers that serve it."""

    def __init__(self, stack: Stack, name: str, cleanup: ExitStack) -> None:
        self.name, self.folder, self.broker, self.commands = name, stack.folder / name, stack.broker, stack.commands
        self.folder.mkdir()
        self.service = ServiceConfig(brokers=self.broker.address, prefix=name, kafka={"partitions": PARTITIONS})
        self.names = self.service.names
        asyncio.run(ensure_topics(self.service))
        self.workers: list[Child] = []
        self._keeps_state = True
        self._cleanup = cleanup
        self._observer = cleanup.enter_context(closing(self.consumer()))
        options = {"enable.idempotence": True, "linger.ms": 0, "message.max.bytes": MAX_TURN_BATCH_BYTES}
        self.producer = Producer({"bootstrap.servers": self.broker.address, "log_level": 0, **options})

    def start_ctxstream(self, data_dir: Path | None = None) -> "Contender":
        """With default settings, and metrics on."""
        self.workers.append(self.commands.worker("process", "--prefix", self.name, data_dir=data_dir))
        return self

    def start_quix(self) -> "Contender":
        return self._start_peer("quix_app")

    def start_faust(self, workloads: Iterable[Workload]) -> "Contender":
        offline, replies = Offline(Configuration()), defaultdict(list)
        for workload in workloads:
            for turn in workload.turns("0"):
                replies[turn.key.partition(b"/")[2]].append(offline.play(turn).reply.value)
        (self.folder / "replies.pickle").write_bytes(pickle.dumps(replies))
        self._keeps_state = False
        return self._start_peer("faust_app")

    def cpu_seconds(self) -> list[float]:
        """User and system time of all threads."""
        return [sum(psutil.Process(worker.pid).cpu_times()[:2]) for worker in self.workers]

    def send(self, turn: FileTurn) -> None:
        self.producer.produce(self.names.turns, turn.value, turn.key)

    def drain(self, turns: Sequence[FileTurn]) -> Drained:
        """Freeze the workers, write a backlog, and let them go. The CPU includes storing and committing their state."""
        start = self.ends(self.names.contexts)
        self._signal(signal.SIGSTOP)
        for turn in turns:
            self.send(turn)
        require(not self.producer.flush(TIMEOUT), "Kafka did not take the backlog")
        before, started = self.cpu_seconds(), time.perf_counter()
        self._signal(signal.SIGCONT)
        wait_until(lambda: self._replies_since(start) >= len(turns), f"{self.name} to answer every turn", 600)
        seconds = time.perf_counter() - started
        if self._keeps_state:
            self.await_caught_up()
        cpu = [after - earlier for earlier, after in zip(before, self.cpu_seconds(), strict=True)]
        replies = list(self.read(self.names.contexts, start))
        return Drained(cpu, seconds, sum(self.check(turns, replies)), sum(len(reply.value()) for reply in replies))

    def check(self, turns: Sequence[FileTurn], replies: Sequence[Message]) -> list[bool]:
        return check_replies(self.name, turns, ((reply.key(), reply.value()) for reply in replies))

    def ends(self, topic: str) -> list[int]:
        partitions = (TopicPartition(topic, number) for number in range(PARTITIONS))
        return [self._observer.get_watermark_offsets(partition, timeout=TIMEOUT)[1] for partition in partitions]

    @contextmanager
    def following(self, topic: str, start: Sequence[int]) -> Iterator[Consumer]:
        with closing(self.consumer()) as consumer:
            consumer.assign([TopicPartition(topic, number, offset) for number, offset in enumerate(start)])
            yield consumer

    def read(self, topic: str, start: Sequence[int]) -> Iterator[Message]:
        """From these offsets to where the topic ends now."""
        with self.following(topic, start) as consumer:
            for _ in range(sum(self.ends(topic)) - sum(start)):
                yield self.next_record(consumer)

    def next_record(self, consumer: Consumer) -> Message:
        record = consumer.poll(TIMEOUT)
        require(record is not None and not record.error(), f"a record from {self.name} is missing")
        return record

    def _start_peer(self, module: str) -> "Contender":
        command = [sys.executable, "-m", f"benchmarks.speed.peers.{module}", self.broker.address, self.name]
        self.workers.append(Child([*command, str(self.folder)], self.folder / "worker.log"))
        self._cleanup.callback(self.workers[-1].kill)
        return self

    def _signal(self, number: int) -> None:
        for worker in self.workers:
            worker.send_signal(number)

    def _replies_since(self, start: Sequence[int]) -> int:
        for worker in self.workers:
            require(worker.running, f"{self.name} has exited: see {worker.log_file}")
        return sum(self.ends(self.names.contexts)) - sum(start)


@contextmanager
def contenders(*names: str) -> Iterator[list[Contender]]:
    """On a fresh broker. None has a worker yet."""
    with running_stack() as stack, ExitStack() as cleanup:
        yield [Contender(stack, name, cleanup) for name in names]
