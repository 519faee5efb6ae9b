"""Tell what each message is for: by its structure and content, and by the table of conventions."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from operator import eq

from msgspec import Struct

from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.failures import failure_in
from ctxstream.processors.messages.json_text import JsonError, dumps, loads
from ctxstream.processors.messages.message import Message, ToolCall
from ctxstream.processors.messages.parts import kind_of
from ctxstream.processors.settings.session import BUILT_IN, Conventions, Purpose

_LASTING_PARTS = {"compaction", "tool_reference", "tool_search_output", "tool_search_tool_result"}
_LASTING_PARTS |= {"tool_addition", "tool_removal", "toolAddition", "toolRemoval"}
_LONG_SYSTEM_MESSAGE = 1000
_SHORT_TEXT, _LONGEST_REPLY = 400, 2000
_LONGEST_SCANNED = 20_000
_SHORTEST_TASK, _PROSE_SHARE = 30, 0.85

_HARNESS_TAG = re.compile(r"<(?!\w*(?:user|human|customer|query|question|request))([a-z]+[-_][\w-]+)[^<>]{0,200}>")
"""Harnesses wrap their notices in tags of several words, which HTML does not have. Some wrap the person's words too."""
_FILE = re.compile(r"[\w~@+./\\:-]*+(?<=\w)")
_WORD_WITH_DOT = re.compile(rf"(?<![^\s'\"=(`])[\w~@+/\\:-]*+\.{_FILE.pattern}")
_DOT_AND_LETTER = re.compile(r"\.[A-Za-z]")
_EXTENSION = re.compile(r"\.(?<=[^.:]\.)[A-Za-z]\w{0,5}$")  # With the dot first, a search skips ahead to it.
_PATCHED_FILE = re.compile(r"(?:\*\*\* (?:(?:Update|Add|Delete) File|Move to): |\+\+\+ b/)([^\n\"]{1,300}?)(?=\n|\\n)")
_SED_IN_PLACE = r"""sed -i(?:'[^']*+'|"(?:\\.|[^"\\])*+"|\\.|[^'"\\\n;&|])* """
_SHELL_WRITE = re.compile(
    rf"(?s)\b(?:cat (?:<<\S+ )?>>? ?|tee (?:-a )?|{_SED_IN_PLACE})([\w~./-]+\.[A-Za-z]\w{{0,5}})\b"
)
_CONFIRMS_CHANGE = re.compile(r"(?i)\b(?:updated|created|edited|modified|replaced|wrote|written)\b")
_PLAN_STATE = re.compile(r""": ?["'](?:(pending|in.progress|not.started|todo)|completed|done|cancell?ed|deleted)["']""")
_STEP_NUMBER = re.compile(r"\b\d{1,4}\b")
_POINTS_BACK = re.compile(r"(?i)\b(?:unchanged|not (?:been )?(?:changed|modified)|already (?:been )?read|same as)\b")
_NOT_PROSE = re.compile(r"[\W\d_](?<! (?! ))")
"""It finds all but letters and single spaces."""


class Reading(Struct):
    """What a message is for, or a call together with its results."""

    purpose: Purpose
    files: tuple[str, ...] = ()
    """The files that the call changes, or else those that it names. `names` has them without their folders."""
    names: tuple[str, ...] = ()
    index: int = -1
    """The place of the call among those of its exchange. It is -1 for a message, whose `call` is blank."""
    call: ToolCall = ToolCall("", "", "{}")
    messages: Sequence[Message] = ()
    """The call's results, or for a message all of its exchange."""
    is_typed: bool = False
    """Whether the message holds a person's words, which may follow instructions that a harness has added."""
    step: str = ""
    """The number of the one step of a plan that the call adds or updates. It is empty for a whole plan."""
    is_open: bool = False
    """Whether that step, or any step of the whole plan, is still to do."""
    points_back: bool = False
    """Whether the result only refers the model to an earlier one."""
    lines: Sequence[int] | None = None
    """The working set keeps here a hash of each line. The first `unique_lines` of them occur only once."""
    unique_lines: int = 0
    identifiers: dict[str, str] = {}
    """The local summary keeps here, while the exchange is shown, the identifiers in each of its texts."""


def purposes(exchanges: Iterable[Exchange], conventions: Conventions) -> dict[int, Purpose]:
    """Return the purpose of each stored message, by position. One that holds several has that of the last."""
    found: dict[int, Purpose] = {}
    is_opening = True
    for exchange in exchanges:
        own, *of_calls = readings(exchange, conventions)
        first, last = exchange.messages[0], of_calls[-1] if of_calls and own.purpose == "answer" else own
        is_opening = is_opening and first.role != "assistant"
        purpose = "instructions" if is_opening and own.purpose == "notice" else last.purpose
        found |= dict.fromkeys(first.origin.positions, purpose)
        found |= {result.origin.position: call.purpose for call in of_calls for result in call.messages}
    return found


