"""From turn to request for a session that the worker must first read from its disk."""

import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle
from statistics import median

from confluent_kafka import Consumer

from benchmarks.speed.contenders import Contender, contenders
from benchmarks.speed.measuring import Row, Run, require
from benchmarks.speed.turn import BUDGET, LENGTHS
from benchmarks.speed.workloads import turn_of
from ctxstream.processors.testing import assistant, user
from ctxstream.replay.files import FileTurn

COMPACTED_BUDGET = 8000


def measure(run: Run) -> list[Row]:
    texts = cycle(message["content"] for message in run.workloads.chat.messages)
    shapes = [(length, BUDGET) for length in LENGTHS] + [(LENGTHS[-1], COMPACTED_BUDGET)]
    sessions = [(f"{shape}/{number}", shape) for number in range(run.size(7, 1)) for shape in shapes]
    histories = [_history(name, *shape, texts) for name, shape in sessions]
    waits = defaultdict(list)
    with contenders("ctxstream") as [ours]:
        ours.start_ctxstream()
        for history in histories:
            ours.drain(history)
        worker = ours.workers.pop()
        worker.stop()
        ours.start_ctxstream(worker.data_dir)
        with ours.following(ours.names.contexts, ours.ends(ours.names.contexts)) as consumer:
            for number in range(run.size(500, 10)):
                _wait_ms(ours, consumer, turn_of(f"warm/{number}", 0, message=user(next(texts))))
            for name, shape in sessions:
                for place, state in enumerate(("cold", "hot"), shape[0]):
                    turn = turn_of(name, place, message=user(next(texts)))
                    waits[shape, state].append(_wait_ms(ours, consumer, turn))
    return [
        {
            "messages": shape[0],
            "budget": shape[1],
            **{f"{one}_ms": median(waits[shape, one]) for one in ("cold", "hot")},
        }
        for shape in shapes
    ]


def _history(name: str, length: int, budget: int, texts: Iterator[str]) -> list[FileTurn]:
    settings = {"max_context_tokens": budget}
    return [
        turn_of(name, place, message=(user, assistant)[place % 2](next(texts)), settings=None if place else settings)
        for place in range(length)
    ]


def _wait_ms(contender: Contender, consumer: Consumer, turn: FileTurn) -> float:
    started = time.perf_counter()
    contender.send(turn)
    reply = contender.next_record(consumer)
    waited = time.perf_counter() - started
    require(contender.check([turn], [reply]) == [True], "a turn got no request")
    return waited * 1e3
