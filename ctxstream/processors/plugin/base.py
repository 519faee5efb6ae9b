"""The kinds of processor, and groups of them. A kind that sees less of the context costs a turn less."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from operator import attrgetter
from typing import Literal, Self, TypeVar

from ctxstream.processors.errors import ProcessorError
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.messages.exchanges import Exchange, Grouping
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message, Origin
from ctxstream.processors.plugin.context import MessageView, PipelineContext, Scope, common_prefix, raw
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.memory import Memory

T = TypeVar("T")
ErrorPolicy = Literal["fail", "skip"]
Placement = Literal["head", "preface", "tail"]
_NEW = Origin()
_KIND = attrgetter("origin.kind")
_TIMEOUT_PARTS = 10


class BaseProcessor(ABC):
    """A step of a pipeline that may change anything. Override `process`, with `def` or `async def`."""

    on_error: ErrorPolicy = "fail"
    """`skip` continues with the context as it was before this processor."""
    timeout: float = 5.0
    """Seconds allowed to an async `process`."""
    runs_before: tuple[type["BaseProcessor"], ...] = ()
    """Kinds of processor that must not come earlier. `ContextEngine.validate` checks it."""
    redacts: bool = False
    """Set to True if it masks text. It then gets all text that leaves, and no turn can do without it."""
    name: str = "BaseProcessor"
    """The name defaults to that of the class."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def configured(
        self, *, name: str | None = None, on_error: ErrorPolicy | None = None, timeout: float | None = None
    ) -> Self:
        """Set any of these on this instance, and return it."""
        self.name = name or self.name
        self.on_error = on_error or self.on_error
        self.timeout = timeout or self.timeout
        return self

    def applies(self, settings: SessionConfig) -> bool:
        """False leaves this processor out under these settings, at no cost."""
        return True

    @abstractmethod
    def process(self, context: PipelineContext) -> PipelineContext | Awaitable[PipelineContext]:
        """Change the context, which is this processor's own copy, and return it."""

    @property
    def is_async(self) -> bool:
        """Say whether running it needs an event loop."""
        return inspect.iscoroutinefunction(self.process)

    async def run(self, context: PipelineContext) -> PipelineContext:
        """Call `process` on a copy, and check its input and output. Any failure becomes a `ProcessorError`."""
        if not (isinstance(context, PipelineContext) and isinstance(context.messages, MessageView)):
            _check(self, context, "was given", [])
        try:
            result = await awaited(self, self.process(context.clone()))
        except ProcessorError:
            raise  # It already names a step inside this one.
        except Exception as error:
            raise self.failure(error) from error
        _check(self, result, "returned", context.messages)
        return result

    def failure(self, error: Exception) -> ProcessorError:
        """Return the error to raise for an exception of this processor."""
        if isinstance(error, ProcessorError):
            return ProcessorError(error.processor, error.reason)
        reason = f"{type(error).__name__}: {str(error)[:500]}"
        return ProcessorError(self.name, reason.encode(errors="replace").decode())


class Transform(BaseProcessor):
    """Changes one exchange at a time. Results are cached, so they must depend on the exchange and scope alone."""

    ignored_kinds: tuple[str, ...] = ()
    """It is not called for exchanges of these kinds, which it never changes. One with calls is of the kind `tool`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.ignored_kinds = vars(cls).get("ignored_kinds", ())  # A subclass may change what its parent does not.

    @abstractmethod
    def transform(self, exchange: Exchange, scope: Scope) -> Exchange:
        """Return a changed exchange, or the same one. Never change a message's parts in place."""

    def process(self, context: PipelineContext) -> PipelineContext:
        outputs = [
            checked(self.transform(one, context.scope), one, self) for one in Grouping(context.messages).exchanges
        ]
        context.messages = [message for output in outputs for message in output.messages]
        return context


