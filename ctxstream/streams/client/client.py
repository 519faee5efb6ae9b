"""The client for asyncio. It recognises the objects of SDKs by their shape, and never imports them."""

import asyncio
import inspect
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from ctxstream.processors import ConfigError, CtxstreamError
from ctxstream.processors.messages.schema import FormatName
from ctxstream.processors.messages.sdk_objects import message_in, plain
from ctxstream.processors.settings.validation import describe
from ctxstream.streams.client.errors import Conflict, HistoryGap
from ctxstream.streams.client.transport import KafkaTransport
from ctxstream.streams.config import ConfigSources, ServiceConfig
from ctxstream.streams.records.reply import Reply, StoredHistory

MessageLike = str | Mapping[str, Any] | BaseModel | Any
"""A user's text, a dict, an SDK's or a framework's message, or a model API's whole response."""


class TurnOptions(TypedDict, total=False):
    """A turn's fields, its Kafka `headers`, and a `timeout` in seconds for this call."""

    id: str | None
    owner: str | None
    format: FormatName | None
    parent_id: str | None
    rewind: bool
    settings: Mapping[str, Any] | None
    overrides: Mapping[str, Any] | None
    knowledge: Sequence[Mapping[str, Any]] | None
    memories: Sequence[Mapping[str, Any]] | None
    usage: Mapping[str, Any] | BaseModel | None
    overflow: str | BaseException | None
    emit: bool | None
    metadata: Any
    headers: Mapping[str, str | bytes]
    timeout: float


@dataclass(frozen=True)
class Backfill:
    """`load_history` returns this when the session's settings or its owner are to be restored too."""

    messages: Iterable[MessageLike]
    settings: Mapping[str, Any] | None = None
    owner: str | None = None


Loaded = Iterable[MessageLike] | Backfill | None
ReadPage = Callable[[int | None, str | None], Awaitable[Reply]]


