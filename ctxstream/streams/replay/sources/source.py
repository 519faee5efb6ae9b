"""What files and topics have in common."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator

from ctxstream.streams.replay.plan import Item

MAX_NAMED_SESSIONS = 10_000
_NAMED_IN_A_NOTE = 10


class Source(ABC):
    """Recorded traffic, and what is known about the part of it that is missing."""

    def __init__(self, name: str, is_log: bool) -> None:
        self.name = name
        self.is_log = is_log
        """Whether it is a session log, and so holds recorded summaries."""
        self.advance: Callable[[], None] = lambda: None
        """Called for each record read."""
        self.total: int | None = None
        """How many records there are to read, if that is known."""
        self.warms_up = False
        """Whether to play what the sessions did before the range."""
        self.asks_for_probe = False
        """Whether to add every question of a conversation's `qa`, with its answer."""
        self.start_is_gone = False
        self.began_before: list[str] = []
        self.began_before_count = 0

    @abstractmethod
    def items(self) -> AsyncIterator[Item]:
        """The records to play, in order."""

    async def later_items(self) -> AsyncIterator[Item]:
        """What was recorded after `items`, or beside them in other partitions. A file has none."""
        nothing: tuple[Item, ...] = ()
        for item in nothing:
            yield item

    def note_began_before(self, session_id: str) -> None:
        """Record a session that has records before the range."""
        self.began_before_count += 1
        if len(self.began_before) < MAX_NAMED_SESSIONS:
            self.began_before.append(session_id)

    def notes(self) -> Iterator[str]:
        """What a reader must know about missing records, once `items` has ended."""
        if count := self.began_before_count:
            named = ", ".join(self.began_before[:_NAMED_IN_A_NOTE])
            rest = f" and {count - _NAMED_IN_A_NOTE:,} more" if count > _NAMED_IN_A_NOTE else ""
            effect = (
                "Their earlier records were played first, unscored."
                if self.warms_up
                else "They lack their earlier messages and settings; `--warm-up` plays those first."
            )
            yield f"Sessions that began before the range: {named}{rest}. {effect}"
        if self.start_is_gone:
            yield f"Kafka has deleted the oldest records of {self.name}. Sessions that began in them lack their start."
