"""The masking stage: `redact`, `redact_personal`, `redact_patterns` and the plugins with `redacts = True`.

A masker runs where it stands in the pipeline, so that later steps see masked text. If a step that may add text follows
it, it runs again after the last step. Compaction, recall and summary requests see only what comes out of that. The
engine passes all other text through `Masking.apply`: the settings that a request holds, and summaries.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ctxstream.processors.formats import plain_format
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.message import Message, Origin
from ctxstream.processors.plugin.base import (
    BaseProcessor,
    Compactor,
    MessageTransform,
    Sequential,
    Transform,
    applies,
    checked,
)
from ctxstream.processors.plugin.context import Metadata, PipelineContext, Placeholders, Scope, raw
from ctxstream.processors.plugin.mask import Mask
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.texts import Texts
from ctxstream.processors.state.agent import AgentState
from ctxstream.processors.state.history import History
from ctxstream.processors.state.memory import Memory, Summary
from ctxstream.processors.transforms.provider_rules import MessageCleanupProcessor, ProviderRulesProcessor
from ctxstream.processors.transforms.redact import RedactionProcessor, Redactor

T = TypeVar("T")
Walk = Callable[[Mask, T], T]
"""Applies one mask to the texts of a value."""

_RULES = RedactionProcessor()
_ADD_NO_TEXT = (RedactionProcessor, MessageCleanupProcessor, ProviderRulesProcessor)
_DEFAULT_TEXTS = Texts()


class Masking:
    """Holds all that masks in a pipeline under these settings. It is false if nothing does."""

    def __init__(
        self, pipeline: Sequence[BaseProcessor], settings: SessionConfig, placeholders: Placeholders | None = None
    ) -> None:
        self._pipeline, self._settings, self._placeholders = pipeline, settings, placeholders
        self.plugins = list(_plugins_in(pipeline, settings))
        self._maskers = [*self.plugins, *[_RULES] * _RULES.applies(settings)]

    def __bool__(self) -> bool:
        return bool(self._maskers)

    def steps_for(self, processor: BaseProcessor, is_last: bool = False) -> list[BaseProcessor]:
        """Return what runs in a processor's place. A masking plugin is made to cover every field, and never skipped."""
        if processor not in self.plugins:
            return [processor]
        if isinstance(processor, Transform):
            return [_PluginTransform(processor, is_last)]
        return [_DocumentReader(processor, is_last), _PluginProcessor(processor, is_last)]

    def last_steps(self, nested: Sequence[BaseProcessor], is_aborted: bool) -> Iterator[BaseProcessor]:
        """Yield the maskers that must run after the pipeline. `nested` are the members that its groups chose."""
        settled = list[BaseProcessor]()
        for processor in () if is_aborted else reversed(self._pipeline):
            if isinstance(processor, Compactor) or not applies(processor, self._settings):
                continue
            is_rules = type(processor) is RedactionProcessor and processor.on_error == "fail"
            settled.append(_RULES if is_rules else processor)
            if type(processor) not in _ADD_NO_TEXT:
                break
        for masker in self._maskers:
            is_wanted = is_aborted or masker is _RULES or masker in self._pipeline or masker in nested
            if is_wanted and masker not in settled:
                yield from self.steps_for(masker, is_last=True)

    async def apply(self, value: T, walk: Walk[T], session_id: str = "") -> T:
        scope = Scope(self._settings, session_id, plain_format(self._settings.target), self._placeholders)
        for masker in self._maskers:
            value = await _masked_by(masker, value, walk, scope)
        return value

    async def messages(self, messages: list[Message], session_id: str) -> list[Message]:
        return await self.apply(messages, lambda mask, given: list(map(mask.message, given)), session_id)

    async def json(self, value: Any, session_id: str = "") -> Any:
        """Mask the text in any part of a request body. Raises `CannotMask` or `ProcessorError`."""
        return await self.apply(value, Mask.parameters, session_id)

    async def settings(self) -> SessionConfig:
        """Mask the settings that reach a request other than in a message."""
        settings = self._settings
        with_usual_mark = Masking(
            self._pipeline, settings.model_copy(update={"texts": _DEFAULT_TEXTS}), self._placeholders
        )
        own = settings.texts.model_dump(exclude_defaults=True)
        texts = await with_usual_mark.apply(own, lambda mask, given: {name: mask.text(given[name]) for name in given})
        settings = settings.model_copy(update={"texts": settings.texts.model_copy(update=texts)})
        sent = {"tools": settings.tools, "request_params": settings.request_params}
        return settings.model_copy(update=await Masking(self._pipeline, settings, self._placeholders).json(sent))

    async def memory(self, memory: Memory, session_id: str, with_summary: bool) -> Memory:
        """Mask an LLM's new answer in the memory, and if asked also the summary."""
        if memory.pending and memory.pending.text:
            answer = await self.apply(memory.pending.text, lambda mask, text: mask.text(text), session_id)
            memory = memory._replace(pending=memory.pending._replace(text=answer))
        if with_summary:
            memory = memory._replace(summary=await self.apply(memory.summary, _masked_summary, session_id))
        return memory


