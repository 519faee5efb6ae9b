"""What the operator's session settings mean for the proxy."""

from typing import Any

from ctxstream.gateway.access import Problem
from ctxstream.processors import ConfigError, KnowledgeProvider, MemoriesProvider, ProcessorError, TokenBudget
from ctxstream.processors.engine.masking import Masking
from ctxstream.processors.engine.plan import is_built_in
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.plugin.base import BaseProcessor, BaseProvider, Compactor, Transform, applies, flattened
from ctxstream.processors.plugin.mask import CannotMask
from ctxstream.processors.settings.models import input_budget, model_facts
from ctxstream.streams.config import Configuration
from ctxstream.streams.config.pipelines import build_engines
from ctxstream.streams.session.edits import passes_new_messages

_ADD_NO_PROMPT = TokenBudget | KnowledgeProvider | MemoriesProvider
_FIXED: dict[str, Any] = {
    "repair": False,  # The request is the caller's own, and so are its faults.
    "cache_breakpoints": False,  # If the operator asks for a mark, the gateway adds it.
    "history_tool": False,  # The caller would be handed calls of a tool that it does not have.
    "unknown_model_tokens": 2**31 - 1,  # If the provider refuses the request, the proxy retries with less.
    "variable_depth": 0,  # Braces in the caller's system prompt are its own.
}


class Policy:
    """A proxied session has its caller's `profile`, or else the default one or a canary. Raises `ConfigError`."""

    def __init__(self, config: Configuration, profile: str | None = None) -> None:
        service, resolved = config.service, config.profiles()
        canaries = [name for name, one in service.profiles.items() if one.share]
        possible, self.profile = [resolved[name] for name in ([profile] if profile else [None, *canaries])], profile
        self._config, self._possible, self.digest = config, possible, config.digest
        profiles = [service.profiles[settings.profile] for settings in possible if settings.profile]
        self._locked = {*service.locked, *(name for one in profiles for name in one.locked)}
        self._fixed = {name: value for name, value in _FIXED.items() if name not in self._locked}
        if all(settings.redact for settings in possible):
            self._fixed["redact"] = True  # In case the workers' file differs.
        if profile:
            self._fixed["profile"] = profile  # For the same reason.
        self.pipelines = {settings.pipeline for settings in possible}
        engines = build_engines({name: steps for name, steps in service.pipelines.items() if name in self.pipelines})
        running = [
            processor
            for settings in possible
            for processor in flattened(engines[settings.pipeline].processors)
            if applies(processor, settings.model_copy(update=self._fixed))
        ]
        self._maskings = [Masking(engines[settings.pipeline].processors, settings) for settings in possible]
        redacts = any(self._maskings)
        self.guards = [one.name for one in running if _may_be_guard(one) and service.gateway.mode == "manage"]
        checked = f"{self.guards[0]} must check it" if self.guards else None
        self.why_closed = "redaction is on" if redacts else checked
        """If a request may never be forwarded as it came, this says why."""
        if redacts and service.gateway.mode == "observe":
            raise ConfigError("gateway.mode: observe forwards every request unchanged, which redaction rules out")
        self.passes_new_messages = passes_new_messages(running) and not redacts
        self._adds_prompt = not all(isinstance(one, _ADD_NO_PROMPT) for one in running)
        self.marks_cache = all(
            one.cache_breakpoints and "cache_breakpoints" in one.model_fields_set for one in possible
        )

    def first_room(self, settings: dict[str, Any]) -> int:
        """Return the length up to which a new conversation's request surely stays as it is."""
        sizing = {name: value for name, value in settings.items() if name in ("target", "model", "request_params")}
        rooms = []
        for possible in self._possible:
            try:
                chosen = self._config.settings(dumps(sizing | {"profile": possible.profile}))
            except ConfigError:
                return 0
            tokens = input_budget(chosen) * chosen.context_compression_threshold
            tokens = min(tokens, chosen.compact_from_tokens or tokens)
            rooms.append(int(tokens / model_facts(chosen).token_safety_factor))  # A byte is a token at most.
        return 0 if self._adds_prompt else min(rooms)

    async def masked(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Mask all of a body that is about to leave. Raises `Problem`."""
        try:
            for masking in self._maskings:
                fields = await masking.json(fields)
        except (CannotMask, ProcessorError) as error:
            raise Problem("invalid_turn" if isinstance(error, CannotMask) else "processor_failed", str(error)) from None
        return fields

    def settings(self, target: str, **of_the_call: Any) -> dict[str, Any]:
        """Return the settings of a call's turn, without those that the operator has locked."""
        wanted = self._fixed | of_the_call
        return {"target": target} | {name: value for name, value in wanted.items() if name not in self._locked}


def _may_be_guard(processor: BaseProcessor) -> bool:
    """Any plugin that takes the whole context may abort a request, unless the operator lets it be skipped."""
    has_other_job = isinstance(processor, Transform | BaseProvider | Compactor)
    return not (is_built_in(processor) or has_other_job or processor.on_error == "skip")
