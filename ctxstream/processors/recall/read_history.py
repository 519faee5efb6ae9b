"""Answer the model's calls to `read_history`.

An answer is never stored. It is made from the messages before its call whenever the call is rendered, so it is the same
on every worker, and text that was edited or deleted since is gone from it too.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, compress, islice, repeat
from operator import attrgetter, contains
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
from ctxstream.processors.pausing import may_pause, with_pauses
from ctxstream.processors.recall.recall import terms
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
_STARTS_LINE, _EXACT, _OTHER_SIGNS, _OTHER_CASE = 4.0, 3.0, 2.0, 0.5
"""These are the scores of a phrase, and what it loses if it differs in case. Scattered words score 1 at most."""


class _Source(NamedTuple):
    """An earlier message, as the transforms left it. The first of its `ids` is shown, and any of them finds it."""

    position: int
    ids: tuple[str, ...]
    author: str
    text: str


class _Line(NamedTuple):
    """The characters from `start` to `end` of the source that has this number. A search matched them `at` there."""

    number: int
    start: int
    end: int
    source: _Source
    at: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def heading(self) -> str:
        return f"{self.source.ids[0]} {self.source.author} @{self.start}:"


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
    if _Archive not in ledger.scratch:
        ledger.scratch[_Archive] = _Archive(_sources(ledger))
    tokens = min(_page_tokens(ledger.target) // len(calls), most_tokens or _LARGEST_PAGE)
    origin, pages = entry.exchange.messages[0].origin.replace(kind="added"), {}
    for call in calls:
        page = _answer(call.arguments, ledger.scratch[_Archive], entry.position, tokens, ledger.target)
        pages[call.id] = Message("tool", page, tool_call_id=call.id, origin=origin)
    # Each takes the place of the note that its call has no result, if the pipeline wrote one.
    placed = [pages.pop(one.tool_call_id or "", one) for one in messages]
    return (*placed, *pages.values())


def look_up(ledger: Ledger, arguments: str) -> str:
    """Answer a call that the client makes itself, from the whole history. The arguments are JSON."""
    return _answer(arguments, _Archive(_sources(ledger)), math.inf, _page_tokens(ledger.target), ledger.target)


def _page_tokens(target: Format) -> int:
    return int(min(_SHARE_OF_BUDGET * input_budget(target.settings), _LARGEST_PAGE) / target.counter.safety_factor)


class _Archive:
    """The messages that the tool may read. Searches are rare, so it is kept for only one run, and has no index."""

    def __init__(self, sources: Iterable[_Source]) -> None:
        self.sources = sorted(sources, key=attrgetter("position"))
        self._found: dict[str, list[int]] = {}
        self.by_id: dict[str, set[int]] = defaultdict(set)
        for number, source in enumerate(self.sources):
            for id in source.ids:
                self.by_id[id].add(number)

    @cached_property
    def _lines(self) -> tuple[list[str], list[int], list[int]]:
        """Return all lines in lower case, the characters before each, and the index of each source's first line."""
        split = [_lower(source.text).split("\n") for source in with_pauses(self.sources)]
        lines = [line for own in split for line in own]
        return lines, [0, *accumulate(map(len, lines))], [0, *accumulate(map(len, split))]

    def search(self, query: str, before: float) -> list[_Line]:
        """Find the lines that hold the phrase or enough of its words: best first, then newest, and each only once."""
        _, _, firsts = self._lines
        end = firsts[bisect_left(self.sources, before, key=attrgetter("position"))]
        # A stem starts each form of its word, except that a final y has become i.
        stems = [term.removesuffix("i") or term for term in dict.fromkeys(terms(query)) if not term.startswith("=")]
        scored = list(self._by_words({stem: self._holding(stem, end)[-_MOST_MATCHES:] for stem in stems[:_MOST_WORDS]}))
        words = query.split()[:_MOST_WORDS]
        letters = re.findall(r"[^\W_]+", " ".join(words))
        rarest = min((self._holding(_lower(one), end) for one in letters[:_MOST_WORDS] or words), key=len)
        numbers = sorted({bisect_right(firsts, index) - 1 for index in rarest}, reverse=True)
        for line in islice(self._matches(numbers, r"[\W_]{1,8}".join(letters)), _MOST_MATCHES if letters else 0):
            scored.append((_OTHER_SIGNS, line))
        for line in islice(self._matches(numbers, r"\s+".join(map(re.escape, words))), _MOST_MATCHES):
            score = _EXACT if line.source.text[line.start : line.at].strip() else _STARTS_LINE
            scored.append((score if line.source.text.startswith(words[0], line.at) else score - _OTHER_CASE, line))
        distinct: dict[str, _Line] = {}
        for _, line in sorted(scored, key=lambda one: (-one[0], -one[1].number, one[1].start)):
            distinct.setdefault(line.text, line)
        return list(distinct.values())

    def _holding(self, text: str, end: int) -> list[int]:
        """Return the indexes below `end` of the lines that hold this text."""
        if text not in self._found:
            may_pause()
            lines = self._lines[0]
            self._found[text] = list(compress(range(len(lines)), map(contains, lines, repeat(text))))
        return self._found[text][: bisect_left(self._found[text], end)]

    def _by_words(self, found: dict[str, list[int]]) -> Iterator[tuple[float, _Line]]:
        """Score lines by the rarity of the stems that they hold. `found` has the indexes of each stem's lines."""
        lines, offsets, firsts = self._lines
        rarity = {stem: math.log(1 + _MOST_MATCHES / len(own)) if own else 1.0 for stem, own in found.items()}
        possible, common, candidates = sum(rarity.values()), 0.0, set[int]()
        for stem in sorted(found, key=rarity.__getitem__):
            # A line with only the commonest words cannot score enough, and there may be thousands of those.
            if (common := common + rarity[stem]) >= _LEAST_SHARE_OF_WORDS * possible:
                candidates.update(found[stem])
        for index in with_pauses(candidates):
            held = [(rarity[stem], at) for stem in found if (at := lines[index].find(stem)) >= 0]
            if (score := sum(one for one, _ in held)) >= _LEAST_SHARE_OF_WORDS * possible:
                number = bisect_right(firsts, index) - 1
                start = offsets[index] - offsets[firsts[number]] + index - firsts[number]
                end = start + len(lines[index])
                yield score / possible, _Line(number, start, end, self.sources[number], start + max(held)[1])

    def _matches(self, numbers: Iterable[int], pattern: str) -> Iterator[_Line]:
        """Yield the first match in each line of these sources."""
        find = re.compile(pattern, re.IGNORECASE).search
        for number in numbers:
            source, end = self.sources[number], 0
            while match := find(source.text, end):
                end = _line_end(source.text, match.end())
                yield _Line(number, _line_start(source.text, match.start()), end, source, match.start())


