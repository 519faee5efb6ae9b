"""Managed context for LangChain's agents: `create_agent(model, tools, middleware=[ContextMiddleware()])`."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import cache, cached_property
from operator import call, itemgetter
from typing import Any

from ctxstream.adapters.manager import Adapter, Managed, ModelCall, masked_copy, needs_extra
from ctxstream.adapters.request import file_marker, stored_file, thought_signature
from ctxstream.adapters.transcript import READ_HISTORY, STAND_IN, Framework
from ctxstream.processors import ConfigError
from ctxstream.processors.formats.reading.pieces import UNSIGNED
from ctxstream.processors.messages.message import Message
from ctxstream.processors.messages.parts import BLOCK
from ctxstream.processors.messages.sdk_objects import plain
from ctxstream.processors.plugin.mask import Mask

with needs_extra("langchain"):
    from langchain.agents import factory
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain.agents.structured_output import AutoStrategy, OutputToolBinding, ProviderStrategy, ToolStrategy
    from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, SystemMessage, ToolMessage
    from langchain_core.messages.tool import default_tool_parser
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool

__all__ = ["ContextMiddleware"]

_Request = ModelRequest[Any]
_Response = ModelResponse[Any]
_ANSWER = "response_format_"
"""The session counts and masks each schema of the answer as a tool, whose name is this and an index."""
_SAID = ("type", "role", "content", "tool_calls", "invalid_tool_calls", "tool_call_id", "status", "additional_kwargs")
_MODELS_TEXTS = ("stop", "stop_sequences", "model_kwargs", "extra_body", "kwargs")
"""These fields of a chat model may hold text that it sends. Its others include its address and its key."""


class ContextMiddleware(Adapter[_Request], AgentMiddleware[Any, Any]):
    """Gives the model ctxstream's request on each call. The agent's state is left as it is. List it last."""

    def _describe(self) -> Framework:
        return Framework("langchain", _said, _states, _masked)

    @cached_property
    def tools(self) -> Sequence[BaseTool]:  # type: ignore[override]
        """LangChain adds these to the agent's."""
        name, description, parameters = READ_HISTORY
        tool = StructuredTool(name=name, description=description, args_schema=parameters, func=lambda **_: STAND_IN)
        return [tool] if self.offers_history else []

    def wrap_model_call(self, request: _Request, handler: Callable[[_Request], _Response]) -> _Response:
        return handler(_changed(self.manage_blocking(self._call(request))))

    async def awrap_model_call(
        self, request: _Request, handler: Callable[[_Request], Awaitable[_Response]]
    ) -> _Response:
        return await handler(_changed(await self.manage(self._call(request))))

    def _call(self, request: _Request) -> ModelCall:
        names = (getattr(request.model, name, None) for name in ("model_name", "model", "model_id"))
        answers = (message for message in reversed(request.messages) if isinstance(message, AIMessage))
        return ModelCall(
            *self._ids(request, _thread(request)),
            next((name for name in names if name and isinstance(name, str)), None),
            request.system_prompt,
            request.messages,
            list(_tools(request)),
            next((answer.usage_metadata for answer in answers), None),
            request,
        )


def _thread(request: _Request) -> str | None:
    """A sub-agent shares its parent's thread, but has a namespace, whose last step is this call."""
    info = request.runtime and request.runtime.execution_info
    if not info or not info.thread_id:
        return None
    return "/".join([str(info.thread_id), *info.checkpoint_ns.split("|")[:-1]])


def _tools(request: _Request) -> Iterator[Mapping[str, Any]]:
    for tool in request.tools:
        if function := _function_of(tool):
            yield function | _deferral(tool)
    for index, spec in enumerate(_answer_specs(request.response_format)):
        parameters = {"type": "object", "properties": {"answer": spec.json_schema}}
        yield {"name": f"{_ANSWER}{index}", "description": spec.description, "parameters": parameters}


def _answer_specs(given: Any) -> list[Any]:
    """An earlier middleware may have put a bare schema in the place of a strategy."""
    if isinstance(given, ProviderStrategy):
        return [given.schema_spec]
    if given and not isinstance(given, ToolStrategy):
        given = ToolStrategy(given.schema if isinstance(given, AutoStrategy) else given)
    return given.schema_specs if given else []


def _deferral(tool: object) -> dict[str, bool]:
    options = tool if isinstance(tool, dict) else getattr(tool, "extras", None) or {}
    return {"defer_loading": True} if options.get("defer_loading") else {}


def _function_of(tool: Any) -> dict[str, Any]:
    """A provider's own tool, such as `{"google_search": {}}`, is a dict that LangChain passes on and cannot convert."""
    is_providers = isinstance(tool, dict) and {"function", "name", "title", "toolSpec"}.isdisjoint(tool)
    converted = {} if is_providers else convert_to_openai_tool(tool)
    return dict(converted.get("function", converted)) if converted.get("type") == "function" else {}


def _states(messages: Sequence[AnyMessage]) -> Iterator[Any]:
    return map(call, map(_state_getter, map(type, messages)), map(vars, messages))


