"""`ctxstream schema`."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from pydantic import BaseModel

from ctxstream.processors.settings.session import SessionConfig
from ctxstream.streams.config import ConfigSources, ServiceConfig
from ctxstream.streams.records.dead_letter import DeadLetter
from ctxstream.streams.records.reply import Reply
from ctxstream.streams.records.turn import Turn

DIALECT = "https://json-schema.org/draft/2020-12/schema"
MODELS: dict[str, type[BaseModel]] = {
    "turn": Turn,
    "reply": Reply,
    "settings": SessionConfig,
    "dead-letter": DeadLetter,
    "config": ServiceConfig,
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", choices=MODELS, help="one schema; the default is all of them, by name")


def run_unvalidated(arguments: Namespace, _sources: ConfigSources) -> int:
    wanted = _schema(arguments.name) if arguments.name else {name: _schema(name) for name in MODELS}
    print(json.dumps(wanted, indent=2))
    return 0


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
    """In the file they stand at the top level, and directly in each profile."""
    settings = SessionConfig.model_json_schema()
    schema["$defs"] |= settings["$defs"]
    del schema["$defs"]["Profile"]["properties"]["settings"]
    for table in (schema, schema["$defs"]["Profile"]):
        table["properties"] |= settings["properties"]
