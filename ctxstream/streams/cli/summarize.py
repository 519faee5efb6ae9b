"""`ctxstream summarize`: the LLM worker."""

from ctxstream.streams.cli.options import WORKER, command
from ctxstream.streams.config import Configuration
from ctxstream.streams.observability.logs import configure_logging
from ctxstream.streams.summarizer.worker import run_worker


@command(*WORKER)
async def summarize(config: Configuration) -> None:
    """Run the worker that makes LLM summaries."""
    configure_logging(config.service.log_level)
    await run_worker(config)
