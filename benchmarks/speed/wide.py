"""One turn that holds very many of something, at two sizes. Ten times as many should take about ten times the CPU."""

import base64
import gc
import json
import struct
from collections.abc import Callable
from typing import Any

from benchmarks.speed.measuring import Row, Run, cpu_of
from benchmarks.speed.offline import Offline
from benchmarks.speed.workloads import turn_of
from ctxstream.processors.formats import FORMATS
from ctxstream.processors.testing import assistant, call, result, system, user
from ctxstream.replay.files import FileTurn
from ctxstream.streams.config import Configuration

Json = dict[str, Any]

_TOKENS_EACH = 80
"""The budget grows with the turn, so that the same share of it is compacted at both sizes."""
_PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 400, 400) + bytes(9)
_IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(_PNG).decode()}"}}
_FILE = {"type": "file", "file": {"filename": "a.txt", "file_data": "data:text/plain;base64,U2hlbGYgb25lLg=="}}
_UNNAMED_RESULT = {"role": "tool", "name": "lookup", "content": "On time."}
_ASK = user("Which order is late?")


def _record(number: int) -> str:
    return json.dumps({"order_id": f"ORD-{number}", **{f"note_{n}": f"shelf {number} bay {n}" for n in range(8)}})


def _steps(size: int) -> list[Json]:
    return [one for n in range(size) for one in (assistant(None, call(f"c{n}", n=n)), result(f"c{n}", _record(n)))]


def _parallel(size: int) -> list[Json]:
    calls = [call(f"c{number}", "lookup", n=number) for number in range(size)]
    return [_ASK, assistant(None, *calls), *(result(f"c{number}", _record(number)) for number in range(size))]


def _items(size: int) -> list[Json]:
    calls = [{"type": "function_call", "call_id": f"c{n}", "name": "lookup", "arguments": "{}"} for n in range(size)]
    return [*calls, *({"type": "function_call_output", "call_id": f"c{n}", "output": "On time."} for n in range(size))]


def _blocks(size: int) -> list[Json]:
    calls = [{"type": "tool_use", "id": f"c{n}", "name": "lookup", "input": {}} for n in range(size)]
    results = [{"type": "tool_result", "tool_use_id": f"c{n}", "content": "On time."} for n in range(size)]
    return [assistant(calls), user(results)]


def _chat(size: int) -> list[Json]:
    return [(assistant if number % 2 else user)(_record(number)) for number in range(size)]


def _search(number: int) -> Json:
    return assistant(None, call(f"c{number}", "read_history", query=f"ORD-{number}"))


def _tool(number: int) -> Json:
    return {"type": "function", "function": {"name": f"tool_{number}", "description": f"Reads shelf {number}."}}


SHAPES: dict[str, Callable[[int], Json]] = {
    "chat": lambda size: {"messages": [*_chat(size), _ASK]},
    "user messages": lambda size: {"messages": [user(_record(number)) for number in range(size)]},
    "assistant messages": lambda size: {"messages": [_ASK, *(assistant(f"Shelf {n}.") for n in range(size)), _ASK]},
    "system messages": lambda size: {"messages": [_ASK, *(system(_record(n)) for n in range(size)), _ASK]},
    "opening system messages": lambda size: {"messages": [*(system(f"Rule {n}.") for n in range(size)), _ASK]},
    "pinned messages": lambda size: {"messages": [user(f"Rule {n}.") | {"pinned": True} for n in range(size)]},
    "JSON results": lambda size: {"messages": [_ASK, *_steps(size)]},
    "parallel calls": lambda size: {"messages": _parallel(size)},
    "answered parallel calls": lambda size: {"messages": [*_parallel(size), assistant("None."), _ASK]},
    "results before their calls": lambda size: {"messages": [_ASK, *_parallel(size)[:0:-1]]},
    "results of one call": lambda size: {"messages": [*_parallel(1), *(result("c0", _record(n)) for n in range(size))]},
    "results without ids": lambda size: {"messages": [*_parallel(size)[:2], *[_UNNAMED_RESULT] * size]},
    "calls as items": lambda size: {"messages": [_ASK, *_items(size)]},
    "calls as blocks": lambda size: {"messages": [_ASK, *_blocks(size)]},
    "calls to read_history": lambda size: {"messages": [*_chat(size), _ASK, *map(_search, range(size // 10))]},
    "files": lambda size: {"messages": [user([_FILE] * size)]},
    "parts": lambda size: {"messages": [user([{"type": "text", "text": _record(n)} for n in range(size)])]},
    "images": lambda size: {"messages": [user([_IMAGE] * size)]},
    "tools": lambda size: {"messages": [_ASK], "settings": {"tools": [_tool(number) for number in range(size)]}},
    "snippets": lambda size: {"messages": [_ASK], "knowledge": [{"text": _record(n)} for n in range(size)]},
}
VARIANTS: dict[str, tuple[str, Json]] = {
    **{target: ("append", {"target": target}) for target in FORMATS},
    "replace": ("replace", {}),
    "sync": ("sync", {}),
    "recall and masking": ("append", {"recall": True, "history_tool": True, "redact": True}),
}


def measure(run: Run) -> list[Row]:
    """Each turn goes through validation and the step. The least of several rounds is taken."""
    size, rounds = run.size(200, 10), run.size(2, 1)
    return [compare(shape, variant, size, rounds) for shape in SHAPES for variant in VARIANTS]


def compare(shape: str, variant: str, size: int, rounds: int) -> Row:
    small, large = (min(_seconds(shape, variant, one) for _ in range(rounds)) for one in (size, 10 * size))
    return {"many": shape, "variant": variant, "cpu_ms": large * 1e3, "times_cpu": large / small}


def prepared(shape: str, variant: str, size: int) -> tuple[Offline, FileTurn]:
    op, settings = VARIANTS[variant]
    config = Configuration(settings | {"max_context_tokens": _TOKENS_EACH * size, "model": "any"})
    return Offline(config), turn_of("wide", 0, op=op, **SHAPES[shape](size))


def _seconds(shape: str, variant: str, size: int) -> float:
    offline, turn = prepared(shape, variant, size)
    gc.collect()
    return cpu_of(offline.play, turn)[0]
