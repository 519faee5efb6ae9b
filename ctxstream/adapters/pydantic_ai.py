"""Managed context for Pydantic AI: `Agent(model, capabilities=[ContextCapability()])`."""

from base64 import b64decode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import compress, count, groupby
from typing import Any

from ctxstream.adapters.manager import Adapter, ModelCall, masked_copy, needs_extra
from ctxstream.adapters.request import file_marker, stored_file, thought_signature
from ctxstream.adapters.transcript import READ_HISTORY, STAND_IN, Framework
from ctxstream.processors.formats.reading.pieces import UNSIGNED
from ctxstream.processors.messages.message import Message
from ctxstream.processors.messages.parts import Media, Part
from ctxstream.processors.plugin.mask import Mask

with needs_extra("pydantic-ai"):
    from pydantic_ai import FunctionToolset, RunContext, Tool, ToolDefinition
    from pydantic_ai import messages as ai
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.models import ModelRequestContext, ModelRequestParameters

__all__ = ["ContextCapability"]

_Piece = ai.ModelResponse | ai.ModelRequestPart
_Records = list[tuple[int, _Piece]]
"""These are a request's parts that record the state of the run, each with the index of the message that it precedes."""
_SAID = ("system-prompt", "user-prompt", "tool-return", "retry-prompt", "retry-feedback", "speech", "compaction")
_UNSAID = ("timestamp", "metadata")
_LINKS = {"image": ai.ImageUrl, "audio": ai.AudioUrl, "video": ai.VideoUrl, "file": ai.DocumentUrl}


class ContextCapability(Adapter[RunContext[Any]], AbstractCapability[Any]):
    """Gives the model ctxstream's request on each call. The run's history is left as it is. List it last."""

    def _describe(self) -> Framework:
        return Framework("pydantic_ai", _said, _states, _masked_rest)

    def get_toolset(self) -> FunctionToolset[Any] | None:
        if not self.offers_history:
            return None
        name, description, parameters = READ_HISTORY
        return FunctionToolset([Tool.from_schema(lambda **_: STAND_IN, name, description, parameters)])

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Unlike `before_model_request`, it knows the serving model, and nothing that it changes is recorded."""
        history, parameters = list(request_context.messages), request_context.model_request_parameters
        unfinished = [history.pop()] if isinstance(history[-1], ai.ModelResponse) else []
        said, records = _apart(history)
        answer = next((one for one in reversed(history) if isinstance(one, ai.ModelResponse)), None)
        call = ModelCall(
            *self._ids(ctx, ctx.conversation_id),
            request_context.model.model_name,
            ai.InstructionPart.join(parameters.instruction_parts or []),
            said,
            list(_tools(parameters)),
            answer.usage if answer and answer.usage.input_tokens else None,
            (request_context.model_settings, parameters, records),
        )
        managed = await self.manage(call)
        settings, parameters, masked = managed.rest
        if managed.messages != list(range(len(said))) or masked != records:
            history = _grouped(_pieces(managed.messages, said, masked[::-1], answer.provider_name if answer else None))
        # If these were None, the model would look for instructions in the history, where they are not masked.
        instructions = parameters.instruction_parts or []
        if managed.new_system is not None:
            instructions = [ai.InstructionPart(managed.new_system)] if managed.new_system else []
        parameters = replace(_with_tools(parameters, managed.masked_tools), instruction_parts=instructions)
        messages = [*history, *unfinished]
        return replace(request_context, messages=messages, model_settings=settings, model_request_parameters=parameters)


def _apart(history: Sequence[ai.ModelMessage]) -> tuple[list[_Piece], _Records]:
    """Return each response and each part of a request that is a message, and apart from them the records."""
    said: list[_Piece] = []
    for one in history:
        said += (one,) if one.kind == "response" else one.parts
    places = list(compress(count(), map(_is_record, map(type, said))))
    return said, [(place - before, said.pop(place - before)) for before, place in enumerate(places)]


@cache
def _is_record(kind: type) -> bool:
    return not issubclass(kind, ai.ModelResponse) and getattr(kind, "part_kind", None) not in _SAID


def _states(pieces: Sequence[_Piece]) -> Iterator[Any]:
    """Plain dicts are compared in C, which dataclasses are not."""
    return ([*map(vars, one.parts)] if type(one) is ai.ModelResponse else one.__dict__ for one in pieces)


def _with_tools(parameters: ModelRequestParameters, masked: Mapping[str, tuple[str, Any]]) -> ModelRequestParameters:
    def changed(tool: ToolDefinition) -> ToolDefinition:
        if tool.name not in masked:
            return tool
        description, schema = masked[tool.name]
        return replace(tool, description=description, parameters_json_schema=schema)

    functions, outputs = (list(map(changed, tools)) for tools in (parameters.function_tools, parameters.output_tools))
    return replace(parameters, function_tools=functions, output_tools=outputs)


def _masked_rest(mask: Mask, rest: tuple[Any, ModelRequestParameters, _Records]) -> Any:
    """Mask what the session does not see: the model's settings, deferred and native tools, a schema, and records."""
    settings, parameters, records = rest
    parameters = replace(
        masked_copy(mask, parameters, ["prompted_output_template"]),
        function_tools=[masked_copy(mask, tool) if tool.defer_loading else tool for tool in parameters.function_tools],
        native_tools=[masked_copy(mask, tool) for tool in parameters.native_tools],
        output_object=parameters.output_object and masked_copy(mask, parameters.output_object),
    )
    return mask.parameters(settings), parameters, [(place, _masked_record(mask, one)) for place, one in records]


