"""Deciding whether what the model wrote is a summary."""

import re

from ctxstream.processors.tokens import count_text
from ctxstream.streams.summarizer.apis import Completion
from ctxstream.streams.summarizer.failure import NoSummary, Reason

_REASONING_TAG = re.compile(r"<(/?)(?:think|thinking|thought|reasoning)>", re.IGNORECASE)
_REFUSAL = re.compile(
    r"(?:(?:I['’]m |I am )?sorry|I apologi[sz]e|unfortunately|as an AI[^,.]{0,30})?[,.]? ?(?:but )?"
    r"I(?: can['’]?t| cannot| won['’]t|(?:['’]m| am) (?:unable|not able) to) "
    r"(?:help|assist|comply|summari[sz]e|provide|fulfil|do that|continue)"
    r"|[很非常]{0,2}(?:抱歉|对不起)[，,。]?但?我(?:无法|不能)",
    re.IGNORECASE,
)
_LONGEST_REFUSAL = 400
_NOTHING = {"none", "null", "n/a", "undefined"}


def accept(completion: Completion, max_tokens: int) -> str:
    """The summary, or `NoSummary`."""
    if completion.flaw:
        raise NoSummary(completion.flaw)
    text = _without_reasoning(completion.text).strip()
    if text.lower().rstrip(".") in _NOTHING or not any(map(str.isalnum, text)):
        raise NoSummary(Reason.BLANK)
    if len(text) <= _LONGEST_REFUSAL and _REFUSAL.match(text):
        raise NoSummary(Reason.REFUSED)
    if (tokens := count_text(text)) > max_tokens:
        raise NoSummary(Reason.TOO_LONG, f"{tokens} tokens, with room for {max_tokens}")
    return text


def _without_reasoning(text: str) -> str:
    kept: list[str] = []
    start, inside = 0, False
    for tag in _REASONING_TAG.finditer(text):
        closing = bool(tag[1])
        if not inside:
            # Some servers put the opening tag in the prompt, so all before a lone closing tag is reasoning.
            kept = [] if closing else [*kept, text[start : tag.start()]]
        start, inside = tag.end(), not closing
    if inside:
        raise NoSummary(Reason.CUT_OFF, "the reasoning never ends")
    return "".join([*kept, text[start:]])
