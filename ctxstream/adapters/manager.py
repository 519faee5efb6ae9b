"""What all adapters share: from one model call, as a framework is about to make it, to ctxstream's request for it."""

import asyncio
import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from cachetools import LRUCache

from ctxstream.adapters.request import RequestReader, parse_all_but_messages, sections
from ctxstream.adapters.transcript import Framework, Transcript, id_at_second_answer
from ctxstream.processors import ConfigError, SessionConfig
from ctxstream.processors.engine.masking import Masking
from ctxstream.processors.messages.exchanges import HISTORY_TOOL_NAME
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.messages.sdk_objects import plain
from ctxstream.processors.plugin.mask import Mask
from ctxstream.processors.settings.models import model_facts
from ctxstream.processors.settings.tools import without_nulls
from ctxstream.streams.client import BlockingClient, Client
from ctxstream.streams.client.blocking import run_blocking, submit
from ctxstream.streams.client.client import plain_reports
from ctxstream.streams.client.sync import WholeHistory, sync
from ctxstream.streams.client.transport import Transport
from ctxstream.streams.config import ConfigSources, Configuration
from ctxstream.streams.in_process import InProcess
from ctxstream.streams.session.sync import digest

log = logging.getLogger(__name__)

T = TypeVar("T")
PerCall: TypeAlias = str | Callable[[T], str | None] | None
"""This is a value, or a function that gives it from the framework's account of one model call."""

_FROM_THE_AGENT = ("system_prompt", "tools")
_TRANSCRIPT_BYTES = 256 * 2**20
_THREAD = "ctxstream-adapters"
"""All adapters work on this thread's loop, so that any number of threads and loops can share an adapter."""


class ModelCall(NamedTuple):
    session_id: str | None
    owner: str | None
    model: str | None
    instructions: str | None
    messages: Sequence[Any]
    tools: Sequence[Mapping[str, Any]]
    """Each has a `name`, and may have a `description`, `parameters` and `defer_loading`."""
    usage: Any = None
    """It came with the model's last answer."""
    rest: Any = None
    """Whatever else the call sends may hold keys, so it is masked in this process, and no session sees it."""


class Managed(NamedTuple):
    """This is what the model is to get in the place of a call."""

    messages: list[Any]
    """Each is the index of one of the call's own, or else a `Message` or an item of the Responses API."""
    new_system: str | None
    """If not None, it takes the place of the instructions, and of the system messages that opened the call's."""
    masked_tools: Mapping[str, tuple[str, Any]]
    """It has the new description and parameters of each tool that masking has changed, by name."""
    rest: Any


