"""Readers of other tools' files. A new one is a file and a name here."""

from ctxstream.streams.files.readers.base import Reader
from ctxstream.streams.files.readers.chatgpt import ChatGpt
from ctxstream.streams.files.readers.claude_ai import ClaudeAi
from ctxstream.streams.files.readers.claude_code import ClaudeCode
from ctxstream.streams.files.readers.codex import Codex
from ctxstream.streams.files.readers.langfuse import Langfuse
from ctxstream.streams.files.readers.otel import Otel
from ctxstream.streams.files.readers.requests import Requests
from ctxstream.streams.files.readers.sharegpt import ShareGpt

READERS: dict[str, type[Reader]] = {
    reader.name: reader for reader in (Codex, Langfuse, ClaudeCode, Otel, ChatGpt, ClaudeAi, ShareGpt, Requests)
}
"""By name, in the order in which they are recognized."""