class Client:
    """One for each process is enough: calls may overlap. It connects on entering `async with`, or on the first call.

    It may be used from several event loops, at once or one after another; each gets a connection of its own.
    A call that sends a turn returns its `Reply`. Any call may raise a `TurnError`, `ReplyTimeout` or `ClusterError`.
    """

    def __init__(
        self,
        brokers: str | None = None,
        *,
        prefix: str | None = None,
        kafka: Mapping[str, Any] | None = None,
        config: str | Path | None = None,
        reply_partition: int | None = None,
        load_history: Callable[[str], Loaded | Awaitable[Loaded]] | None = None,
        timeout: float = 30,
        delta_bytes: int = 128 * 2**20,
    ) -> None:
        """`brokers`, `prefix` and `kafka` default to the `CTXSTREAM_*` variables, and then to the file `config`.

        The client reads only `reply_partition` of `contexts`, by default one at random. Clients may share one.
        `load_history(session_id)` returns a session's earlier messages, or None, when ctxstream lacks them.
        `timeout` is the seconds that a call may take to connect and get its reply.
        `delta_bytes` is the memory for sessions' last requests, so that Kafka carries only what changed. 0 is off.
        """
        service = _service_config(config, {"brokers": brokers, "prefix": prefix, "kafka": kafka})
        self._load_history = load_history
        self.transport = KafkaTransport(service, reply_partition, delta_bytes, timeout)

    async def __aenter__(self) -> Self:
        try:
            await self.connect()
        except BaseException:
            await self.transport.disconnect()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def connect(self) -> None:
        """Connect now, so that a wrong address or login shows before the first turn."""
        await self.transport.connect(self.transport.timeout)

    async def close(self) -> None:
        """Disconnect for good. Calls that are waiting raise `ClientClosed`."""
        await self.transport.close()

    async def send(
        self,
        session_id: str,
        message: MessageLike | Iterable[MessageLike] | None = None,
        **options: Unpack[TurnOptions],
    ) -> Reply:
        """Append a message, or a list of them. With none, the options alone are sent: `emit`, `settings`, `rewind`."""
        if message is None or _is_one_message(message):
            options.setdefault("usage", usage_in([message]))
            return await self._turn(session_id, options, message=plain_message(message))
        options.setdefault("usage", usage_in(messages := list(message)))
        return await self._turn(session_id, options, messages=_plain_messages(messages))

    async def replace(
        self,
        session_id: str,
        messages: Iterable[MessageLike],
        *,
        if_absent: bool = False,
        **options: Unpack[TurnOptions],
    ) -> Reply:
        """Set the whole history. With `if_absent`, an existing one is left alone."""
        history = _plain_messages(messages)
        return await self._turn(session_id, options, op="replace", messages=history, if_absent=if_absent)

    async def sync(
        self, session_id: str, messages: Iterable[MessageLike], *, dry_run: bool = False, **options: Unpack[TurnOptions]
    ) -> Reply:
        """Set the whole history, keeping the compaction of what is already stored. Messages need no ids.

        With `dry_run`, the reply is the same and the session stays as it was.
        """
        return await self._turn(session_id, options, op="sync", messages=_plain_messages(messages), dry_run=dry_run)

    async def edit(
        self, session_id: str, message_id: str, message: MessageLike, **options: Unpack[TurnOptions]
    ) -> Reply:
        """Replace one stored message, named by its id."""
        return await self._turn(session_id, options, op="edit", message_id=message_id, message=plain_message(message))

    async def delete(self, session_id: str, message_id: str, **options: Unpack[TurnOptions]) -> Reply:
        """Remove one stored message, named by its id."""
        return await self._turn(session_id, options, op="delete", message_id=message_id)

    async def forget(self, session_id: str, **options: Unpack[TurnOptions]) -> Reply:
        """Erase the session."""
        return await self._turn(session_id, options, op="forget")

    async def history(
        self,
        session_id: str,
        *,
        limit: int | None = None,
        before: str | None = None,
        owner: str | None = None,
        timeout: float | None = None,
    ) -> StoredHistory:
        """Read the session's stored messages, or the newest `limit` of them, after every turn that has been answered.

        `before` is a message's id, and leaves out that one and all later ones. A session that has an owner raises
        `Conflict` unless `owner` names it. Reading changes nothing.
        `state` tells an unknown or ended session from an empty one.
        """
        started = time.monotonic()

        async def ask(limit: int | None, before: str | None) -> Reply:
            turn = {"session_id": session_id, "op": "read", "owner": owner, "limit": limit, "before": before}
            return await self.transport.ask(turn, timeout, time.monotonic() - started)

        return await read_history(ask, limit, before)

    async def sessions(self, owner: str, *, caller: str | None = None) -> list[str]:
        """List the ids of an owner's sessions, the most recently active first. This needs the operator's rights.

        With `caller`, only those of that caller of the gateway are listed, and with "-" those that have no caller.
        """
        from ctxstream.streams.admin.sessions import stored_sessions  # Most backends never read stored rows.

        stored, _ = await stored_sessions(self.transport.service, caller)
        return [session_id for session_id, status in stored.items() if status.owner == owner]

    async def forget_owner(self, owner: str, *, caller: str | None = None, timeout: float = 60) -> list[str]:
        """Erase all of an owner's sessions, and return their ids. This needs the operator's rights.

        Raises `CtxstreamError` if a session may remain, or if several callers have this owner and none is named.
        """
        from ctxstream.streams.admin.sessions import choose, erase

        chosen, doubts = await choose(self.transport.service, set(), owner, caller, timeout)
        doubts += [problem async for _, problem in erase(self.transport.ask, chosen, timeout) if problem]
        if doubts:
            raise CtxstreamError("; ".join(doubts))
        return sorted(chosen)

    async def _turn(self, session_id: str, options: TurnOptions, **content: Any) -> Reply:
        fields: dict[str, Any] = {name: value for name, value in {**options, **content}.items() if value is not None}
        timeout = fields.pop("timeout", self.transport.timeout)
        given = fields.pop("headers", {})
        headers = [(name, value.encode() if isinstance(value, str) else value) for name, value in given.items()]
        turn = {"session_id": session_id, "id": uuid.uuid4().hex, **fields, **plain_reports(fields)}
        try:
            return await self.transport.ask(turn, timeout, headers=headers)
        except HistoryGap as gap:
            if (backfill := await self._backfill(turn, gap, timeout)) is None:
                raise
        if backfill.owner:
            turn.setdefault("owner", backfill.owner)
        # A refused turn has not used up its id.
        return await self.transport.ask(turn, timeout, headers=headers)

    async def _backfill(self, turn: dict[str, Any], gap: HistoryGap, timeout: float) -> Backfill | None:
        if self._load_history is None or turn.get("op") == "replace":
            return None
        # On a thread, in case it is a plain function that waits for a database.
        found = await asyncio.to_thread(self._load_history, turn["session_id"])
        loaded = await found if inspect.isawaitable(found) else found
        if loaded is None:
            return None
        backfill = loaded if isinstance(loaded, Backfill) else Backfill(loaded)
        with suppress(Conflict):
            await self.replace(
                turn["session_id"],
                _before(turn, _plain_messages(backfill.messages)),
                # If another backend fills an empty session first, its later turns must not be overwritten.
                if_absent=gap.reply is not None and gap.reply.head_id is None,
                settings=backfill.settings,
                owner=turn.get("owner") or backfill.owner,
                emit=False,
                timeout=timeout,
            )
        return backfill


