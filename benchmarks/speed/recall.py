"""The CPU that `recall` adds to a user's turn in a long session that has been compacted."""

import random
from itertools import cycle, islice
from statistics import fmean

from benchmarks.speed.measuring import Row, Run, cpu_of, require, taking_turns
from benchmarks.speed.offline import Offline
from benchmarks.speed.workloads import turn_of
from ctxstream.processors.testing import assistant, user
from ctxstream.streams.config import Configuration

BUDGET = 4000
QUESTION_WORDS = 15


def measure(run: Run) -> list[Row]:
    """The session grows a turn at a time. Each question is then the start of an old message, so that it matches."""
    length, questions = run.size(2000, 400), run.size(200, 10)
    texts = list(islice(cycle(message["content"] for message in run.workloads.chat.messages), length))
    sides = {on: Offline(Configuration({"max_context_tokens": BUDGET, "recall": on})) for on in (False, True)}
    for offline in sides.values():
        for place, text in enumerate(texts):
            offline.play(turn_of("s", place, message=(user, assistant)[place % 2](text)))
    asked = random.Random(0).sample(texts[: length // 2], questions)
    seconds, quoting = {False: [], True: []}, 0
    for number, on in taking_turns(list(sides), questions):
        offline, place = sides[on], length + 2 * number
        question = user(" ".join(asked[number].split()[:QUESTION_WORDS]) + "?")
        spent, outputs = cpu_of(offline.answer, offline.log(turn_of("s", place, message=question)))
        seconds[on].append(spent)
        quoting += bool(outputs.result.actions.get("recalled"))
        offline.play(turn_of("s", place + 1, message=assistant(texts[-1 - number])))
    require(quoting > questions / 2, f"recall quoted something for only {quoting} of {questions} questions")
    without, recalling = (fmean(seconds[on]) * 1e6 for on in (False, True))
    costs = {"without_us": without, "with_us": recalling, "added_us": recalling - without}
    return [{"messages": length, "questions": questions, "quoting": quoting, **costs}]
