"""`ctxstream wrap` runs one command behind a gateway of its own.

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
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import click

from ctxstream.cli.options import PREFIX, command, shorthand
from ctxstream.cli.wrap import process
from ctxstream.cli.wrap.agents import AGENTS, Launch
from ctxstream.processors import ConfigError, CtxstreamError
from ctxstream.streams.config import ConfigSources, Configuration
from ctxstream.streams.observability.logs import configure_logging
from ctxstream.streams.system.terminal import warn

_COMPACT_FROM_TOKENS = 100_000
_CACHE_BYTES = 64 * 2**20
_MOST_LOG_LINES = 10
_EXIT_NOT_FOUND, _EXIT_CANNOT_RUN = 127, 126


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
            pid = process.start(launch.arguments, launch.environment)
        except OSError as error:
            warn(f"cannot run {words[0]}: {error.strerror}")
            return _EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else _EXIT_CANNOT_RUN
        with redirect_stderr(io.StringIO()) as log, ThreadPoolExecutor(1) as thread:
            configure_logging("warning")
            ended = Future[None]()
            serving = thread.submit(asyncio.run, _serve(config, in_process, listener, secret, file, ended))
            # Without its gateway the command could only hang.
            serving.add_done_callback(lambda _: None if ended.done() else os.kill(pid, signal.SIGTERM))
            status = process.wait(pid)
            ended.set_result(None)
        for line in (*log.getvalue().splitlines()[-_MOST_LOG_LINES:], *serving.result()):
            warn(line)
    return process.end_alike(status)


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
    try:
        return open(file, "ab", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600))
    except OSError as error:
        raise CtxstreamError(f"cannot write {file}: {error.strerror}") from None
