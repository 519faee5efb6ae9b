"""`ctxstream process`: the Faust worker."""

from ctxstream.streams.cli.options import WORKER, command
from ctxstream.streams.config import Configuration
from ctxstream.streams.observability.logs import configure_logging
from ctxstream.streams.runtime.versions import require_proven_versions


@command(*WORKER)
def process(config: Configuration) -> None:
    """Run the worker that answers turns."""
    require_proven_versions()
    from ctxstream.streams.runtime.worker import run_worker  # Imports Faust.

    configure_logging(config.service.log_level)
    run_worker(config)
