"""What all adapters share: from one model call, as a framework is about to make it, to ctxstream's request for it."""

import logging
import uuid
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from cachetools import LRUCache

from ctxstream.adapters.request import ManagedRequest, RequestReader
from ctxstream.adapters.transcript import CallMessages, Transcript, id_at_second_answer
from ctxstream.processors.errors import ConfigError
from ctxstream.processors.formats import plain_format
from ctxstream.processors.messages.exchanges import HISTORY_TOOL_NAME
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.messages.message import Message
from ctxstream.processors.messages.sdk_objects import plain
from ctxstream.processors.plugin.context import Scope
from ctxstream.processors.settings.models import model_facts
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.tools import HISTORY_TOOL
from ctxstream.processors.transforms.redact import RedactionProcessor
from ctxstream.streams.client import BlockingClient, Client, Reply
from ctxstream.streams.client.loop_thread import LoopThread
from ctxstream.streams.client.messages import plain_reports
from ctxstream.streams.client.sync import sync
from ctxstream.streams.client.transport import Transport
from ctxstream.streams.config import ConfigSources, Configuration
from ctxstream.streams.in_process import InProcess
from ctxstream.streams.session.sync import digest

log = logging.getLogger(__name__)

READ_HISTORY = itemgetter("name", "description", "parameters")(HISTORY_TOOL["function"])
"""The name, description and parameters of the tool that an adapter registers."""

_FROM_THE_AGENT = ("system_prompt", "tools")
_TRANSCRIPT_BYTES = 256 * 2**20
_LOOP = LoopThread("ctxstream-adapters")
"""All adapters work on one loop, so that any number of threads and loops can share an adapter."""


class ModelCall(NamedTuple):
    """A call that a framework is about to make."""

    session_id: str | None
    owner: str | None
    model: str | None
    instructions: str | None
    messages: CallMessages
    tools: Sequence[Mapping[str, Any]]
    """Each has a `name`, and may have a `description`, `parameters` and `defer_loading`."""
    usage: Any = None
    """The usage that came with the model's last answer."""


class Managed(NamedTuple):
    """The request for a call."""

    request: ManagedRequest
    reader: RequestReader
    originals: Sequence[Message]
    """The call's messages, as read."""
    meanings: Sequence[str]
    opening: int
    """How many system messages the call's history opens with."""
    new_system: str | None
    """If not None, it takes the place of those messages and of the instructions."""
    masked_tools: Mapping[str, tuple[str, Any]]
    """The new description and parameters of each tool that masking has changed, by name."""

    def messages(self) -> list[int | Message]:
        """Return what the model is to get: the indexes of the call's own messages, and changed or new ones."""
        kept = range(self.opening if self.new_system is None else 0)
        return [*kept, *self.reader.restored(self.request.messages, self.meanings)]


