"""The `ctxstream` command.

Each subcommand is a module here with `configure(parser)` and `run(arguments, config) -> exit status`.
Only the chosen one is imported, so that `apply` starts without Kafka and `send` without Faust.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.cli.options import add_config_options, sources_from
from ctxstream.streams.config import Configuration

COMMANDS = {
    "demo": "play conversations through a local stack and show what happens",
    "dev": "run a local Kafka and both workers until stopped",
    "broker": "run a local Kafka alone",
    "process": "run the worker that answers turns",
    "summarize": "run the worker that makes LLM summaries",
    "send": "produce turns from a file",
    "tail": "follow replies",
    "inspect": "explain what the model sees of one session",
    "apply": "build a request from each history in a file, with no broker",
    "replay": "run recorded traffic again, or compare two configurations on it",
    "dead-letters": "list rejected records, or send them again",
    "check": "validate the configuration and its connections",
    "topics": "create, verify or print the topics",
    "schema": "print JSON Schemas",
}
EXIT_ERROR = 2  # 1 is left for results: a failed `--fail-if`, an error reply.
EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("ctxstream", description="Chat messages in, model-ready requests out.")
    parser.add_argument("--version", action="version", version=f"ctxstream {version('ctxstream')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            add_config_options(command)
            module.configure(command)
    arguments = parser.parse_args(words)
    try:
        if hasattr(module, "run_unvalidated"):
            return int(module.run_unvalidated(arguments, sources_from(arguments)))
        return int(module.run(arguments, Configuration.load(sources_from(arguments))))
    except CtxstreamError as error:
        print(f"ctxstream: {error}", file=sys.stderr)
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Without this Python complains again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
