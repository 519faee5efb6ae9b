"""One page of `read_history`'s answer. It fits the tokens that it is given, and says how to get the next."""

from collections.abc import Sequence

from ctxstream.processors.formats.base import Format
from ctxstream.processors.recall.line_search import Hit, Line, line_end, line_start
from ctxstream.processors.recall.sources import Source
from ctxstream.processors.settings.texts import fill

_MOST_CHARACTERS_PER_TOKEN = 12
_LINES_AROUND = 2
_HITS_BEFORE_SURROUNDINGS, _MOST_HITS = 4, 40
_EXCERPT_TOKENS = 60


def page_of_text(text: str, id: str, offset: int, tokens: int, target: Format) -> str:
    """Exactly the text from `offset` on, or as much as fits."""
    texts, rest = target.settings.texts, text[offset : offset + tokens * _MOST_CHARACTERS_PER_TOKEN]
    if offset and offset >= len(text):
        return texts.history_no_more
    if offset + len(rest) == len(text) and target.counter.count(rest) <= tokens:
        return rest if rest.strip() else texts.empty_result

    def footer(end: int) -> str:
        return fill(texts.history_more_text, id=id, offset=end, characters=len(text) - end)

    page = target.counter.start_of(rest, tokens - target.counter.count(footer(len(text) // 2))) or rest[:1]
    if (whole_lines := page.rfind("\n") + 1) > len(page) // 2:
        page = page[:whole_lines]
    return page + footer(offset + len(page))


def page_of_hits(sources: Sequence[Source], hits: Sequence[Hit], offset: int, tokens: int, target: Format) -> str:
    """The matching lines from the one numbered `offset` on, with the lines around them as room allows."""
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
        before = line._replace(start=line_start(source.text, max(line.start - 1, 0)), end=line.start)
        after = line._replace(start=line.end, end=line_end(source.text, line.end + 1))
        for more in (after, before):
            if (size := _size(source, more, min(room, for_surroundings), target)) <= min(room, for_surroundings):
                shown[index] = line = line._replace(start=min(line.start, more.start), end=max(line.end, more.end))
                room -= size
    end = offset + len(shown)
    footer = fill(texts.history_more_matches, offset=end, matches=len(hits) - end) if end < len(hits) else ""
    return "\n\n".join([_quoted(sources[span.source], span) for span in _merged(shown)]) + footer


def _size(source: Source, line: Line, at_most: int, target: Format) -> int:
    """Its tokens, or just a larger number than `at_most` if it is far too long."""
    if line.end - line.start > max(at_most, 0) * _MOST_CHARACTERS_PER_TOKEN:
        return at_most + 1
    return target.counter.count(source.text[line.start : line.end])


def _excerpt(source: Source, hit: Hit, tokens: int, target: Format) -> tuple[Line, int]:
    start = max(hit.line.start, hit.at - max(tokens, 0) // 2)
    text = target.counter.start_of(source.text[start : hit.line.end], tokens)
    return Line(hit.line.source, start, start + len(text)), tokens


def _merged(lines: Sequence[Line]) -> list[Line]:
    """In the order of the conversation, with neighbours joined."""
    spans: list[Line] = []
    for line in sorted(lines):
        if spans and spans[-1].source == line.source and line.start <= spans[-1].end + 1:
            spans[-1] = spans[-1]._replace(end=max(line.end, spans[-1].end))
        else:
            spans.append(line)
    return spans


def _quoted(source: Source, span: Line) -> str:
    return f"{_heading(source, span.start)}\n{source.text[span.start : span.end]}"


def _heading(source: Source, offset: int) -> str:
    return f"{source.id} {source.author} @{offset}:"
