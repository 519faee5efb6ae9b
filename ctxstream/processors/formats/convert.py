"""Make a message fit a target. What it loses on the way goes into its warnings.

A part that the target cannot take is sent as its text if it has any, and otherwise as a note or not at all.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ctxstream.processors.formats.reading.fields import lookup
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.message import ITEMS, PAUSED, SYSTEM_ROLES, Message, ToolCall, is_blank, provider_id
from ctxstream.processors.messages.parts import BLOCK, CALL_SLOT, NATIVE, Media, Part, kind_of, text_part
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.texts import element, fill, quoted

COMMON_PARTS = ("text", "image_url", "video_url", "input_audio", "file")
"""The types that every format is read into. Such a part holds its payload under its type's name."""

_BELONGS_TO = {ITEMS: "openai_responses", PAUSED: "anthropic"}
_CHAT_FIELDS = {"reasoning_content": "reasoning", "reasoning_details": "reasoning", "audio": "an audio answer"}
_LONGEST_WARNING, _LONGEST_NAME, _MOST_NAMES = 600, 80, 5
_READABLE = {"document", "search_result", "compaction", "searchResult", "citationsContent", "guardContent"}
_HOLD_TEXT = ("title", "context", "source", "data", "text", "content", *_READABLE)
_SERVER_TOOLS = ("_tool_use", "_tool_result", "_call", "_output", "server tool", "mcp_list_tools")
_HOLD_LINKS = ("url", "uri", "source")
_WORTH_A_WARNING = {
    "cache_control": "cache marks",
    "cachePoint": "cache marks",
    "prompt_cache_breakpoint": "cache marks",
    "citations": "citations",
    "annotations": "citations",
    "thoughtSignature": "reasoning",
    "phase": "the phase of a message",
    "context": "the context of a document",
}


