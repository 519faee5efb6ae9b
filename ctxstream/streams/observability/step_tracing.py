"""Traces a step."""

from ctxstream.streams.observability.tracing import annotate_step as annotate_step
