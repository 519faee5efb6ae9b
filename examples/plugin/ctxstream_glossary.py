import re

from ctxstream.processors import Message, MessageTransform, Scope


class Glossary(MessageTransform):
    """Spells out the company's abbreviations in what users write."""

    def __init__(self, terms: dict[str, str]) -> None:
        self.terms = terms

    def transform_message(self, message: Message, scope: Scope) -> Message:
        def explain(word: re.Match[str]) -> str:
            if word[0] not in self.terms:
                return word[0]
            scope.count("explained")
            return f"{word[0]} ({self.terms[word[0]]})"

        if message.origin.kind != "user":
            return message
        return message.map_text(lambda text: re.sub(r"\w+", explain, text))
