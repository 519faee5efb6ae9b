"""This is the `ctxstream` command.

Each subcommand is a function of its name, declared with `options.command`. Only the chosen one's module is imported,
so that `apply` starts without Kafka and `send` without Faust.
"""

import atexit
import gc
import importlib
import os
import sys
from collections.abc import Sequence

import click

from ctxstream.processors import CtxstreamError
from ctxstream.streams.system.terminal import warn

COMMANDS = {
    "demo": ("demo", "play conversations through a local stack and show what happens"),
    "wrap": ("wrap", "run a command, such as a coding agent, behind a gateway of its own"),
    "dev": ("serve", "run a local Kafka, both workers, the gateway and the console until stopped"),
    "broker": ("serve", "run a local Kafka alone"),
    "process": ("serve", "run the worker that answers turns"),
    "summarize": ("serve", "run the worker that makes LLM summaries"),
    "gateway": ("serve", "run the HTTP gateway"),
    "console": ("serve", "serve a web page that shows each session, and what the model had of it"),
    "send": ("traffic", "produce turns from a file"),
    "tail": ("traffic", "follow replies"),
    "sessions": ("sessions", "list the stored sessions, by owner or age"),
    "forget": ("sessions", "erase sessions, by name or by owner"),
    "inspect": ("inspect", "explain what the model sees of one session"),
    "apply": ("apply", "build a request from each history in a file, with no broker"),
    "replay": ("replay", "run recorded traffic again, or compare two configurations on it"),
    "tune": ("replay", "recommend the cheapest settings for recorded traffic"),
    "dead-letters": ("dead_letters", "list rejected records, or send them again"),
    "check": ("check", "validate the configuration and its connections"),
    "topics": ("cluster", "create, verify or print the topics"),
    "repartition": ("cluster", "move all sessions to a larger number of partitions"),
    "accept-loss": ("cluster", "go on after Kafka has deleted unread turns"),
    "schema": ("schema", "print JSON Schemas"),
}
"""Each command has a module and a summary."""
EXIT_ERROR = 2  # 1 is left for results: a failed `--fail-if`, an error reply.
EXIT_INTERRUPTED = 130


class _LazyGroup(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> tuple[str | None, click.Command, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        module, _ = COMMANDS[str(name)]
        return name, getattr(importlib.import_module(f"{__name__}.{module}"), str(name).replace("-", "_")), rest


@click.group(
    cls=_LazyGroup,
    commands=[click.Command(name, short_help=summary) for name, (_, summary) in COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="ctxstream", message="ctxstream %(version)s")
def _ctxstream() -> None:
    """Chat messages in, model-ready requests out."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status. `--help`, `--version` and a usage error raise `SystemExit`."""
    if argv is None:  # Modules and sessions live long, and the collector would scan them again and again, and at exit.
        gc.set_threshold(50_000, 20, 20)
        atexit.register(gc.freeze)
    try:
        # Not click's own `main`, which exits with 1 on Ctrl-C and on a closed pipe.
        with _ctxstream.make_context("ctxstream", list(sys.argv[1:] if argv is None else argv)) as context:
            return int(_ctxstream.invoke(context) or 0)
    except click.exceptions.Exit as done:
        sys.exit(done.exit_code)
    except click.UsageError as error:
        error.show()
        sys.exit(EXIT_ERROR)
    except CtxstreamError as error:
        warn(str(error))
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Without this Python complains again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
