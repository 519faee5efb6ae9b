"""Tool definitions, in whichever format they come, and names for them that the model APIs accept."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pydantic.alias_generators import to_camel

from ctxstream.processors.messages.exchanges import HISTORY_TOOL_NAME
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.settings.validation import StrictModel

_SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_NULLABLE = ("parameters", "strict")
_HOLD_VALUES = ("default", "const")
_HOLD_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalProperties", "tools")
_ANTHROPIC_TYPE = re.compile(r"\w+_\d{8}|mcp_toolset|tool_search_tool_\w+")
_GEMINI_TOOL = re.compile(
    r"functionDeclarations|codeExecution|urlContext|computerUse|googleMaps|mcpServers|retrieval|\w+Search(Retrieval)?"
)
HISTORY_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": HISTORY_TOOL_NAME,
        "description": "Read parts of this conversation that were shortened or removed. Give either query or id.",
        "parameters": {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "Words or an exact phrase. Returns the matching lines."},
                "id": {"type": "string", "description": "A message's id, such as #12. Returns its whole text."},
                "offset": {"type": "integer", "description": "For the next page, as the previous page gives it."},
            },
        },
    },
}
"""ctxstream answers this tool itself. Its definition never varies, so the prompt cache holds."""

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_USUAL_NAMES = re.compile(r"[A-Za-z0-9_-]{1,64}"), "1 to 64 letters, digits, _ or -"
_NAMES = {
    "anthropic": (re.compile(r"[A-Za-z0-9_-]{1,128}"), "1 to 128 letters, digits, _ or -"),
    "gemini": (re.compile(r"[A-Za-z_][\w.:-]{0,127}", re.ASCII), "a letter or _, then letters, digits or _.:-"),
}
_SEPARATOR, _LONGEST_NAME = "____", 63
_FORBIDDEN = re.compile(r"[^A-Za-z0-9_-]")


class ManifestFunction(StrictModel):
    """One function of a `ToolManifest`. `parameters` is a JSON Schema."""

    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None


class ToolManifest(StrictModel):
    """A group of functions, described to the model in the system prompt."""

    identifier: str
    type: str = "default"
    title: str = ""
    description: str = ""
    system_role: str = ""
    api: tuple[ManifestFunction, ...] = ()


class Tool(NamedTuple):
    """A definition from the setting `tools`."""

    kind: str
    """`function`; `custom`, whose input is free text; or `native`, which only its own format can offer."""
    format: str
    """The target that takes `definition` as it is, if any."""
    definition: dict[str, Any]
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    """A JSON Schema."""
    strict: bool | None = None

    @property
    def schema(self) -> dict[str, Any]:
        """Return the schema of the arguments, for an API that takes only an object."""
        return _FREE_TEXT if self.kind == "custom" else {"type": "object", **(self.parameters or {"properties": {}})}

    @property
    def heading(self) -> dict[str, Any]:
        """Return the fields with which every API's definition starts."""
        return {"name": self.name, "description": self.description} if self.description else {"name": self.name}

    def flags(self, *names: str) -> dict[str, Any]:
        """Return those of these options that are on. Another API's deferred tool has lost the search that finds it."""
        options = {"strict": self.strict, "defer_loading": not self.format and self.definition.get("defer_loading")}
        return {name: True for name in names if options[name]}


def history_tool_in(tools: Any, namespace: str = "") -> str | None:
    """Return the name that an MCP client gave our tool. Another's `read_history` has neither our name nor our words."""
    match tools:
        case list():
            return next(filter(None, (history_tool_in(one, namespace) for one in tools)), None)
        case {"name": str(name)} if name.endswith(HISTORY_TOOL_NAME):
            has_our_words = HISTORY_TOOL["function"]["description"] in str(tools.get("description"))
            return name if has_our_words or "ctxstream" in namespace + name else None
        case dict():
            inner = [tools.get(key) for key in ("function", "tools", "functionDeclarations", "function_declarations")]
            return history_tool_in(list(filter(None, inner)), str(tools.get("name")))
    return None


def read_tools(definitions: Iterable[dict[str, Any]], target: str) -> list[Tool]:
    """Read definitions. Raises `ValueError` for one that is in no known format, or that the target would refuse."""
    tools, names = [], set()
    rule, in_words = _NAMES.get(target, _USUAL_NAMES)
    for index, definition in enumerate(definitions):
        cleaned = without_nulls(definition) if b"null" in dumps(definition) else dict(definition)
        for tool in _read(cleaned, f"tool {index}"):
            if tool.format == "openai_responses":  # Its types have these two even when they are null.
                tool.definition.update({name: None for name in _NULLABLE if definition.get(name, "") is None})
            if tool.kind != "native":
                if not (isinstance(tool.name, str) and rule.fullmatch(tool.name)):
                    raise ValueError(f"the name of tool {index} must be {in_words}")
                if tool.name in names:
                    raise ValueError(f"two tools are named {tool.name}")
                names.add(tool.name)
            tools.append(tool)
    return tools


