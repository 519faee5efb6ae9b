"""The local copy of the history table is one RocksDB for each partition, always an exact prefix of its changelog.

Its directory is held under a lock that the system releases when the process ends, however it ends.
"""

import fcntl
import itertools
import logging
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import rocksdict
from msgspec.structs import replace

from ctxstream.processors import CtxstreamError
from ctxstream.streams.config.service import user_cache
from ctxstream.streams.storage.codec import decode_checkpoint, encode_checkpoint
from ctxstream.streams.storage.rows import Checkpoint, row_key, row_prefix, split_row_key
from ctxstream.streams.worker.faust_adapter import App, PartitionStore

log = logging.getLogger(__name__)

Change = tuple[bytes, bytes | None]
"""A change is a row's key with its value, or with None to delete it."""

_PAST_ANY_OFFSET = b"\xff" * 32
_CHECKPOINT_KEY = b"\xff" * 64  # After every row: no session id holds this byte.
_SNAPSHOTS = _CHECKPOINT_KEY + b"/"
"""A snapshot's key is this and the prefix of its session's rows."""
_SEEK_BYTES = 2048  # Reading this much costs about what finding a session does.
_KEEP_SECONDS = 24 * 3600
"""Files are rewritten, and those of partitions that went elsewhere removed, once they are this old."""


class StoreError(CtxstreamError):
    """The local disk failed. Nothing is lost, since it only copies the changelog."""


class Newest(NamedTuple):
    """This is a session's last row. `alone` is true if it has no other."""

    session_id: str
    offset: int
    value: bytes
    alone: bool


