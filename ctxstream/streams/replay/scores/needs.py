"""What a model needs of the history to carry on: its task, and whatever its next recorded call takes from there."""

from collections import deque
from collections.abc import Iterator

from ctxstream.processors.formats import count_request
from ctxstream.processors.messages.message import Message
from ctxstream.streams.replay.scores.text import argument_values, content_texts, identifiers, text_of

_MAX_CHARACTERS = 4 * 2**20
_MIN_LINE_LENGTH = 20
_VALUE_LENGTHS = range(3, 81)


class Needs:
    """Give it a session's messages in order. It keeps the first user message, and the newest text of the rest."""

    def __init__(self) -> None:
        self._task: list[str] = []
        self._task_tokens = 0
        self._texts: deque[tuple[str, str]] = deque()
        """For each message, all its text and the text of its tool results."""
        self.characters = 0

    def add(self, message: Message) -> None:
        """Take in the next message of the history."""
        if not self._task and message.role == "user":
            self._task = content_texts(message)
            self._task_tokens = count_request({"messages": [{"role": "user", "content": "\n".join(self._task)}]})
        text = text_of(message.to_dict())
        self._texts.append((text, text if message.role == "tool" else ""))
        self.characters += len(text)
        while self.characters > _MAX_CHARACTERS and len(self._texts) > 1:
            self.characters -= len(self._texts.popleft()[0])

    def task(self, budget: int) -> list[str]:
        """The texts of the first user message, or none if it takes more than a third of the budget."""
        return self._task if 3 * self._task_tokens <= budget else []

    def of_call(self, message: Message) -> Iterator[tuple[str, str]]:
        """What this message's tool calls take from the history, each once: `identifiers`, `lines` or `values`."""
        values = set(argument_values(message))
        for name in identifiers("\n".join(values)):
            if any(name in text for text, _ in reversed(self._texts)):
                yield "identifiers", name
        for line in {line.strip() for value in values if "\n" in value for line in value.split("\n")}:
            if len(line) >= _MIN_LINE_LENGTH and any(line in result for _, result in reversed(self._texts)):
                yield "lines", line
        for value in values:
            is_short = "\n" not in value and len(value) in _VALUE_LENGTHS
            if is_short and any(value in text for text, _ in reversed(self._texts)):
                yield "values", value
