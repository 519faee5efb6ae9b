"""Apply a function that masks one text to all the text of a message or a JSON value, and keep the result valid.

Every string is text unless it is listed here, so a field or a block that a provider adds later is masked too.
"""

import json
import re
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from ctxstream.processors.errors import InvalidMessage
from ctxstream.processors.formats.convert import left_out, omitted, readable_text, sent_as_text
from ctxstream.processors.messages.json_text import JsonError, dumps, loads
from ctxstream.processors.messages.message import Message, ToolCall
from ctxstream.processors.messages.parts import MEDIA_KINDS, PDF, Media, Part, kind_of, text_part
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.tokens.media import inline_bytes, pdf_text

_SIGNATURE = re.compile(r"\w*[sS]ignature|encrypted_\w+")
_KEYWORD_FIELD = re.compile(r"type|role|status|kind|format|phase|within|detail|ttl|tool_choice")
_ID_FIELD = re.compile(
    rf"id|\w+(_id|Id)|model|fingerprint|media_type|mime_?[tT]ype|{_SIGNATURE.pattern}"
    r"|required|\$ref|allowed_?[fF]unction_?[nN]ames|allowed_tools|server_(label|name)"
)
_KEYWORD, _ID = re.compile(r"[\w.]+"), re.compile(r"[\w.:/+=#$~-]+")
"""A provider takes the strings of those fields only unchanged. One that has another form is text all the same."""
_CREDENTIALS = ("authorization", "authorization_token", "headers", "extra_headers")
"""In a request's parameters and tools, these are for a server. No model reads them."""
_DATA = {"input", "args", "response", "json", "default", "const", "examples", "variables"}
_DATA |= {"metadata", "labels", "requestMetadata", "partMetadata"}
"""Fields that hold the caller's own data, in which no key has a meaning for the provider."""
_SCHEMAS = ("properties", "$defs", "definitions")
_NAMED_TOOL = re.compile(r"\w*(tool|function)\w*|custom|mcp_\w+|json_?schema|format", re.IGNORECASE)
_LINKS = ("url", "image_url", "file_url", "fileUri", "file_uri", "uri")
_NOT_IN_NAMES = re.compile(r"[^\w-]+")


class CannotMask(InvalidMessage):
    """Content that can be sent neither masked nor as it is."""


