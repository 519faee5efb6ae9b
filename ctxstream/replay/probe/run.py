"""Ask the model about a sample, and add the results to a replay's figures."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing
from typing import Any

from ctxstream.processors.errors import ConfigError, CtxstreamError
from ctxstream.processors.settings.models import model_facts
from ctxstream.replay.probe import figures
from ctxstream.replay.probe.answers import AnswerCache, Asker, Body, Rejection, body_of
from ctxstream.replay.probe.cases import Case, Judged, ProbeAnswer, Sample, model_settings, whole_history
from ctxstream.replay.probe.marks import judge
from ctxstream.streams.config import Configuration
from ctxstream.streams.config.llm import ProbeConfig
from ctxstream.streams.summarizer.endpoint import Endpoint, new_http_client
from ctxstream.streams.system.terminal import counted
from ctxstream.streams.system.user_cache import user_cache


@asynccontextmanager
async def open_probe(config: Configuration) -> AsyncIterator["Probe"]:
    """Open it before the replay, so that a missing section or key is reported at once. It calls nothing yet."""
    if (probe := config.service.probe) is None:
        raise ConfigError("--probe needs a [probe] section that names the model to ask")
    data_dir = config.service.data_dir
    async with new_http_client() as client:
        endpoint = Endpoint(probe, client, "probe")
        with closing(AnswerCache(data_dir.expanduser() if data_dir else user_cache() / "probe")) as cache:
            yield Probe(config, probe, Asker(probe, model_facts(model_settings(config, probe)), endpoint, cache))


class Probe:
    def __init__(self, config: Configuration, probe: ProbeConfig, asker: Asker) -> None:
        self._config, self._probe, self._asker = config, probe, asker

    async def run(self, sample: Sample, summary: dict[str, Any]) -> list[Judged]:
        """Adds the scores and notes to `summary`, and returns the answers for the report."""
        left_out = [f"The probe leaves out {kind}." for kind in sorted(sample.left_out)]
        if not (cases := sample.cases):
            cause = "--probe found no compacted request that a recorded tool call or a question of `qa` can judge."
            raise CtxstreamError(" ".join([cause, *left_out]))
        bodies = [await self._bodies(case) for case in cases]
        replies = iter(await self._asker.ask([body for sides in bodies for body in sides.values()]))
        judged, rejections = [], []
        for case, sides in zip(cases, bodies, strict=True):
            got = {side: next(replies) for side in sides}
            answers = {side: reply for side, reply in got.items() if isinstance(reply, ProbeAnswer)}
            rejected = {side: reply for side, reply in got.items() if isinstance(reply, Rejection)}
            rejections += [reply.cause for side, reply in rejected.items() if not (side == "whole" and reply.too_long)]
            if rejected.keys() <= {"whole"}:
                judged.append(judge(case, answers))
        if not judged:
            raise CtxstreamError(f"the probe got no request answered for every side: {rejections[0]}")
        self._add_figures(summary, judged)
        summary["notes"] += [*left_out, *self._notes(sample, judged, rejections)]
        return judged

    async def _bodies(self, case: Case) -> dict[str, Body]:
        requests = dict(zip(figures.SIDES, case.requests, strict=False))
        if whole := await whole_history(case, self._config, self._probe):
            requests["whole"] = whole
        suffix = "" if case.calls else self._probe.question_suffix
        return {side: body_of(request, self._probe, suffix) for side, request in requests.items()}

    def _add_figures(self, summary: dict[str, Any], judged: list[Judged]) -> None:
        marks, spent = [each.marks for each in judged], self._asker.spent
        for side in marks[0].keys() - {"whole"}:
            summary[side] |= figures.means(marks, side)
        summary["probe"] = {
            "model": self._probe.model,
            "requests": len(marks),
            "requests_by_score": {name: sum(name in each["new"] for each in marks) for name in figures.SCORES},
            "whole": {"requests": sum("whole" in each for each in marks), **figures.means(marks, "whole")},
            "comparisons": list(figures.comparisons(marks)),
            **{name: spent[name] for name in ("calls", "cached", "input_tokens", "output_tokens")},
            "dollars": self._asker.cost(spent["input_tokens"], spent["output_tokens"]),
        }

    def _notes(self, sample: Sample, judged: list[Judged], rejections: list[str]) -> Iterator[str]:
        if (found := len(sample.cases)) < sample.size:
            yield f"The traffic has only {counted(found, 'request')} that the probe can judge."
        if rejections:
            yield (
                f"The endpoint rejected {counted(len(rejections), 'request')}, and the probe scores "
                f"{len(judged):,} turns of {found:,}. The first: {rejections[0]}"
            )
        if cut_off := sum(answer.cut_off for each in judged for answer in each.answers.values()):
            yield f"Answers that stopped at probe.max_output_tokens, and were scored as they stood: {cut_off:,}."
