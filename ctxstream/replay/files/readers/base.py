"""Define a reader of one file format, and the conversations and calls that it yields."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from ctxstream.processors.formats.reading.fields import lookup
from ctxstream.processors.messages.json_text import JsonObject as JsonObject


class Chat(Struct):
    """A chat is a whole conversation. Its messages may have any shape that a turn allows."""

    name: Any = None
    messages: list[Any] = []
    tools: Any = None
    model: Any = None
    turn_fields: dict[int, JsonObject] = {}
    line: int = 0
    """By default this is the line of the entry that gave the chat."""


class LoggedCall(Struct):
    """A call to a model holds the history so far. A `CallLog` makes conversations of calls."""

    messages: list[Any]
    answer: Sequence[Any] = ()
    tools: Any = None
    usage: Any = None
    at: int | None = None
    """The time is in epoch milliseconds."""
    session: Any = None
    """Calls of different sessions are never joined."""
    name: Any = None
    """This names a conversation that ends with this call, if it has no session."""
    trace: Any = None
    is_outer: bool = False
    """An outer call, such as an agent's run, may hold only what is new. It counts if its trace has no other kind."""
    response_id: Any = None
    follows: Any = None
    """This is the id of an earlier response. The call then holds only what came after that."""
    model: Any = None
    line: int = 0


class Malformed(ValueError):
    """An entry cannot be read. The message says why."""


class FileReader:
    """A reader of one format is given the entries of one file in order, and is then asked for the `rest`."""

    name: str
    """`--format` takes this name."""
    label: str
    owns_file = False
    """If a file begins in such a format, all its entries go to this reader, whatever they look like."""
    batches: tuple[str, ...] = ()
    """An entry that has a list under one of these names stands for its members, at any depth."""

    def __init__(self, skipped: Counter[str]) -> None:
        self.skipped = skipped
        """This counts the things of each kind that were left out, such as `abandoned message`."""
        self.line = 1
        """The entry that is being read starts on this line."""
        self.start()

    def start(self) -> None:
        """Set up what is kept from one entry to the next."""

    def split(self, value: Any) -> Iterable[JsonObject]:
        """Yield the values to `read`, one by one, so that a bad member of a batch does not cost the others."""
        if batches := [batch for name in self.batches if isinstance(batch := lookup(value, name), list)]:
            for member in batches[0]:
                yield from self.split(member)
        else:
            yield value

    def read(self, value: JsonObject) -> Iterable[Chat | LoggedCall]:
        """Yield what this entry completes. A value of another shape may raise whatever indexing it raises."""
        raise NotImplementedError

    def rest(self) -> Iterable[Chat | LoggedCall]:
        """Yield what is still open at the end of the file."""
        return ()

    def restart(self) -> Iterator[Chat | LoggedCall]:
        """Yield the session that is open, because another begins."""
        try:
            yield from self.rest()
        finally:
            self.start()

    def branch(self, nodes: dict[Any, JsonObject], parent: str, leaf: Any, time: str = "") -> list[JsonObject]:
        """List a tree's nodes from the root to `leaf`, or else to the newest. `parent` and `time` name their fields."""
        if leaf not in nodes:
            leaf = max(reversed(nodes), key=lambda key: lookup(nodes[key], time) or 0, default=None)
        path = path_to(leaf, {key: node.get(parent) for key, node in nodes.items()})
        self.skipped["abandoned message"] += len(nodes) - len(path)
        return [nodes[key] for key in path]


class OwnFormat(FileReader):
    """Entries in this format need no reading."""

    name, label = "ctxstream", "ctxstream's own format"


def path_to(leaf: Any, parents: Mapping[Any, Any]) -> list[Any]:
    """List the ids in a tree from the root down to `leaf`."""
    path: dict[Any, None] = {}
    while leaf in parents and leaf not in path:
        path[leaf], leaf = None, parents[leaf]
    return list(reversed(path))
