"""Read the file, then `CTXSTREAM_*` variables, then the command line. A later source wins."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel

from ctxstream.processors import ConfigError, SessionConfig
from ctxstream.processors.settings.validation import annotation_at
from ctxstream.streams.config.service import ServiceConfig
from ctxstream.streams.system.textfile import DAMAGED, open_text

_ENV_PREFIX = "CTXSTREAM_"
_CONFIG_VARIABLE = "CTXSTREAM_CONFIG"
_CLOSE = 0.8
_FROM_KUBERNETES = re.compile(r"\w*_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)")


@dataclass(frozen=True)
class ConfigSources:
    """The sources are kept with a configuration, so that it can be read again."""

    file: Path | None = None
    assignments: tuple[str, ...] = ()
    """Each is a `NAME=VALUE`, as given to `--set`. Dots in the name reach into tables."""
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)

    @classmethod
    def of(cls, file: str | Path | None) -> "ConfigSources":
        """Use this process's variables over the given file, or else over the one that `CTXSTREAM_CONFIG` names."""
        file = file or os.environ.get(_CONFIG_VARIABLE)
        return cls(Path(file) if file else None)

    def read(self, content: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the merged values, unvalidated, in the shape of the TOML file. `content` stands in for a file."""
        values = _read_toml(self.file) if self.file else dict(content or {})
        variables = [(path, self.environ[name]) for name, path in self._variables().items() if path]
        for path, text in (*variables, *map(_split_assignment, self.assignments)):
            _assign(values, path, _parse_value(path, text))
        return values

    def misspellings(self, values: Mapping[str, Any], sections: Sequence[str] = ("",)) -> list[str]:
        """Report each variable that sets nothing, but is close to one that sets something in these sections.

        A setting such as `redact` must not be ignored unseen. A variable that `values` names holds a secret.
        """
        unknown = {name for name, path in self._variables().items() if not path}
        problems = []
        for name in sorted(unknown - {_CONFIG_VARIABLE, *_secret_variables(values)}):
            real = ["CONFIG", *_names_in(ServiceConfig), *_names_in(SessionConfig)]
            given = name.removeprefix(_ENV_PREFIX).replace("__", "_").upper()
            meant = difflib.get_close_matches(given, real, 1, _CLOSE) or list(filter(given.startswith, real))
            if meant and meant[0].lower().startswith(tuple(sections)):
                problems.append(f"{name}: unknown variable (did you mean {_ENV_PREFIX}{meant[0]}?)")
        return problems

    def _variables(self) -> dict[str, list[str] | None]:
        """Map our variables to what each sets, leaving out those that Kubernetes adds for a Service `ctxstream-*`."""
        return {
            name: _path_of_variable(name.removeprefix(_ENV_PREFIX).lower())
            for name, text in sorted(self.environ.items())
            if name.startswith(_ENV_PREFIX) and not _FROM_KUBERNETES.match(f"{name}={text}")
        }


def _names_in(model: type[BaseModel]) -> Iterator[str]:
    for name, info in model.model_fields.items():
        is_collection = getattr(info.annotation, "__origin__", None) in (dict, list, tuple)
        kinds = () if is_collection else (info.annotation, *get_args(info.annotation))
        tables = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        yield from [f"{name.upper()}_{inner}" for table in tables for inner in _names_in(table)] or [name.upper()]


def _secret_variables(table: Mapping[str, Any]) -> Iterator[str]:
    for name, value in table.items():
        if str(name).endswith("_env"):
            yield from map(str, value.values() if isinstance(value, Mapping) else [value])
        elif isinstance(value, Mapping):
            yield from _secret_variables(value)


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        with open_text(file) as stream:
            text = stream.read()
        text.encode()
        return tomllib.loads(text)
    except UnicodeEncodeError as error:
        line = text.count("\n", 0, error.start) + 1
        raise ConfigError(f"{file}, line {line}: not UTF-8 or UTF-16 text") from None
    except (ValueError, *DAMAGED) as error:
        raise ConfigError(f"{file}: not valid TOML: {error}") from None


def _split_assignment(assignment: str) -> tuple[list[str], str]:
    name, equals, text = assignment.partition("=")
    if not equals or not name.strip():
        raise ConfigError(f"--set {assignment}: expected NAME=VALUE")
    keys = re.split(r'\.(?=[^"]*(?:"[^"]*"[^"]*)*$)', name.strip())  # As in TOML, a key in quotes may hold dots.
    return [key.strip('"') for key in keys], text


def _path_of_variable(name: str, under: tuple[str, ...] = ()) -> list[str] | None:
    """`summarizer_base_url` and `summarizer__base_url` both mean `summarizer.base_url`."""
    if len(path := name.split("__")) > 1:
        return path if _annotation(path[:1]) is not None else None
    if _annotation([*under, name]) is not None:
        return [*under, name]
    for split in (index for index, character in enumerate(name) if character == "_"):
        table = (*under, name[:split])
        if _annotation(list(table)) is not None and (found := _path_of_variable(name[split + 1 :], table)):
            return found
    return None


def _annotation(path: list[str]) -> Any:
    in_profile = path[2:] if path[0] == "profiles" and len(path) > 2 else path
    return annotation_at(ServiceConfig, path) or annotation_at(SessionConfig, in_profile)


def _parse_value(path: list[str], text: str) -> Any:
    annotation = _annotation(path)
    if text != "null" and {annotation, *get_args(annotation)} & {str, Path} and not hasattr(annotation, "__origin__"):
        return text
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError):
        return tomllib.loads(f"value = {text}")["value"] if text.startswith(("{", "[")) else text
    return text


def _assign(values: dict[str, Any], path: list[str], value: Any) -> None:
    for step in path[:-1]:
        table = values.get(step, {})
        if step == "tool_response_retention_strategy" and isinstance(table, str):
            table = {"type": table}
        if not isinstance(table, dict):
            raise ConfigError(f"{'.'.join(path)}: {step} is not a table")
        values[step] = dict(table)  # A copy, since the table may be the caller's.
        values = values[step]
    if value is None:
        values.pop(path[-1], None)
    else:
        values[path[-1]] = value