def _masked_record(mask: Mask, value: Any) -> Any:
    """Some records hold text for the model: instructions as they change, and what a capability says."""
    if isinstance(value, str):
        return mask.text(value)
    if isinstance(value, list | tuple):
        return [_masked_record(mask, item) for item in value]
    if isinstance(value, ai.InstructionBaselinePart):
        return replace(value, instructions=_masked_record(mask, value.instructions))
    content = getattr(value, "content", None)
    masked = content and _masked_record(mask, content)
    return value if masked == content else replace(value, content=masked)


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
    messages: Sequence[int | Message], said: Sequence[_Piece], records: _Records, provider: str | None
) -> list[_Piece]:
    """The records come newest first. Each keeps its place before the next message that stays whole."""
    pieces: list[_Piece] = []
    for one in messages:
        if isinstance(one, int):
            while records and records[-1][0] <= one:
                pieces.append(records.pop()[1])
            pieces.append(said[one])
        elif one.role == "assistant":
            pieces.append(ai.ModelResponse(list(_response_parts(one, provider)), provider_name=provider))
        elif one.role == "tool":
            calls = (call for piece in reversed(pieces) for call in getattr(piece, "tool_calls", ()))
            name = next((call.tool_name for call in calls if call.tool_call_id == one.tool_call_id), one.name or "")
            outcome: Any = "failed" if one.failed else "success"
            pieces.append(ai.ToolReturnPart(name, _content(one, said), one.tool_call_id or "", outcome=outcome))
        elif one.role == "user":
            pieces.append(ai.UserPromptPart(_content(one, said)))
        else:
            pieces.append(ai.SystemPromptPart(one.text))
    return pieces + [record for _, record in reversed(records)]


def _grouped(pieces: Sequence[Any]) -> list[ai.ModelMessage]:
    messages: list[ai.ModelMessage] = []
    for is_response, run in groupby(pieces, lambda piece: isinstance(piece, ai.ModelResponse)):
        together = list(run)
        messages += together if is_response else [ai.ModelRequest(together)]
    return messages


def _content(message: Message, said: Sequence[_Piece]) -> Any:
    def attachment(part: Part) -> Any:
        files = ((_marker_of(item), item) for piece in said for item in _attached(piece))
        return _media(part) or stored_file(part, files)

    items = [attachment(part) or part["text"] for part in message.parts]
    return message.text if all(isinstance(item, str) for item in items) else items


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
