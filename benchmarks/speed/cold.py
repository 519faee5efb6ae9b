"""From turn to request for a session that the worker must first read from its disk, and for the turn after."""

import time
from collections import defaultdict
from itertools import cycle
from statistics import median

from confluent_kafka import Consumer

from benchmarks.speed.contenders import Contender, contenders
from benchmarks.speed.measuring import Row, Run, require
from benchmarks.speed.turn import BUDGET, LENGTHS
from benchmarks.speed.workloads import turn_of
from ctxstream.processors.testing import assistant, user
from ctxstream.streams.files import FileTurn


def measure(run: Run) -> list[Row]:
    texts = cycle(message["content"] for message in run.workloads.chat.messages)
    sessions = [(f"{length}/{number}", length) for number in range(run.size(11, 1)) for length in LENGTHS]
    history = [
        turn_of(name, place, message=(user, assistant)[place % 2](next(texts)), emit=False)
        for name, length in sessions
        for place in range(length)
    ]
    waits = defaultdict(list)
    with contenders("ctxstream") as [ours]:
        ours.start_ctxstream().drain(history)
        worker = ours.workers.pop()
        worker.stop()
        ours.start_ctxstream(worker.data_dir)
        with ours.following(ours.names.contexts, ours.ends(ours.names.contexts)) as consumer:
            for number in range(run.size(500, 10)):
                _wait_ms(ours, consumer, turn_of(f"warm/{number}", 0, message=user(next(texts))))
            for name, length in sessions:
                for place, state in enumerate(("cold_ms", "hot_ms"), length):
                    turn = turn_of(name, place, message=user(next(texts)), settings={"max_context_tokens": BUDGET})
                    waits[length, state].append(_wait_ms(ours, consumer, turn))
    return [{"messages": n, **{state: median(waits[n, state]) for state in ("cold_ms", "hot_ms")}} for n in LENGTHS]


def _wait_ms(ours: Contender, consumer: Consumer, turn: FileTurn) -> float:
    started = time.perf_counter()
    ours.send(turn)
    reply = ours.next_record(consumer)
    waited = time.perf_counter() - started
    require(ours.check([turn], [reply]) == [True], "a turn got no request")
    return waited * 1e3
