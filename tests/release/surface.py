"""What a user's program can depend on, as a set of items for each subject."""

import contextlib
import importlib
import inspect
import io
import json
import re
from collections import defaultdict

from ctxstream.streams.cli import COMMANDS, main
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.observability.stream_metrics import StreamMetrics
from ctxstream.streams.summarizer import Summaries

MODULES = ("ctxstream.processors", "ctxstream.processors.testing", "ctxstream.streams.client")


def python_names():
    """`NAME` has members, and `NAME()` has arguments: `0:cut` by position and `cut=` by keyword."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        found[module.__name__] = set(module.__all__)
        for name in module.__all__:
            subject, value = f"{module.__name__}.{name}", getattr(module, name)
            found[f"{subject}()"] = _arguments(value)
            if inspect.isclass(value):
                annotated = {field for kind in value.__mro__ for field in inspect.get_annotations(kind)}
                found[subject] = {one for one in {*dir(value), *annotated} if not one.startswith("_")}
                for member in found[subject]:
                    found[f"{subject}.{member}()"] = _arguments(getattr(value, member, None))
    return found


def flags():
    return {f"command {name}": set(re.findall(r"--[a-z-]+", _output(name, "--help"))) for name in COMMANDS}


def fields():
    """Of turns, replies, dead letters, settings and the configuration file, by their path."""
    schemas = json.loads(_output("schema"))
    return {f"schema {name}": set(_paths(schema, schema.get("$defs", {}))) for name, schema in schemas.items()}


async def metrics():
    found = defaultdict(set)
    async with Summaries(ServiceConfig(), None) as summaries:
        for worker in (StreamMetrics(), summaries.metrics):
            for metric in worker._instruments.collect():
                found[f"metric {metric.name}"] |= {f"type={metric.type}", *metric._labelnames}
    return found


def _arguments(function):
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return set()
    by_position = [one for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    by_keyword = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    items = {f"{index}:{one.name}" for index, one in enumerate(by_position)} | {f"{one.name}=" for one in by_keyword}
    return items - {"0:self", "self="}


def _output(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(arguments)
    return output.getvalue()


def _paths(schema, definitions, within=()):
    if (name := schema.get("$ref", "").rpartition("/")[2]) and name not in within:
        yield from _paths(definitions[name], definitions, (*within, name))
    for name, field in schema.get("properties", {}).items():
        yield name
        yield from (f"{name}.{path}" for path in _paths(field, definitions, within))
    for inner in (
        *schema.get("anyOf", ()),
        *schema.get("oneOf", ()),
        *map(schema.get, ("items", "additionalProperties")),
    ):
        if isinstance(inner, dict):
            yield from _paths(inner, definitions, within)
