"""`ctxstream check` validates the configuration and tries its connections."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date

import click
from pydantic import ValidationError

from ctxstream.cli.options import KAFKA, command
from ctxstream.processors import ConfigError, CtxstreamError
from ctxstream.processors.settings.models import shutdown_warning
from ctxstream.streams.config import ConfigSources, Configuration, ServiceConfig
from ctxstream.streams.config.pipelines import build_engines
from ctxstream.streams.config.reload import configured_models
from ctxstream.streams.kafka.connection import check_connection
from ctxstream.streams.summarizer import check_summarizer
from ctxstream.streams.system.terminal import printable


@command(*KAFKA, validate=False)
@click.option("--offline", is_flag=True, help="try no connection")
async def check(sources: ConfigSources, offline: bool) -> int:
    """Report every problem with the configuration and its connections at once."""
    values, config, problems = sources.read(), None, list[str]()
    with _reporting(problems):
        config = Configuration(values, sources)
    # Plugins are tried even if other parts of the file are wrong. A malformed section has been reported above.
    with _reporting(problems), suppress(ValidationError):
        build_engines(ServiceConfig.model_validate({"pipelines": values.get("pipelines", {})}).pipelines)
    if config is None:
        return 1
    with _reporting(problems):
        config.load_tokenizers()
    if not problems:
        _say("ok", f"the configuration is valid; its digest is {config.digest}")
        _warn(config)
    if offline:
        return int(bool(problems))
    if "brokers" in config.service.model_fields_set:
        with _reporting(problems):
            await check_connection(config.service)
            _say("ok", f"Kafka answers at {config.service.brokers}")
    else:
        _say("note", "no brokers are configured, so Kafka was not tried")
    for _, place, summarizer in config.service.summarizers():
        with _reporting(problems):
            await check_summarizer(summarizer, place)
            _say("ok", f"{place} answers")
    return int(bool(problems))


@contextmanager
def _reporting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except CtxstreamError as error:
        for problem in error.problems if isinstance(error, ConfigError) else [str(error)]:
            problems.append(problem)
            _say("error", problem)


def _warn(config: Configuration) -> None:
    for warning in sorted(filter(None, {shutdown_warning(one, date.today()) for one in configured_models(config)})):
        _say("warning", warning)
    first_profile: dict[str, str | None] = {}
    for profile, settings in config.profiles().items():
        for warning in config.engines[settings.pipeline].validate(settings).warnings:
            first_profile.setdefault(warning, profile)
    for warning, profile in first_profile.items():
        _say("warning", f"profiles.{profile}: {warning}" if profile else warning)


def _say(level: str, text: str) -> None:
    print(f"{level}: {printable(text)}", flush=True)
