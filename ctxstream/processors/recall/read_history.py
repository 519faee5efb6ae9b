"""Answer the model's calls to `read_history`.

An answer is never stored. It is made from the messages before its call whenever the call is rendered, so it is the same
on every worker, and text that was edited or deleted since is gone from it too.
"""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from pydantic import BaseModel, NonNegativeInt, ValidationError

from ctxstream.processors.compaction.words import plain_text
from ctxstream.processors.formats.base import Format
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.ledger.purposes import argument_values
from ctxstream.processors.ledger.shorten import results_in
from ctxstream.processors.messages.exchanges import HISTORY_TOOL_NAME
from ctxstream.processors.messages.json_text import JsonError, loads
from ctxstream.processors.messages.message import Message, ToolCall
from ctxstream.processors.recall.index import terms
from ctxstream.processors.settings.models import input_budget
from ctxstream.processors.settings.texts import fill

_SHARE_OF_BUDGET, _LARGEST_PAGE = 0.25, 8000
_MOST_CHARACTERS_PER_TOKEN = 12
_LINES_AROUND = 2
_HITS_BEFORE_SURROUNDINGS, _MOST_HITS = 4, 40
_EXCERPT_TOKENS = 60
_LONGEST_ARGUMENTS = 60
_MOST_WORDS = 32
_MOST_MATCHES = 2000
_LEAST_SHARE_OF_WORDS = 0.4
_STARTS_LINE, _EXACT, _OTHER_SIGNS = 4.0, 3.0, 2.0
"""Scores of a phrase. Scattered words score 1 at most."""


class EarlierMessage(NamedTuple):
    """The tool reads messages as the transforms left them. `aliases` are other ids that a model may have seen."""

    id: str
    aliases: tuple[str, ...]
    author: str
    text: str


class Line(NamedTuple):
    """The characters from `start` to `end` of the source at this index."""

    source: int
    start: int
    end: int


class Hit(NamedTuple):
    """A line, and the offset in its source at which it matched."""

    line: Line
    at: int


class _Arguments(BaseModel, coerce_numbers_to_str=True, str_max_length=10_000):
    query: str | None = None
    id: str | None = None
    offset: NonNegativeInt | None = None


