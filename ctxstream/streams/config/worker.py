"""The `[worker]` section: how the Faust worker uses its machine."""

from pydantic import Field

from ctxstream.processors.validation import StrictModel


class WorkerConfig(StrictModel):
    cache_bytes: int = Field(128 * 2**20, ge=0)
    """Memory for hot sessions."""
