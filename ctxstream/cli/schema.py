"""`ctxstream schema` prints the JSON Schemas of the records and the configuration."""

import json
from typing import Any

import click
from pydantic import BaseModel

from ctxstream.cli.options import command
from ctxstream.processors import SessionConfig
from ctxstream.streams.config import ConfigSources, ServiceConfig
from ctxstream.streams.records.reply import Reply
from ctxstream.streams.records.turn import Turn
from ctxstream.streams.records.wire import DeadLetter

DIALECT = "https://json-schema.org/draft/2020-12/schema"
MODELS: dict[str, type[BaseModel]] = {
    "turn": Turn,
    "reply": Reply,
    "settings": SessionConfig,
    "dead-letter": DeadLetter,
    "config": ServiceConfig,
}


@command(validate=False)
@click.argument("name", type=click.Choice(MODELS), required=False)
def schema(_sources: ConfigSources, name: str | None) -> None:
    """Print one JSON Schema, or all of them by name."""
    print(json.dumps(_schema(name) if name else {each: _schema(each) for each in MODELS}, indent=2))


def _schema(name: str) -> dict[str, Any]:
    schema = {"$schema": DIALECT, **MODELS[name].model_json_schema()}
    definitions = schema.get("$defs", {})
    if name == "config":
        _add_session_settings(schema)
    # What the models' validators expand is valid input too.
    for model, shorthand in (("Retention", "string"), ("ProcessorRef", "string"), ("TlsConfig", "boolean")):
        if model in definitions:
            definitions[model] = {"anyOf": [definitions[model], {"type": shorthand}]}
    return schema


def _add_session_settings(schema: dict[str, Any]) -> None:
    """In a configuration file, session settings stand at the top level and directly in each profile."""
    settings = SessionConfig.model_json_schema()
    schema["$defs"] |= settings["$defs"]
    del schema["$defs"]["Profile"]["properties"]["settings"]
    for table in (schema, schema["$defs"]["Profile"]):
        table["properties"] |= settings["properties"]
