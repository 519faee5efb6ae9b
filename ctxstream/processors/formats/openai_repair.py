"""Rewrite one exchange's messages so that a Chat Completions server accepts them.

Servers that imitate the API have rules of their own, because most run the model's own chat template.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from ctxstream.processors.formats.convert import COMMON_PARTS, Converter, left_out, sent_as_text
from ctxstream.processors.formats.reading.chat import is_anthropic_block
from ctxstream.processors.formats.reading.pieces import UNSIGNED
from ctxstream.processors.messages.json_text import dumps, object_in
from ctxstream.processors.messages.media import PDF, WEB_IMAGE_TYPES, Media
from ctxstream.processors.messages.message import (
    BLOCK,
    CALL_SLOT,
    Message,
    Origin,
    Part,
    ToolCall,
    kind_of,
    native_of,
    text_part,
)
from ctxstream.processors.settings.known_models import CallIds, Family, ModelFacts, ReasoningField

SIGNS_CALLS = re.compile(r"gemini-([3-9]|\d\d)")
NO_SIGNATURE = "skip_thought_signature_validator"
"""Gemini 3 takes it in place of the signature on a call that it did not make."""

_RETURNED_FIELDS = ("reasoning_content", "reasoning_details", "extra_content")
_AUDIO_TYPES = ("audio/wav", "audio/mp3", "audio/mpeg")
_NOT_IN_NAMES = re.compile(r"[\s<|\\/>]")
_DETAILS = ("auto", "low", "high", "original")


class Rules(NamedTuple):
    """Holds a model's rules. The fields of the same names in `ModelEntry` explain them."""

    alternate_roles: bool = False
    later_system_messages: bool = True
    assistant_after_results: bool = False
    call_ids: CallIds = "any"
    reasoning_content: ReasoningField = "optional"
    json_arguments: bool = True


_RULES: dict[Family, Rules] = {
    "openai": Rules(json_arguments=False),
    "mistral": Rules(True, False, True, "nine_characters", "refused"),
    "deepseek": Rules(reasoning_content="required"),
    "kimi": Rules(call_ids="numbered", reasoning_content="required"),
    "qwen": Rules(later_system_messages=False),
    "gemma": Rules(True, False, True),
}
_NAMES: dict[Family, str] = {
    "deepseek": r"deepseek",  # First, since its distilled models carry their base's name too.
    "mistral": r"(mi[sx]|minis|codes|pix|devs|magis|vox)tral",
    "kimi": r"kimi|moonshot",
    "qwen": r"qwen|qwq",
    "gemma": r"gemma",
}


def rules_for(model: ModelFacts, full_name: str) -> Rules:
    """Find the family's rules, by `rules_like` or else by name, and apply each that the configuration sets."""
    by_name = (family for family, pattern in _NAMES.items() if re.search(pattern, model.name))
    family = model.rules_like or next(by_name, "openai" if model.is_openai else None)
    rules = _RULES[family] if family else Rules()
    if full_name.lower().startswith("groq/"):
        rules = rules._replace(reasoning_content="refused")
    return rules._replace(**{name: value for name in Rules._fields if (value := getattr(model, name)) is not None})


