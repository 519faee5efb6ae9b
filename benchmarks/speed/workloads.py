"""The conversations that are measured: four files from a folder, or generated ones of the same shapes."""

import json
import random
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from ctxstream.processors.errors import CtxstreamError
from ctxstream.processors.testing import assistant, call, result, system, user
from ctxstream.processors.tokens import load_tokenizer
from ctxstream.replay.files import Conversation, FileTurn, read_traffic

Message = dict[str, Any]


class Workload(NamedTuple):
    name: str
    budget: int
    conversations: list[Conversation]

    @property
    def messages(self) -> list[Message]:
        return [message for conversation in self.conversations for message in conversation.messages]

    def turns(self, *tags: object) -> list[FileTurn]:
        """Every conversation once for each tag, all advancing together. Sessions are named TAG/WORKLOAD/NUMBER."""
        sessions = [
            conversation._replace(
                session_id=f"{tag}/{self.name}/{number}",
                settings={**(conversation.settings or {}), "max_context_tokens": self.budget},
            ).turns()
            for tag in tags
            for number, conversation in enumerate(self.conversations)
        ]
        return [turn for layer in zip_longest(*sessions) for turn in layer if turn]


class Workloads(NamedTuple):
    support: Workload
    """Many short sessions, with long instructions and tool definitions."""
    agent: Workload
    """Long tool results under a small budget, so that compaction is frequent."""
    chat: Workload
    """Hundreds of short messages a session."""
    long_agent: Workload
    """Coding sessions of about 100,000 tokens with several requests from the user, under a large budget."""


class Author:
    """Seeded text. Words come from the tokenizer's vocabulary, the common ones most often."""

    def __init__(self, seed: int = 0) -> None:
        self._chance = random.Random(seed)

    def text(self, words: int) -> str:
        vocabulary, weights = _words()
        length = max(1, round(words * self._chance.uniform(0.5, 1.5)))
        return "".join(self._chance.choices(vocabulary, cum_weights=weights, k=length)).strip() + "."

    def chat(self, messages: int, words: int = 30) -> list[Message]:
        return [(user, assistant)[number % 2](self.text(words)) for number in range(messages)]

    def tool_use(self, number: int, words: int) -> list[Message]:
        request = call(f"call_{number}", "tool_0", query=self.text(8))
        return [assistant(self.text(30), request), result(request["id"], self.text(words))]

    def tools(self, count: int) -> list[dict[str, Any]]:
        schema = {"type": "object", "properties": {"query": {"type": "string"}}}
        functions = [{"name": f"tool_{n}", "description": self.text(110), "parameters": schema} for n in range(count)]
        return [{"type": "function", "function": function} for function in functions]


def load(corpus: Path | None, quick: bool) -> Workloads:
    workloads = []
    for file, shape, budget, generate in _SHAPES:
        conversations = _read(corpus / file) if corpus else generate(Author())
        if quick:
            conversations = [each._replace(messages=each.messages[:60]) for each in islice(conversations, 12)]
        workloads.append(Workload(file.partition(".")[0] if corpus else shape, budget, list(conversations)))
    return Workloads(*workloads)


def turn_of(session_id: str, number: int, **fields: Any) -> FileTurn:
    return FileTurn(session_id.encode(), json.dumps({"id": str(number), **fields}).encode(), 0)


def _read(path: Path) -> list[Conversation]:
    conversations = [item for item in read_traffic(path) if isinstance(item, Conversation)]
    if not conversations:
        raise CtxstreamError(f"{path} holds no conversations")
    return conversations


@cache
def _words() -> tuple[list[str], list[float]]:
    tokens = map(load_tokenizer("o200k_base")[1].decode_single_token_bytes, range(256, 30_000))
    words = [token.decode() for token in tokens if token[:1] == b" " and token[1:].isalpha() and len(token) > 2]
    return words, list(accumulate(1 / rank for rank in range(1, len(words) + 1)))


def _support(author: Author) -> Iterator[Conversation]:
    policy, settings = system(author.text(1200)), {"tools": author.tools(14)}

    def case(number: int) -> list[Message]:
        return [*author.chat(3), *author.tool_use(number, 250), assistant(author.text(60))]

    return (_conversation([policy, *case(0), *case(1), *case(2), *case(3)], settings) for _ in range(100))


def _agent(author: Author) -> Iterator[Conversation]:
    instructions, settings = system(author.text(150)), {"tools": author.tools(1)}

    def work() -> list[Message]:
        return [message for number in range(55) for message in author.tool_use(number, 550)]

    return (_conversation([instructions, user(author.text(1200)), *work()], settings) for _ in range(26))


def _chat(author: Author) -> Iterator[Conversation]:
    return (_conversation(author.chat(600)) for _ in range(5))


def _long_agent(author: Author) -> Iterator[Conversation]:
    def task(first: int) -> list[Message]:
        work = [message for number in range(first, first + 22) for message in author.tool_use(number, 850)]
        return [user(author.text(200)), *work, assistant(author.text(200))]

    return (_conversation([message for first in range(0, 110, 22) for message in task(first)]) for _ in range(20))


def _conversation(messages: list[Message], settings: Any = None) -> Conversation:
    return Conversation("", messages, settings, None, 0)


_SHAPES: list[tuple[str, str, int, Callable[[Author], Iterator[Conversation]]]] = [
    ("tau_airline.jsonl", "support", 100_000, _support),
    ("swe_recast.jsonl", "agent", 16_000, _agent),
    ("locomo.jsonl", "chat", 100_000, _chat),
    ("claude_code.jsonl.xz", "long_agent", 64_000, _long_agent),
]