def _plugins_in(
    steps: Iterable[BaseProcessor], settings: SessionConfig, all_mask: bool = False
) -> Iterator[BaseProcessor]:
    for step in steps:
        masks = all_mask or step.redacts
        if isinstance(step, Sequential):
            yield from _plugins_in(step.processors, settings, masks) if applies(step, settings) else ()
        elif masks and type(step) is not RedactionProcessor and not isinstance(step, Compactor):
            yield from [step] * applies(step, settings)


def _with_other_fields(mask: Mask, messages: Sequence[Message]) -> list[Message]:
    """A plugin has masked the words of these messages, and may know of nothing else in them."""
    return [mask.message(message, with_words=False) for message in messages]


def _masked_summary(mask: Mask, summary: Summary) -> Summary:
    prose, through, *sections = summary
    masked = [tuple(item._replace(text=mask.text(item.text)) for item in items) for items in sections]
    return Summary(prose and mask.text(prose), through, *masked)


async def _masked_by(masker: BaseProcessor, value: T, walk: Walk[T], scope: Scope) -> T:
    """A plugin that takes the whole context may be async, so it gets all the texts in one call."""
    if isinstance(masker, Transform):
        return walk(Redactor(scope) if masker is _RULES else _PluginMask(masker, scope), value)
    walk(table := _Table(scope.settings), value)
    if texts := list(table.texts):
        state = AgentState(History(), scope.settings, scope.session_id)
        messages = [_said(text, position) for position, text in enumerate(texts)]
        context = await masker.run(PipelineContext(state, messages, Metadata(lambda: 0, 0, state.model), scope))
        masked = {message.origin.position: message.text for message in context.messages}
        table.texts = {text: masked.get(index, scope.settings.texts.redacted) for index, text in enumerate(texts)}
    return walk(table, value)


def _said(text: str, position: int = 0) -> Message:
    """Plugins take messages, so any other text is shown to them as a user's."""
    return Message("user", text, origin=Origin("user", position))


class _Table(Mask):
    """Notes the texts that it is asked for, so that their masked forms can be filled in."""

    def __init__(self, settings: SessionConfig) -> None:
        super().__init__(settings)
        self.texts: dict[str, str] = {}

    def text(self, text: str) -> str:
        return self.texts.setdefault(text, text)


class _PluginMask(Mask):
    def __init__(self, plugin: Transform, scope: Scope) -> None:
        super().__init__(scope.settings)
        self._plugin, self._scope = plugin, scope

    def text(self, text: str) -> str:
        given = Exchange((_said(text),))
        try:
            output = checked(self._plugin.transform(given, self._scope), given, self._plugin).messages
        except Exception as error:
            raise self._plugin.failure(error) from error
        own = [message.text for message in output if message.origin.kind == "user"]
        return "\n".join(own or [message.text for message in output]) if output else self.settings.texts.redacted


@dataclass(unsafe_hash=True)
class _StandIn:
    """Steps for the same plugin in the same place are equal, so their cached output outlasts a plan."""

    plugin: BaseProcessor
    is_last: bool
    redacts = True

    def __post_init__(self) -> None:
        self.name = self.plugin.name


class _PluginTransform(_StandIn, Transform):
    plugin: Transform

    def transform(self, exchange: Exchange, scope: Scope) -> Exchange:
        output = checked(self.plugin.transform(exchange, scope), exchange, self)
        messages = _with_other_fields(_PluginMask(self.plugin, scope), output.messages)
        return exchange if messages == list(exchange.messages) else output.with_messages(messages)

    def process(self, context: PipelineContext) -> PipelineContext:
        context = self.plugin.process(context)
        context.messages = _with_other_fields(_PluginMask(self.plugin, context.scope), context.messages)
        return context


class _DocumentReader(_StandIn, MessageTransform):
    """A transform's output is cached, so this reads each PDF once for a plugin that runs on every turn."""

    def transform_message(self, message: Message, scope: Scope) -> Message:
        return Mask(scope.settings).message(message)


class _PluginProcessor(_StandIn, BaseProcessor):
    def process(self, context: PipelineContext) -> PipelineContext:
        raise NotImplementedError("`run` is overridden, so that only an async plugin needs an event loop")

    async def run(self, context: PipelineContext) -> PipelineContext:
        context = await self.plugin.run(context)
        context.messages = await _masked_by(self.plugin, raw(context.messages), _with_other_fields, context.scope)
        return context
