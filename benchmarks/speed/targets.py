"""CPU for one new turn as the history grows, for each target."""

from collections import defaultdict
from itertools import cycle, islice, product
from statistics import fmean, median

from benchmarks.speed.measuring import Row, Run, cpu_of, require, taking_turns
from benchmarks.speed.offline import Offline
from benchmarks.speed.workloads import Message, turn_of
from ctxstream.processors.formats import FORMATS
from ctxstream.processors.testing import assistant, call, result, user
from ctxstream.streams.config import Configuration

LENGTHS = (200, 2000)
BUDGET = 200_000
"""So that the longest history fits."""
WARM_UP, TIMED = 4, 12
"""Messages in each session."""


def measure(run: Run) -> list[Row]:
    configs = {target: Configuration({"target": target, "max_context_tokens": BUDGET}) for target in FORMATS}
    texts, samples = [message["content"] for message in run.workloads.chat.messages], defaultdict(list)
    for number, (target, length) in taking_turns(list(product(FORMATS, LENGTHS)), run.size(15, 1)):
        # Sessions of every length end on the same words, so that only the history differs.
        words = list(islice(cycle(texts), number * TIMED, number * TIMED + length))[::-1]
        samples[target, length].append(_turn(list(map(_message, range(length), words)), configs[target]))
    rows = []
    for target in FORMATS:
        short, long = (samples[target, length] for length in LENGTHS)
        times = {f"{length}_messages_us": median(samples[target, length]) * 1e6 for length in LENGTHS}
        rows.append({"target": target, **times, "times": median(b / a for a, b in zip(short, long, strict=True))})
    return rows


def _message(place: int, text: str) -> Message:
    """Every question is answered with the help of a tool."""
    call_id = f"call_{place // 4}"
    return [user(text), assistant(None, call(call_id, q=text[:40])), result(call_id, text), assistant(text)][place % 4]


def _turn(messages: list[Message], config: Configuration) -> float:
    """The step's time for a turn that gets a request."""
    offline, first = Offline(config), len(messages) - WARM_UP - TIMED
    offline.play(turn_of("s", 0, messages=messages[:first]))
    seconds = []
    for number in range(first, len(messages)):
        spent, outputs = cpu_of(offline.answer, offline.log(turn_of("s", number, message=messages[number])))
        if outputs.result:
            require(outputs.result.tokens.context >= outputs.result.tokens.history, "the history was compacted")
            seconds.append(spent)
    return fmean(seconds[WARM_UP // 2 :])
