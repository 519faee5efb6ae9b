"""`ctxstream summarize`: the LLM worker."""

import asyncio
from argparse import ArgumentParser, Namespace

from ctxstream.streams.cli.options import add_worker_options
from ctxstream.streams.config import Configuration
from ctxstream.streams.observability.logs import configure_logging
from ctxstream.streams.summarizer.worker import run_worker


def configure(parser: ArgumentParser) -> None:
    add_worker_options(parser)


def run(arguments: Namespace, config: Configuration) -> int:
    configure_logging(config.service.log_level)
    asyncio.run(run_worker(config))
    return 0
