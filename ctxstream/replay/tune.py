"""Find the cheapest settings whose losses on recorded traffic stay within limits.

1. The current settings are played on half of the sessions. They show which budgets could matter.
2. Budgets are tried from the largest down, a few at a time, until they lose too much.
3. Each other setting is switched at the best budget and at the next smaller one.
4. All candidates are played on the other half. The cheapest on the first half that holds up there is recommended.
"""

import pickle
import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, NamedTuple

from ctxstream.processors import CtxstreamError
from ctxstream.processors.settings.known_models import look_up
from ctxstream.replay import run
from ctxstream.replay.plan import Plan, Purpose, ReplayItem, Side
from ctxstream.replay.scratch import ScratchDatabase
from ctxstream.replay.totals import SideTotals, Totals
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.events import TurnEvent
from ctxstream.streams.system.terminal import counted, note, progress

_BUDGET = "max_context_tokens"
_SWITCHES = ("recall", "compact_when_idle")
_VARIED = (_BUDGET, *_SWITCHES)
_BUDGETS = [1000 * n for n in (800, 400, 256, 200, 160, 128, 100, 80, 64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2)]
_BUDGETS_AT_ONCE = 3
_DEFAULT_LIMITS = {
    "instructions_lost": 0.01,
    "request_lost": 0.01,
    "plan_lost": 0.01,
    "task_lost": 0.05,
    "edits_lost": 0.04,
    "lines_lost": 0.10,
    "values_lost": 0.05,
    "identifiers_lost": 0.05,
    "evidence_lost": 0.10,
}
_FAULTS = ("errors", "invalid", "over_budget")
_USES_OF_HISTORY = ("edits_used", "lines_used", "values_used", "identifiers_used", "questions")
_UNMEASURED = "loss not measurable"
_FEWEST_SESSIONS, _FEWEST_USES, _LEAST_SAVING = 10, 20, 0.03
_BYTES_WORTH_PROCESSES = 4 * 2**20


class Candidate(NamedTuple):
    settings: dict[str, Any]
    """These are laid over the configuration. The current settings are the candidate that has none."""
    halves: list[dict[str, Any]]
    """These are its figures on each half. Those of the half that chooses come first."""

    @property
    def cost(self) -> float:
        return self.halves[0]["cost"] or float("inf")


