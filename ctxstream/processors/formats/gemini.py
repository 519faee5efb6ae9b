"""Gemini's `generateContent`, as the keyword arguments of its SDKs: `model`, `contents` and `config`."""

import re
from collections.abc import Sequence
from itertools import groupby

from msgspec import Raw
from pydantic.alias_generators import to_camel

from ctxstream.processors.formats.base import PER_CALL, Format, Layout, Rendered, blocks_of, continues_results, merged
from ctxstream.processors.formats.convert import as_turn
from ctxstream.processors.formats.reading.fields import lookup
from ctxstream.processors.formats.reading.gemini import NAME, WHOLE_RESPONSE
from ctxstream.processors.messages.json_text import JsonObject, dumps, object_in
from ctxstream.processors.messages.message import Message, ToolCall
from ctxstream.processors.messages.parts import BLOCK, Media, Part, native_of
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.tools import Tool

SIGNS_CALLS = re.compile(r"gemini-([3-9]|\d\d)")
NO_SIGNATURE = "skip_thought_signature_validator"
"""Gemini 3 takes it in place of the signature on a call that it did not make."""

_READS = re.compile(r"image/(png|jpeg|webp|hei[cf]|gif)|application/pdf|(audio|video|text)/[^*]+")
_TEXT_ONLY_RESULTS = re.compile(r"gemini-[12]\b")
_FOLDED_INTO_CONFIG = ("config", "generationConfig")


class Gemini(Format):
    """Writes camelCase, which the SDKs for Python and JavaScript both take."""

    name = NAME
    tools_at, head_at, messages_at = "config.tools", "config.systemInstruction.parts", "contents"
    content_key = "parts"
    own_call_ids = re.compile(r".+")

    def __init__(self, settings: SessionConfig) -> None:
        super().__init__(settings)
        is_alias = self.model.name.endswith("-latest")
        self._signs_calls = bool(SIGNS_CALLS.match(self.model.name)) or is_alias

    def takes(self, part: Part, message: Message) -> bool:
        return bool(native_of(part, NAME)) or super().takes(part, message)

    def takes_media(self, media: Media, role: str) -> bool:
        if role == "tool" and (media.link or _TEXT_ONLY_RESULTS.match(self.model.name)):
            return False
        return bool(_READS.fullmatch(media.media_type))

    def takes_signature(self, call: ToolCall) -> bool:
        return True

    def define(self, tool: Tool) -> JsonObject:
        return tool.heading | {"parametersJsonSchema": tool.schema}

    def render_tools(self, tools: Sequence[Tool]) -> list[JsonObject]:
        rendered: list[JsonObject] = []
        for is_native, run in groupby(tools, lambda tool: tool.kind == "native"):
            definitions = super().render_tools(list(run))
            rendered += definitions if is_native else [{"functionDeclarations": definitions}]
        return rendered

    def render_head(self, messages: Sequence[Message]) -> list[JsonObject]:
        return [part for message in messages for part in blocks_of(message, _part, _call)]

    def render(self, messages: Sequence[Message]) -> list[JsonObject]:
        calls = {call.id: call for message in messages for call in message.tool_calls}
        contents: list[JsonObject] = []
        for message in messages:
            if message.role == "tool":
                parts = [_response(message, calls.get(message.tool_call_id or ""))]
            else:
                parts = blocks_of(as_turn(message), _part, _call)
            if message.tool_calls and self._signs_calls:
                next(part for part in parts if "functionCall" in part).setdefault("thoughtSignature", NO_SIGNATURE)
            role = "model" if message.role == "assistant" else "user"
            if contents and contents[-1]["role"] == role:
                contents[-1]["parts"] += parts
            elif parts:
                contents.append({"role": role, "parts": parts})
        return contents

    def joins(self, run: Sequence[Rendered], later: Rendered) -> bool:
        """A turn with calls must follow a user's turn, so the model's neighbouring turns become one."""
        earlier, message = run[-1].messages, later.messages[0]
        return earlier[-1].role == message.role == "assistant" or continues_results(earlier, message)

    def count_part(self, part: JsonObject) -> int:
        count, signature = self.costs.text, str(part.get("thoughtSignature", ""))
        match part:
            case {"text": str(text)}:
                if part.get("thought") is True:
                    return self.costs.reasoning(text, signature)
                tokens = count(text)
            case {"functionCall": call}:
                tokens = PER_CALL + count(dumps(call).decode())
            case {"functionResponse": dict(response)}:
                own = {name: value for name, value in response.items() if name != "parts"}
                tokens = PER_CALL + count(dumps(own).decode()) + sum(map(self.count_part, response.get("parts", ())))
            case {"inlineData": dict(media)} | {"fileData": dict(media)}:
                detail = str(part.get("mediaResolution", ""))
                tokens = self.costs.media(str(media.get("mimeType", "")), str(media.get("data", "")), detail)
            case _:
                return self.costs.json(part)
        return tokens + (self.costs.reasoning("", signature) if signature else 0)

    def request(self, layout: Layout, settings: SessionConfig) -> bytes:
        config: JsonObject = {"maxOutputTokens": settings.max_output_tokens} if settings.max_output_tokens else {}
        for name, value in settings.request_params.items():
            is_group = to_camel(name) in _FOLDED_INTO_CONFIG and isinstance(value, dict)
            config |= {to_camel(key): item for key, item in (value.items() if is_group else [(name, value)])}
        if self.tools:
            config["tools"] = Raw(b"[%b]" % self.tools_body)
        if layout.head.json:
            config["systemInstruction"] = Raw(b'{"parts":[%b]}' % layout.head.body)
        return self.join_request({"model": settings.model, "config": config}, b"", layout)


def _part(part: Part) -> JsonObject:
    if part["type"] == BLOCK:
        return dict(part["block"])
    if part["type"] == "text" or (media := Media.of(part)) is None:
        block = {"text": part["text"]}
    elif media.link:
        block = {"fileData": {"mimeType": media.media_type, "fileUri": media.link}}
    else:
        block = {"inlineData": {"mimeType": media.media_type, "data": media.data}}
    return merged(block, native_of(part, NAME))


def _id_of(call: ToolCall) -> JsonObject:
    """Return the call's id as a field, unless Gemini made the call and gave it none."""
    own = call.native.get(NAME, {})
    return {} if "functionCall" in own and "id" not in own["functionCall"] else {"id": call.id}


def _call(call: ToolCall) -> JsonObject:
    part = merged({"functionCall": {"name": call.name, "args": call.arguments_object}}, call.native.get(NAME))
    part["functionCall"] |= _id_of(call)
    signature = lookup(call.extra, "extra_content.google.thought_signature")
    return part | {"thoughtSignature": signature} if signature else part


def _response(message: Message, call: ToolCall | None) -> JsonObject:
    own = message.native.get(NAME, {})
    whole = object_in(message.text) if WHOLE_RESPONSE in own else None
    response = {"error" if message.failed else "output": message.text} if whole is None else whole
    fields = {"name": call.name if call else message.name, "response": response, **(_id_of(call) if call else {})}
    if type(message.content) is list and (media := [_part(one) for one in message.content if one["type"] != "text"]):
        fields["parts"] = media
    return merged({"functionResponse": fields}, own)
