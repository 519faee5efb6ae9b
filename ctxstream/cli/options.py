"""Declare a command, and the options that several commands share."""

import asyncio
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ctxstream.streams.config import ConfigSources, Configuration


def shorthand(flag: str, metavar: str, help: str, type: type = str) -> click.Option:
    """Make an option that stands for `--set` with the setting of its name."""
    return click.Option([flag], metavar=metavar, help=help, type=type)


PREFIX = shorthand("--prefix", "PREFIX", "the start of topic and group names (default ctx)")
KAFKA = shorthand("--brokers", "HOST:PORT,...", "bootstrap servers (default 127.0.0.1:9092)"), PREFIX
FILES = click.argument("files", metavar="[FILE]...", nargs=-1)
FORMAT = click.option("--format", metavar="NAME", help="the files' format, if it is not recognised; see docs/files.md")
_CONFIGURATION = (
    click.Option(["--config"], metavar="FILE", type=Path, envvar="CTXSTREAM_CONFIG", help="a TOML configuration file"),
    click.Option(["--set"], metavar="NAME=VALUE", multiple=True, help="one setting; repeatable"),
)


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Accept the unambiguous start of a flag, which click does not."""
        try:
            return super().parse_args(ctx, list(args))
        except click.NoSuchOption as error:
            short = error.option_name
            flags = [flag for each in self.get_params(ctx) for flag in each.opts if flag.startswith(short)]
            if len(flags) != 1:
                raise
            at = next(at for at, word in enumerate(args) if word.partition("=")[0] == short)
            return self.parse_args(ctx, [*args[:at], flags[0] + args[at][len(short) :], *args[at + 1 :]])


def command(*shorthands: click.Option, validate: bool = True) -> Callable[[Callable[..., Any]], click.Command]:
    """Make a command of a function, which may be async and may return an exit status.

    It is called with the `Configuration`, or without `validate` with its sources, and then with its own options.
    """

    def decorate(function: Callable[..., Any]) -> click.Command:
        @functools.wraps(function)
        def run(config: Path | None, set: tuple[str, ...], **options: Any) -> Any:
            given = {option.name: options.pop(str(option.name)) for option in shorthands}
            assignments = (f"{name}={value}" for name, value in given.items() if value is not None)
            sources = ConfigSources(config, (*set, *assignments))
            result = function(Configuration.load(sources) if validate else sources, **options)
            return asyncio.run(result) if asyncio.iscoroutine(result) else result

        return click.command(cls=_Command, params=[*_CONFIGURATION, *shorthands])(run)

    return decorate
