"""The request that a case would be with no compaction: the ceiling for its scores."""

from ctxstream.processors.engine.cache import RenderCache
from ctxstream.processors.errors import CannotFit
from ctxstream.processors.settings.models import input_budget
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.memory import Memory
from ctxstream.streams.config import Configuration
from ctxstream.streams.config.probe import ProbeConfig
from ctxstream.streams.replay.probe.cases import Case, Request, is_compacted

_UNLIMITED = {"max_context_tokens": 2**31, "context_compression_threshold": 1, "max_turns": None, "history_count": None}


def model_settings(config: Configuration, probe: ProbeConfig) -> SessionConfig:
    """Settings by which to look up the probe's model in the table of models."""
    own = {"model": probe.model, "max_output_tokens": probe.max_output_tokens, "request_params": {}}
    return config.settings().model_copy(update=_UNLIMITED | own)


async def whole_history(case: Case, config: Configuration, probe: ProbeConfig) -> Request | None:
    """None unless it fits both the probe's model and the session's own. Redaction and the like still apply."""
    if case.history_tokens > input_budget(model_settings(config, probe), probe.context_window):
        return None
    state = case.state._replace(settings=case.state.settings.model_copy(update=_UNLIMITED))
    try:
        result = await config.engines[state.settings.pipeline].run(state, Memory(), RenderCache())
    except CannotFit:
        return None
    return None if is_compacted(result) or result.abort_reason is not None else Request.of(result)