def _answer(given: str, archive: _Archive, before: float, tokens: int, target: Format) -> str:
    texts = target.settings.texts
    try:
        arguments = _Arguments.model_validate(loads(given))
    except (JsonError, ValidationError):
        return texts.history_usage
    id, query, offset = (arguments.id or "").strip(), (arguments.query or "").strip(), arguments.offset or 0
    if id:
        with_id = [archive.sources[number] for number in sorted(archive.by_id[id] | archive.by_id[f"#{id}"])]
        if not (named := [source for source in with_id if source.position < before]):
            return texts.history_unknown_id
        if not query:
            return _page_of_text("\n".join([source.text for source in named]), id, offset, tokens, target)
        archive = _Archive(named)
    return _page_of_hits(archive.search(query, before), offset, tokens, target) if query else texts.history_usage


def _sources(ledger: Ledger) -> Iterator[_Source]:
    """Yield the history's messages, without the tool's own calls and results."""
    own = (HISTORY_TOOL_NAME, ledger.target.history_tool_name)
    for entry in with_pauses(ledger.entries):
        messages = ledger.messages(entry)
        for message in messages:
            if (origin := message.origin).kind not in ("tool", "added") and origin.position >= 0:
                calls = [f"{call.name}:\n{_arguments(call)}" for call in message.tool_calls if call.name not in own]
                text = "\n".join(filter(None, [plain_text(message.replace(tool_calls=())), *calls]))
                yield _Source(origin.position, (f"#{origin.position}", origin.id), message.name or message.role, text)
        for result in results_in(messages, entry.exchange) if entry.is_tool_use else ():
            origin, call = result.message.origin, result.call
            if not (call and call.name in own):
                ids = (result.id, f"#{origin.position}", origin.id, *([call.id] if call else []))
                author = f"{call.name}({_one_line(_arguments(call))})" if call else "tool"
                yield _Source(origin.position, ids, author, plain_text(result.message))


