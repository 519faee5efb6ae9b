"""The kinds of processor.

Any of them can run over the whole context. `Transform`, `BaseProvider` and `Compactor` see less, and a pipeline made
only of those costs a turn no more than its new messages do.
"""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Literal, Self

from ctxstream.processors.errors import ProcessorError
from ctxstream.processors.messages.exchanges import Exchange, Grouping
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message, Origin, is_blank
from ctxstream.processors.plugin.context import PipelineContext, Scope
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.memory import Memory

if TYPE_CHECKING:
    from ctxstream.processors.ledger.ledger import Ledger

ErrorPolicy = Literal["fail", "skip"]
Placement = Literal["head", "preface", "tail"]


class BaseProcessor(ABC):
    """Override `process`, with `def` or `async def`."""

    on_error: ErrorPolicy = "fail"
    """`skip` continues with the context as it was before this processor."""
    timeout: float = 5.0
    """Seconds allowed to an async `process`."""
    runs_before: tuple[type["BaseProcessor"], ...] = ()
    """Kinds of processor that must not come earlier. `ContextEngine.validate` checks it."""
    name: str = "BaseProcessor"
    """Defaults to the class's name."""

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
        return inspect.iscoroutinefunction(self.process)

    async def run(self, context: PipelineContext) -> PipelineContext:
        """`process` on a copy, with input and output checked. Any failure becomes a `ProcessorError`."""
        self._check(context, "was given")
        try:
            result = self.process(context.clone())
            if inspect.isawaitable(result):
                result = await self._within_timeout(result)
        except Exception as error:
            raise self.failure(error) from error
        self._check(result, "returned")
        return result

    def failure(self, error: Exception) -> ProcessorError:
        if isinstance(error, ProcessorError):
            return ProcessorError(error.processor, error.reason)
        return ProcessorError(
            self.name, f"{type(error).__name__}: {str(error)[:500]}".encode(errors="replace").decode()
        )

    async def _within_timeout(self, result: Awaitable[PipelineContext]) -> PipelineContext:
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                return await result
        except TimeoutError:
            if deadline.expired():
                raise ProcessorError(self.name, f"no result after {self.timeout:g} s") from None
            raise

    def _check(self, context: object, verb: str) -> None:
        if not isinstance(context, PipelineContext):
            raise ProcessorError(self.name, f"{verb} {type(context).__name__}, not a PipelineContext")
        if not isinstance(context.messages, list) or not all(map(is_message, context.messages)):
            raise ProcessorError(self.name, f"{verb} messages that are not a list of well-formed Message")


class Transform(BaseProcessor):
    """Changes one exchange at a time. Results are cached, so they must depend on the exchange and scope alone."""

    @abstractmethod
    def transform(self, exchange: Exchange, scope: Scope) -> Exchange:
        """Return a changed exchange, or the same one. Never change a message's parts in place."""

    def process(self, context: PipelineContext) -> PipelineContext:
        exchanges = Grouping(context.messages).exchanges
        context.messages = [message for one in exchanges for message in self.transform(one, context.scope).messages]
        return context


class MessageTransform(Transform):
    """A transform that needs only one message at a time."""

    @abstractmethod
    def transform_message(self, message: Message, scope: Scope) -> Message: ...

    def transform(self, exchange: Exchange, scope: Scope) -> Exchange:
        messages = []
        for message in exchange.messages:  # Before Python 3.12 a comprehension costs a call, and this path is hot.
            messages.append(self.transform_message(message, scope))
        return exchange if tuple(messages) == exchange.messages else exchange.with_messages(messages)

    def process(self, context: PipelineContext) -> PipelineContext:
        context.messages = [self.transform_message(message, context.scope) for message in context.messages]
        return context


class BaseProvider(BaseProcessor):
    """Adds text. Override `build`, and `should_inject` if it is not always wanted."""

    placement: Placement = "head"
    """`head` joins the system prompt. `preface` is a user message after it, for stable text that deserves no
    authority. `tail` is a user message before the current question, for text that changes with each question."""
    reads_messages = True
    """Set to False if the hooks use only `context.state` and `context.metadata`. That keeps the pipeline incremental;
    `context.messages` is then empty."""
    joins_any_system_message = False
    """Whether `head` text may join a system message in the middle of the history."""

    def should_inject(self, context: PipelineContext) -> bool:
        return True

    @abstractmethod
    def build(self, context: PipelineContext) -> str | Awaitable[str | None] | None:
        """The text to add, if any. May be `async def`."""

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.build)

    def process(self, context: PipelineContext) -> PipelineContext | Awaitable[PipelineContext]:
        text = self.build(context) if self.should_inject(context) else None
        return self._inject_later(context, text) if inspect.isawaitable(text) else self.inject(context, text)

    def inject(self, context: PipelineContext, text: str | None) -> PipelineContext:
        """The one injection rule: join the message that holds this place, or else make it."""
        if text:
            messages = context.messages
            index, exists = self._place_in(messages)
            if exists:
                messages[index] = messages[index].append_text(text)
            else:
                messages.insert(index, self.new_message(context, text))
            context.count("injected")
        return context

    def new_message(self, context: PipelineContext, text: str) -> Message:
        origin = Origin(self.placement, id=self.placement, at=context.state.now)
        return Message("system" if self.placement == "head" else "user", text, origin=origin)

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
    def compact(self, ledger: "Ledger") -> Memory:
        """Return the session's new memory. `ledger.adopt(memory)` shows what a candidate would cost."""

    def process(self, context: PipelineContext) -> PipelineContext:
        context.compactors += (self,)
        return context


def opens_request(message: Message) -> bool:
    """A system message, unless it was stored in the middle of the history."""
    return message.role in SYSTEM_ROLES and message.origin.kind not in SYSTEM_ROLES


def has_text(message: Message) -> bool:
    return not is_blank(message.text)


def is_message(value: object) -> bool:
    if not isinstance(value, Message) or value.role not in ("user", "assistant", "tool", *SYSTEM_ROLES):
        return False
    if not isinstance(value.content, list):
        return value.content is None or isinstance(value.content, str)
    return all(
        isinstance(part, dict) and "type" in part and (part["type"] != "text" or isinstance(part.get("text"), str))
        for part in value.content
    )