class HistoryStore(PartitionStore):
    """Faust's store writes each value before Kafka has it, and allows every partition gigabytes of memory."""

    def __init__(self, app: App, directory: Path, memory_bytes: int, partitions: int) -> None:
        self._directory = directory
        super().__init__(app, self._open_database)
        self._block_cache = rocksdict.Cache(memory_bytes // 3)
        self._buffer_bytes = max(2**18, memory_bytes // 3 // partitions)  # Two for each partition.
        self.checkpoints: dict[int, Checkpoint] = {}

    @property
    def path(self) -> Path:
        return self._directory

    def open(self, partition: int) -> Checkpoint:
        """Open a partition, or wipe it if it is damaged, and return how far it has come."""
        try:
            saved = self._checked(lambda: self.database(partition).get(_CHECKPOINT_KEY))
        except StoreError as error:
            if "Corruption" not in str(error) and "No such file" not in str(error):
                raise
            return self.wipe(partition, "its files are damaged")
        self.checkpoints[partition] = decode_checkpoint(saved) if saved else Checkpoint(current_at=time.time())
        return self.checkpoints[partition]

    def wipe(self, partition: int, reason: str) -> Checkpoint:
        log.warning("rebuilding a partition's local state", extra={"partition": partition, "reason": reason})
        self._close(partition)
        shutil.rmtree(self.partition_path(partition))
        return self.open(partition)

    def write(
        self,
        partition: int,
        changes: Iterable[Change],
        checkpoint: Checkpoint,
        snapshots: Iterable[tuple[str, bytes]] = (),
    ) -> None:
        """Apply all of these atomically. A snapshot goes with any row of its session, whose text it may repeat."""
        batch = rocksdict.WriteBatch(raw_mode=True)
        for session_id, snapshot in snapshots:
            batch.put(_SNAPSHOTS + row_prefix(session_id), snapshot)
        for key, value in changes:
            if value is None:
                batch.delete(key)
                batch.delete(_SNAPSHOTS + key[: key.rfind(b"/") + 1])
            else:
                batch.put(key, value)
        batch.put(_CHECKPOINT_KEY, encode_checkpoint(checkpoint))
        self._checked(self.database(partition).write, batch)
        self.checkpoints[partition] = checkpoint

    def snapshot(self, partition: int, session_id: str) -> bytes | None:
        value: bytes | None = self._checked(self.database(partition).get, _SNAPSHOTS + row_prefix(session_id))
        return value

    def rows(self, partition: int, session_id: str, after: int = -1) -> Iterator[tuple[int, bytes]]:
        """Yield a session's rows after this offset of the session log, oldest first, each with its own offset."""
        prefix = row_prefix(session_id)
        cursor, start = self.database(partition).iter(), len(prefix)
        cursor.seek(row_key(session_id, after + 1))
        while cursor.valid() and (key := cursor.key()).startswith(prefix):
            yield int(key[start:]), cursor.value()
            cursor.next()
        self._checked(cursor.status)  # A failed read otherwise looks like the end of the session.

    def newest_rows(self, partition: int, after: str | None, max_bytes: int) -> list[Newest]:
        """Return the next sessions in key order. It seeks from one to the next, so long histories cost no more."""
        options = rocksdict.ReadOptions()
        options.fill_cache(False)  # type: ignore[call-arg]
        cursor = self.database(partition).iter(options)
        cursor.seek(b"" if after is None else row_prefix(after) + _PAST_ANY_OFFSET)
        found: list[Newest] = []
        size = 0
        while size < max_bytes and cursor.valid() and (first := cursor.key()) != _CHECKPOINT_KEY:
            cursor.seek_for_prev(row_prefix(split_row_key(first)[0]) + _PAST_ANY_OFFSET)
            last = cursor.key()
            found.append(Newest(*split_row_key(last), cursor.value(), alone=last == first))
            size += len(found[-1].value) + _SEEK_BYTES
            cursor.next()
        return found

    def keep_only(self, partitions: Collection[int]) -> None:
        """Close the other partitions. Their files stay for a while, since partitions often come back."""
        for partition in set(self.databases) - set(partitions):
            self._close(partition)

    def maintain(self, served: Iterable[int]) -> None:
        """Note that these partitions are current, and keep deleted text from lingering in files."""
        for partition in served:
            self.write(partition, (), replace(self.checkpoints[partition], current_at=time.time()))
            self.database(partition).flush(wait=False)
        in_use = {self.partition_path(partition) for partition in self.databases}
        for path in set(self.path.glob(f"{self.basename}-*.db")) - in_use:
            if time.time() - path.stat().st_mtime > _KEEP_SECONDS:
                shutil.rmtree(path)

    async def stop(self) -> None:
        self.keep_only(())

    def _checked(self, operation: Callable[..., Any], *arguments: object) -> Any:
        try:
            return operation(*arguments)
        except Exception as error:  # rocksdict has no exception types.
            problem = f"the local state in {self.path} failed: {error}. It is safe to delete, and is then restored"
            raise StoreError(problem) from None

    def _close(self, partition: int) -> None:
        self.checkpoints.pop(partition, None)
        if (db := self.databases.pop(partition, None)) is not None:
            db.close()

    def _open_database(self, partition: int) -> Any:
        blocks = rocksdict.BlockBasedOptions()
        blocks.set_block_cache(self._block_cache)
        blocks.set_cache_index_and_filter_blocks(True)
        blocks.set_block_size(2**14)
        options = rocksdict.Options(raw_mode=True)
        options.set_block_based_table_factory(blocks)
        options.set_compression_type(rocksdict.DBCompressionType.lz4())
        options.set_write_buffer_size(self._buffer_bytes)
        options.set_max_write_buffer_number(2)
        options.set_max_bytes_for_level_base(8 * self._buffer_bytes)
        options.set_target_file_size_base(2**24)
        options.set_max_open_files(128)
        options.set_keep_log_file_num(2)
        db = rocksdict.Rdict(str(self.partition_path(partition)), options)
        db.set_options({"periodic_compaction_seconds": str(_KEEP_SECONDS)})
        return db


@contextmanager
def claim_data_dir(chosen: Path | None, prefix: str) -> Iterator[Path]:
    """With no directory chosen, take the first free one in the user's cache, so that a restart finds a warm disk."""
    defaults = (user_cache() / "process" / f"{prefix}-{slot}" for slot in itertools.count())
    for path in [chosen.expanduser()] if chosen else defaults:
        with ExitStack() as held:
            try:
                path.mkdir(mode=0o700, parents=True, exist_ok=True)  # It will hold chat text.
                fcntl.flock(held.enter_context((path / "process.lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            except OSError as error:
                problem = f"cannot use {path} as the data directory: {error.strerror} (see --data-dir)"
                raise CtxstreamError(problem) from None
            yield path
            return
    raise CtxstreamError(f"{chosen} is in use by another worker: give each worker its own --data-dir")