class MessageTransform(Transform):
    """A transform that needs only one message at a time."""

    @abstractmethod
    def transform_message(self, message: Message, scope: Scope) -> Message:
        """Return a changed message, or the same one."""

    def transform(self, exchange: Exchange, scope: Scope) -> Exchange:
        changes = {}
        for message in exchange.messages:
            if (changed := self.transform_message(message, scope)) is not message:
                changes[id(message)] = _in_place_of(message, changed)
        if not changes:
            return exchange
        return exchange.with_messages(map(changes.get, map(id, exchange.messages), exchange.messages))

    def process(self, context: PipelineContext) -> PipelineContext:
        scope = context.scope
        context.messages = [_in_place_of(one, self.transform_message(one, scope)) for one in context.messages]
        return context


class BaseProvider(BaseProcessor):
    """Adds text. Override `build`, and `should_inject` if it is not always wanted."""

    placement: Placement = "head"
    """`head` joins the system prompt. `preface` is a user message after it, for stable text that deserves no
    authority. `tail` is a user message before the current question, for text that changes with each question."""
    reads_messages = True
    """Set to False if the hooks use only `context.state` and `context.metadata`. `context.messages` is then empty,
    which saves a little time."""
    joins_any_system_message = False
    """Whether `head` text may join a system message in the middle of the history."""

    def should_inject(self, context: PipelineContext) -> bool:
        """False adds nothing to this request, and `build` is not called."""
        return True

    @abstractmethod
    def build(self, context: PipelineContext) -> str | Awaitable[str | None] | None:
        """Return the text to add, if any. It may be `async def`."""

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.build)

    def process(self, context: PipelineContext) -> PipelineContext | Awaitable[PipelineContext]:
        text = self.build(context) if self.should_inject(context) else None
        return self._inject_later(context, text) if inspect.isawaitable(text) else self.inject(context, text)

    def inject(self, context: PipelineContext, text: str | None) -> PipelineContext:
        """Add the text to the message that holds this provider's place, or make that message."""
        if text:
            messages = context.messages
            index, exists = self._place_in(messages)
            if exists:
                messages[index] = messages[index].append_text(text)
            else:
                origin = Origin(self.placement, id=self.placement, at=context.state.now)
                messages.insert(index, Message("system" if self.placement == "head" else "user", text, origin=origin))
            context.count("injected")
        return context

    async def _inject_later(self, context: PipelineContext, text: Awaitable[str | None]) -> PipelineContext:
        return self.inject(context, await text)

    def _place_in(self, messages: list[Message]) -> tuple[int, bool]:
        if self.placement == "head":
            for index, message in enumerate(messages if self.joins_any_system_message else messages[:1]):
                if opens_request(message) or (self.joins_any_system_message and message.role in SYSTEM_ROLES):
                    return index, True
            return 0, False
        kinds = [message.origin.kind for message in messages]
        if self.placement in kinds:
            return kinds.index(self.placement), True
        if self.placement == "preface":
            return next((index for index, one in enumerate(messages) if not opens_request(one)), len(messages)), False
        return max((index for index, kind in enumerate(kinds) if kind == "user"), default=len(messages)), False


class Compactor(BaseProcessor):
    """Decides what to leave out. It runs after every other kind, wherever it stands in the pipeline."""

    @abstractmethod
    def compact(self, ledger: Ledger) -> Memory:
        """Return the session's new memory. `ledger.adopt(memory)` shows what a candidate would cost."""

    def process(self, context: PipelineContext) -> PipelineContext:
        context.compactors += (self,)
        return context


class Sequential(BaseProcessor):
    """Runs its processors in order. Each keeps its own error policy and time-out, and groups nest to any depth."""

    def __init__(self, processors: Iterable[BaseProcessor], name: str | None = None) -> None:
        self.processors = tuple(processors)
        self.configured(name=name)

    def choose(self, context: PipelineContext) -> Iterable[BaseProcessor]:
        """Return the processors to run for this request."""
        return self.processors

    @property
    def is_async(self) -> bool:
        return type(self).process is not Sequential.process or any(one.is_async for one in self.processors)

    async def process(self, context: PipelineContext) -> PipelineContext:
        for processor in self.choose(context):
            if applies(processor, context.settings) and not context.is_aborted:
                try:
                    context = await processor.run(context)
                except ProcessorError:
                    if processor.on_error != "skip":
                        raise
                    context.count(f"{processor.name}.skipped")
        return context


