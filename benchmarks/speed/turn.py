"""CPU for one new turn as the history grows, beside LangChain's `trim_messages`."""

from collections import defaultdict
from itertools import cycle, islice
from statistics import fmean, median

from langchain_core.messages import convert_to_messages

from benchmarks.speed.measuring import Row, Run, cpu_of, require, taking_turns
from benchmarks.speed.offline import Offline
from benchmarks.speed.peers.trimming import count_afresh, trim
from benchmarks.speed.workloads import Message, turn_of
from ctxstream.processors.testing import assistant, user
from ctxstream.streams.config import Configuration

LENGTHS = (20, 200, 2000)
BUDGET = 200_000
"""So that the longest history fits, and neither side drops anything."""
WARM_UP, TIMED = 2, 5
"""Exchanges in each session. The timed ones are centred on the stated length."""


def measure(run: Run) -> list[Row]:
    config, texts = Configuration({"max_context_tokens": BUDGET}), [m["content"] for m in run.workloads.chat.messages]
    samples = defaultdict(list)
    for number, length in taking_turns(LENGTHS, run.size(60, 3)):
        # Sessions of every length end on the same words, so that only the history differs.
        newest_first = islice(cycle(texts), number * 2 * TIMED, number * 2 * TIMED + length + TIMED)
        messages = [(user, assistant)[place % 2](text) for place, text in enumerate(newest_first)][::-1]
        samples[length].append((*_ctxstream(messages, config), _langchain(messages)))
    rows = []
    for length in LENGTHS:
        turn, exchange, langchain = (median(column) * 1e6 for column in zip(*samples[length], strict=True))
        ours = {"ctxstream_us": turn, "whole_exchange_us": exchange}
        rows.append({"messages": length, **ours, "langchain_us": langchain, "times_faster": langchain / turn})
    return [row | {"times_shortest": row["ctxstream_us"] / rows[0]["ctxstream_us"]} for row in rows]


def _ctxstream(messages: list[Message], config: Configuration) -> tuple[float, float]:
    """A user's turn through the step; and both hops of that turn and of the assistant's before it."""
    offline, first = Offline(config), len(messages) - 2 * (WARM_UP + TIMED)
    offline.play(turn_of("s", 0, messages=messages[:first]))
    requests, turns = [], []
    for number in range(first, len(messages)):
        logging, logged = cpu_of(offline.log, turn_of("s", number, message=messages[number]))
        answering, outputs = cpu_of(offline.answer, logged)
        turns.append(logging + answering)
        if outputs.result:
            requests.append(answering)
    require(len(outputs.result.request["messages"]) == len(messages), "ctxstream did not send the whole history")
    return fmean(requests[-TIMED:]), sum(turns[-2 * TIMED :]) / TIMED


def _langchain(messages: list[Message]) -> float:
    """Trimming alone: its message objects are made beforehand, and nothing is serialized."""
    history, seconds = convert_to_messages(messages), []
    for length in range(len(history) - 2 * (WARM_UP + TIMED - 1), len(history) + 1, 2):
        spent, kept = cpu_of(trim, history[:length], BUDGET, count_afresh)
        require(len(kept) == length, "LangChain did not keep the whole history")
        seconds.append(spent)
    return fmean(seconds[-TIMED:])