class Adapter(ABC, Generic[T]):
    """Each framework's adapter derives from this. `T` is the framework's account of one model call."""

    def __init__(
        self,
        client: Client | BlockingClient | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        config: str | Path | Mapping[str, Any] | None = None,
        session_id: PerCall[T] = None,
        owner: PerCall[T] = None,
    ) -> None:
        """Without a `client`, the engine runs in this process, under `config`. A wrong option raises `ConfigError`."""
        super().__init__()
        self._settings, self._session_id, self._owner = plain(settings or {}), session_id, owner
        self._framework = self._describe()
        self._takes_request = self._framework.format == "openai_responses"
        """If so, the framework's messages are a target's too, and the request's need not be read back."""
        if taken := [name for name in _FROM_THE_AGENT if self._settings.get(name) is not None]:
            raise ConfigError(*(f"settings.{name}: an adapter takes this from the agent" for name in taken))
        if "target" in self._settings:
            raise ConfigError("settings.target: the framework writes the request, so an adapter has no target")
        chosen = {name: value for name, value in self._settings.items() if value is not None}
        self._transport: Transport
        if client is None:
            own = _configuration(config)
            own.check_change("settings", chosen, None, chosen.get("profile"), "")
            self._transport = InProcess(own, loads if self._takes_request else parse_all_but_messages)
            in_force = own.settings(overrides=chosen)
            self._masking = Masking(own.engines[in_force.pipeline].processors, in_force)
        elif config is not None:
            raise ConfigError("config: with a client, the workers' configuration applies")
        else:
            self._transport, in_force = client.transport, SessionConfig.parse(chosen, under="settings")
            self._masking = Masking((), in_force)
        self.offers_history = in_force.history_tool
        self._transcripts = LRUCache[tuple[str, str, bool], Transcript](
            _TRANSCRIPT_BYTES, lambda transcript: min(transcript.weight, _TRANSCRIPT_BYTES)
        )

    async def manage(self, call: ModelCall) -> Managed:
        """Return the call's request. It raises as the client does, so no call goes out unmanaged."""
        return await asyncio.wrap_future(submit(_THREAD, self._manage(call)))

    def manage_blocking(self, call: ModelCall) -> Managed:
        return run_blocking(_THREAD, self._manage(call))

    @abstractmethod
    def _describe(self) -> Framework: ...

    def _ids(self, given: T, usual_session_id: str | None = None) -> tuple[str | None, str | None]:
        """Return a call's session id and owner. Ids are often numbers or UUIDs, so they are made strings."""
        options = (one(given) if callable(one) else one for one in (self._session_id, self._owner))
        session_id, owner = (None if value is None else str(value) for value in options)
        return session_id or usual_session_id, owner

    async def _manage(self, call: ModelCall) -> Managed:
        session_id, model = call.session_id or self._name_of(call), self._settings.get("model") or call.model
        target = "openai_responses" if self._takes_request else _target(model)
        # The tool is named in the request's markers only if this call can use it.
        can_read = self.offers_history and any(tool["name"] == HISTORY_TOOL_NAME for tool in call.tools)
        tools = [dict(tool) for tool in call.tools if not (can_read and tool["name"] == HISTORY_TOOL_NAME)]
        with self._transcript(session_id, target, can_read) as transcript:
            transcript.update(call.messages)
            opening = transcript.opening()
            system = "\n\n".join(filter(None, [call.instructions, *opening]))
            settings = self._settings_for(model, system, tools, target, can_read)
            request = await self._request(session_id, call, transcript.history(settings))
            sent_system, items, sent_tools = sections(request, target)
            shown = transcript.requests.restored(items) if transcript.requests else items
            messages = [*range(len(opening) if sent_system == system else 0), *shown]
        if "tools" not in settings:  # They are locked, so the session has not seen the agent's.
            sent_tools = await self._masking.json(tools, session_id)
        masked_tools = dict(_changed_tools(tools, sent_tools))
        rest = await self._masking.apply(call.rest, self._framework.mask_rest, session_id)
        return Managed(messages, None if sent_system == system else sent_system, masked_tools, rest)

    async def _request(self, session_id: str, call: ModelCall, history: WholeHistory) -> dict[str, Any]:
        usage = plain_reports({"usage": call.usage if history.last_answer else None})
        fields = {"session_id": session_id, "owner": call.owner, **usage}
        reply = await sync(self._transport.ask, history, history.previous_call(), fields)
        for warning in reply.warnings:
            warn_once(f"changed a request: {warning}")
        return reply.request or {}

    def _name_of(self, call: ModelCall) -> str:
        """Name a conversation that has no id. Strangers open alike, so each early call gets a session to itself."""
        opening = id_at_second_answer(call.messages, self._framework)
        return f"agent-{digest(dumps([call.owner, self._settings, opening])) if opening else uuid.uuid4().hex}"

    @contextmanager
    def _transcript(self, session_id: str, target: str, can_read: bool) -> Iterator[Transcript]:
        """Lend the session's transcript to one call. Another call at the same time gets a new one."""
        transcript = self._transcripts.pop(key := (session_id, target, can_read), None)
        if transcript is None:
            transcript = Transcript(self._framework, None if self._takes_request else RequestReader(target), can_read)
        try:
            yield transcript
        finally:
            self._transcripts[key] = transcript

    def _settings_for(
        self, model: str | None, system: str, tools: list[dict[str, Any]], target: str, can_read: bool
    ) -> dict[str, Any]:
        settings = {"model": model, "system_prompt": system or None, "tools": tools or None, **self._settings}
        settings |= {"history_tool": can_read, "target": target}
        if target == "anthropic":
            settings["cache_breakpoints"] = False  # The framework places its own.
        return {name: value for name, value in settings.items() if self._settings.get(name, True) is not None}


def masked_copy(mask: Mask, value: T, names: Iterable[str] | None = None) -> T:
    """Mask these of an object's attributes, or else all but its name. It is copied only if that changes it."""
    attributes = getattr(value, "__dict__", {})
    given = {name: attributes[name] for name in names or attributes.keys() - {"name"} if name in attributes}
    if (masked := mask.parameters(given)) != given:
        vars(value := copy(value)).update(masked)
    return value


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Put it around a framework's imports, so that their failure says how to install the framework."""
    try:
        yield
    except ImportError as error:
        advice = f"in a clone of ctxstream, pip install '.[{extra}]'"
        raise ImportError(f"this adapter needs an extra: {advice} ({error})") from error


def _configuration(config: str | Path | Mapping[str, Any] | None) -> Configuration:
    if not isinstance(config, Mapping):
        return Configuration.load(ConfigSources.of(config))
    sources = ConfigSources()
    return Configuration(sources.read(config), sources)


def _changed_tools(
    given: Sequence[Mapping[str, Any]], sent: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[str, tuple[str, Any]]]:
    """Every tool is in the request, in order. There an empty schema is filled in and nulls go, which is no change."""
    for tool, its in zip(given, sent, strict=False):
        description, schema = its.get("description") or "", its.get("parameters") or its.get("input_schema") or {}
        own = tool.get("parameters") or {}
        is_same_schema = own.items() <= schema.items() or without_nulls(own).items() <= schema.items()
        if description != (tool.get("description") or "") or not is_same_schema:
            yield tool["name"], (description, schema)


@lru_cache(maxsize=256)
def _target(model: str | None) -> str:
    """Choose the format that carries the most of what this model can take back, such as its signed reasoning."""
    if model is None:
        return "openai"
    facts = model_facts(SessionConfig.parse({"model": model}))
    if "claude" in facts.name:
        return "anthropic"
    return "openai_responses" if facts.is_openai and "audio" not in facts.name else "openai"


@lru_cache(maxsize=256)
def warn_once(warning: str) -> None:
    log.warning("ctxstream %s", warning)