def _arguments(call: ToolCall) -> str:
    """Arguments are decoded, so that a line of a file that the model wrote is a line here too."""
    values = argument_values(call)
    return "\n".join([value if len(values) == 1 or "\n" in value else f"{name}={value}" for name, value in values])


def _one_line(text: str) -> str:
    line = " ".join(text[: _LONGEST_ARGUMENTS * 4].split())
    return line if len(line) <= _LONGEST_ARGUMENTS else line[: _LONGEST_ARGUMENTS - 1] + "…"


def _lower(text: str) -> str:
    return text.replace("İ", "i").lower()  # It is the one letter whose lower case is longer, which would move offsets.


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


def _page_of_hits(hits: Sequence[_Line], offset: int, tokens: int, target: Format) -> str:
    """Return the matching lines from the one numbered `offset` on, with the lines around them as room allows."""
    texts, count = target.settings.texts, target.counter.count
    if offset >= len(hits):
        return texts.history_no_more if hits else texts.history_no_match

    def size_of(line: _Line, at_most: int) -> int:
        """For a line that is far too long, any number above `at_most` will do."""
        is_too_long = line.end - line.start > max(at_most, 0) * _MOST_CHARACTERS_PER_TOKEN
        return at_most + 1 if is_too_long else count(line.text)

    room = tokens - count(fill(texts.history_more_matches, offset=len(hits), matches=len(hits)))
    for_surroundings = room // 4
    shown: list[_Line] = []
    for line in hits[offset : offset + _MOST_HITS]:
        heading = count(line.heading) + 2
        allowed = room - heading - (for_surroundings if len(shown) >= _HITS_BEFORE_SURROUNDINGS else 0)
        if (size := size_of(line, allowed)) > allowed:
            # A line that would fit a page of its own waits for the next.
            if shown and (allowed < _EXCERPT_TOKENS or size_of(line, tokens // 2) <= tokens // 2):
                break
            size = min(allowed, 4 * _EXCERPT_TOKENS)
            line = line._replace(start=max(line.start, line.at - max(size, 0) // 2))
            line = line._replace(end=line.start + len(target.counter.edge(line.text, size)))
        shown.append(line)
        room -= heading + size
    for index in [*range(len(shown))] * _LINES_AROUND:
        line = shown[index]
        before = line._replace(start=_line_start(line.source.text, max(line.start - 1, 0)), end=line.start)
        after = line._replace(start=line.end, end=_line_end(line.source.text, line.end + 1))
        for more in (after, before):
            if (size := size_of(more, min(room, for_surroundings))) <= min(room, for_surroundings):
                shown[index] = line = line._replace(start=min(line.start, more.start), end=max(line.end, more.end))
                room -= size
    # The lines go in the order of the conversation, and neighbours are joined.
    spans: list[_Line] = []
    for line in sorted(shown):
        if spans and spans[-1].number == line.number and line.start <= spans[-1].end + 1:
            spans[-1] = spans[-1]._replace(end=max(line.end, spans[-1].end))
        else:
            spans.append(line)
    end = offset + len(shown)
    footer = fill(texts.history_more_matches, offset=end, matches=len(hits) - end) if end < len(hits) else ""
    return "\n\n".join([f"{span.heading}\n{span.text}" for span in spans]) + footer
