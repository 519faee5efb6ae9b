"""Reload a running worker's configuration and warn about the models in it. A bad configuration is refused."""

import asyncio
import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from functools import lru_cache
from pathlib import Path

from ctxstream.processors import ConfigError, CtxstreamError, SessionConfig
from ctxstream.processors.settings.models import model_facts, shutdown_warning
from ctxstream.streams.config.configuration import Configuration

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_FIXED_AT_START = ("brokers", "prefix", "kafka", "worker", "data_dir", "http_host", "http_port")
_Report = Callable[[Configuration, str | None], None]
"""This gets the configuration in force, and the outcome of a reload, which at the start is None."""


async def watch_config(
    config: Configuration, apply: Callable[[Configuration], None], report: _Report = lambda *_: None
) -> None:
    """Until cancelled, reload on SIGHUP or when the file changes. `apply` may refuse by raising `CtxstreamError`."""
    report(config, None)
    _log_shutdowns(config)
    file = config.sources.file if config.sources else None
    hung_up = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)
    tried: bytes | None = None
    seen = _read(file)
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await hung_up.wait()
        before, seen = seen, _read(file)
        # Half a file can be valid TOML, so a change counts only once two polls have read the same.
        if hung_up.is_set() or seen == before != tried:
            hung_up.clear()
            tried = seen
            config = _reload(config, apply, report)


def configured_models(config: Configuration) -> list[SessionConfig]:
    """Return settings for each model that the configuration names, those of its summarizers included."""
    in_use = []
    for name, settings in config.profiles().items():
        in_use.append(settings)
        if summarizer := config.service.summarizer_for(name):
            in_use.append(settings.model_copy(update={"model": summarizer.model}))
    return in_use


def log_shutdown(settings: SessionConfig) -> None:
    """Warn if the model is near or past its shutdown, at most once a day."""
    if model_facts(settings).shutdown_date and (warning := shutdown_warning(settings, today := date.today())):
        _log_once(warning, today)


@lru_cache(maxsize=256)
def _log_once(warning: str, _today: date) -> None:
    log.warning("a model is near or past its shutdown", extra={"detail": warning})


def _reload(old: Configuration, apply: Callable[[Configuration], None], report: _Report) -> Configuration:
    try:
        if old.sources and (file := old.sources.file) and not file.is_file():  # A drained pipe would read as empty.
            raise ConfigError(f"{file} cannot be read again: it is missing, or is not a regular file")
        new = Configuration.load(old.sources) if old.sources else old
        if new.values == old.values:
            return old
        if fixed := [name for name in _FIXED_AT_START if getattr(new.service, name) != getattr(old.service, name)]:
            raise ConfigError(f"{', '.join(fixed)}: a change needs a restart")
        apply(new)
    except CtxstreamError as error:
        log.error("configuration refused; the old one stays", extra={"cause": str(error)})
        report(old, "refused")
        return old
    log.info("configuration reloaded", extra={"config": new.digest})
    if new.service.log_level != old.service.log_level:
        logging.getLogger("ctxstream").setLevel(new.service.log_level.upper())
    report(new, "applied")
    _log_shutdowns(new)
    return new


def _log_shutdowns(config: Configuration) -> None:
    for settings in configured_models(config):
        log_shutdown(settings)


def _read(file: Path | None) -> bytes | None:
    """Times would not do, as Kubernetes updates a mounted file by swapping a link. A pipe cannot be read twice."""
    with suppress(OSError):
        return file.read_bytes() if file and file.is_file() else None
    return None
