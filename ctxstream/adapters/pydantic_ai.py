"""Managed context for Pydantic AI: `Agent(model, capabilities=[ContextCapability()])`."""

from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctxstream.adapters.manager import READ_HISTORY, ContextManager, Managed, ModelCall
from ctxstream.adapters.options import PerCall, file_marker, for_call, needs_extra
from ctxstream.adapters.request import thought_signature
from ctxstream.adapters.transcript import STAND_IN, CallMessages
from ctxstream.processors.formats.reading.fields import UNSIGNED
from ctxstream.processors.messages.media import Media
from ctxstream.processors.messages.message import Message, Part, ToolCall
from ctxstream.streams.client import BlockingClient, Client

with needs_extra("pydantic-ai"):
    from pydantic_ai import FunctionToolset, RunContext, Tool, ToolDefinition
    from pydantic_ai import messages as ai
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.models import ModelRequestContext, ModelRequestParameters

__all__ = ["ContextCapability"]

_Piece = ai.ModelResponse | ai.ModelRequestPart
_CONVERSATION = {
    *(None, "system-prompt", "user-prompt", "tool-return", "retry-prompt", "retry-feedback", "speech", "compaction")
}
"""A response has no kind of part. A request's other parts record the state of the run, and are passed on."""
_UNSAID = ("timestamp", "metadata")
_LINKS = {"image": ai.ImageUrl, "audio": ai.AudioUrl, "video": ai.VideoUrl, "file": ai.DocumentUrl}


class ContextCapability(AbstractCapability[Any]):
    """Gives the model ctxstream's request on each call. The run's history is left as it is. List it last."""

    def __init__(
        self,
        client: Client | BlockingClient | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        config: str | Path | Mapping[str, Any] | None = None,
        session_id: PerCall[RunContext[Any]] = None,
        owner: PerCall[RunContext[Any]] = None,
    ) -> None:
        """Without a `client`, the engine runs in this process, under `config`. The session is the conversation."""
        super().__init__()
        self._manager = ContextManager(client, settings, config)
        self._session_id, self._owner = session_id, owner

    def get_toolset(self) -> FunctionToolset[Any] | None:
        if not self._manager.offers_history:
            return None
        name, description, parameters = READ_HISTORY
        return FunctionToolset([Tool.from_schema(lambda **_: STAND_IN, name, description, parameters)])

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Unlike `before_model_request`, it knows the serving model, and nothing that it changes is recorded."""
        history, parameters = list(request_context.messages), request_context.model_request_parameters
        unfinished = [history.pop()] if isinstance(history[-1], ai.ModelResponse) else []
        pieces = [piece for one in history for piece in ([one] if isinstance(one, ai.ModelResponse) else one.parts)]
        records = [
            place for place, piece in enumerate(pieces) if getattr(piece, "part_kind", None) not in _CONVERSATION
        ]
        said = pieces[:]
        for place in reversed(records):
            del said[place]
        states = [list(map(vars, one.parts)) if isinstance(one, ai.ModelResponse) else vars(one) for one in said]
        answer = next((one for one in reversed(history) if isinstance(one, ai.ModelResponse)), None)
        call = ModelCall(
            for_call(self._session_id, ctx) or ctx.conversation_id,
            for_call(self._owner, ctx),
            request_context.model.model_name,
            ai.InstructionPart.join(parameters.instruction_parts or []),
            CallMessages(states, lambda index: _said(said[index]), "pydantic_ai"),
            list(_tools(parameters)),
            answer.usage if answer and answer.usage.input_tokens else None,
        )
        managed = await self._manager.manage(call)
        if (system := managed.new_system) is not None:
            parameters = replace(parameters, instruction_parts=[ai.InstructionPart(system)] if system else [])
        if managed.masked_tools:
            parameters = _with_tools(parameters, managed.masked_tools)
        masked = [
            (place - before, _masked(pieces[place], self._manager.masked)) for before, place in enumerate(records)
        ]
        messages = _grouped(_pieces(managed, said, masked[::-1], answer.provider_name if answer else None))
        return replace(request_context, messages=[*messages, *unfinished], model_request_parameters=parameters)


def _with_tools(parameters: ModelRequestParameters, masked: Mapping[str, tuple[str, Any]]) -> ModelRequestParameters:
    def changed(tool: ToolDefinition) -> ToolDefinition:
        description, schema = masked.get(tool.name, (tool.description, tool.parameters_json_schema))
        return replace(tool, description=description, parameters_json_schema=schema)

    functions, outputs = (list(map(changed, tools)) for tools in (parameters.function_tools, parameters.output_tools))
    return replace(parameters, function_tools=functions, output_tools=outputs)


def _masked(value: Any, mask: Callable[[str], str]) -> Any:
    """Some records of state hold text for the model: instructions as they change, and what a capability says."""
    if isinstance(value, str):
        return mask(value)
    if isinstance(value, list | tuple):
        return [_masked(item, mask) for item in value]
    if isinstance(value, ai.InstructionBaselinePart):
        return replace(value, instructions=_masked(value.instructions, mask))
    content = getattr(value, "content", None)
    return value if (masked := content and _masked(content, mask)) == content else replace(value, content=masked)


def _attached(piece: _Piece) -> Sequence[Any]:
    return piece.content if isinstance(piece, ai.UserPromptPart) and not isinstance(piece.content, str) else ()


def _marker_of(item: object) -> str | None:
    return file_marker(item.file_id) if isinstance(item, ai.UploadedFile) else None


def _said(piece: _Piece) -> dict[str, Any]:
    if isinstance(piece, ai.RetryFeedbackPart | ai.SpeechPart | ai.CompactionPart):
        text = piece.model_response() if isinstance(piece, ai.RetryFeedbackPart) else piece.content
        piece = ai.UserPromptPart(text or "")
    if items := _attached(piece):
        piece = ai.UserPromptPart([_marker_of(item) or item for item in items])
    message = _with_whole_thoughts(piece) if isinstance(piece, ai.ModelResponse) else ai.ModelRequest([piece])
    [fields] = ai.ModelMessagesTypeAdapter.dump_python([message], mode="json")
    parts = [
        {name: value for name, value in part.items() if value is not None and name not in _UNSAID}
        for part in fields["parts"]
    ]
    return {"kind": message.kind, "parts": parts}


def _with_whole_thoughts(response: ai.ModelResponse) -> ai.ModelResponse:
    """One reasoning item of OpenAI's comes as a part for each paragraph, and only the first is signed."""
    parts: list[ai.ModelResponsePart] = []
    for part in response.parts:
        match parts[-1:], part:
            case [ai.ThinkingPart(id=str(item)) as first], ai.ThinkingPart(signature=None) if part.id == item:
                parts[-1] = replace(first, content=f"{first.content}\n\n{part.content}")
            case _:
                parts.append(part)
    return ai.ModelResponse(parts)