class Conditional(Sequential):
    """Runs `then` if `when(context)` holds, and `otherwise` if not."""

    def __init__(
        self,
        when: Callable[[PipelineContext], bool],
        then: BaseProcessor | Iterable[BaseProcessor],
        otherwise: BaseProcessor | Iterable[BaseProcessor] = (),
        name: str | None = None,
    ) -> None:
        self._when = when
        self._then, self._otherwise = _listed(then), _listed(otherwise)
        super().__init__((*self._then, *self._otherwise), name)

    def choose(self, context: PipelineContext) -> Iterable[BaseProcessor]:
        return self._then if self._when(context) else self._otherwise


def flattened(processors: Iterable[BaseProcessor]) -> Iterator[BaseProcessor]:
    for processor in processors:
        if isinstance(processor, Sequential):
            yield from flattened(processor.processors)
        else:
            yield processor


def applies(processor: BaseProcessor, settings: SessionConfig) -> bool:
    try:
        return processor.applies(settings)
    except Exception as error:
        raise processor.failure(error) from error


def checked(output: Exchange, given: Exchange, transform: Transform) -> Exchange:
    """Check a transform's output. Messages that it added get the exchange's position, and so stay with it."""
    if not isinstance(output, Exchange) or not all(map(_is_message, output.messages)):
        raise ProcessorError(transform.name, "returned something other than an Exchange of Messages")
    if type(output.messages) is tuple and "added" not in map(_KIND, output.messages):
        return output
    origin = given.messages[0].origin
    added = Origin("added", -1 if origin.kind == "head" else origin.position, step=origin.step)
    return output.with_messages([m.replace(origin=added) if m.origin.kind == "added" else m for m in output.messages])


def opens_request(message: Message) -> bool:
    """Say whether it is a system message, other than one that was stored in the middle of the history."""
    return message.role in SYSTEM_ROLES and message.origin.kind not in SYSTEM_ROLES


def _is_message(value: object) -> bool:
    if not isinstance(value, Message) or value.role not in ("user", "assistant", "tool", *SYSTEM_ROLES):
        return False
    if not isinstance(value.content, list):
        return value.content is None or isinstance(value.content, str)
    return all(
        isinstance(part, dict) and "type" in part and (part["type"] != "text" or isinstance(part.get("text"), str))
        for part in value.content
    )


def _in_place_of(old: Message, new: Message) -> Message:
    return new.replace(origin=old.origin) if isinstance(new, Message) and new.origin == _NEW else new


async def awaited(processor: BaseProcessor, result: T | Awaitable[T]) -> T:
    """An async result is awaited in a task of its own, which can be left behind if it ignores its cancellation."""
    if not inspect.isawaitable(result):
        return result
    task = asyncio.create_task(_outcome(result))
    try:
        # In parts, so that a processor is not blamed for time in which something else held up the event loop.
        for _ in range(_TIMEOUT_PARTS):
            await asyncio.wait([task], timeout=processor.timeout / _TIMEOUT_PARTS)
            if task.cancelled():
                raise ProcessorError(processor.name, "was cancelled")
            if task.done():
                if isinstance(outcome := task.result(), SystemExit):
                    raise outcome
                return outcome
    finally:
        task.cancel()
    raise ProcessorError(processor.name, f"no result after {processor.timeout:g} s")


async def _outcome(result: Awaitable[T]) -> T | SystemExit:
    """From a task, `SystemExit` would stop the event loop without passing through the processor's caller."""
    try:
        return await result
    except SystemExit as leaving:
        return leaving


def _check(processor: BaseProcessor, context: object, verb: str, checked: list[Message]) -> None:
    if not isinstance(context, PipelineContext):
        raise ProcessorError(processor.name, f"{verb} {type(context).__name__}, not a PipelineContext")
    messages = raw(context.messages) if isinstance(context.messages, list) else None
    if messages is None or not all(map(_is_message, messages[common_prefix(raw(checked), messages) :])):
        raise ProcessorError(processor.name, f"{verb} messages that are not a list of well-formed Message")


def _listed(processors: BaseProcessor | Iterable[BaseProcessor]) -> tuple[BaseProcessor, ...]:
    return (processors,) if isinstance(processors, BaseProcessor) else tuple(processors)
