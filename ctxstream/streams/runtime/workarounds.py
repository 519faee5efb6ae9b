"""Corrections to aiokafka. Those to Faust are the overridden methods in `app`, `group` and `store`.

docs/runtime.md lists them all, each with the test that fails without it.
"""

import logging
from typing import Any

from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.errors import GroupCoordinatorNotAvailableError, KafkaError, NotCoordinatorForGroupError, for_code
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import _MemoryRecordsPy

FAUST_LOG = logging.getLogger("faust.subclasses")
"""Faust logs under the module of a subclass, where its lines would pass for ours."""


def heed_offset_fetch_errors(coordinator: GroupCoordinator) -> None:
    """aiokafka ignores the top-level error of an OffsetFetch reply.

    So just after a broker's restart "the group is still loading" reads as "nothing is committed", and the group
    starts again from the beginning of each topic. Raised, the error is retried by aiokafka itself.
    """
    send = coordinator._send_req

    async def send_and_check(request: Any) -> Any:
        response = await send(request)
        if isinstance(request, OffsetFetchRequest) and (code := getattr(response, "error_code", 0)):
            error = for_code(code)
            if error in (NotCoordinatorForGroupError, GroupCoordinatorNotAvailableError):
                coordinator.coordinator_dead()
            raise error(coordinator.group_id)
        return response

    coordinator._send_req = send_and_check


def is_not_an_abandoned_request(record: logging.LogRecord) -> bool:
    """A filter for asyncio's log. aiokafka shields its requests, so one given up on fails with nobody waiting."""
    return not (record.exc_info and isinstance(record.exc_info[1], KafkaError))


class LenientRecords:
    """Reads record batches whose header names are not UTF-8, replacing the bad bytes.

    Brokers accept such a name. aiokafka raises on it at every attempt, which would stall the partition for good.
    """

    def __init__(self, data: bytes) -> None:
        self._batches = _MemoryRecordsPy(data)

    def has_next(self) -> bool:
        return bool(self._batches.has_next())

    def next_batch(self) -> Any:
        batch = _LenientBatch(self._batches._next_slice)
        self._batches._cache_next()
        return batch


class _LenientBatch(_DefaultRecordBatchPy):  # type: ignore[misc]
    _buffer: bytearray

    def __iter__(self) -> Any:
        super().__iter__()  # Decompresses.
        self._buffer = _LenientBytes(self._buffer)
        return self


class _LenientBytes(bytearray):
    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return _LenientBytes(item) if isinstance(index, slice) else item

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)
