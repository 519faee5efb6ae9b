"""Wrap untrusted text in tags that it cannot close or imitate."""

import html
import re

OUR_TAGS = ("summary", "recalled", "knowledge", "memories", "item", "attachments", "file", "image", "video", "system")
_TAG_START = re.compile(rf"<(?=[\s/]{{0,16}}(?:{'|'.join(OUR_TAGS)})\b)", re.IGNORECASE)


def quoted(text: str) -> str:
    """Only our own tags are escaped, so that code and markup in the text stay readable."""
    return _TAG_START.sub("&lt;", text) if "<" in text else text


def element(tag: str, body: str = "", /, **attributes: object) -> str:
    """`body` is trusted: pass anything else through `quoted` first. Attributes that are None are left out."""
    written = "".join(f' {name}="{html.escape(str(value))}"' for name, value in attributes.items() if value is not None)
    return f"<{tag}{written}>\n{body}\n</{tag}>" if body else f"<{tag}{written}/>"
