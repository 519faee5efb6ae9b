"""Read a model's answer as it passes: its usage, its error, and whether a stream came to its end."""

from collections.abc import Callable
from contextlib import suppress

import orjson

from ctxstream.processors.formats.reading.fields import lookup, objects_in
from ctxstream.streams.gateway.apis import Api, Json

_MOST_HELD_BYTES = 32 * 2**20


class Answer:
    """Give it the body's bytes with `add`, and then call `end`. With no API, they are not read."""

    def __init__(self, api: Api | None, content_type: str, at_end: Callable[["Answer"], None]) -> None:
        self._api, self.is_stream = api, content_type == "text/event-stream"
        self._at_end: Callable[[Answer], None] | None = at_end
        self._unread = bytearray()
        self._data: list[bytes] = []
        self.usage: Json = {}
        self.error = ""
        """An error that came in the place of an answer, as JSON."""
        self._is_complete = False
        self.broke_off = False
        """Once it is closed: whether the model API stopped before the end."""

    def add(self, chunk: bytes) -> None:
        """Of a stream, only the unfinished event is held."""
        if len(self._unread) > _MOST_HELD_BYTES:
            self._api, self._unread = None, bytearray()
        if self._api is None:
            return
        self._unread += chunk
        if self.is_stream and b"\n" in chunk:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    self._data.append(bytes(line[5:]))
                elif not line.strip():
                    self._read(b"\n".join(self._data))
                    self._data.clear()

    def end(self, cleanly: bool) -> None:
        """The body has ended. A stream may do so cleanly and still too early."""
        if self.is_stream:
            self.add(b"\n\n")
        else:
            self._read(bytes(self._unread))
        self.broke_off = not cleanly or (self.is_stream and self._api is not None and not self._is_complete)
        self.close()

    def close(self) -> None:
        """Hand over what is known, once. A caller may hang up as soon as it has the last event."""
        at_end, self._at_end = self._at_end, None
        if at_end:
            at_end(self)

    def _read(self, data: bytes) -> None:
        if self._api is None:
            return
        self._is_complete |= data.strip() == b"[DONE]"
        with suppress(orjson.JSONDecodeError):
            value = orjson.loads(data)
            for event in objects_in(value if isinstance(value, list) else [value]):
                if isinstance(usage := self._api.usage(event), dict):
                    self.usage |= {name: figure for name, figure in usage.items() if figure}
                error = event if event.get("type") == "error" else event.get("error") or lookup(event, "response.error")
                self.error = orjson.dumps(error).decode() if error else self.error
                self._is_complete |= bool(error) or self._api.ends(event)