class Mask:
    """Subclasses override `text`. This class itself masks nothing, but still turns PDFs into their text."""

    def __init__(self, settings: SessionConfig) -> None:
        self.settings = settings

    def text(self, text: str) -> str:
        return text

    def message(self, message: Message, with_words: bool = True) -> Message:
        """Mask all the text of a message. Without `with_words`, its `text` is taken to be masked already."""
        masked = message
        if isinstance(message.content, list):
            masked = self._with_parts(message, with_words)
        elif message.content and with_words:
            masked = message.map_text(self.text)
        if message.name and message.role != "tool" and (name := self.text(message.name)) != message.name:
            masked = masked.replace(name=_NOT_IN_NAMES.sub("_", name)[:64])
        if message.tool_calls:
            masked = masked.replace(tool_calls=tuple(map(self._call, message.tool_calls)))
        if message.extra or message.native:
            masked = masked.replace(extra=self._fields(message.extra), native=self._fields(message.native))
        return message if masked == message else masked

    def parameters(self, value: Any) -> Any:
        """Mask a request, its tools or other fields of it. Raises `CannotMask`."""
        return self._value(value, "", _CREDENTIALS)

    def data(self, value: Any) -> Any:
        """Mask all the keys, strings and numbers of a JSON value."""
        if isinstance(value, dict):
            return {self.text(str(key)): self.entry(str(key), item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if value == "" or isinstance(value, bool) or not isinstance(value, str | int | float):
            return value
        return value if (masked := self.text(str(value))) == str(value) else masked

    def entry(self, key: str, value: Any) -> Any:
        """Mask the value of this key in some `data`."""
        return self.data(value)

    def json(self, text: str) -> str | None:
        """Mask JSON value by value, so that it stays valid and no escape hides a secret. Other text gives None."""
        try:
            masked = self.data(value := loads(text))
            is_clean = masked == value and self.data(overridden := _overridden_entries(text)) == overridden
            return text if is_clean else dumps(masked).decode()
        except (JsonError, RecursionError):
            return None

    def _with_parts(self, message: Message, with_words: bool) -> Message:
        parts, warnings, drops_reasoning = list[Part](), list[str](), False
        for part in message.parts:
            kind = kind_of(part)
            try:
                parts.append(self._part(part, with_words))
                if parts[-1] != part and (media := Media.of(part)) and media.media_type == PDF and media.data:
                    warnings.append(sent_as_text("a PDF, so that it can be masked"))
            except CannotMask as error:
                if kind == "compaction":  # Its summary is all that is left of the messages before it.
                    parts.append(text_part(self.text(readable_text(part))))
                    warnings.append(sent_as_text("a signed compaction block, so that it can be masked"))
                    continue
                warnings.append(left_out(str(error)))
                drops_reasoning |= kind == "reasoning"
                parts += [] if kind == "reasoning" else [omitted([{"type": kind}], self.settings)]
        if drops_reasoning:  # All of it goes, since providers refuse a gap.
            parts = [part for part in parts if kind_of(part) != "reasoning"]
        return message.replace(content=parts or None if warnings else parts).warn(*warnings)

    def _part(self, part: Part, with_words: bool) -> Part:
        if part["type"] == "text":
            fields = self._fields({name: value for name, value in part.items() if name != "text"})
            return fields | {"text": self.text(part["text"]) if with_words else part["text"]}
        media = Media.of(part)
        if media and media.data and media.media_type == PDF and part["type"] != "document":
            return text_part(self.text("\n".join(filter(None, [media.name, _text_of(media)]))))
        masked: Part = self._value(part)
        if kind_of(part) in (*MEDIA_KINDS, "document") and _links(masked) != _links(part):
            raise CannotMask("an attachment whose link must be masked")
        return masked

    def _call(self, call: ToolCall) -> ToolCall:
        arguments = self.json(call.arguments) or self.text(call.arguments)
        return call.replace(arguments=arguments, extra=self._fields(call.extra), native=self._fields(call.native))

    def _fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Mask the fields, and drop those that cannot be masked."""
        masked: dict[str, Any] = {}
        for name, value in fields.items():
            with suppress(CannotMask):
                masked |= self._value({name: value})
        return masked

    def _value(self, value: Any, field: str = "", kept: tuple[str, ...] = ()) -> Any:
        if isinstance(value, list):
            return [self._value(item, field, kept) for item in value]
        if isinstance(value, str):
            form = _KEYWORD if _KEYWORD_FIELD.fullmatch(field) else _ID if _ID_FIELD.fullmatch(field) else None
            return value if form and form.fullmatch(value) else self._string(value, field)
        if not isinstance(value, dict):
            return value
        if field in _DATA and not (field == "input" and kept):  # A request's `input` holds messages.
            return self.data(value)
        if field in _SCHEMAS:
            return {name: self._value(schema) for name, schema in value.items()}
        own = self._inline(value, field)
        if "name" in value and any(_NAMED_TOOL.fullmatch(str(one)) for one in (field, value.get("type"))):
            own["name"] = value["name"]
        own |= {name: value[name] for name in kept if name in value}
        masked = {name: own[name] if name in own else self._value(item, name, kept) for name, item in value.items()}
        if masked != value and _is_signed_reasoning(value, field):
            raise CannotMask("signed reasoning that must be masked")
        return masked

    def _string(self, text: str, field: str) -> str:
        if field in (*_LINKS, "file_data") and text.startswith("data:"):
            media = Media.at(text)
            return text if (data := self._content(media)) == media.data else media._replace(data=data).url
        if field == "file_data":
            return self._content(Media.at(text))
        masked = self.text(text)
        if field in _LINKS and (plain := unquote(text)) != text and (hidden := self.text(plain)) != plain:
            return hidden
        return masked

    def _inline(self, fields: dict[str, Any], field: str) -> dict[str, Any]:
        """Return what becomes of the fields that hold base64."""
        match fields:
            case {"type": "base64", "media_type": "application/pdf", "data": str(data)}:
                return {"type": "text", "media_type": "text/plain", "data": self.text(_text_of(Media(PDF, data)))}
            case (
                {"type": "base64", "media_type": str(media_type), "data": str(data)}
                | {"mimeType": str(media_type), "data": str(data)}
                | {"mime_type": str(media_type), "data": str(data)}
            ):
                media = Media.at(data, media_type)
                return {"data": data if (masked := self._content(media)) == media.data else masked}
            case {"bytes": str(data)}:
                return {"bytes": self._content(Media.at(data))}
            case {"type": "image_generation_call", "result": image}:
                return {"result": image}
            case {"type": "redacted_thinking" | "reasoning.encrypted", "data": data}:
                return {"data": data}
        return {"data": fields["data"]} if field in ("audio", "input_audio") and "data" in fields else {}

    def _content(self, media: Media) -> str:
        """Mask the text of an inline file, and return its base64. Pictures and sound stay as they are."""
        if media.link or (media.kind != "file" and not media.media_type.endswith("+xml")):
            return media.data
        if media.media_type == PDF:
            raise CannotMask("a PDF that cannot be masked")
        masked = self.text(text := _text_of(media))
        return media.data if masked == text else b64encode(masked.encode(errors="replace")).decode()


def _overridden_entries(text: str) -> list[dict[str, Any]]:
    """Find the entries that parsing some JSON drops, because their key comes again in the same object."""
    overridden: list[dict[str, Any]] = []

    def note(entries: list[tuple[str, Any]]) -> dict[str, Any]:
        last = dict(entries)
        overridden.extend({key: value} for key, value in entries if value is not last[key])
        return last

    json.loads(text, object_pairs_hook=note)
    return overridden


def _text_of(media: Media) -> str:
    content = inline_bytes(media.data) or b""
    text = pdf_text(content) if media.media_type == PDF else content.decode(json.detect_encoding(content), "replace")
    if text is None or (media.media_type != PDF and ("\0" in text or (media.data and not content))):
        raise CannotMask("a file whose text cannot be read, and so cannot be masked")
    return text


def _is_signed_reasoning(fields: dict[str, Any], field: str) -> bool:
    is_reasoning = fields.get("thought") or re.search("thinking|reasoning|compaction", f"{field} {fields.get('type')}")
    return bool(is_reasoning) and any(value and _SIGNATURE.fullmatch(name) for name, value in fields.items())


def _links(value: Any) -> list[str]:
    if not isinstance(value, dict):
        return []
    own = [link for name in _LINKS if isinstance(link := value.get(name), str) and not link.startswith("data:")]
    return own + [link for item in value.values() for link in _links(item)]