def with_answers(
    ledger: Ledger, entry: Entry, messages: Sequence[Message], most_tokens: int | None
) -> Sequence[Message]:
    """Add a page to the entry's `messages` for each call to the tool that the backend has not answered."""
    answered = {one.tool_call_id for one in messages if one.origin.kind == "tool"}
    calls = [call for message in ledger.messages(entry) for call in message.tool_calls]
    calls = [call for call in calls if call.name == HISTORY_TOOL_NAME and call.id not in answered]
    if not calls:
        return messages
    target, sources = ledger.target, _sources_before(ledger, entry.position)
    tokens = min(_page_tokens(target) // len(calls), most_tokens or _LARGEST_PAGE)
    origin = entry.exchange.messages[0].origin._replace(kind="added")
    pages = {
        call.id: Message("tool", _answer(call.arguments, sources, tokens, target), tool_call_id=call.id, origin=origin)
        for call in calls
    }
    # Each takes the place of the note that its call has no result, if the pipeline wrote one.
    placed = [pages.pop(one.tool_call_id or "", one) for one in messages]
    return (*placed, *pages.values())


def look_up(ledger: Ledger, arguments: str) -> str:
    """Answer a call that the client makes itself, from the whole history. The arguments are JSON."""
    return _answer(arguments, _sources_before(ledger, math.inf), _page_tokens(ledger.target), ledger.target)


def _page_tokens(target: Format) -> int:
    return int(min(_SHARE_OF_BUDGET * input_budget(target.settings), _LARGEST_PAGE) / target.counter.safety_factor)


def _answer(given: str, sources: Sequence[EarlierMessage], tokens: int, target: Format) -> str:
    texts = target.settings.texts
    try:
        arguments = _Arguments.model_validate(loads(given))
    except (JsonError, ValidationError):
        return texts.history_usage
    id, query, offset = (arguments.id or "").strip(), (arguments.query or "").strip(), arguments.offset or 0
    if id:
        named = [one for one in sources if not {id, f"#{id}"}.isdisjoint((one.id, *one.aliases))]
        if not named:
            return texts.history_unknown_id
        if not query:
            return _page_of_text("\n".join([one.text for one in named]), id, offset, tokens, target)
        sources = named
    return _page_of_hits(sources, search(sources, query), offset, tokens, target) if query else texts.history_usage


def _sources_before(ledger: Ledger, position: float) -> list[EarlierMessage]:
    """List the messages that the tool may read, oldest first, without its own calls and results."""
    earlier = [entry for entry in ledger.entries if entry.position < position]
    return [source for entry in earlier for source in _sources(ledger, entry, position)]


def _sources(ledger: Ledger, entry: Entry, before: float) -> Iterator[EarlierMessage]:
    messages, own = ledger.messages(entry), (HISTORY_TOOL_NAME, ledger.target.history_tool_name)
    for message in messages:
        origin = message.origin
        if origin.kind not in ("tool", "added") and 0 <= origin.position < before:
            yield EarlierMessage(
                f"#{origin.position}", (origin.id,), message.name or message.role, _with_calls(message, own)
            )
    for result in results_in(messages, entry.exchange) if entry.is_tool_use else ():
        origin, call = result.message.origin, result.call
        if origin.position < before and not (call and call.name in own):
            aliases = (f"#{origin.position}", origin.id, *([call.id] if call else []))
            author = f"{call.name}({_one_line(_arguments(call))})" if call else "tool"
            yield EarlierMessage(result.id, aliases, author, plain_text(result.message))


def _with_calls(message: Message, skipped: Container[str | None]) -> str:
    """Arguments are decoded, so that a line of a file that the model wrote is a line here too."""
    calls = [f"{call.name}:\n{_arguments(call)}" for call in message.tool_calls if call.name not in skipped]
    return "\n".join(filter(None, [plain_text(message.replace(tool_calls=())), *calls]))


def _arguments(call: ToolCall) -> str:
    values = argument_values(call)
    return "\n".join([value if len(values) == 1 or "\n" in value else f"{name}={value}" for name, value in values])


def _one_line(text: str) -> str:
    line = " ".join(text[: _LONGEST_ARGUMENTS * 4].split())
    return line if len(line) <= _LONGEST_ARGUMENTS else line[: _LONGEST_ARGUMENTS - 1] + "…"


def search(sources: Sequence[EarlierMessage], query: str) -> list[Hit]:
    """Find the lines that hold the phrase or enough of its words: best first, then newest, and each only once.

    Searches are rare, so there is no index to keep.
    """
    scored = {line: (score, at) for line, score, at in _by_words(sources, query)}
    words = query.split()[:_MOST_WORDS]
    for line, at in _matches(sources, r"[\W_]{1,8}".join(re.findall(r"[^\W_]+", " ".join(words)))):
        scored[line] = _OTHER_SIGNS, at
    for line, at in _matches(sources, r"\s+".join(map(re.escape, words))):
        text = sources[line.source].text
        scored[line] = _EXACT if text[line.start : at].strip() else _STARTS_LINE, at
        if not text.startswith(words[0], at):  # It differs in case.
            scored[line] = scored[line][0] - 0.5, at
    distinct: dict[str, Hit] = {}
    for line in sorted(scored, key=lambda line: (-scored[line][0], -line.source, line.start)):
        distinct.setdefault(sources[line.source].text[line.start : line.end], Hit(line, scored[line][1]))
    return list(distinct.values())


def _by_words(sources: Sequence[EarlierMessage], query: str) -> Iterator[tuple[Line, float, int]]:
    # A stem starts each form of its word, except that a final y has become i.
    stems = [term.removesuffix("i") or term for term in dict.fromkeys(terms(query)) if not term.startswith("=")]
    scores: dict[Line, float] = defaultdict(float)
    rarest: dict[Line, tuple[float, int]] = {}
    possible = 0.0
    for stem in stems[:_MOST_WORDS]:
        found = list(_matches(sources, re.escape(stem)))
        rarity = math.log(1 + _MOST_MATCHES / len(found)) if found else 1.0
        possible += rarity
        for line, at in found:
            scores[line] += rarity
            rarest[line] = max(rarest.get(line, (0.0, 0)), (rarity, at))
    for line, score in scores.items():
        if score >= _LEAST_SHARE_OF_WORDS * possible:
            yield line, score / possible, rarest[line][1]


def _matches(sources: Sequence[EarlierMessage], pattern: str) -> Iterator[tuple[Line, int]]:
    """Yield the first match in each line, from the newest source back."""
    find, left = re.compile(pattern, re.IGNORECASE).search, _MOST_MATCHES if pattern else 0
    for index in range(len(sources) - 1, -1, -1):
        text, start = sources[index].text, 0
        while left and (match := find(text, start)):
            start, left = _line_end(text, match.end()), left - 1
            yield Line(index, _line_start(text, match.start()), start), match.start()


def _line_start(text: str, offset: int) -> int:
    return text.rfind("\n", 0, offset) + 1


def _line_end(text: str, offset: int) -> int:
    end = text.find("\n", offset)
    return len(text) if end < 0 else end


def _page_of_text(text: str, id: str, offset: int, tokens: int, target: Format) -> str:
    """Return the text from `offset` on. If it does not fit, the page says how to get the rest."""
    texts, rest = target.settings.texts, text[offset : offset + tokens * _MOST_CHARACTERS_PER_TOKEN]
    if offset and offset >= len(text):
        return texts.history_no_more
    if offset + len(rest) == len(text) and target.counter.count(rest) <= tokens:
        return rest if rest.strip() else texts.empty_result

    def footer(end: int) -> str:
        return fill(texts.history_more_text, id=id, offset=end, characters=len(text) - end)

    page = target.counter.edge(rest, tokens - target.counter.count(footer(len(text) // 2))) or rest[:1]
    if (whole_lines := page.rfind("\n") + 1) > len(page) // 2:
        page = page[:whole_lines]
    return page + footer(offset + len(page))


def _page_of_hits(
    sources: Sequence[EarlierMessage], hits: Sequence[Hit], offset: int, tokens: int, target: Format
) -> str:
    """Return the matching lines from the one numbered `offset` on, with the lines around them as room allows."""
    texts, count = target.settings.texts, target.counter.count
    if offset >= len(hits):
        return texts.history_no_more if hits else texts.history_no_match
    room = tokens - count(fill(texts.history_more_matches, offset=len(hits), matches=len(hits)))
    for_surroundings = room // 4
    shown: list[Line] = []
    for hit in hits[offset : offset + _MOST_HITS]:
        source = sources[hit.line.source]
        heading = count(_heading(source, hit.line.start)) + 2
        allowed = room - heading - (for_surroundings if len(shown) >= _HITS_BEFORE_SURROUNDINGS else 0)
        line = hit.line
        if (size := _size(source, line, allowed, target)) > allowed:
            # A line that would fit a page of its own waits for the next.
            if shown and (allowed < _EXCERPT_TOKENS or _size(source, line, tokens // 2, target) <= tokens // 2):
                break
            line, size = _excerpt(source, hit, min(allowed, 4 * _EXCERPT_TOKENS), target)
        shown.append(line)
        room -= heading + size
    for index in [*range(len(shown))] * _LINES_AROUND:
        line = shown[index]
        source = sources[line.source]
        before = line._replace(start=_line_start(source.text, max(line.start - 1, 0)), end=line.start)
        after = line._replace(start=line.end, end=_line_end(source.text, line.end + 1))
        for more in (after, before):
            if (size := _size(source, more, min(room, for_surroundings), target)) <= min(room, for_surroundings):
                shown[index] = line = line._replace(start=min(line.start, more.start), end=max(line.end, more.end))
                room -= size
    end = offset + len(shown)
    footer = fill(texts.history_more_matches, offset=end, matches=len(hits) - end) if end < len(hits) else ""
    return "\n\n".join([_quoted(sources[span.source], span) for span in _merged(shown)]) + footer


def _size(source: EarlierMessage, line: Line, at_most: int, target: Format) -> int:
    """Count the line's tokens. For a line that is far too long, any number above `at_most` will do."""
    if line.end - line.start > max(at_most, 0) * _MOST_CHARACTERS_PER_TOKEN:
        return at_most + 1
    return target.counter.count(source.text[line.start : line.end])


def _excerpt(source: EarlierMessage, hit: Hit, tokens: int, target: Format) -> tuple[Line, int]:
    start = max(hit.line.start, hit.at - max(tokens, 0) // 2)
    text = target.counter.edge(source.text[start : hit.line.end], tokens)
    return Line(hit.line.source, start, start + len(text)), tokens


def _merged(lines: Sequence[Line]) -> list[Line]:
    """Put the lines in the order of the conversation, and join neighbours."""
    spans: list[Line] = []
    for line in sorted(lines):
        if spans and spans[-1].source == line.source and line.start <= spans[-1].end + 1:
            spans[-1] = spans[-1]._replace(end=max(line.end, spans[-1].end))
        else:
            spans.append(line)
    return spans


def _quoted(source: EarlierMessage, span: Line) -> str:
    return f"{_heading(source, span.start)}\n{source.text[span.start : span.end]}"


def _heading(source: EarlierMessage, offset: int) -> str:
    return f"{source.id} {source.author} @{offset}:"
