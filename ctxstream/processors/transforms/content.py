"""Turn attachments and stored reasoning into content parts that the model can take."""

from collections.abc import Mapping
from typing import Any

from ctxstream.processors.formats.convert import left_out, omitted
from ctxstream.processors.messages.message import Message, is_blank
from ctxstream.processors.messages.parts import NATIVE, THINKING_TYPES, Part, kind_of, text_part
from ctxstream.processors.plugin.base import MessageTransform
from ctxstream.processors.plugin.context import Scope
from ctxstream.processors.settings.models import model_facts
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.texts import element, quoted


class MessageContentProcessor(MessageTransform):
    """Turns attachments and stored reasoning into content parts, and names media that the model cannot see."""

    def __init__(self, file_context: bool = True) -> None:
        """`file_context` applies where the setting of that name is unset."""
        self.file_context = file_context

    def applies(self, settings: SessionConfig) -> bool:
        return settings.repair or False in (settings.supports_vision, settings.supports_video)

    def transform_message(self, message: Message, scope: Scope) -> Message:
        if not message.extra and type(message.content) is not list:
            return message
        settings = scope.settings
        changed = message
        if message.role == "user":
            lists_files = self.file_context if settings.file_context is None else settings.file_context
            changed = _with_attachments(message, settings, lists_files)
        elif message.role == "assistant":
            changed = _with_reasoning_and_images(message, settings)
        if isinstance(changed.content, list) and not all(_can_view(part, settings) for part in changed.content):
            parts = [part if _can_view(part, settings) else _unseen(part, settings) for part in changed.content]
            unseen = [left_out(kind_of(part)) for part in changed.content if not _can_view(part, settings)]
            changed = changed.replace(content=parts).warn(*unseen)
        scope.count("changed", changed is not message)
        return changed


def _with_attachments(message: Message, settings: SessionConfig, lists_files: bool) -> Message:
    extra = message.extra
    if not (extra.get("imageList") or extra.get("videoList") or extra.get("fileList")):
        return message
    media = _media(extra)
    viewable = [part for part in media if _can_view(part, settings)]
    if lists_files:
        block = _attachment_block(extra, settings)
        listed = message.append_text(block)
        own = listed.parts if isinstance(listed.content, list) else [text_part(listed.text.strip())]
        return message.replace(content=own + viewable)
    if viewable:
        return message.replace(content=message.parts + viewable)
    if isinstance(message.content, list) or not is_blank(message.content):
        return message
    # Nothing else is left of the message, so say what the user sent.
    unseen = media or [{"type": "file"}]
    return message.replace(content=" ".join(_unseen(part, settings)["text"] for part in unseen))


def _with_reasoning_and_images(message: Message, settings: SessionConfig) -> Message:
    images = [
        part for part in _media(message.extra) if part["type"] == "image_url" and model_facts(settings).supports_vision
    ]
    match message.extra.get("reasoning"):
        case {"signature": str(signature), "content": str(thought)} if signature:
            if not any(part["type"] in THINKING_TYPES for part in message.parts):
                thinking = {"type": "thinking", "thinking": thought, "signature": signature}
                return message.replace(content=[thinking, *(message.parts or [text_part("")]), *images])
    return message.replace(content=message.parts + images) if images else message


def _media(extra: Mapping[str, Any]) -> list[Part]:
    images = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in _urls(extra, "imageList")]
    return images + [{"type": "video_url", "video_url": {"url": url}} for url in _urls(extra, "videoList")]


def _urls(extra: Mapping[str, Any], field: str) -> list[str]:
    return [attachment["url"] for attachment in extra.get(field, ()) if attachment.get("url")]


def _unseen(part: Part, settings: SessionConfig) -> Part:
    return omitted([{"type": kind_of(part)}], settings)


def _can_view(part: Part, settings: SessionConfig) -> bool:
    if (kind := kind_of(part)) == "image":
        return model_facts(settings).supports_vision
    if kind == "video" and settings.supports_video is None:
        return settings.target in ("gemini", part.get("format"), *part.get(NATIVE, ()))
    return kind != "video" or bool(settings.supports_video)


def _attachment_block(extra: Mapping[str, Any], settings: SessionConfig) -> str:
    def link(attachment: Mapping[str, Any]) -> str | None:
        url = attachment.get("url")
        return url if url and settings.include_file_url and not url.startswith("data:") else None

    lines = [settings.texts.attachments]
    lines += [element("image", name=image.get("alt"), url=link(image)) for image in extra.get("imageList", ())]
    for file in extra.get("fileList", ()):
        facts = {"id": file.get("id"), "name": file.get("name"), "type": file.get("fileType"), "size": file.get("size")}
        lines.append(element("file", quoted(file.get("content") or ""), **facts, url=link(file)))
    lines += [element("video", name=video.get("alt"), url=link(video)) for video in extra.get("videoList", ())]
    return element("attachments", "\n".join(lines))