def readings(exchange: Exchange, conventions: Conventions) -> tuple[Reading, ...]:
    """Read the exchange's first message, and then each of `calls_of` it."""
    first = exchange.messages[0]
    purpose = _purpose_of(first, conventions)
    files = () if first.role == "tool" else _named_files(first.text[:_LONGEST_SCANNED].split("\n"))
    may_be_typed = first.origin.kind == "user" and purpose in ("words", "instructions")
    is_typed = may_be_typed and (purpose == "words" or bool(typed_text(first, conventions)))
    found = [Reading(purpose, files, messages=exchange.messages, is_typed=is_typed)]
    for index, (call, results) in enumerate(calls_of(exchange)):
        found.append(reading := _read_call(call, results, conventions))
        reading.index, reading.call, reading.messages = index, call, results
    for reading in found:
        reading.names = tuple(map(_base_name, reading.files))
    return tuple(found)


def calls_of(exchange: Exchange) -> list[tuple[ToolCall, Sequence[Message]]]:
    """Pair each call with its results. A result that answers no call gets a blank one."""
    first = exchange.messages[0]
    if first.role == "tool":
        return [(ToolCall("", first.name or "", "{}"), [first])]
    return list(zip(first.tool_calls, exchange.results_by_call(), strict=True))


def typed_text(message: Message, conventions: Conventions) -> str:
    """Return a user message's text, without the notices that a harness has put before it."""
    texts = (_after_notices(part["text"], conventions) for part in message.parts if part["type"] == "text")
    return "\n".join(filter(None, texts))


def instructions_in(text: str, conventions: Conventions) -> int | None:
    """Return the offset at which a skill or a rule file starts in the text, if it holds one."""
    patterns = _instruction_patterns(tuple(conventions.marks.items()), conventions.instruction_files)
    text = "\n" + text
    return min([found.start(1) - 1 for pattern in patterns if (found := pattern.search(text))], default=None)


def argument_values(call: ToolCall) -> list[tuple[str, str]]:
    """List a call's values at any depth, each with its nearest name, and with JSON escapes undone."""
    try:
        unvisited, values = [("", loads(call.arguments))], []
    except JsonError:
        return [("", call.arguments)]
    while unvisited:
        name, value = unvisited.pop()
        if isinstance(value, dict | list):
            unvisited += reversed(value.items()) if isinstance(value, dict) else [(name, one) for one in value[::-1]]
        else:
            values.append((name, value if isinstance(value, str) else dumps(value).decode()))
    return values


@lru_cache(maxsize=16)
def _instruction_patterns(own_marks: tuple[tuple[str, str], ...], own_files: tuple[str, ...]) -> list[re.Pattern[str]]:
    """Compile patterns for a line that starts with a mark or names a rule file, in plain text and within JSON."""
    marks = [mark for mark, purpose in (BUILT_IN.marks | dict(own_marks)).items() if purpose == "instructions"]
    files = "|".join(map(re.escape, BUILT_IN.instruction_files + own_files))
    headers = rf"<[a-z]+[-_][\w-]+>\n.{{0,300}}[ /\\](?:{files})\b|--- [^\n\\]{{0,40}}: \S{{0,300}}(?:{files}) ---"
    starts = "|".join([*map(re.escape, marks), headers, r"---\nname: .*\ndescription: "])
    # A pattern that opens with a fixed character scans several times as fast as one that opens with a choice.
    return [re.compile(rf"{line_break}({starts})") for line_break in (r"\n", r"\\n")]


def _marked(text: str, conventions: Conventions) -> Purpose | None:
    for marks in (conventions.marks, BUILT_IN.marks):
        for mark in filter(text.startswith, marks):
            return marks[mark]
    return None


def _after_notices(text: str, conventions: Conventions) -> str:
    start = 0
    while True:
        ahead = text[start : start + _SHORT_TEXT]
        start, ahead = start + len(ahead) - len(ahead.lstrip()), ahead.lstrip()
        purpose, tag = _marked(ahead, conventions), _HARNESS_TAG.match(ahead)
        if purpose == "words":
            return text[start:]
        if tag and (end := text.find(f"</{tag[1]}>", start)) >= 0:
            start = end + len(f"</{tag[1]}>")
        elif purpose == "notice" and (end := text.find("\n", start)) >= 0:
            start = end + 1
        else:
            return "" if purpose else text[start:]


def _purpose_of(message: Message, conventions: Conventions) -> Purpose:
    kinds = set(map(kind_of, message.parts))
    if message.origin.kind == "head" or kinds & _LASTING_PARTS:
        return "instructions"
    if "agent_message" in kinds:
        return "delegation"
    if message.role in ("assistant", "tool"):
        return "answer" if message.role == "assistant" else "output"
    text = message.text
    if instructions_in(text, conventions) is not None:
        return "instructions"
    if message.role != "user":
        return "instructions" if len(text) >= _LONG_SYSTEM_MESSAGE else "notice"
    if kinds - {"text"} or typed_text(message, conventions):
        return "words"
    return _marked(text, conventions) or "notice"


