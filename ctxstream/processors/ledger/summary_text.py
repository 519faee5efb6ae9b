"""Write a summary out, in sections."""

from operator import attrgetter

from ctxstream.processors.formats.base import Format
from ctxstream.processors.ledger.summary_fitting import fitted, id_of
from ctxstream.processors.messages.markup import element, quoted
from ctxstream.processors.settings.texts import Texts
from ctxstream.processors.state.memory import Memory, Summary


def summary_text(memory: Memory, target: Format) -> str | None:
    """The message that stands for what was removed. It is there, if only as a mark, whenever anything is covered."""
    summary, texts = memory.summary, target.settings.texts
    if memory.summary_room is not None:
        summary = fitted(summary, memory.summary_room, target)
    body = summary_body(summary, texts)
    if not body and not memory.source:
        return None
    heading = f"{texts.summary} {texts.summary_read_back}" if target.offers_history else texts.summary
    return element("summary", f"{heading}\n{quoted(body)}".rstrip())


def summary_body(summary: Summary, texts: Texts) -> str:
    """The LLM's prose, what was said, the calls, their latest results, and the index."""
    notes = [note for note in summary.notes if note.position >= summary.prose_through]
    with_output = set(map(id_of, summary.results))
    lines = [summary.prose] if summary.prose else []
    for heading, items in (
        (texts.summary_said, sorted([*summary.said, *notes], key=attrgetter("position"))),
        (texts.summary_calls, [call for call in summary.calls if id_of(call) not in with_output]),
        (texts.summary_results, summary.results),
    ):
        if items:
            lines += [heading, *(item.text for item in items)]
    if summary.identifiers:
        lines.append(" ".join([texts.summary_index, *(item.text for item in summary.identifiers)]))
    return "\n".join(lines)
