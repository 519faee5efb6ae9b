"""Where the gateway's turns go: to the workers, or to its own sessions while the workers do not answer."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, nullcontext
from typing import Any

from ctxstream.gateway.access import Problem
from ctxstream.streams.client.errors import ClientClosed, ReplyTimeout, TurnError
from ctxstream.streams.client.transport import Transport
from ctxstream.streams.config import Configuration
from ctxstream.streams.in_process import InProcess
from ctxstream.streams.kafka.connection import RETRY_SECONDS
from ctxstream.streams.kafka.errors import ClusterError
from ctxstream.streams.records.reply import Reply
from ctxstream.streams.records.turn import MAX_TURN_BYTES
from ctxstream.streams.system.tasks import stop_all

log = logging.getLogger(__name__)

_BATCH_SECONDS, _FLUSH_SECONDS, _REPEAT_SECONDS = 0.1, 3, 60
_STAND_IN_BYTES, _IDLE_SECONDS, _PAUSE_SECONDS = 64 * 2**20, 240, 0.02


class Workers:
    """Run `connect` beside the server, and `close` at the end."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._sending: set[asyncio.Task[None]] = set()
        self._timers: dict[Callable[[], None], asyncio.TimerHandle] = {}
        self._batch = asyncio.Event()
        self._batch.set()
        self._quiet_until: dict[tuple[str, str], float] = {}
        self.why_not_ready: str | None = "waiting for Kafka"
        """It is None once Kafka has been reached. A later outage leaves it so, since the proxy can still forward."""

    async def connect(self) -> None:
        """Try until it works. The link then outlasts outages by itself."""
        while self.why_not_ready:
            try:
                await self.transport.connect()
                self.why_not_ready = None
            except ClusterError as error:
                if self.why_not_ready != str(error):
                    log.warning("waiting for Kafka", extra={"cause": str(error)})
                self.why_not_ready = str(error)
                await asyncio.sleep(RETRY_SECONDS)

    async def close(self) -> None:
        """Give the turns that are still to be sent a moment, and disconnect for good."""
        for start in list(self._timers):
            self._fire(start)
        await self.settled(0 if self.why_not_ready else _FLUSH_SECONDS)
        await stop_all(*self._sending)
        await self.transport.close()

    async def settled(self, seconds: float) -> None:
        """Wait until no turn is being sent in the background, or for so many seconds."""
        self.start_batch()
        due = time.monotonic() + seconds
        while self._sending and (left := due - time.monotonic()) > 0:
            await asyncio.wait(self._sending, timeout=left)

    def in_background(self, sending: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._sending.add(task := asyncio.create_task(sending))
        task.add_done_callback(self._sending.discard)
        return task

    def next_batch(self) -> asyncio.Event:
        """Return what a background turn waits for. Turns that go together cost Kafka's clients far less CPU."""
        if self._batch.is_set():
            self._batch = asyncio.Event()
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self._batch.set)
        return self._batch

    def start_batch(self) -> None:
        self._batch.set()

    def after(self, seconds: float, start: Callable[[], None]) -> None:
        """Call `start` then, or when the gateway stops if that is sooner."""
        self._timers[start] = asyncio.get_running_loop().call_later(seconds, self._fire, start)

    def note_failure(self, cause: Problem, effect: str = "the workers did not take a proxied call") -> None:
        """Log a failure that the caller did not feel, once a minute for each effect and reason."""
        if time.monotonic() >= self._quiet_until.get((effect, cause.code), 0):
            self._quiet_until[effect, cause.code] = time.monotonic() + _REPEAT_SECONDS
            log.warning(effect, extra={"reason": cause.code, "cause": cause.message})

    def _fire(self, start: Callable[[], None]) -> None:
        self._timers.pop(start).cancel()
        start()

    async def ask(self, turn: Mapping[str, Any], seconds: float) -> Reply:
        """Return the reply, which may be an error. Raises `Problem` if there is none in time."""
        with as_problems():
            try:
                return await self.transport.ask(turn, seconds)
            except TurnError as error:
                if error.reply is None:
                    raise
                return error.reply


@contextmanager
def as_problems() -> Iterator[None]:
    try:
        yield
    except TurnError as error:
        raise Problem(error.code, str(error)) from None
    except ReplyTimeout as error:
        raise Problem("timeout", str(error), turn_id=error.turn_id) from None
    except (ClusterError, ClientClosed) as error:
        raise Problem("unavailable", str(error)) from None


class _Sessions(InProcess):
    async def ask(self, turn: Mapping[str, Any], timeout: float | None = None, spent: float = 0) -> Reply:
        """A long history takes seconds, so streams, uploads and health checks are served between its turns."""
        reply = await super().ask(turn)
        if not turn["emit"]:
            await asyncio.sleep(_PAUSE_SECONDS)
        return reply


class StandIn:
    """The gateway's own sessions have local summaries, and end when idle, since `forget` cannot reach them."""

    def __init__(self, config: Configuration, pipelines: Collection[str]) -> None:
        self._values = _without_llm(config.values) | {
            "profiles": {name: _without_llm(table) for name, table in config.values.get("profiles", {}).items()},
            # The plugins of other pipelines need not be installed here.
            "pipelines": {
                name: one if name in pipelines else {"processors": ["default"]}
                for name, one in config.values.get("pipelines", {}).items()
            },
            "worker": {"cache_bytes": _STAND_IN_BYTES},
        }
        self._sessions: InProcess | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._for_long_history = asyncio.Lock()

    @asynccontextmanager
    async def sessions(self, size: int) -> AsyncIterator[InProcess]:
        """Yield the transport for a body of this size. Long ones take turns, or they would evict each other."""
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop)
        sessions = self._sessions = self._sessions or _Sessions(Configuration(self._values))
        async with self._for_long_history if size > MAX_TURN_BYTES // 2 else nullcontext():
            yield sessions

    def _drop(self) -> None:
        self._sessions = None


def _without_llm(table: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name != "summarizer"}
