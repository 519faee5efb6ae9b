"""Check a request against the official SDKs' parameter types."""

import inspect
import re
from collections.abc import Iterator
from functools import cache

from pydantic import BaseModel, ConfigDict, TypeAdapter

TARGETS = ("openai", "openai_responses", "anthropic", "gemini", "bedrock")


def assert_sdk_accepts(request, target):
    {"gemini": _check_gemini, "bedrock": _check_bedrock}.get(target, _check_typed_dict)(request, target)


def _check_typed_dict(request, target):
    """Validation drops fields that the types do not know, so it must give back all that it was given."""
    signature, adapter = _types(target)
    signature.bind(None, **request)
    assert _forced(adapter.validate_python([request])) == [request]


@cache
def _types(target):
    """Imported on demand, since each SDK takes a second or more."""
    if target == "anthropic":
        from anthropic.resources import Messages as Resource
        from anthropic.types.message_create_params import MessageCreateParamsNonStreaming as Params
    elif target == "openai":
        from openai.resources.chat import Completions as Resource
        from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming as Params
    else:
        from openai.resources.responses import Responses as Resource
        from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming as Params
    return inspect.signature(Resource.create), TypeAdapter(
        list[Params], config=ConfigDict(arbitrary_types_allowed=True)
    )


def _forced(value):
    """Pydantic validates an `Iterable` only as it is read. Some types are models, which keep unknown fields apart."""
    if isinstance(value, BaseModel):
        unknown = value.model_extra.keys() - {"cache_control"}  # Only the twin of each model for requests has it.
        value = {name: item for name, item in value if name in value.model_fields_set - unknown}
    if isinstance(value, dict):
        return {name: _forced(item) for name, item in value.items()}
    return [_forced(item) for item in value] if isinstance(value, list | Iterator) else value


def _check_gemini(request, _):
    """The SDK's types let any role through, and several payloads in a part."""
    from google.genai import models, types

    inspect.signature(models.Models.generate_content).bind(None, **request)
    types.GenerateContentConfig.model_validate(request["config"])
    for content in map(types.Content.model_validate, request["contents"]):
        assert content.role in ("user", "model")
        for part in content.parts:
            assert len(part.model_fields_set - {"thought", "thought_signature", "media_resolution"}) == 1


def _check_bedrock(request, _):
    from botocore.validate import ParamValidator

    report = ParamValidator().validate(request, _converse())
    assert not report.has_errors(), report.generate_report()
    _check_constraints(request, _converse())


@cache
def _converse():
    import botocore.session

    return botocore.session.get_session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape


def _check_constraints(value, shape):
    """What the service's model states and botocore leaves to the server, and that bytes are real ones."""
    if shape.type_name == "structure" and not shape.is_document_type:
        for name, item in value.items():
            _check_constraints(item, shape.members[name])
    elif shape.type_name == "list":
        for item in value:
            _check_constraints(item, shape.member)
    elif shape.type_name == "blob":
        assert isinstance(value, bytes)
    elif shape.type_name == "string":
        assert not shape.enum or value in shape.enum
        assert re.fullmatch(shape.metadata.get("pattern", "(?s).*"), value)
        assert len(value) <= shape.metadata.get("max", len(value))
