"""Answer the model's calls to `read_history`.

An answer is never stored. It is made from the messages before its call whenever the call is rendered, so it is the same
on every worker, and text that was edited or deleted since is gone from it too.
"""

from collections.abc import Sequence

import orjson
from pydantic import BaseModel, NonNegativeInt, ValidationError

from ctxstream.processors.formats.base import Format
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.messages.message import Message, ToolCall
from ctxstream.processors.recall.line_search import search
from ctxstream.processors.recall.pages import page_of_hits, page_of_text
from ctxstream.processors.recall.sources import Source, sources_before
from ctxstream.processors.settings.history_tool import HISTORY_TOOL_NAME
from ctxstream.processors.settings.models import input_budget

_SHARE_OF_BUDGET, _LARGEST_PAGE = 0.25, 8000


class _Arguments(BaseModel, coerce_numbers_to_str=True, str_max_length=10_000):
    query: str | None = None
    id: str | None = None
    offset: NonNegativeInt | None = None


def with_answers(
    ledger: Ledger, entry: Entry, messages: Sequence[Message], most_tokens: int | None
) -> Sequence[Message]:
    """`messages`, which show the entry, with a page for each call to the tool that the backend has not answered."""
    answered = {one.tool_call_id for one in messages if one.origin.kind == "tool"}
    calls = [call for message in ledger.messages(entry) for call in message.tool_calls]
    calls = [call for call in calls if call.name == HISTORY_TOOL_NAME and call.id not in answered]
    if not calls:
        return messages
    target, sources = ledger.target, sources_before(ledger, entry.position)
    room = min(_SHARE_OF_BUDGET * input_budget(target.settings), _LARGEST_PAGE) / target.counter.safety_factor
    tokens = min(int(room / len(calls)), most_tokens or _LARGEST_PAGE)
    origin = entry.exchange.messages[0].origin._replace(kind="added")
    pages = {
        call.id: Message("tool", _answer(call, sources, tokens, target), tool_call_id=call.id, origin=origin)
        for call in calls
    }
    # Each takes the place of the note that its call has no result, if the pipeline wrote one.
    placed = [pages.pop(one.tool_call_id or "", one) for one in messages]
    return (*placed, *pages.values())


def _answer(call: ToolCall, sources: Sequence[Source], tokens: int, target: Format) -> str:
    texts = target.settings.texts
    try:
        arguments = _Arguments.model_validate(orjson.loads(call.arguments))
    except (orjson.JSONDecodeError, ValidationError):
        return texts.history_usage
    id, query, offset = (arguments.id or "").strip(), (arguments.query or "").strip(), arguments.offset or 0
    if id:
        named = [one for one in sources if not {id, f"#{id}"}.isdisjoint((one.id, *one.aliases))]
        if not named:
            return texts.history_unknown_id
        if not query:
            return page_of_text("\n".join([one.text for one in named]), id, offset, tokens, target)
        sources = named
    return page_of_hits(sources, search(sources, query), offset, tokens, target) if query else texts.history_usage