def _tools(parameters: ModelRequestParameters) -> Iterator[dict[str, Any]]:
    for tool in parameters.tool_defs.values():
        if not tool.defer_loading or tool.name in parameters.revealed_tool_names:
            yield {"name": tool.name, "description": tool.description or "", "parameters": tool.parameters_json_schema}
    if parameters.output_object and not parameters.output_tools:
        yield {"name": "output_schema", "parameters": parameters.output_object.json_schema}


def _pieces(
    managed: Managed, said: Sequence[_Piece], records: list[tuple[int, _Piece]], provider: str | None
) -> Iterator[_Piece]:
    """Each record of state comes with the index of the message that it precedes, and the newest is first.

    Records keep their order, and their place before the next message that is kept whole.
    """
    files = {marker: item for piece in said for item in _attached(piece) if (marker := _marker_of(item))}
    calls: list[ToolCall] = []
    for one in managed.messages():
        if isinstance(one, int):
            while records and records[-1][0] <= one:
                yield records.pop()[1]
            calls += managed.originals[one].tool_calls
            yield said[one]
        elif one.role == "assistant":
            calls += one.tool_calls
            yield ai.ModelResponse(list(_response_parts(one, provider)), provider_name=provider)
        elif one.role == "tool":
            call = next(call for call in reversed(calls) if call.id == one.tool_call_id)
            yield ai.ToolReturnPart(
                call.name, _content(one, files), call.id, outcome="failed" if one.failed else "success"
            )
        else:
            yield ai.UserPromptPart(_content(one, files)) if one.role == "user" else ai.SystemPromptPart(one.text)
    yield from (record for _, record in reversed(records))


def _grouped(pieces: Iterator[_Piece]) -> list[ai.ModelMessage]:
    messages, parts = list[ai.ModelMessage](), list[ai.ModelRequestPart]()
    for piece in pieces:
        if isinstance(piece, ai.ModelResponse):
            messages.append(piece)
            parts = []
        elif parts:
            parts.append(piece)
        else:
            messages.append(ai.ModelRequest(parts := [piece]))
    return messages


def _content(message: Message, files: Mapping[str, Any]) -> Any:
    if all(part["type"] == "text" and part["text"] not in files for part in message.parts):
        return message.text
    return [_media(part) or files.get(part["text"], part["text"]) for part in message.parts]


def _media(part: Part) -> Any:
    if (media := Media.of(part)) is None:
        return None
    if media.data:
        return ai.BinaryContent(b64decode(media.data + "=="), media_type=media.media_type)
    return _LINKS[media.kind](media.link, media_type=media.media_type if "/" in media.media_type else None)


def _response_parts(message: Message, provider: str | None) -> Iterator[ai.ModelResponsePart]:
    for part in message.parts:
        match part:
            case {"type": "text", "text": text}:
                yield ai.TextPart(text)
            case {"type": "thinking", "thinking": text, "signature": signature}:
                yield ai.ThinkingPart(text, signature=signature, provider_name=provider)
            case {"type": "redacted_thinking", "data": data}:
                yield ai.ThinkingPart("", id="redacted_thinking", signature=data, provider_name=provider)
            case {"format": format, "block": {"text": text}} if format == UNSIGNED:
                yield ai.ThinkingPart(text, id="reasoning_content", provider_name=provider)
    for call in message.tool_calls:
        details = {"thought_signature": signature} if (signature := thought_signature(call)) else None
        yield ai.ToolCallPart(
            call.name, call.arguments, call.id, provider_name=provider if details else None, provider_details=details
        )
