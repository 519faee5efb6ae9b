"""Reading and writing JSON."""

from typing import Any

import orjson


def json_to_keep(value: Any) -> bytes:
    """orjson returns its whole work buffer, a kilobyte or more. The copy holds only the bytes."""
    return bytes(memoryview(orjson.dumps(value)))