@cache
def _state_getter(kind: Any) -> Callable[[dict[str, Any]], Any]:
    """Only the fields that `_said` uses count."""
    return itemgetter(*kind.model_fields.keys() & {*_SAID, "name"})


def _said(message: AnyMessage) -> dict[str, Any]:
    """Leave out ids and metadata, which differ when an application builds the same history again."""
    names = (*_SAID, "name") if isinstance(message, HumanMessage | ToolMessage) else _SAID
    said = {"content": ""} | {name: plain(value) for name in names if (value := getattr(message, name, None))}
    if isinstance(said["content"], list):
        said["content"] = [_marker_of(block) or block for block in said["content"]]
    return said


def _marker_of(block: object) -> str | None:
    match block:
        case {"type": "file" | "image" | "audio" | "video", "file_id": str(file_id)}:
            return file_marker(file_id)
    return None


def _masked(mask: Mask, request: _Request) -> _Request:
    """Mask what the session does not see: the model's parameters, the provider's own tools and the others' extras."""
    return request.override(
        model=masked_copy(mask, request.model, _MODELS_TEXTS),
        model_settings=mask.parameters(request.model_settings),
        tools=[masked_copy(mask, tool, ["extras"]) for tool in mask.parameters(list(request.tools))],
    )


def _changed(managed: Managed) -> _Request:
    request: _Request = managed.rest
    own, masked = request.messages, managed.masked_tools
    messages = [own[one] if type(one) is int else _message(one, own) for one in managed.messages]
    changes: dict[str, Any] = {"messages": messages}
    if masked:
        changes["tools"] = [_masked_tool(tool, masked) for tool in request.tools]
    if request.response_format and any(name.startswith(_ANSWER) for name in masked):
        changes["response_format"], answer_tools = _masked_answer(request, masked)
        changes["tools"] += answer_tools
    if managed.new_system is not None:
        changes["system_message"] = SystemMessage(managed.new_system) if managed.new_system else None
    return request.override(**changes)


def _masked_tool(tool: Any, masked: Mapping[str, tuple[str, Any]]) -> Any:
    if (given := _function_of(tool)).get("name") not in masked:
        return tool
    description, parameters = masked[given["name"]]
    if isinstance(tool, BaseTool):
        return tool.model_copy(update={"description": description, "args_schema": parameters})
    function = given | {"description": description, "parameters": parameters}
    return {"type": "function", "function": function, **_deferral(tool)}


def _masked_answer(request: _Request, masked: Mapping[str, tuple[str, Any]]) -> tuple[Any, list[dict[str, Any]]]:
    """Return a strategy that sends only masked schemas, and the tools to add for it."""
    specs = list(map(copy, _answer_specs(request.response_format)))
    for index, spec in enumerate(specs):
        if found := masked.get(f"{_ANSWER}{index}"):
            spec.description, spec.json_schema = found[0], found[1]["properties"]["answer"]
    strategy = copy(request.response_format)
    if not isinstance(strategy, ProviderStrategy | ToolStrategy):  # Choose now, as LangChain would later.
        is_native = len(specs) == 1 and factory._supports_provider_strategy(request.model, request.tools)
        if not is_native and any(isinstance(one.schema, dict) and "title" not in one.schema for one in specs):
            raise ConfigError("response_format: this schema holds text to mask, so it needs a title or a ToolStrategy")
        strategy = (ProviderStrategy if is_native else ToolStrategy)(specs[0].schema)
    if isinstance(strategy, ProviderStrategy):
        [strategy.schema_spec] = specs
        return strategy, []
    # LangChain then adds none of its own unmasked tools, but still takes a call with one's name for the answer.
    strategy.schema_specs = []
    return strategy, [convert_to_openai_tool(OutputToolBinding.from_schema_spec(spec).tool) for spec in specs]


def _files(messages: Sequence[AnyMessage]) -> Iterator[tuple[str | None, Any]]:
    return ((_marker_of(block), block) for one in messages if isinstance(one.content, list) for block in one.content)


def _message(message: Message, originals: Sequence[AnyMessage]) -> AnyMessage:
    parts = [
        part["block"] if part["type"] == BLOCK else stored_file(part, _files(originals)) or part
        for part in message.parts
        if part.get("format") != UNSIGNED
    ]
    content: Any = message.text if len(parts) < 2 and all(part.keys() == {"type", "text"} for part in parts) else parts
    if message.role == "tool":
        status = "error" if message.failed else "success"
        return ToolMessage(content, tool_call_id=message.tool_call_id, name=message.name, status=status)
    if message.role != "assistant":
        return HumanMessage(content, name=message.name) if message.role == "user" else SystemMessage(content)
    extras = {
        "reasoning_content": "".join(part["block"]["text"] for part in message.parts if part.get("format") == UNSIGNED),
        "__gemini_function_call_thought_signatures__": {
            call.id: signature for call in message.tool_calls if (signature := thought_signature(call))
        },
    }
    calls, invalid_calls = default_tool_parser([call.to_dict() for call in message.tool_calls])
    extras = {name: value for name, value in extras.items() if value}
    return AIMessage(content, tool_calls=calls, invalid_tool_calls=invalid_calls, additional_kwargs=extras)
