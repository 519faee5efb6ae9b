"""Count function definitions as OpenAI's cookbook does. Its formula covers flat parameters; the rest is JSON."""

from typing import Any

from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.tokens.counter import TokenCounter


def count_tools(tools: list[dict[str, Any]], counter: TokenCounter, tokenizer: str) -> int:
    """Tokens of Chat Completions' definitions, before the safety factor."""
    tokens = 12 if tools else 0
    for tool in tools:
        if not (function := tool.get("function")):
            tokens += _count_rest(tool, (), counter)
            continue
        tokens += 10 if tokenizer == "cl100k_base" else 7
        tokens += counter.count(f"{function['name']}:{(function.get('description') or '').removesuffix('.')}")
        schema = function.get("parameters") or {}
        properties = schema.get("properties")
        if isinstance(properties, dict) and properties:
            tokens += 3 + sum(_count_property(name, value, counter) for name, value in properties.items())
        tokens += _count_rest(schema, ("type", "properties", "required", "additionalProperties"), counter)
    return tokens


def _count_property(name: str, schema: Any, counter: TokenCounter) -> int:
    schema = schema if isinstance(schema, dict) else {}
    description = str(schema.get("description", "")).removesuffix(".")
    tokens = 3 + counter.count(f"{name}:{schema.get('type', '')}:{description}")
    if isinstance(schema.get("enum"), list):
        tokens += sum(3 + counter.count(str(option)) for option in schema["enum"]) - 3
    return tokens + _count_rest(schema, ("type", "description", "enum"), counter)


def _count_rest(schema: dict[str, Any], counted: tuple[str, ...], counter: TokenCounter) -> int:
    rest = {key: value for key, value in schema.items() if key not in counted}
    return counter.count(dumps(rest).decode()) if rest else 0
