"""Run a local Kafka and both workers, each in a process of its own as in production."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from ctxstream.cli.local.broker import LocalBroker, data_folder
from ctxstream.cli.local.child import LOOPBACK, Child, free_port
from ctxstream.processors import CtxstreamError
from ctxstream.streams.config import ConfigSources, Configuration
from ctxstream.streams.system.terminal import note

READY_TIMEOUT_SECONDS = 180
# So that a configuration written for a real cluster can be tried as it is.
_LOCAL = (
    "kafka.tls=null",
    "kafka.sasl=null",
    "kafka.replication_factor=null",
    "kafka.create_topics=true",
    f"http_host={LOOPBACK}",
)


class LocalWorker(Child):
    """This runs `ctxstream NAME` as a child process, with its data and log in `folder`."""

    def __init__(self, name: str, sources: ConfigSources, folder: Path, http_port: int | None = None) -> None:
        self.name, self.http_port = name, http_port or free_port()
        options = [f"--config={sources.file}"] if sources.file else []
        options += [f"--set={assignment}" for assignment in sources.assignments]
        options += [f"--set=data_dir={folder / name}", f"--http-port={self.http_port}"]
        super().__init__([sys.executable, "-m", "ctxstream", name, *options], folder / f"{name}.log", sources.environ)

    def is_ready(self) -> bool:
        with suppress(OSError, HTTPException), closing(HTTPConnection(LOOPBACK, self.http_port, timeout=5)) as link:
            link.request("GET", "/readyz")
            return link.getresponse().status == 200
        return False


@dataclass
class Stack:
    config: Configuration
    """This is the user's configuration, pointed at the local broker."""
    broker: LocalBroker
    workers: list[LocalWorker]

    def check(self) -> None:
        """Raise, with the cause that its log gives, if a part has died."""
        self.broker.check()
        for worker in self.workers:
            if not worker.running:
                last_line = (worker.output().strip().splitlines() or [f"exit status {worker.returncode}"])[-1]
                raise CtxstreamError(f"`{worker.name}` has stopped: {last_line.removeprefix('ctxstream: ')}")

    async def watch(self) -> None:
        """Run until a part dies, and then raise."""
        while True:
            self.check()
            await asyncio.sleep(0.5)


@contextmanager
def local_stack(
    config: Configuration, chosen_folder: Path | None = None, port: int = 0, **servers: int
) -> Iterator[Stack]:
    """Yield a stack that is ready. On exit the workers stop and then the broker, gracefully if the folder is kept.

    `servers` names more commands to run, each with its port, or with 0 for a free one.
    """
    _ = config.engines  # A wrong plugin is reported before anything has started.
    with data_folder(chosen_folder) as folder, ExitStack() as running:
        broker = LocalBroker(folder / "kafka", port)
        broker.prepare()
        note("Starting Kafka and both workers...")
        broker.start()
        running.callback(broker.stop if chosen_folder else broker.kill)
        given = config.sources or ConfigSources()
        sources = replace(given, assignments=(*given.assignments, *_LOCAL, f"brokers={broker.address}"))
        stack = Stack(Configuration.load(sources), broker, [])
        for name, http_port in {"process": config.service.http_port, "summarize": None, **servers}.items():
            stack.workers.append(worker := LocalWorker(name, sources, folder, http_port))
            running.callback(worker.stop if chosen_folder else worker.kill)
        deadline = time.monotonic() + READY_TIMEOUT_SECONDS
        while unready := [worker.name for worker in stack.workers if not worker.is_ready()]:
            stack.check()
            if time.monotonic() > deadline:
                raise CtxstreamError(f"`{unready[0]}` was not ready within {READY_TIMEOUT_SECONDS} s")
            time.sleep(0.1)
        yield stack