def _read_call(call: ToolCall, results: Sequence[Message], conventions: Conventions) -> Reading:
    if any(kind_of(part) in _LASTING_PARTS for result in results for part in result.parts):
        return Reading("instructions")
    values = [value for _, value in argument_values(call)]
    output = "\n".join([result.text for result in results])
    changed = _changed_files(values, output)
    files = changed or _named_files(values)
    marked = _marked(output, conventions)
    marked = None if marked == "plan" and len(output) >= _SHORT_TEXT else marked  # A long result adds no step.
    purpose = conventions.tools.get(call.name) or BUILT_IN.tools.get(call.name) or marked
    if purpose == "plan" or (purpose is None and not changed and _is_plan(call, values, output)):
        return _read_plan(call, output)
    if purpose not in (None, "output") or call.name in conventions.tools:
        return Reading(purpose or "output", files if purpose in ("change", "view") else ())
    failed = files and failure_in(output[:_SHORT_TEXT], any(result.failed for result in results)) is not None
    if changed:
        return Reading("output" if failed else "change", changed)
    rule_files = BUILT_IN.instruction_files + conventions.instruction_files
    reads_rules = len(files) == 1 and _base_name(files[0]) in rule_files and not failed
    if reads_rules or instructions_in(output, conventions) is not None:
        return Reading("instructions", files)
    if len(output) < _LONGEST_REPLY and any(_is_answered(value, output) for value in values[:_SHORTEST_TASK]):
        return Reading("words")
    if not files and _is_prose(max(values, key=len, default=""), _SHORTEST_TASK) and _is_prose(output, _SHORT_TEXT):
        return Reading("delegation")
    return Reading("view" if files and not failed else "output", files, points_back=may_point_back(output))


def may_point_back(output: str) -> bool:
    """Say whether a result is a short remark that nothing has changed. It is quick, so that every turn can ask."""
    return len(output) < _SHORT_TEXT and bool(_POINTS_BACK.search(output))


def _base_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def _named_files(values: Iterable[str]) -> tuple[str, ...]:
    texts = (value[:_LONGEST_REPLY] for value in filter(_DOT_AND_LETTER.search, values))
    words = _WORD_WITH_DOT.findall(" ".join([word for text in texts for word in text.split() if "." in word]))
    return tuple([word for word in filter(_EXTENSION.search, dict.fromkeys(words)) if "://" not in word])


def _changed_files(values: Sequence[str], output: str) -> tuple[str, ...]:
    """A change is a patch, a shell command that writes a file, or a path beside the text that goes into it."""
    patched = [path for value in values for path in _PATCHED_FILE.findall(value)]
    commands = (value[: _LONGEST_REPLY if "sed -i" in value[:_SHORT_TEXT] else _SHORT_TEXT] for value in values)
    written = [path for command in commands for path in _SHELL_WRITE.findall(command)]
    words = [value for value in values if len(value) < _SHORT_TEXT and "\n" not in value]
    paths = [one for one in words if (_FILE.fullmatch(one) or one.startswith("/")) and "://" not in one]
    start = output[: 2 * _SHORT_TEXT].partition("\n")[0]
    echoed = [path for path in paths if "/" in path and path in start and f"{path}/" not in start]
    confirmed = echoed if echoed and _CONFIRMS_CHANGE.search(start) else []
    if patched or not (paths := confirmed or list(filter(_EXTENSION.search, paths))):
        return tuple(dict.fromkeys(patched or written))
    path = max(paths, key=lambda one: one.count("/"))
    *_, shorter, longer = sorted(["", "", *(value for value in values if value != path)], key=len)
    if (confirmed and longer) or "\n" in longer:
        return (path,)
    shared = [same for way in (1, -1) for same in takewhile(bool, map(eq, shorter[::way], longer[::way]))]
    return (path,) if len(shared) >= max(len(shorter) // 2, 8) else tuple(written)


def _is_plan(call: ToolCall, values: Sequence[str], output: str) -> bool:
    """A plan lists several steps with their states. An update has one state, a step's number and a short result."""
    states = len(_PLAN_STATE.findall(call.arguments))
    is_update = len(values) == 2 and any(map(_STEP_NUMBER.fullmatch, values)) and len(output) < _SHORT_TEXT
    return states > 1 or (states == 1 and (is_update or "[{" in "".join(call.arguments.split())))


def _read_plan(call: ToolCall, output: str) -> Reading:
    states = _PLAN_STATE.findall(call.arguments)
    is_one_step = len(states) <= 1 and "[" not in call.arguments[:_SHORTEST_TASK] and len(output) < _SHORT_TEXT
    number = _STEP_NUMBER.search(call.arguments if states else output) if is_one_step else None
    return Reading("plan", step=number[0] if number else "", is_open=not states or any(states))


def _is_answered(value: str, output: str) -> bool:
    """A question tool repeats its question in quotes, beside the answer."""
    return value.endswith(("?", "？")) and " " in value and any(f'"{value}"{sign}' in output for sign in "=:")


def _is_prose(text: str, shortest: int) -> bool:
    sample = text[:_LONGEST_REPLY]
    return len(text) >= shortest and " " in sample and len(_NOT_PROSE.sub("", sample)) >= _PROSE_SHARE * len(sample)
