"""What the requests hold and cost, by replay's scores, beside CliffCompaction, Headroom and LangChain."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from cliffcompaction.config import Config
from cliffcompaction.dialects import openai_chat
from cliffcompaction.engine import Engine
from msgspec.structs import replace

from benchmarks.speed.measuring import Row, Run
from benchmarks.speed.peers.headroom import HeadroomLibrary
from benchmarks.speed.peers.trimming import trimmed
from benchmarks.speed.workloads import Message, Workload
from ctxstream.processors import ContextResult
from ctxstream.processors.formats import plain_format
from ctxstream.processors.formats.base import REPLY_PRIMER
from ctxstream.processors.formats.reading import read_new
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.testing import play
from ctxstream.replay.scores.request import SentRequest
from ctxstream.replay.scores.scorer import Scorer
from ctxstream.replay.totals import SideTotals
from ctxstream.streams.session.cost import Cost, Meter

LOSSES = ("task", "instructions", "request", "plan", "edits", "lines", "values", "identifiers")
SCORES = ("requests", "invalid", "over_budget", *(f"{name}_lost" for name in LOSSES), "cost")
CASES = (("agent", 8000), ("support", 3000))
LONG_BUDGETS = (32_000, 64_000)
"""Long coding sessions are played beside CliffCompaction alone, the best of the peers on the other cases."""
PRICES = {"gpt-5.4": {"input_price": 1, "cache_read_price": 0.1, "cache_write_price": 1.25, "price_tiers": []}}
"""These are the usual ratios of a prompt cache, so that the costs do not move with one model's prices."""

Policy = Callable[[list[Message]], list[Message]]
"""Serves one conversation. It is given the whole history at each request, and returns the messages to send."""


def measure(run: Run) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder, closing(HeadroomLibrary(Path(folder))) as headroom:
        peers = {"cliffcompaction": _cliff, "headroom": partial(_headroom, headroom), "langchain": _langchain}
        rows = [row for shape, budget in CASES for row in _compare(getattr(run.workloads, shape), budget, peers)]
    best = {"cliffcompaction": _cliff}
    return rows + [row for budget in LONG_BUDGETS for row in _compare(run.workloads.long_agent, budget, best)]


def _compare(workload: Workload, budget: int, peers: Mapping[str, Callable[[int], Policy]]) -> Iterator[Row]:
    totals: defaultdict[str, SideTotals] = defaultdict(SideTotals)
    for conversation in workload.conversations:
        policies = {name: start(budget) for name, start in peers.items()}
        scorers = {name: Scorer() for name in ("ctxstream", *peers)}
        meters = {name: Meter() for name in scorers}
        history: list[Message] = []
        scored = 0
        for ours in play(_noting(conversation.messages, history), {"max_context_tokens": budget, "models": PRICES}):
            results = {"ctxstream": ours} | {name: _sent(ours, policy(history)) for name, policy in policies.items()}
            for name, result in results.items():
                for message in history[scored:]:
                    scorers[name].add_messages(read_new(message, None), totals[name].counts)
                scorers[name].add_request(result, totals[name].counts)
                totals[name].add_request(None, [_cost(meters[name], result, scorers[name].sent)])
                totals[name].counts["requests"] += 1
            scored = len(history)
        for name, scorer in scorers.items():
            for message in history[scored:]:
                scorer.add_messages(read_new(message, None), totals[name].counts)
    for name, side in totals.items():
        scores = {score: value for score, value in side.figures().items() if score in SCORES}
        yield {"workload": workload.name, "budget": budget, "contender": name} | scores


def _cost(meter: Meter, result: ContextResult, sent: SentRequest) -> Cost:
    """Price any contender's request by the scorer's counts, so that all are counted alike."""
    actions = {} if sent.extends_previous else {"compacted": 1}
    counted = replace(result, reused_tokens=sent.shared_tokens, actions=actions)
    return meter.request(result.settings, REPLY_PRIMER + sent.tokens, result.tokens.history, 0, counted)


def _noting(messages: list[Message], taken: list[Message]) -> Iterator[Message]:
    for message in messages:
        taken.append(message)
        yield message


def _sent(ours: ContextResult, messages: list[Message]) -> ContextResult:
    """A peer's request, for the same history and budget."""
    return replace(ours, request_json=dumps({"model": ours.settings.model, "messages": messages}))


def _cliff(budget: int) -> Policy:
    engine = Engine(Config(threshold_tokens=budget))
    return lambda history: engine.prepare({"messages": list(history)}, openai_chat.DIALECT).outgoing_body()["messages"]


def _headroom(library: HeadroomLibrary, budget: int) -> Policy:
    """As its manual has a caller's own loop do it: what was sent before is frozen, so that the prompt cache holds."""
    sent: list[Message] = []
    seen = 0

    def compress(history: list[Message]) -> list[Message]:
        nonlocal sent, seen
        sent = library.compress(sent + history[seen:], model_limit=budget, frozen_message_count=len(sent))
        seen = len(history)
        return sent

    return compress


def _langchain(budget: int) -> Policy:
    counted: list[tuple[Message, int]] = []
    count = plain_format("openai").count

    def trim(history: list[Message]) -> list[Message]:
        counted.extend((message, REPLY_PRIMER + count(message)) for message in history[len(counted) :])
        return [message for message, _ in trimmed(counted, budget)]

    return trim
