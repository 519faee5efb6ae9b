"""Token counts: of text, of media, and as model APIs report them."""

from ctxstream.processors.tokens.counter import TokenCounter, count_text, load_tokenizer

__all__ = ["TokenCounter", "count_text", "load_tokenizer"]
