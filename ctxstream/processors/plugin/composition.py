"""Processors made of processors. They nest to any depth."""

from collections.abc import Callable, Iterable, Iterator

from ctxstream.processors.engine.plan import applies
from ctxstream.processors.engine.whole import run_under_policy
from ctxstream.processors.errors import ProcessorError
from ctxstream.processors.plugin.base import BaseProcessor
from ctxstream.processors.plugin.context import PipelineContext


class Sequential(BaseProcessor):
    """Runs its processors in order, as one step. Each keeps its own error policy and time-out."""

    def __init__(self, processors: Iterable[BaseProcessor], name: str | None = None) -> None:
        self.processors = tuple(processors)
        self.configured(name=name)

    def choose(self, context: PipelineContext) -> Iterable[BaseProcessor]:
        return self.processors

    @property
    def is_async(self) -> bool:
        return any(processor.is_async for processor in self.processors)

    async def process(self, context: PipelineContext) -> PipelineContext:
        for processor in self.choose(context):
            if applies(processor, context.settings) and not context.is_aborted:
                context, error = await run_under_policy(processor, context)
                context.count(f"{processor.name}.skipped", error is not None)
        return context

    async def run(self, context: PipelineContext) -> PipelineContext:
        try:
            return await self.process(context.clone())
        except ProcessorError:
            raise  # It already names the step inside.
        except Exception as error:
            raise self.failure(error) from error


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
