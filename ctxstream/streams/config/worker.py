"""The `[worker]` section: how the Faust worker uses its machine."""

from pydantic import Field

from ctxstream.processors.settings.validation import StrictModel


class WorkerConfig(StrictModel):
    cache_bytes: int = Field(384 * 2**20, ge=0)
    """Memory for hot sessions. The default holds 200 of 120,000 tokens each."""
    store_bytes: int = Field(48 * 2**20, ge=8 * 2**20)
    """Memory for RocksDB's block cache and write buffers."""
    in_flight_bytes: int = Field(16 * 2**20, ge=2**16)
    """Intake pauses while this much output waits for Kafka's acknowledgement, or this much input for its sessions."""
    concurrent_sessions: int = Field(256, ge=1)
    """How many sessions may be in the middle of a turn, as when they await a plugin."""
    stuck_seconds: float = Field(10, ge=1, le=3600)
    """How long one turn may hold the worker without a break, as in a sync plugin, before it is set aside."""
    sandbox_bytes: int | None = Field(None, ge=2**28)
    """The most memory that a sandbox may take. Unset: no limit."""
    session_timeout_seconds: float = Field(6, ge=2, le=300)
    """How long a silent worker keeps its partitions. Brokers refuse less than 6 unless configured otherwise."""
