"""LLM summaries. `Summaries` turns a request into its answer and needs no Kafka; `worker` feeds it from the topic.

One request passes through, in order: `summaries` (cache), `summarizer` (breaker, limits, retries), `shrinking`
(overflow), `endpoint` (HTTP), and `apis` and `acceptance` (what came back).
"""

from ctxstream.streams.summarizer.cache import cache_directory
from ctxstream.streams.summarizer.check import check_summarizer
from ctxstream.streams.summarizer.failure import Reason
from ctxstream.streams.summarizer.summaries import Summaries

__all__ = ["Reason", "Summaries", "cache_directory", "check_summarizer"]