class ChatConverter(Converter):
    """What a Chat Completions server takes, by the rules of the model's family."""

    name = "openai"
    model: ModelFacts
    rules: Rules

    def takes(self, part: Part, message: Message) -> bool:
        kind, is_own = part["type"], self.name in message.native
        if kind == BLOCK:
            return part["format"] == UNSIGNED and self.rules.reasoning_content == "required"
        if kind not in COMMON_PARTS:
            return not is_anthropic_block(part) and "anthropic" not in message.native and message.role != "tool"
        if kind in ("file", "input_audio") and is_own and isinstance(part.get(kind), dict):
            return message.role in ("user", "tool")
        return super().takes(part, message)

    def takes_media(self, media: Media, role: str) -> bool:
        if media.kind == "image":
            is_readable = bool(media.link) or media.media_type in WEB_IMAGE_TYPES or not self.model.is_openai
        elif media.kind == "video":
            is_readable = not self.model.is_openai
        else:
            is_readable = not media.link and media.media_type in (PDF, *_AUDIO_TYPES)
        return is_readable and role != "assistant"

    def takes_field(self, name: str, message: Message) -> bool:
        if name == "cache_control":  # Routers pass it on to the models that know it.
            return not self.model.is_openai and ("claude" in self.model.name or self.name in message.native)
        return name == "prompt_cache_breakpoint" or (self.name in message.native and name != "citations")

    def takes_name(self, message: Message) -> bool:
        return message.name == _name_of(message)

    def takes_signature(self, call: ToolCall) -> bool:
        return "gemini" not in call.native or "gemini" in self.model.name

    def adapt(self, messages: Sequence[Message]) -> Sequence[Message]:
        messages = super().adapt(messages)
        repaired = list(map(self._message, messages))
        # A result may hold only text, so its media follow in a user message.
        results = [message for message in messages if message.role == "tool"]
        if media := [_part(part) for result in results for part in result.parts if part["type"] != "text"]:
            origin = Origin(position=max(result.origin.position for result in results))
            repaired.append(Message("user", [text_part(self.settings.texts.result_images), *media], origin=origin))
        return repaired

    def _message(self, message: Message) -> Message:
        if message.role == "assistant":
            message = self._with_valid_calls(_with_audio(self._with_reasoning(message), message))
        else:
            message = message.replace(extra={"is_error": True} if message.failed and message.role == "tool" else {})
        if message.role == "tool" and self.rules.call_ids == "nine_characters":
            message = message.replace(tool_call_id=_nine_characters(message.tool_call_id or ""))
        if isinstance(message.content, list):
            parts = [part for part in message.content if part["type"] not in (CALL_SLOT, BLOCK)]
            if message.role == "tool":
                note = text_part(self.settings.texts.image_follows)
                parts = [part if part["type"] == "text" else note for part in parts]
            message = message.replace(content=list(map(_part, parts)) or None)
        return message.replace(name=_name_of(message))

    def _with_reasoning(self, message: Message) -> Message:
        """Keep only the fields that compatible providers need back."""
        fields = {name: message.extra[name] for name in _RETURNED_FIELDS if name in message.extra}
        if self.rules.reasoning_content == "refused":
            had_any = any([fields.pop("reasoning_content", None), fields.pop("reasoning_details", None)])
            message = message.warn(left_out("reasoning")) if had_any else message
        elif self.rules.reasoning_content == "required":
            stored = message.extra.get("reasoning")
            thoughts = [stored.get("content") if isinstance(stored, dict) else stored]
            thoughts += [part["block"]["text"] for part in message.parts if part["type"] == BLOCK]
            thought = "\n".join(one for one in thoughts if isinstance(one, str))
            if thought or message.tool_calls:
                fields.setdefault("reasoning_content", thought)
        if message.parts and not message.tool_calls and all(kind_of(part) == "reasoning" for part in message.parts):
            message = message.warn(left_out("reasoning"))
        return message.replace(extra=fields)

    def _with_valid_calls(self, message: Message) -> Message:
        calls = list(message.tool_calls)
        for index, call in enumerate(calls):
            if not index and not call.extra and SIGNS_CALLS.match(self.model.name):
                call = call.replace(extra={"extra_content": {"google": {"thought_signature": NO_SIGNATURE}}})
            if self.rules.call_ids == "nine_characters":
                call = call.replace(id=_nine_characters(call.id))
            if self.rules.json_arguments and (call.is_custom or object_in(call.arguments) is None):
                call = call.replace(arguments=dumps(call.arguments_object).decode(), is_custom=False)
            calls[index] = call
        return message.replace(tool_calls=tuple(calls))


def _with_audio(message: Message, given: Message) -> Message:
    """A spoken answer goes back as its transcript, since its id expires, or else by its id."""
    match given.extra.get("audio"):
        case {"transcript": str(transcript)} if transcript:
            return (message if message.content else message.replace(content=transcript)).warn(sent_as_text("audio"))
        case {"id": str(audio_id)}:
            return message.replace(extra={**message.extra, "audio": {"id": audio_id}})
    return message


def _part(part: Part) -> Part:
    match part, Media.of(part):
        case {"type": "text", "text": text}, _ if native_of(part, "openai"):
            return {"type": "refusal", "refusal": text}
        case {"type": "image_url", "image_url": image}, Media() as media:
            detail = {"detail": image["detail"]} if image.get("detail") in _DETAILS else {}
            return part | {"image_url": {"url": media.url, **detail}}
        case {"type": "file", "file": file}, Media(link="") as media:
            return part | {"file": {"filename": "document.pdf", **file, "file_data": media.url}}
        case {"type": "input_audio", "input_audio": {"format": "mpeg"} as audio}, _:
            return part | {"input_audio": audio | {"format": "mp3"}}
    return part


def _name_of(message: Message) -> str | None:
    return _NOT_IN_NAMES.sub("_", message.name)[:64] if message.name and message.role != "tool" else None


def _nine_characters(call_id: str) -> str:
    """Mistral accepts no other form of id."""
    return call_id if len(call_id) == 9 and call_id.isalnum() else hashlib.sha256(call_id.encode()).hexdigest()[:9]
