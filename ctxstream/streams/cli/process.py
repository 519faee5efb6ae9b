"""`ctxstream process`: the Faust worker."""

from argparse import ArgumentParser, Namespace

from ctxstream.streams.cli.options import add_worker_options
from ctxstream.streams.config import Configuration
from ctxstream.streams.observability.logs import configure_logging
from ctxstream.streams.runtime.versions import require_proven_versions


def configure(parser: ArgumentParser) -> None:
    add_worker_options(parser)


def run(arguments: Namespace, config: Configuration) -> int:
    require_proven_versions()
    from ctxstream.streams.runtime.worker import run_worker  # Imports Faust.

    configure_logging(config.service.log_level)
    run_worker(config)
    return 0
