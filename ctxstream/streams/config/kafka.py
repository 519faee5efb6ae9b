"""The `[kafka]` section: connections, topics and groups."""

from pydantic import Field

from ctxstream.processors.validation import StrictModel


class KafkaConfig(StrictModel):
    partitions: int = Field(6, ge=1)
    """For each topic that ctxstream creates."""