class Converter(ABC):
    """The half of a format that says what its API takes, and makes messages fit that."""

    name: str
    settings: SessionConfig
    rewrites_calls = False
    """Whether `adapt` must see even plain calls and results."""

    @abstractmethod
    def takes_media(self, media: Media, role: str) -> bool:
        """Say whether a message of this role can hold the media."""

    def takes(self, part: Part, message: Message) -> bool:
        """Say whether a part other than text can be sent in this message."""
        if part["type"] not in COMMON_PARTS:
            return bool(part["type"] == BLOCK and part["format"] == self.name)
        media = Media.of(part)
        return media is not None and message.role not in SYSTEM_ROLES and self.takes_media(media, message.role)

    def takes_field(self, name: str, message: Message) -> bool:
        """Say whether a field that Chat Completions or Anthropic add to a part can be sent."""
        return False

    def takes_name(self, message: Message) -> bool:
        return message.role == "tool"

    def takes_signature(self, call: ToolCall) -> bool:
        """Say whether the call's `extra`, which holds Gemini's signature, can be sent."""
        return False

    def without_superseded(self, exchange: Exchange) -> tuple[Message, ...]:
        """Return the exchange's messages without the parts that a later message repeats under the same id."""
        opening, *results = exchange.messages
        kept = [part for part in opening.parts if provider_id(part) not in exchange.superseded]
        return with_only(opening, kept, "items or server tools' calls that a later message repeats"), *results

    def repair(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Rewrite what the API would refuse. Returns `messages` if all is well."""
        for message in messages:
            if message.native or message.extra or type(message.content) is list:
                return self.adapt(messages)
            if (message.name and not self.takes_name(message)) or (self.rewrites_calls and message.role == "tool"):
                return self.adapt(messages)
            for call in message.tool_calls:
                if call.extra or call.native or self.rewrites_calls:
                    return self.adapt(messages)
        return messages

    ready = repair
    """Do as much of `repair` as rendering needs, in case the pipeline has not done it."""

    def adapt(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Keep only what the API takes of messages that are more than plain. Adapting them again changes nothing."""
        adapted = [_Adapter(message, self).run() for message in messages]
        if adapted == list(messages):
            return messages
        return tuple([old if old == new else new for old, new in zip(messages, adapted, strict=True)])


def left_out(what: str) -> str:
    """Word the warning for something that the request lacks."""
    return f"left out: {what[:_LONGEST_WARNING]}"


def sent_as_text(what: str) -> str:
    """Word the warning for something that the request holds only as plain text."""
    return f"sent as text: {what[:80]}"


def omitted(parts: Sequence[Part], settings: SessionConfig) -> Part:
    """Write one note in place of parts that cannot be sent."""
    return text_part(fill(settings.texts.omitted_media, kind=names_of(parts, settings.include_file_url)))


def names_of(parts: Sequence[Part], with_links: bool = False) -> str:
    """Say briefly what these parts are, as in `file plan.pdf, 12 images`."""
    names: list[str] = []
    unnamed: Counter[str] = Counter()
    for part in parts:
        kind, media = kind_of(part)[:_LONGEST_NAME], Media.of(part) or Media("")
        # A long name is left out, not cut: a masker that runs later would not recognize half of a secret.
        name = (with_links and media.link) or (media.name if len(media.name or "") <= _LONGEST_NAME else None)
        if name and len(names) < _MOST_NAMES:
            names.append(f"{kind} {name}")
        else:
            unnamed[kind] += 1
    return ", ".join([*names, *(kind if count == 1 else f"{count} {kind}s" for kind, count in unnamed.items())])


def is_server_tool(part: Part) -> bool:
    """Say whether the part is a call that the provider ran itself, or the result of one."""
    return kind_of(part).endswith(_SERVER_TOOLS)


def readable_text(part: Part) -> str:
    """Return the words of a document, a search result, a summary or a text file. Other parts have none."""
    if media := Media.of(part):
        return "\n".join(filter(None, [media.name, text])) if (text := media.text) else ""
    is_stored_file = isinstance(source := part.get("source"), dict) and "file_id" in source
    if kind_of(part) not in _READABLE or is_stored_file:
        return ""
    return "\n".join(_texts(part["block"] if part["type"] == BLOCK else part))


def _links_in(value: Any) -> Iterator[str]:
    """Yield the web addresses that citations or search results give."""
    if isinstance(value, list):
        for item in value:
            yield from _links_in(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            is_link = name in _HOLD_LINKS and isinstance(item, str) and item.startswith(("https://", "http://"))
            yield from [item] if is_link else _links_in(item)


def _losses_in(fields: Any, depth: int = 3) -> Iterator[str]:
    """Name the dropped fields that a caller would miss. Ids and statuses are not among them."""
    for name, value in fields.items() if isinstance(fields, dict) and depth else ():
        if name in _WORTH_A_WARNING and value:
            yield _WORTH_A_WARNING[name]
        else:
            yield from _losses_in(value, depth - 1)


def with_only(message: Message, kept: list[Part], lost: str) -> Message:
    """Keep only these of the message's parts. If any goes, a warning says that `lost` was left out."""
    return message if len(kept) == len(message.parts) else message.replace(content=kept or None).warn(left_out(lost))


def with_prefix(message: Message, prefix: str) -> Message:
    if not isinstance(message.content, list):
        return message.replace(content=prefix + (message.content or ""))
    first, *others = message.content or [text_part("")]
    if first["type"] == "text":
        return message.replace(content=[first | {"text": prefix + first["text"]}, *others])
    return message.replace(content=[text_part(prefix.strip()), first, *others])


def with_speaker(message: Message) -> Message:
    """Put a user's name before their words, for an API that has no names."""
    is_named = message.name and message.role == "user"
    return with_prefix(message, f"{message.name}: ").replace(name=None) if is_named else message


def as_turn(message: Message) -> Message:
    """Make a message fit an API that has neither names nor later system messages.

    Such a message becomes the user's. Moving it to the top would lose the cache and signed reasoning.
    """
    if message.role not in SYSTEM_ROLES:
        return with_speaker(message) if message.name else message
    texts = [part for part in message.parts if part["type"] == "text"]
    others = [part for part in message.parts if part["type"] != "text"]
    note = element("system", quoted(message.text))
    content = [*(part | {"text": note} for part in texts[-1:]), *others]
    return message.replace(role="user", content=content if isinstance(message.content, list) else note, name=None)


class _Adapter:
    """Adapts one message, and gathers the warnings and the sources' addresses for what it loses."""

    def __init__(self, message: Message, target: Converter) -> None:
        self._message, self._target = message, target
        self._warnings: list[str] = []
        self._links: list[str] = []

    def run(self) -> Message:
        message = self._message
        if isinstance(message.content, list):
            message = message.replace(content=self._content(message.content))
        calls = tuple(map(self._call, message.tool_calls))
        if self._target.name != "openai" and message.extra:
            if not message.content and isinstance(spoken := lookup(message.extra.get("audio"), "transcript"), str):
                message = message.replace(content=spoken or message.content)
            self._warnings += [left_out(what) for name, what in _CHAT_FIELDS.items() if message.extra.get(name)]
            message = message.replace(extra={"is_error": True} if message.failed else {})
        if self._target.name != "openai" and message.name and message.role != "tool":
            self._warnings.append((sent_as_text if message.role == "user" else left_out)("a speaker's name"))
        return message.replace(tool_calls=calls, native=self._own(message.native)).warn(*self._warnings)

    def _content(self, given: list[Part]) -> list[Part] | None:
        parts = [new for part in _each_once(given) for new in self._parts_for(part)]
        if left_out("citations") in self._warnings:
            parts = _with_texts_joined(parts)  # They were split only to say which words a citation is for.
        said = " ".join(part["text"] for part in parts if part["type"] == "text") if self._links else ""
        if links := [link for link in dict.fromkeys(self._links) if link not in said]:
            parts.append(text_part(" ".join([self._target.settings.texts.sources, *links])))
        says_something = any(kind_of(part) != "reasoning" or part["type"] == BLOCK for part in parts)
        if parts and not (says_something or self._message.tool_calls):
            self._warnings.append(left_out("reasoning"))
            return None
        return parts if parts or not given else None

    def _parts_for(self, part: Part) -> Iterable[Part]:
        kind, target = kind_of(part), self._target
        if part["type"] == CALL_SLOT:
            return [part]
        if part["type"] == "text" or target.takes(part, self._message):
            return [self._without_foreign_fields(part)]
        if kind == "reasoning" or is_server_tool(part):
            self._warnings.append(left_out("reasoning" if kind == "reasoning" else "server tools' calls and results"))
            self._links += _links_in(part) if kind != "reasoning" else ()
            return [] if self._message.role == "assistant" else [omitted([part], target.settings)]
        if part["type"] == "document" and (media := Media.of(part)):
            self._lose(part)
            return self._parts_for(media.to_part())
        if text := readable_text(part):
            self._warnings.append(sent_as_text(kind))
            self._links += _links_in(part) if self._message.role == "assistant" else ()
            return [text_part(text)]
        self._warnings.append(left_out(kind))
        is_for_reader = self._message.role in ("user", "tool") or part["type"] != BLOCK
        return [omitted([part], target.settings)] if is_for_reader or kind == "image" else []

    def _without_foreign_fields(self, part: Part) -> Part:
        if part["type"] not in COMMON_PARTS or len(part) == 2:
            return part
        own = ("type", part["type"], NATIVE)
        foreign = [name for name in part if name not in own and not self._target.takes_field(name, self._message)]
        self._lose({name: part[name] for name in foreign})
        kept = {name: value for name, value in part.items() if name not in (*foreign, NATIVE) and value is not None}
        return kept | {NATIVE: native} if (native := self._own(part.get(NATIVE, {}))) else kept

    def _call(self, call: ToolCall) -> ToolCall:
        if call.extra and not self._target.takes_signature(call):
            self._warnings.append(left_out("reasoning"))
            call = call.replace(extra={})
        return call.replace(native=self._own(call.native))

    def _own(self, native: Any) -> dict[str, Any]:
        own = {name: fields for name, fields in native.items() if _BELONGS_TO.get(name, name) == self._target.name}
        if len(own) < len(native):
            self._lose({name: fields for name, fields in native.items() if name not in own})
        return own

    def _lose(self, fields: dict[str, Any]) -> None:
        losses = list(_losses_in(fields))
        self._warnings += map(left_out, losses)
        if "citations" in losses and self._message.role == "assistant":
            self._links += _links_in(fields)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and not is_blank(value):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict) and value.get("type") != "image":
        for name in _HOLD_TEXT:
            yield from _texts(value.get(name))


def _each_once(parts: list[Part]) -> Iterable[Part]:
    """Keep only the last version of an item, or of a server tool's call or result, that a message holds twice."""
    latest: dict[object, Part] = {}
    for index, part in enumerate(parts):
        is_result = "tool_use_id" in part or (part["type"] == BLOCK and "toolResult" in part["block"])
        latest[provider_id(part) or index, is_result] = part
    return latest.values()


def _with_texts_joined(parts: list[Part]) -> list[Part]:
    joined: list[Part] = []
    for part in parts:
        if joined and part["type"] == joined[-1]["type"] == "text":
            joined[-1] = joined[-1] | {"text": joined[-1]["text"] + part["text"]}
        else:
            joined.append(part)
    return joined
