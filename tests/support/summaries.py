"""Summary requests, and reading a worker's metrics."""

import itertools
import time

from prometheus_client.parser import text_string_to_metric_families

from ctxstream.streams.records.events import SummaryRequest, TranscriptLine

_numbers = itertools.count()


def now_ms():
    return int(time.time() * 1000)


def summary_request(*lines, session="greenhouse", seconds=600, **fields):
    """Each line is text from the user, or `(role, text)`. With none, the request differs from every other."""
    number = next(_numbers)
    pairs = [("user", line) if isinstance(line, str) else line for line in lines or [f"Water bed {number} at dawn."]]
    defaults = {"id": f"r{number}", "max_tokens": 100, "requested_at": now_ms(), "deadline": now_ms() + seconds * 1000}
    transcript = [TranscriptLine(role=role, text=text) for role, text in pairs]
    return SummaryRequest(session_id=session, transcript=transcript, **defaults | fields)


def metric(exposition, name, **labels):
    """The sum of the samples of `ctxstream_<name>` that have these labels, or None if there is none."""
    text = exposition if isinstance(exposition, str) else exposition.decode()
    values = [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"ctxstream_{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None
