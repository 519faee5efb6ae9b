"""Run a single-node Apache Kafka on loopback, with no Docker and no system Java."""

import base64
import errno
import fcntl
import socket
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Self

from ctxstream.cli.local.child import LOOPBACK, Child, free_port
from ctxstream.cli.local.distribution import java_command
from ctxstream.processors.errors import CtxstreamError

START_TIMEOUT_SECONDS = 180
_LOGGING = """\
status = error
appender.out.type = Console
appender.out.name = out
appender.out.layout.type = PatternLayout
appender.out.layout.pattern = %d %p %m (%c)%n
rootLogger.level = warn
rootLogger.appenderRef.out.ref = out
"""
_SINGLE_NODE = {
    "process.roles": "broker,controller",
    "node.id": "1",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "offsets.topic.replication.factor": "1",
    "offsets.topic.num.partitions": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "transaction.state.log.num.partitions": "1",
    "auto.create.topics.enable": "false",
    "group.initial.rebalance.delay.ms": "0",
    "group.min.session.timeout.ms": "1000",
    "log.cleaner.dedupe.buffer.size": str(16 * 2**20),
    "log.index.size.max.bytes": str(2**20),
    # After a kill, the controller keeps the broker out until its old session has lapsed.
    "broker.session.timeout.ms": "6000",
    "broker.heartbeat.interval.ms": "500",
}


class LocalBroker:
    """Use it in a `with` block, or call `start` and `stop`. It can be started again on the same data and port."""

    def __init__(
        self,
        data_dir: Path,
        port: int | None = None,
        *,
        quick_start: bool = True,
        properties: Mapping[str, str] = {},
        listeners: Mapping[str, tuple[str, int]] = {},
        format_arguments: Sequence[str] = (),
        plugins: Sequence[Path] = (),
    ) -> None:
        """`port` defaults to a free one. Benchmarks turn `quick_start` off, since it costs peak speed.

        `properties` go into server.properties, `listeners` maps further names to a security protocol and a port, and
        `format_arguments` go to Kafka's storage tool. `plugins` are added to the class path.
        """
        self.data_dir = data_dir.resolve()
        self.port = port or free_port()
        self.address = f"{LOOPBACK}:{self.port}"
        self._jvm_options = ["-Xmx1g", "-XX:+UseSerialGC", *(["-XX:TieredStopAtLevel=1"] if quick_start else [])]
        self._properties, self._format_arguments, self._plugins = properties, format_arguments, plugins
        self._listeners = {"PLAINTEXT": ("PLAINTEXT", self.port), **listeners}
        self._child: Child | None = None
        self._lock: IO[str] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.running

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    def prepare(self) -> list[str]:
        """Check the port, and download Kafka if that is still to do. Returns the `java` command for it."""
        try:
            socket.create_server((LOOPBACK, self.port)).close()
        except (OSError, OverflowError) as error:
            reason = "is taken" if getattr(error, "errno", 0) == errno.EADDRINUSE else f"cannot be used ({error})"
            raise CtxstreamError(f"port {self.port} {reason}: choose another with --port") from None
        logging = f"-Dlog4j2.configurationFile={self.data_dir / 'log4j2.properties'}"
        return [*java_command(*self._plugins), *self._jvm_options, logging]

    def start(self) -> None:
        """Return once the broker answers."""
        java, log_file = self.prepare(), self.data_dir / "kafka.log"
        try:
            properties = self._prepare_folder()
            if not (self.data_dir / "log/meta.properties").exists():
                cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
                arguments = ["format", f"--cluster-id={cluster_id}", f"--config={properties}", *self._format_arguments]
                self._child = Child([*java, "kafka.tools.StorageTool", *arguments], log_file)
                if self._child.wait() != 0:
                    raise _failure(self._child, "did not start")
            self._child = Child([*java, "kafka.Kafka", str(properties)], log_file)
            self._await_port(self._child)
        except BaseException:
            self.kill()
            raise

    def check(self) -> None:
        """Raise if the broker has died."""
        if self._child and not self._child.running:
            raise _failure(self._child, "has stopped")

    def stop(self) -> None:
        """Shut down cleanly, and release the data folder."""
        if self._child:
            self._child.stop()
        self.kill()

    def kill(self) -> None:
        """End the broker as `kill -9` does. This is also the quick way if its data is not wanted."""
        if self._child:
            self._child.kill()
        if self._lock:
            self._lock.close()
        self._child = self._lock = None

    def _prepare_folder(self) -> Path:
        properties = self.data_dir / "server.properties"
        try:
            self.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)  # It will hold chat text.
            self._lock = (self.data_dir / "broker.lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (self.data_dir / "log4j2.properties").write_text(_LOGGING)
            properties.write_text("".join(f"{key}={_escape(value)}\n" for key, value in self._settings().items()))
        except BlockingIOError:
            raise CtxstreamError(f"another Kafka is using {self.data_dir}: stop it, or choose a --data-dir") from None
        except OSError as error:
            raise CtxstreamError(f"cannot keep Kafka's data in {self.data_dir}: {error.strerror}") from None
        return properties

    def _settings(self) -> dict[str, str]:
        controller = free_port()
        listeners = {**self._listeners, "CONTROLLER": ("PLAINTEXT", controller)}
        return {
            **_SINGLE_NODE,
            "log.dirs": str(self.data_dir / "log"),
            "controller.quorum.voters": f"1@{LOOPBACK}:{controller}",
            "listeners": ",".join(f"{name}://{LOOPBACK}:{port}" for name, (_, port) in listeners.items()),
            "listener.security.protocol.map": ",".join(f"{name}:{kind}" for name, (kind, _) in listeners.items()),
            **self._properties,
        }

    def _await_port(self, child: Child) -> None:
        """Kafka opens its port only once it is ready for requests."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while child.running and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((LOOPBACK, self.port), timeout=5):
                return
            time.sleep(0.1)
        raise _failure(child, "did not start")


@contextmanager
def data_folder(chosen: Path | None) -> Iterator[Path]:
    """Yield the chosen folder, which stays, or else a temporary one."""
    with nullcontext(chosen) if chosen else TemporaryDirectory(prefix="ctxstream-", ignore_cleanup_errors=True) as name:
        yield Path(name)


def _failure(child: Child, event: str) -> CtxstreamError:
    child.kill()
    causes = [line.strip() for line in child.output().splitlines() if "Exception" in line or "Error" in line]
    cause = causes[-1][:300] if causes else f"exit status {child.returncode}"
    return CtxstreamError(f"the local Kafka {event}: {cause}")


def _escape(value: str) -> str:
    """Java reads properties as Latin-1, with backslash escapes."""
    units = memoryview(value.encode("utf-16")[2:]).cast("H")
    return "".join(chr(unit) if 32 <= unit < 127 and unit != ord("\\") else f"\\u{unit:04x}" for unit in units)
