"""Processors made of processors. They nest to any depth."""

from collections.abc import Callable, Iterable, Iterator

from ctxstream.processors.errors import ProcessorError
from ctxstream.processors.plugin.base import BaseProcessor, applies
from ctxstream.processors.plugin.context import PipelineContext


class Sequential(BaseProcessor):
    """Runs its processors in order. Each keeps its own error policy and time-out."""

    def __init__(self, processors: Iterable[BaseProcessor], name: str | None = None) -> None:
        self.processors = tuple(processors)
        self.configured(name=name)

    def choose(self, context: PipelineContext) -> Iterable[BaseProcessor]:
        """The processors to run for this request."""
        return self.processors

    @property
    def is_async(self) -> bool:
        return any(processor.is_async for processor in self.processors)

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


def _listed(processors: BaseProcessor | Iterable[BaseProcessor]) -> tuple[BaseProcessor, ...]:
    return (processors,) if isinstance(processors, BaseProcessor) else tuple(processors)