class ContextManager:
    """Raises `ConfigError` at once for a wrong option."""

    def __init__(
        self,
        client: Client | BlockingClient | None,
        settings: Mapping[str, Any] | None,
        config: str | Path | Mapping[str, Any] | None,
    ) -> None:
        self._settings = plain(settings or {})
        if taken := [name for name in _FROM_THE_AGENT if self._settings.get(name) is not None]:
            raise ConfigError(*(f"settings.{name}: an adapter takes this from the agent" for name in taken))
        if "target" in self._settings:
            raise ConfigError("settings.target: the framework writes the request, so an adapter has no target")
        chosen = {name: value for name, value in self._settings.items() if value is not None}
        self._transport: Transport
        if client is None:
            own = _configuration(config)
            own.check_change("settings", chosen, None, chosen.get("profile"), "")
            self._transport, in_force = InProcess(own), own.settings(overrides=chosen)
        elif config is not None:
            raise ConfigError("config: with a client, the workers' configuration applies")
        else:
            self._transport, in_force = client.transport, SessionConfig.parse(chosen, under="settings")
        self.offers_history = in_force.history_tool
        self._known_settings = in_force
        self._transcripts = LRUCache[tuple[str, str, bool], Transcript](
            _TRANSCRIPT_BYTES, lambda transcript: min(transcript.weight, _TRANSCRIPT_BYTES)
        )

    def masked(self, text: str) -> str:
        """Mask text that a framework sends outside its messages, as the settings known in this process say."""
        redaction, scope = RedactionProcessor(), Scope(self._known_settings, "", plain_format("openai"))
        return (
            redaction.transform_message(Message("user", text), scope).text
            if redaction.applies(scope.settings)
            else text
        )

    async def manage(self, call: ModelCall) -> Managed:
        """Raises as the client does, so no call goes out unmanaged."""
        return await _LOOP.run(self._manage(call))

    def manage_blocking(self, call: ModelCall) -> Managed:
        """Do what `manage` does, for code without an event loop."""
        return _LOOP.run_blocking(self._manage(call))

    async def _manage(self, call: ModelCall) -> Managed:
        session_id, model = call.session_id or self._session_id(call), self._settings.get("model") or call.model
        # The tool is named in the request's markers only if this call can use it.
        can_read = self.offers_history and any(tool["name"] == HISTORY_TOOL_NAME for tool in call.tools)
        transcript = self._transcript(call, session_id, target := _target(call.messages.format, model), can_read)
        # Another call may update the transcript while this one waits.
        opening, originals, meanings = transcript.opening(), transcript.originals[:], transcript.meanings[:]
        system = "\n\n".join(filter(None, [call.instructions, *opening]))
        tools = [dict(tool) for tool in call.tools if not (can_read and tool["name"] == HISTORY_TOOL_NAME)]
        settings = self._settings_for(model, system, tools, target, can_read)
        history = transcript.history(call.messages.format, settings)

        def ask(turn: dict[str, Any]) -> Awaitable[Reply]:
            return self._transport.ask({"session_id": session_id, **turn})

        fields = {"owner": call.owner, **plain_reports({"usage": call.usage if history.last_answer else None})}
        reply = await sync(ask, history, history.previous_call(), fields)
        for warning in reply.warnings:
            _warn_once(warning)
        request = ManagedRequest.of(reply.request or {}, target)
        new_system = None if request.system == system else request.system
        masked_tools = dict(_changed_tools(settings.get("tools") or (), request.tools))
        return Managed(request, transcript.requests, originals, meanings, len(opening), new_system, masked_tools)

    def _session_id(self, call: ModelCall) -> str:
        """Name a conversation that has no id. Strangers open alike, so each early call gets a session to itself."""
        opening = id_at_second_answer(call.messages)
        return f"agent-{digest(dumps([call.owner, self._settings, opening])) if opening else uuid.uuid4().hex}"

    def _transcript(self, call: ModelCall, session_id: str, target: str, can_read: bool) -> Transcript:
        key = session_id, target, can_read
        transcript = self._transcripts.pop(key, None) or Transcript(target, can_read)
        transcript.update(call.messages)
        self._transcripts[key] = transcript
        return transcript

    def _settings_for(
        self, model: str | None, system: str, tools: list[dict[str, Any]], target: str, can_read: bool
    ) -> dict[str, Any]:
        settings = {"model": model, "system_prompt": system or None, "tools": tools or None, **self._settings}
        settings |= {"history_tool": can_read, "target": target}
        if target == "anthropic":
            settings["cache_breakpoints"] = False  # The framework places its own.
        return {name: value for name, value in settings.items() if self._settings.get(name, True) is not None}


def _configuration(config: str | Path | Mapping[str, Any] | None) -> Configuration:
    if not isinstance(config, Mapping):
        return Configuration.load(ConfigSources.of(config))
    sources = ConfigSources()
    return Configuration(sources.read(config), sources)


def _changed_tools(
    given: Sequence[Mapping[str, Any]], sent: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[str, tuple[str, Any]]]:
    """Every tool is in the request, in order. An empty schema is filled in there, which is no change."""
    for tool, its in zip(given, sent, strict=False):
        description, schema = its.get("description") or "", its.get("parameters") or its.get("input_schema") or {}
        is_same_schema = (tool.get("parameters") or {}).items() <= schema.items()
        if description != (tool.get("description") or "") or not is_same_schema:
            yield tool["name"], (description, schema)


@lru_cache(maxsize=256)
def _target(format: str, model: str | None) -> str:
    """Choose the format that carries the most of what this model can take back, such as its signed reasoning."""
    if format == "openai_responses" or model is None:
        return format if format == "openai_responses" else "openai"
    facts = model_facts(SessionConfig.parse({"model": model}))
    if "claude" in facts.name:
        return "anthropic"
    return "openai_responses" if facts.is_openai and "audio" not in facts.name else "openai"


@lru_cache(maxsize=256)
def _warn_once(warning: str) -> None:
    log.warning("ctxstream changed a request: %s", warning)