async def read_history(ask: ReadPage, limit: int | None, before: str | None) -> StoredHistory:
    """Put a history together from its pages, newest first. `ask` sends one `read` with a `limit` and a `before`.

    Turns that arrive meanwhile add nothing to the result. If one removes what was read, reading starts over.
    """

    async def page(limit: int | None, before: str | None) -> StoredHistory:
        history = (await ask(limit, before)).history
        assert history is not None
        return history

    found = await page(limit, before)
    while found.more and len(found.messages) != limit:
        try:
            older = await page(limit and limit - len(found.messages), found.messages[0]["id"])
        except HistoryGap:
            found = await page(limit, before)
        else:
            found = found.model_copy(update={"messages": older.messages + found.messages, "more": older.more})
    return found


def plain_message(message: Any) -> Any:
    """Turn a message into JSON. Anything unrecognised is passed on, for the worker to say what is wrong with it."""
    if isinstance(message, str):
        return {"role": "user", "content": message}
    match fields := message_in(plain(message)):
        case {"type": "message", "usage": _, "role": role, "content": content}:
            paused = {"stop_reason": "pause_turn"} if fields.get("stop_reason") == "pause_turn" else {}
            return {"role": role, "content": content, **paused}
    return fields


def usage_in(messages: Sequence[object]) -> Any:
    """Return the usage of the last model response among the messages, or None."""
    for message in reversed(messages):
        for name in ("usage", "usage_metadata", "usageMetadata"):
            usage = message.get(name) if isinstance(message, Mapping) else getattr(message, name, None)
            if isinstance(usage, Mapping | BaseModel) or is_dataclass(usage):
                return usage
    return None


def plain_reports(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a turn's `usage` and `overflow` as JSON values, since SDKs give an object and an exception."""
    reports = {}
    if fields.get("usage") is not None:
        reports["usage"] = to_jsonable_python(fields["usage"], exclude_none=True, serialize_unknown=True)
    if "overflow" in fields:
        reports["overflow"] = str(fields["overflow"])
    return reports


def _plain_messages(given: MessageLike | Iterable[MessageLike]) -> list[Any]:
    return list(map(plain_message, [given] if _is_one_message(given) else given))


def _is_one_message(value: MessageLike | Iterable[MessageLike]) -> bool:
    return isinstance(value, str | Mapping | BaseModel) or not isinstance(value, Iterable)


def _service_config(file: str | Path | None, given: Mapping[str, Any]) -> ServiceConfig:
    """Arguments come first, then variables, then the file. The rest of the file is the workers', and is not checked."""
    sources = ConfigSources.of(file)
    found = sources.read()
    if problems := sources.misspellings(found, ["config", *given]):
        raise ConfigError(*problems)
    try:
        return ServiceConfig.model_validate(_overlay({name: found[name] for name in given if name in found}, given))
    except ValidationError as error:
        raise ConfigError(*describe(error, ServiceConfig)) from None


def _overlay(under: Any, over: Any) -> Any:
    if not isinstance(under, Mapping) or not isinstance(over, Mapping):
        return over
    return {**under, **{name: _overlay(under.get(name), value) for name, value in over.items() if value is not None}}


def _before(turn: dict[str, Any], history: list[Any]) -> list[Any]:
    """Backends often store a message before sending it. If ids show that, it is left out of the backfill."""
    if "op" in turn:
        return history
    sent = [turn["message"]] if "message" in turn else turn.get("messages", [])
    ids = {turn["id"], f"{turn['id']}.0", *(message.get("id") for message in sent)} - {None}
    stored = (index for index, message in enumerate(history) if isinstance(message, dict) and message.get("id") in ids)
    return history[: next(stored, None)]
