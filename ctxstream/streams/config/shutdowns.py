"""Warnings about models that are near or past their shutdown."""

import logging
from datetime import date
from functools import lru_cache

from ctxstream.processors.settings.models import model_facts, shutdown_warning
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.streams.config.configuration import Configuration

log = logging.getLogger(__name__)


def configured_models(config: Configuration) -> list[SessionConfig]:
    """Settings for each model that the configuration names, those of its summarizers included."""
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
