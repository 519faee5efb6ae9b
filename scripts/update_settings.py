"""Write the table in docs/settings.md from the fields of the settings and their docstrings: `make settings`."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ctxstream.processors import SessionConfig
from ctxstream.streams.config import ServiceConfig

PAGE = Path(__file__).parent.parent / "docs/settings.md"
HEADER = "| Name | Default | Meaning |\n|---|---|---|\n"
# Their own docstring describes these tables, so their keys get no rows.
ONE_ROW = {"texts", "tool_manifests", "models.NAME.price_tiers", "profiles.NAME.summarizer"}
# A profile's session settings stand directly in its table.
NOT_WRITTEN = {"profiles.NAME.settings"}
# Validators replace the declared defaults of these.
COMPUTED_DEFAULTS = {"model": "by target", "max_context_tokens": "by model"}


def render(page: str) -> str:
    """Return the page with a current table. The text above the table is written by hand."""
    table = [
        "| **Session settings** |",
        *_rows(SessionConfig),
        "| **The operator's settings** |",
        *_rows(ServiceConfig),
    ]
    return page[: page.index(HEADER)] + HEADER + "\n".join(table) + "\n"


def _rows(model: type[BaseModel]) -> Iterator[str]:
    """Settings with the same default and meaning share a row."""
    names = defaultdict(list)
    for name, field, meaning in _settings(model):
        names[COMPUTED_DEFAULTS.get(name) or _default(field), meaning + _choices(field.annotation)].append(f"`{name}`")
    for (default, meaning), sharing in names.items():
        yield f"| {', '.join(sharing)} | {default} | {meaning} |"


def _settings(model: type[BaseModel], under: str = "") -> Iterator[tuple[str, FieldInfo, str]]:
    """Yield each setting's whole name, field and meaning. A field with no docstring has that of its class."""
    for key, field in model.model_fields.items():
        name = under + key
        table = _table_in(field.annotation)
        if name not in NOT_WRITTEN and (field.description or not table):
            yield name, field, field.description or str(model.__doc__)
        if table and name not in ONE_ROW:
            yield from _settings(table, name + (".NAME." if get_origin(field.annotation) is dict else "."))


def _table_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_table_in, get_args(annotation))), None)


def _default(field: FieldInfo) -> str:
    default = field.default
    if field.is_required():
        return "required"
    if isinstance(default, BaseModel) or default in (None, "", (), {}):
        return ""
    if isinstance(default, int) and default >= 2**20 and default % 2**20 == 0:
        return f"{default // 2**20} MiB"
    return f"`{json.dumps(default)}`"


def _choices(annotation: Any) -> str:
    kinds = () if get_origin(annotation) is dict else (annotation, *get_args(annotation))
    literals = [kind for kind in kinds if get_origin(kind) is Literal]
    return f" Values: {', '.join(f'`{choice}`' for choice in get_args(literals[0]))}." if literals else ""


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text()))