class Search:
    """A search keeps the traffic on disk, so that it is read once and played many times."""

    def __init__(self, config: Configuration, limits: Iterable[str], jobs: int | None) -> None:
        """`limits` are the values of `--limit`, which are laid over the defaults."""
        self._config, self._jobs = config, jobs
        self._limits = _DEFAULT_LIMITS | dict(map(_parse_limit, limits))
        self._disk = ScratchDatabase("items (session TEXT, item BLOB)")
        self.sizes, self._records = Counter[str](), Counter[str]()
        """These count the bytes and the records of each session."""
        self._overriding = defaultdict[str, set[str]](set)
        """For each varied setting, these are the sessions whose turns set it."""
        self._current = Candidate({}, [])
        self._candidates: list[Candidate] = []

    async def load(self, items: AsyncIterator[ReplayItem]) -> None:
        async for item in items:
            if not item.session_id:
                continue
            self._disk.execute("INSERT INTO items VALUES (?, ?)", (item.session_id, pickle.dumps(item)))
            value = item.record.value or b""
            self._records[item.session_id] += 1
            if item.purpose == Purpose.TRAFFIC:
                self.sizes[item.session_id] += len(value)
            if any(name.encode() in value for name in _VARIED) and isinstance(event := item.event()[0], TurnEvent):
                given = (event.fields.get("settings") or {}) | (event.fields.get("overrides") or {})
                for name in _VARIED:
                    if given.get(name) is not None:
                        self._overriding[name].add(item.session_id)

    async def run(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        # Sessions are dealt out in order of size, so that both halves have long and short ones.
        ranked = sorted(self.sizes, key=lambda name: (self.sizes[name], name))
        held_out = set(ranked[1::2] if len(ranked) >= _FEWEST_SESSIONS else ())
        choosing = set(ranked) - held_out
        budgets = self._budgets(await self._play([self._current], choosing))
        for start in range(0, len(budgets), _BUDGETS_AT_ONCE):
            await self._play([Candidate({_BUDGET: one}, []) for one in budgets[start:][:_BUDGETS_AT_ONCE]], choosing)
            if set(self._fails(self._candidates[-1])) - {_UNMEASURED}:
                break
        if switched := self._switched():
            await self._play(switched, choosing)
        recommended, verdict = None, f"There are too few sessions to tell. It takes at least {_FEWEST_SESSIONS}."
        passed = [one for one in self._candidates if not self._fails(one)]
        if held_out:
            await self._play(self._candidates, held_out)
            recommended, verdict = self._choose()
        shown = sorted(self._candidates, key=lambda one: (bool(one.settings), -one.settings.get(_BUDGET, 0)))
        return {
            "recommended": recommended,
            "verdict": verdict,
            "sessions": {"choosing": len(choosing), "held_out": len(held_out)},
            "limits": self._limits,
            "candidates": [
                {"settings": one.settings, **one.halves[-1], "choosing": one.halves[0], "fails": self._fails(one)}
                for one in shown
            ],
            "notes": list(self._notes(rejected=sum(bool(self._fails(one)) for one in passed))),
        }

    async def _play(self, candidates: list[Candidate], sessions: set[str]) -> Totals:
        """The candidates are the sides of one replay, so each record is parsed once for them all."""
        new = [one for one in candidates if not one.halves]
        doing = "Trying" if new else "Checking"
        note(f"{doing} {counted(len(candidates), 'candidate')} on {counted(len(sessions), 'session')}")
        sides = tuple(Side("", Configuration(self._config.values | one.settings)) for one in candidates)
        plan = Plan(sides, scored=True, learns=False, by=None if self._candidates else "session")
        work = len(sides) * sum(self.sizes[name] for name in sessions)
        jobs = self._jobs or (run.cores() if work > _BYTES_WORTH_PROCESSES else 1)

        async def items() -> AsyncIterator[ReplayItem]:
            for session_id, item in self._disk.execute("SELECT session, item FROM items ORDER BY rowid"):
                if session_id in sessions:
                    advance()
                    yield pickle.loads(item)

        with progress("records played", sum(self._records[name] for name in sessions)) as advance:
            totals = await run.replay(plan, items(), jobs=jobs)
        for candidate, sums in zip(candidates, totals.sides, strict=True):
            candidate.halves.append(_figures_of(sums))
        self._candidates += new
        return totals

    def _budgets(self, current: Totals) -> list[int]:
        """List the budgets that the model allows, down from the first that would hold the longest history."""
        counts = [sums.counts for sums, *_ in current.groups.values() if sums.counts["requests"]]
        if not counts:
            causes = "".join(f" Line {line}: {cause}" for line, cause in current.refusals[:1])
            raise CtxstreamError(f"no request came of this traffic; `ctxstream replay` shows its errors.{causes}")
        longest = max(2 * one["history_tokens"] / one["requests"] for one in counts)  # A history grows about evenly.
        settings = self._config.settings()
        model = look_up(settings.model, settings.models)
        limit = model.max_input_tokens or model.context_window or settings.max_context_tokens
        roomy = min((budget for budget in _BUDGETS if budget >= longest), default=limit)
        return [budget for budget in _BUDGETS if budget <= min(roomy, limit) and budget != settings.max_context_tokens]

    def _switched(self) -> list[Candidate]:
        now = self._config.settings()
        bounded = [one for one in self._candidates if one.settings or now.has_budget]
        bounded.sort(key=lambda one: one.settings.get(_BUDGET, now.max_context_tokens))
        best = min(range(len(bounded)), key=lambda n: (bool(self._fails(bounded[n])), bounded[n].cost), default=0)
        around = bounded[max(best - 1, 0) : best + 1]
        return [Candidate(one.settings | {name: not getattr(now, name)}, []) for one in around for name in _SWITCHES]

    def _fails(self, candidate: Candidate) -> list[str]:
        """Name each loss that is over its limit on either half, and each fault that is more common than it is now."""
        names: list[str] = []
        for own, now in zip(candidate.halves, self._current.halves, strict=True):
            allowed = self._limits | {name: now[name] for name in _FAULTS}
            # A saving comes from leaving text out, so it counts only if the traffic showed whether that was needed.
            is_unmeasured = own["uses_judged"] < _FEWEST_USES and (own["cost"] or 1) < (now["cost"] or 1)
            names += [name for name in allowed if (own[name] or 0) > allowed[name]] or [_UNMEASURED] * is_unmeasured
        return list(dict.fromkeys(names))

    def _pays(self, candidate: Candidate) -> bool:
        halves = zip(candidate.halves, self._current.halves, strict=True)
        return all((own["cost"] or 1) <= (now["cost"] or 1) * (1 - _LEAST_SAVING) for own, now in halves)

    def _choose(self) -> tuple[dict[str, Any] | None, str]:
        """The other half can reject a candidate, but it has no say in their order."""
        now_fails = ", ".join(self._fails(self._current))
        ranked = sorted((one for one in self._candidates if now_fails or self._pays(one)), key=lambda one: one.cost)
        if best := next((one for one in ranked if not self._fails(one)), None):
            cost, now = best.halves[-1]["cost"] or 1, self._current.halves[-1]["cost"] or 1
            verdict = f"These settings cost {cost:.2f} of sending the whole history. The current ones cost {now:.2f}"
            return best.settings, verdict + (f", and exceed the limit on {now_fails}." if now_fails else ".")
        if now_fails:
            return None, f"No candidate stays within the limits. The current settings exceed them on {now_fails}."
        if any(self._fails(one) == [_UNMEASURED] for one in ranked):
            return None, (
                "Some settings are cheaper, but there are too few tool calls and `qa` questions to tell what they "
                "lose. `ctxstream replay --probe` measures that with a model."
            )
        verdict = f"Nothing pays: no candidate within the limits saves {_LEAST_SAVING:.0%}. Keep the current settings."
        return None, verdict

    def _notes(self, rejected: int) -> Iterator[str]:
        if rejected:
            yield f"{counted(rejected, 'candidate')} passed on the first half, but failed on the second."
        service = self._config.service
        for name in _VARIED:
            if profiles := [key for key, profile in service.profiles.items() if name in profile.settings]:
                yield f"These profiles override {name}, so their sessions keep their own: {', '.join(profiles)}."
            if name not in service.locked and (sessions := self._overriding[name]):
                yield f"Turns override {name} in {counted(len(sessions), 'session')}. To vary it there, lock it."
        if Side("", self._config).has_llm:
            yield "Local summaries stood in for the LLM's, whose cost is not counted."


def _parse_limit(text: str) -> tuple[str, float]:
    found = re.fullmatch(r"\s*(\w+)\s*=\s*(\d*\.?\d+)\s*(%?)\s*", text)
    if not found or (share := float(found[2]) / (100 if found[3] else 1)) > 1:
        raise CtxstreamError(f'--limit "{text}": expected a name and a share, such as edits_lost=2%')
    if found[1] not in _DEFAULT_LIMITS:
        raise CtxstreamError(f'--limit "{text}": the names are {", ".join(_DEFAULT_LIMITS)}')
    return found[1], share


def _figures_of(totals: SideTotals) -> dict[str, Any]:
    every = totals.figures()
    every["evidence_lost"] = None if (recall := every["evidence_recall"]) is None else round(1 - recall, 9)
    every["uses_judged"] = sum(totals.counts[name] for name in _USES_OF_HISTORY)
    return {name: every[name] for name in ("cost", "dollars_saved", *_DEFAULT_LIMITS, *_FAULTS, "uses_judged")}
