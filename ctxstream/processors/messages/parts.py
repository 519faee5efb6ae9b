"""The parts of a message's content: their kinds, and one view of media, however each format spells it."""

import mimetypes
import re
from base64 import b64encode
from binascii import a2b_base64
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

Part = dict[str, Any]

THINKING_TYPES = ("thinking", "redacted_thinking")
TOOL_CHANGES = ("tool_addition", "tool_removal", "toolAddition", "toolRemoval")
"""The kinds of part with which a system message offers or withdraws a tool, at Anthropic and at Bedrock."""
CALL_SLOT = "tool_use"
"""A part of this type marks where the next tool call stood among an assistant's other parts."""

NATIVE = "$native"
"""A part's key for fields that only one format knows, by that format's name. They go back to that format alone."""
BLOCK = "$block"
"""The type of a part that only one format knows. It has that `format`, a `kind`, and the `block` as it came."""

MEDIA_KINDS = ("image", "file", "audio", "video")
WEB_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
IMAGE_DETAILS = ("auto", "low", "high", "original")
PDF = "application/pdf"

_KINDS = {"image_url": "image", "video_url": "video", "input_audio": "audio"}
_KINDS |= dict.fromkeys(THINKING_TYPES, "reasoning")
_LINK = re.compile(r"[\w+.-]{1,20}://|data:")
_MAGIC = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    PDF: rb"%PDF-",
}
_OTHER_NAMES = {"image/jpg": "image/jpeg", "audio/x-wav": "audio/wav"}
_BY_SUFFIX = mimetypes.MimeTypes().types_map[True] | {".webp": "image/webp", ".md": "text/markdown"}


class Media(NamedTuple):
    """A file as `data`, which is base64, or as a `link`. `media_type` may be only `image`, say, or empty."""

    media_type: str
    data: str = ""
    link: str = ""
    name: str | None = None

    @classmethod
    def at(cls, source: str, media_type: str = "", name: str | None = None) -> "Media":
        """Read a link, a `data:` URL or base64 in either alphabet. The content's own type wins over its label."""
        if source.startswith("data:"):
            header, _, source = source.partition(",")
            media_type = header.removeprefix("data:").partition(";")[0] or media_type
            source = source if header.endswith(";base64") else b64encode(unquote_to_bytes(source)).decode()
        elif _LINK.match(source):
            guess = _type_by_suffix(source.partition("?")[0])
            return cls(guess if guess.startswith(media_type.removesuffix("*")) else media_type, "", source, name)
        media_type, data = media_type.lower() or _type_by_suffix(name or ""), source.replace("-", "+").replace("_", "/")
        return cls(_type_of(data) or _OTHER_NAMES.get(media_type, media_type), data, "", name)

    @classmethod
    def of(cls, part: Part) -> "Media | None":
        """Read a part. The result is None if it is no media, or only names a file that its provider stores."""
        match part:
            case {"type": "image_url", "image_url": {"url": str(url)}}:
                return cls.at(url, "image") if _LINK.match(url) else cls("image", "", url)
            case {"type": "video_url", "video_url": {"url": str(url)}}:
                return cls.at(url, "video")
            case {"type": "input_audio", "input_audio": {"data": str(data), "format": str(encoding)}}:
                return cls.at(data, f"audio/{encoding}")
            case {"type": "file", "file": {"file_data": str(source)} | {"file_url": str(source)} as file}:
                name = file.get("filename")
                return cls.at(source, str(file.get("media_type", "")), str(name) if name else None)
            case {"type": "document", "source": {"type": "base64", "data": str(source)} | {"url": str(source)}}:
                return cls.at(source, PDF, str(part["title"]) if part.get("title") else None)
        return None

    @property
    def kind(self) -> str:
        kind = self.media_type.partition("/")[0]
        return kind if kind in ("image", "audio", "video") else "file"

    @property
    def is_web_image(self) -> bool:
        """Say whether this is a link to an image, or an image of a type that all the large APIs read."""
        return self.kind == "image" and (bool(self.link) or self.media_type in WEB_IMAGE_TYPES)

    @property
    def url(self) -> str:
        return self.link or f"data:{self.media_type or 'application/octet-stream'};base64,{self.data}"

    @property
    def text(self) -> str | None:
        """Return the content, if this is an inline text file."""
        if not (self.media_type.startswith("text/") or self.media_type.endswith(("/json", "/xml"))):
            return None
        try:
            return a2b_base64(self.data + "==").decode() or None
        except ValueError:
            return None

    def to_part(self) -> Part:
        if self.kind == "image":
            return image_part(self.url)
        if self.kind == "video":
            return {"type": "video_url", "video_url": {"url": self.url}}
        if self.kind == "audio" and self.data:
            encoding = self.media_type.partition("/")[2]
            return {"type": "input_audio", "input_audio": {"data": self.data, "format": encoding}}
        return self.as_file()

    def as_file(self) -> Part:
        """Make a part of type `file`, whatever the media is."""
        source = {"file_url": self.link, "media_type": self.media_type} if self.link else {"file_data": self.url}
        return {"type": "file", "file": ({"filename": self.name} if self.name else {}) | source}


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(url: str) -> Part:
    return {"type": "image_url", "image_url": {"url": url}}


def native_of(part: Part, format: str) -> dict[str, Any]:
    """Return the part's fields that only this format knows."""
    return dict(part[NATIVE].get(format, {})) if NATIVE in part else {}


def kind_of(part: Part) -> str:
    """Return `text`, `reasoning`, one of `MEDIA_KINDS`, or else what the part's own format calls it."""
    return str(part.get("kind")) if part["type"] == BLOCK else _KINDS.get(part["type"], str(part["type"]))


def _type_by_suffix(name: str) -> str:
    return _BY_SUFFIX.get("." + name.rpartition(".")[2].lower(), "")


def _type_of(data: str) -> str | None:
    try:
        start = a2b_base64(data[:16])
    except ValueError:
        return None
    return next((name for name, magic in _MAGIC.items() if re.match(magic, start, re.DOTALL)), None)
