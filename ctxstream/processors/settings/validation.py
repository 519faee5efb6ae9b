"""Strict and immutable Pydantic models, and readable messages for their errors."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ctxstream.processors.messages.json_text import FrozenDict, FrozenList

_UNION_LABELS = ("<text>", "<parts>", "<known>", "<other>")


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not a boolean")
    return value


Count = Annotated[int, Field(gt=-(2**31), lt=2**31), BeforeValidator(_refuse_boolean)]
Positive = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_refuse_boolean)]
Share = Annotated[float, Field(gt=0, le=1), BeforeValidator(_refuse_boolean)]


class StrictModel(BaseModel):
    """An immutable model that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a hint to append to an error, or nothing if no known name is close."""
    nearest = difflib.get_close_matches(name[:100], list(known), n=1)
    return f" (did you mean {nearest[0]}?)" if nearest else ""


def describe(error: ValidationError, model: type[BaseModel] | None = None, under: str = "") -> list[str]:
    """Return one line for each problem. Values are left out, since they may be chat text or secrets."""
    problems = []
    for detail in error.errors(include_url=False, include_input=False):
        path = [str(step)[:100] for step in detail["loc"] if step not in _UNION_LABELS]
        reason = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            owner = annotation_at(model, path[:-1])
            reason = "unknown field" + did_you_mean(path[-1], getattr(_model_in(owner), "model_fields", ()))
        field = ".".join([under, *path] if under else path)
        problems.append(f"{field}: {reason}" if field else reason)
    return problems


def annotation_at(model: type[BaseModel] | None, path: Iterable[str]) -> Any:
    """Return the declared type of a nested field, or None if there is no such field."""
    annotation: Any = model
    for step in path:
        if getattr(annotation, "__origin__", None) in (dict, list, tuple):
            annotation = next(argument for argument in reversed(get_args(annotation)) if argument is not ...)
        elif (owner := _model_in(annotation)) and step in owner.model_fields:
            annotation = owner.model_fields[step].annotation
        else:
            return None
    return annotation


def _model_in(annotation: Any) -> type[BaseModel] | None:
    options = (annotation, *get_args(annotation))
    return next((option for option in options if isinstance(option, type) and issubclass(option, BaseModel)), None)


def frozen(value: Any) -> Any:
    """Return an equal value that cannot be changed at any depth."""
    if value is None or (kind := type(value)) is str:
        return value
    if kind is dict:
        return FrozenDict(zip(value, map(frozen, value.values()), strict=True))
    if kind is list:
        return FrozenList(map(frozen, value))
    if isinstance(value, StrictModel):
        value = value.model_copy()
        vars(value).update(frozen(vars(value)))
    return tuple(map(frozen, value)) if kind is tuple else value
