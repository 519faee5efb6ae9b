"""Token counting with tiktoken, from vocabularies that ship in this package."""

from ctxstream.processors.tokens.counter import TokenCounter, count_text
from ctxstream.processors.tokens.vocabulary import load_vocabulary

__all__ = ["TokenCounter", "count_text", "load_vocabulary"]