def _read(definition: dict[str, Any], place: str) -> Iterator[Tool]:
    match definition:
        case {"type": "function", "function": dict(function)}:
            yield _function("openai", definition, function, place)
        case {"type": "custom", "custom": dict(custom)}:
            yield _function("openai", definition, custom, place)._replace(kind="custom")
        case {"name": _, "input_schema": _}:
            yield _function("anthropic", definition, definition, place)
        case {"type": "function" | "custom" as kind}:
            yield _function("openai_responses", definition, definition, place)._replace(kind=kind)
        case {"type": str(kind)}:
            owner = "anthropic" if _ANTHROPIC_TYPE.fullmatch(kind) else "openai_responses"
            yield Tool("native", owner, definition, kind)
        case {"toolSpec": dict(spec)}:
            schema = spec.get("inputSchema")
            function = spec | {"inputSchema": schema.get("json") if isinstance(schema, dict) else schema}
            yield _function("bedrock", definition, function, place)
        case {"cachePoint": dict()} | {"systemTool": dict()}:
            yield Tool("native", "bedrock", definition, next(iter(definition)))
        case {"name": _}:
            yield _function("", definition, definition, place)
        case _ if definition and all(_GEMINI_TOOL.fullmatch(to_camel(name)) for name in definition):
            yield from _gemini_tools({to_camel(name): value for name, value in definition.items()}, place)
        case _:
            raise ValueError(f'{place} is in no known format, such as {{"type": "function", "function": {{...}}}}')


def _gemini_tools(group: dict[str, Any], place: str) -> Iterator[Tool]:
    declarations = group.pop("functionDeclarations", [])
    if not (isinstance(declarations, list) and all(isinstance(one, dict) for one in declarations)):
        raise ValueError(f"the functionDeclarations of {place} must be a list of objects")
    for declaration in map(without_nulls, declarations):
        yield _function("gemini", {to_camel(name): value for name, value in declaration.items()}, declaration, place)
    for name, options in group.items():
        yield Tool("native", "gemini", {name: options}, name)


def _function(format: str, definition: dict[str, Any], fields: dict[str, Any], place: str) -> Tool:
    parameters = next((fields[name] for name in _SCHEMA_FIELDS if fields.get(name)), None)
    if not isinstance(parameters, dict | None):
        raise ValueError(f"the parameters of {place} must be a JSON Schema object")
    if not isinstance(description := fields.get("description") or "", str):
        raise ValueError(f"the description of {place} must be a string")
    if parameters and parameters.get("type") == "OBJECT":
        parameters = _as_json_schema(parameters)
    return Tool("function", format, definition, fields.get("name", ""), description, parameters, fields.get("strict"))


def _as_json_schema(schema: Any) -> Any:
    """Convert Gemini's subset of OpenAPI, which has its types in capitals."""
    if not isinstance(schema, dict):
        return [_as_json_schema(one) for one in schema] if isinstance(schema, list) else schema
    schema = {to_camel(name): value for name, value in without_nulls(schema).items()}
    schema.pop("propertyOrdering", None)
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = [kind.lower(), "null"] if schema.pop("nullable", False) else kind.lower()
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {name: _as_json_schema(one) for name, one in properties.items()}
    return schema | {name: _as_json_schema(schema[name]) for name in _HOLD_SCHEMAS if name in schema}


def without_nulls(value: Any, under: str = "") -> Any:
    """Definitions that passed through a table or an SDK object have nulls for absent keys, which providers refuse."""
    if isinstance(value, list) and under in _HOLD_SCHEMAS:
        return list(map(without_nulls, value))
    if not isinstance(value, dict) or under in _HOLD_VALUES:
        return value
    return {key: without_nulls(item, key) for key, item in value.items() if item is not None or key in _HOLD_VALUES}


def tool_name(identifier: str, api_name: str, kind: str | None = None) -> str:
    """Name a plugin's API as a function. Parts that hold forbidden characters, or make it too long, are hashed."""
    parts = [identifier, api_name] if kind in (None, "", "default") else [identifier, api_name, str(kind)]
    shown = [_hashed(part) if _FORBIDDEN.search(part) else part for part in parts]
    for index in (1, 0, 2):
        if len(_SEPARATOR.join(shown)) > _LONGEST_NAME:
            shown[index] = _hashed(parts[index]) if index < 2 else _hashed(parts[index])[-12:]
    return _SEPARATOR.join(shown)


def resolve_tool_name(name: str, manifests: Iterable[ToolManifest]) -> tuple[str, str] | None:
    """Find the identifier and API name behind a name that the model called."""
    for manifest in manifests:
        for function in manifest.api:
            if tool_name(manifest.identifier, function.name, manifest.type) == name:
                return manifest.identifier, function.name
    return None


def acceptable_name(name: str, target: str) -> str:
    """Return the nearest tool name that the target accepts. A valid one is returned unchanged."""
    rule, _ = _NAMES.get(target, _USUAL_NAMES)
    if rule.fullmatch(name):
        return name
    nearest = _FORBIDDEN.sub("_", name)[:64] or "unnamed"
    return nearest if rule.fullmatch(nearest) else f"_{nearest}"


def _hashed(part: str) -> str:
    return "MD5HASH_" + hashlib.md5(part.encode(), usedforsecurity=False).hexdigest()[:12]
