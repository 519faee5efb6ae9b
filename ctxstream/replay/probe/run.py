"""Ask the model about a sample, and add the results to a replay's figures."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, NamedTuple

from ctxstream.processors.engine.cache import RenderCache
from ctxstream.processors.errors import CannotFit, ConfigError, CtxstreamError
from ctxstream.processors.settings.models import input_budget, model_facts
from ctxstream.processors.state.memory import Memory
from ctxstream.replay.probe.answers import Asker, Body, body_of, open_cache
from ctxstream.replay.probe.cases import BuiltRequest, Case, Judged, ProbeAnswer, Sample, is_compacted
from ctxstream.replay.probe.figures import SCORES, SIDES
from ctxstream.replay.probe.marks import Marked, comparisons, marks_of, means
from ctxstream.streams.config import Configuration
from ctxstream.streams.config.service import ProbeConfig, user_cache
from ctxstream.streams.summarizer.endpoint import Endpoint, new_http_client
from ctxstream.streams.summarizer.failure import Reason
from ctxstream.streams.system.terminal import counted

_UNLIMITED = {"max_context_tokens": 2**31, "context_compression_threshold": 1, "max_turns": None, "history_count": None}


@asynccontextmanager
async def open_probe(config: Configuration) -> AsyncIterator["Probe"]:
    """Open it before the replay, so that a missing section or key is reported at once. It calls nothing yet."""
    if (probe := config.service.probe) is None:
        raise ConfigError("--probe needs a [probe] section that names the model to ask")
    own = {"model": probe.model, "max_output_tokens": probe.max_output_tokens, "request_params": {}}
    model, data_dir = config.settings().model_copy(update=_UNLIMITED | own), config.service.data_dir
    async with new_http_client() as client:
        endpoint = Endpoint(probe, client, "probe")
        with closing(open_cache(data_dir.expanduser() if data_dir else user_cache() / "probe")) as cache:
            asker = Asker(probe, model_facts(model), endpoint, cache)
            yield Probe(config, probe, asker, input_budget(model, probe.context_window))


class Probe(NamedTuple):
    config: Configuration
    probe: ProbeConfig
    asker: Asker
    window: int
    """The probe's model takes this many tokens of input."""

    async def run(self, sample: Sample, summary: dict[str, Any]) -> list[Judged]:
        """Add the scores and notes to `summary`, and return the answers for the report."""
        notes = [f"The probe leaves out {kind}." for kind in sorted(sample.left_out)]
        if not (cases := sample.cases):
            cause = "--probe found no compacted request that a recorded tool call or a question of `qa` can judge."
            raise CtxstreamError(" ".join([cause, *notes]))
        bodies = [await self._bodies(case) for case in cases]
        replies = iter(await self.asker.ask([body for sides in bodies for body in sides.values()]))
        judged, rejections = [], []
        for case, sides in zip(cases, bodies, strict=True):
            answers = {}
            for side, reply in zip(sides, replies, strict=False):
                if isinstance(reply, ProbeAnswer):
                    answers[side] = reply
                elif side != "whole" or reply.reason is not Reason.OVERFLOW:
                    rejections.append(self.asker.endpoint.explain(reply))
            if sides.keys() - answers.keys() <= {"whole"}:
                judged.append(Judged(case, answers, {side: marks_of(case, one) for side, one in answers.items()}))
        if not judged:
            raise CtxstreamError(f"the probe got no request answered for every side: {rejections[0]}")
        self._add_figures(summary, [each.marks for each in judged])
        if len(cases) < sample.size:
            notes.append(f"The traffic has only {counted(len(cases), 'request')} that the probe can judge.")
        if rejections:
            scored = f"the probe scores {len(judged):,} turns of {len(cases):,}. The first: {rejections[0]}"
            notes.append(f"The endpoint rejected {counted(len(rejections), 'request')}, and {scored}")
        if cut := sum(answer.cut_off for each in judged for answer in each.answers.values()):
            notes.append(f"Answers that stopped at probe.max_output_tokens, and were scored as they stood: {cut:,}.")
        summary["notes"] += notes
        return judged

    async def _bodies(self, case: Case) -> dict[str, Body]:
        """The whole history is masked but not compacted. It is sent only if it fits this model and the session's."""
        requests = dict(zip(SIDES, case.requests, strict=False))
        if case.history_tokens <= self.window:
            state = case.state._replace(settings=case.state.settings.model_copy(update=_UNLIMITED))
            with suppress(CannotFit):
                whole = await self.config.engines[state.settings.pipeline].run(state, Memory(), RenderCache())
                if not is_compacted(whole) and whole.abort_reason is None:
                    requests["whole"] = BuiltRequest(whole.request_json, whole.tokens.context)
        suffix = "" if case.calls else self.probe.question_suffix
        return {side: body_of(request, self.probe, suffix) for side, request in requests.items()}

    def _add_figures(self, summary: dict[str, Any], marks: list[Marked]) -> None:
        for side in marks[0].keys() - {"whole"}:
            summary[side] |= means(marks, side)
        summary["probe"] = {
            "model": self.probe.model,
            "requests": len(marks),
            "requests_by_score": {name: sum(name in each["new"] for each in marks) for name in SCORES},
            "whole": {"requests": sum("whole" in each for each in marks), **means(marks, "whole")},
            "comparisons": list(comparisons(marks)),
            **self.asker.spent,
            "dollars": self.asker.cost(self.asker.spent["input_tokens"], self.asker.spent["output_tokens"]),
        }
