"""Run a child process that cannot outlive its parent."""

import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from ctxstream.streams.system.tasks import on_interrupt

LOOPBACK = "127.0.0.1"

# Its input ends when the parent dies, even by `kill -9`. A line on it means that the child is already gone.
_WATCHDOG = 'read -r released || kill -KILL "$1"'


class Child(subprocess.Popen[bytes]):
    """A child has a session of its own, so that Ctrl-C reaches only the parent, which stops its children in order."""

    def __init__(self, command: Sequence[str], log_file: Path, env: Mapping[str, str] | None = None) -> None:
        interrupts: list[int] = []  # They wait, since one in the middle would leave a process that nobody knows of.
        with on_interrupt(lambda number, _: interrupts.append(number)), log_file.open("ab") as log:
            self.log_file, self._log_start = log_file, log.tell()
            super().__init__(command, stdin=DEVNULL, stdout=log, stderr=log, env=env, start_new_session=True)
            watch = ["/bin/sh", "-c", _WATCHDOG, "watchdog", str(self.pid)]
            self._watchdog = subprocess.Popen(watch, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
        if interrupts:
            self.kill()
            signal.raise_signal(signal.SIGINT)

    @property
    def running(self) -> bool:
        if self.poll() is not None:
            self.wait()
        return self.returncode is None

    def output(self) -> str:
        return self.log_file.read_bytes()[self._log_start :].decode(errors="replace")

    def wait(self, timeout: float | None = None) -> int:
        """Also release the watchdog, since the system may now give the child's id to another process."""
        status = super().wait(timeout)
        if self._watchdog.returncode is None:
            self._watchdog.communicate(b"\n")
        return status

    def stop(self, grace: float = 30) -> int:
        """Send SIGTERM, then SIGKILL after `grace` seconds or an interruption. Return the exit status."""
        try:
            self.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.wait(grace)
        finally:
            self.kill()
        return self.wait()

    def kill(self) -> None:
        super().kill()
        self.wait()


def free_port(preferred: int = 0) -> int:
    """Find a loopback port that nothing listens on, and leave it in TIME_WAIT, since a child takes seconds to listen.

    The system then gives the port to no one who asks for any free one, while a server that names it still gets it.
    """
    try:
        probe = socket.create_server((LOOPBACK, preferred))
    except OSError:
        probe = socket.create_server((LOOPBACK, 0))
    with probe, socket.create_connection(address := probe.getsockname()):
        probe.accept()[0].close()
    return int(address[1])
