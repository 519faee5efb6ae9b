"""Checked access to the fields of a message, with errors that give the path to the fault."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.messages.parts import Part, text_part

T = TypeVar("T")

_IN_WORDS: dict[type, str] = {str: "a string", dict: "an object", list: "a list"}


class Unreadable(ValueError):
    """A message does not fit its format. `field` is the path to the fault."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")
        self.field, self.reason = field, reason

    def under(self, place: str) -> "Unreadable":
        """Return the same fault, with a path that starts further out."""
        return Unreadable(".".join(filter(None, (place, self.field))), self.reason)


class Fields(dict[str, Any]):
    """A message or one of its blocks. The methods take dotted paths, and raise `Unreadable` for a wrong value."""

    def need(self, path: str, kind: type[T]) -> T:
        if not isinstance(value := lookup(self, path), kind):
            raise Unreadable(path, f"must be {_IN_WORDS[kind]}")
        return value

    def optional(self, path: str, kind: type[T]) -> T | None:
        return None if lookup(self, path) is None else self.need(path, kind)

    def role(self, *roles: str) -> str:
        if self.get("role") not in roles:
            raise Unreadable("role", f"must be {', '.join(roles[:-1])} or {roles[-1]}")
        return str(self["role"])

    def each(self, path: str, read: Callable[["Fields"], T]) -> list[T]:
        """Read every object in the list at this path."""
        values = []
        for index, item in enumerate(self.need(path, list)):
            try:
                if not isinstance(item, dict):
                    raise Unreadable("", "must be an object")
                values.append(read(Fields(item)))
            except Unreadable as error:
                raise error.under(f"{path}.{index}") from None
        return values

    def content(self, read: Callable[["Fields"], T]) -> list[T | Part]:
        if not isinstance(content := self.get("content"), str | list):
            raise Unreadable("content", "must be a string or a list")
        return [text_part(content)] if isinstance(content, str) else list(self.each("content", read))


def lookup(fields: Any, path: str) -> Any:
    """Return the value at a dotted path, or None."""
    for name in path.split("."):
        if not isinstance(fields, dict):
            return None
        fields = fields.get(name)
    return fields


def objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the objects in what may be a list. Recognizing a message comes before any check of it."""
    return (item for item in value if isinstance(item, dict)) if isinstance(value, list) else iter(())


def rest(fields: Mapping[str, Any], *read: str) -> dict[str, Any]:
    """Return the other fields, less nulls. SDKs write nulls for absent fields, which APIs may refuse."""
    return {name: value for name, value in fields.items() if name not in read and value is not None}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value).decode()
