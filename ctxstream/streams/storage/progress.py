"""How far a worker has come, as stored on its disk and with its committed offsets."""

from typing import NamedTuple


class Checkpoint(NamedTuple):
    """How much of the changelog is on this disk. It is stored in the same write as the rows."""

    position: int = 0
    """The next changelog offset."""
    last_record: tuple[int, int, str] | None = None
    """The offset, time and key in hex of the last record applied, by which its topic can be recognized."""
    log_offset: int = -1
    """The newest session log offset that has a row."""
    current_at: float = 0
    """When the disk was last known to have missed no tombstone."""


class Move(NamedTuple):
    """How far `ctxstream repartition` has come with one partition."""

    log_end: int
    """Where its session log ended when the move began."""
    copied: bool
    """Whether all that must leave it is in its new place."""


class CommitNote(NamedTuple):
    """What the other topics looked like when an offset of the session log was committed."""

    partitions: int
    """The session log's partition count."""
    changelog: int
    """How far this partition's changelog had come."""
    turns: tuple[int, int] | None
    """A partition of `turns`, and how far it had been read."""
    move: Move | None = None
    """Set while the sessions are being moved to `partitions`."""
    worker: str | None = None
    """Set while a worker with plugins serves the partition, so its successor finds it only if that worker died."""
