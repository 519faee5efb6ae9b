"""LangChain's `trim_messages`, counting with tiktoken."""

from collections.abc import Callable
from typing import Any

from langchain_core.messages import BaseMessage, trim_messages

from ctxstream.processors.tokens import load_vocabulary

_PER_MESSAGE = 4
_encode = load_vocabulary().encode_ordinary  # A plain tiktoken encoding, read from the package and not downloaded.


def count_message(message: dict[str, Any]) -> int:
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    texts = [str(message.get("content") or ""), *(call["name"] + call["arguments"] for call in calls)]
    return _PER_MESSAGE + sum(len(_encode(text)) for text in texts)


def count_afresh(messages: list[BaseMessage]) -> int:
    return sum(_PER_MESSAGE + len(_encode(message.content)) for message in messages)


def trim(messages: list[BaseMessage], budget: int, count: Callable[[list[BaseMessage]], int]) -> list[BaseMessage]:
    return trim_messages(messages, max_tokens=budget, token_counter=count, strategy="last", include_system=True)
