"""`ctxstream wrap` runs one command behind a gateway of its own, with the shell's terminal, signals and exit status.

The port is opened first and the command is started at once. Its first call waits in the socket's queue while the
gateway loads on another thread. The main thread only waits for the command.
"""

import asyncio
import importlib.util
import io
import os
import secrets
import signal
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, redirect_stderr
from pathlib import Path
from signal import SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import click

from ctxstream.cli.options import PREFIX, command, shorthand
from ctxstream.cli.wrap.agents import AGENTS, Launch
from ctxstream.processors import ConfigError, CtxstreamError
from ctxstream.streams.config import ConfigSources, Configuration
from ctxstream.streams.observability.logs import configure_logging
from ctxstream.streams.system.terminal import warn
from ctxstream.streams.system.textfile import explain_write_errors

_COMPACT_FROM_TOKENS = 100_000
_CACHE_BYTES = 64 * 2**20
_MOST_LOG_LINES = 10
_EXIT_NOT_FOUND, _EXIT_CANNOT_RUN = 127, 126
_ENDING = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}
_AWAITED = {*_ENDING, SIGCONT, SIGCHLD}
_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ


@command(shorthand("--brokers", "HOST:PORT,...", "use the workers behind these brokers"), PREFIX, validate=False)
@click.option("--record", metavar="FILE", type=Path, help="add the conversations to this file, for `replay`")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def wrap(sources: ConfigSources, record: Path | None, words: tuple[str, ...]) -> int:
    """Run a command, such as a coding agent, with its model calls going through ctxstream."""
    if not words[0]:
        raise CtxstreamError("the command's name is empty")
    given = Configuration.load(sources)
    in_process = not any(one.startswith("brokers=") for one in sources.assignments)
    secret = secrets.token_urlsafe() if importlib.util.find_spec("mcp") else None
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="ctxstream-")))
        url, upstreams = f"http://127.0.0.1:{listener.getsockname()[1]}", given.service.gateway.upstreams
        launch = Launch(words, url, secret, folder, upstreams.model_dump(exclude_none=True))
        config = _for_one_user(given, launch.upstreams, in_process)
        file = stack.enter_context(_open_record(record)) if record else None
        warn(_what_will_happen(config) if in_process else "the workers' settings decide what is compacted")
        if not secret and Path(words[0]).name in AGENTS:
            warn("read_history needs the `mcp` extra: in a clone of ctxstream, pip install '.[mcp]'")
        try:
            pid = _start(launch.arguments, launch.environment)
        except OSError as error:
            warn(f"cannot run {words[0]}: {error.strerror}")
            return _EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else _EXIT_CANNOT_RUN
        with redirect_stderr(io.StringIO()) as log, ThreadPoolExecutor(1) as thread:
            configure_logging("warning")
            ended = Future[None]()
            serving = thread.submit(asyncio.run, _serve(config, in_process, listener, secret, file, ended))
            # Without its gateway the command could only hang.
            serving.add_done_callback(lambda _: None if ended.done() else os.kill(pid, SIGTERM))
            status = _wait(pid)
            ended.set_result(None)
        warn(*log.getvalue().splitlines()[-_MOST_LOG_LINES:], *serving.result())
    return _end_alike(status)


wrap.allow_interspersed_args = False


async def _serve(
    config: Configuration,
    in_process: bool,
    listener: socket.socket,
    secret: str | None,
    record: BinaryIO | None,
    ended: Future[None],
) -> list[str]:
    """Serve until the command has ended, and return the closing summary."""
    from ctxstream.cli.wrap.account import Account
    from ctxstream.gateway.server import serve
    from ctxstream.gateway.state import Gateway

    account = Account(config, in_process, record)
    gateway = Gateway(config, account, secret)
    if not in_process:  # A deployment may have a budget or masking that we know nothing of, so wait to hear from it.
        gateway.conversations.workers_config = "unknown"
    async with serve(gateway, "127.0.0.1", listener):
        await asyncio.wrap_future(ended)
    return account.summary()


def _for_one_user(given: Configuration, upstreams: dict[str, str], in_process: bool) -> Configuration:
    """The file may be a deployment's, whose address and tokens do not apply here."""
    values: dict[str, Any] = given.values | {"http_host": "127.0.0.1"}
    own = given.service.gateway.model_dump(exclude_unset=True, exclude={"token_env", "allow_anonymous", "profiles"})
    values["gateway"] = own | {"upstreams": upstreams}
    values["worker"] = {"cache_bytes": _CACHE_BYTES} | values.get("worker", {})
    if in_process and not given.settings().has_budget:
        values.setdefault("compact_from_tokens", _COMPACT_FROM_TOKENS)
    try:
        return Configuration(values)
    except ConfigError as error:
        raise ConfigError(*(f"{one} (from the command's base URL)" for one in error.problems)) from None


def _what_will_happen(config: Configuration) -> str:
    settings = config.settings()
    if config.service.gateway.mode == "observe":
        return "only observing: requests go out unchanged, and the figures at the end are what would have been sent"
    if settings.has_budget:
        return f"keeping each request within {settings.max_context_tokens:,} tokens"
    start = settings.compact_from_tokens
    return f"no budget is set: compacting old history from {start:,} tokens on, and cutting nothing new that fits"


def _open_record(file: Path) -> BinaryIO:
    with explain_write_errors(file):
        return open(file, "ab", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600))


def _start(arguments: list[str], environment: dict[str, str]) -> int:
    """Return the process's id. Call this before starting a thread, so that only `_wait` gets the signals."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    try:
        return os.posix_spawnp(arguments[0], arguments, environment, setsigmask=blocked, setsigdef=_IGNORED_BY_PYTHON)
    except OSError:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        raise


def _wait(pid: int) -> int:
    """Pass signals on until the process ends. Return its exit status, or the negated signal that ended it."""
    while True:
        number, came_from_keyboard = _next_signal()
        if number != SIGCHLD and not came_from_keyboard:  # The terminal has sent those to the command too.
            os.kill(pid, number)
        changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
        if changed and os.WIFSTOPPED(status):
            os.kill(os.getpid(), SIGTSTP)  # The command has suspended itself, and the shell watches only us.
        elif changed:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
            return os.waitstatus_to_exitcode(status)


def _end_alike(status: int) -> int:
    """Die of the signal that ended the command, since a shell leaves a loop only for that. Else return the status."""
    if -status in _ENDING - {SIGQUIT}:  # That one would dump our own core.
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status


def _next_signal() -> tuple[int, bool]:
    if hasattr(signal, "sigwaitinfo"):
        info = signal.sigwaitinfo(_AWAITED)
        return info.si_signo, info.si_signo in (SIGINT, SIGQUIT) and info.si_code > 0
    number = signal.sigwait(_AWAITED)  # macOS does not say who sent it.
    return number, number in (SIGINT, SIGQUIT) and os.isatty(0)
