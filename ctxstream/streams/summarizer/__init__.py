"""LLM summaries. `Summaries` turns a request into its answer and needs no Kafka; `worker` feeds it from the topic.

One request passes through, in order: `summaries` (cache), `summarizer` (breaker, limits, retries), `shrinking`
(overflow), `prompt` (what is asked and accepted), `endpoint` (HTTP) and `apis` (request and response bodies).
"""

from ctxstream.streams.summarizer.cache import cache_directory
from ctxstream.streams.summarizer.endpoint import check_summarizer
from ctxstream.streams.summarizer.failure import Reason
from ctxstream.streams.summarizer.summaries import Summaries

__all__ = ["Reason", "Summaries", "cache_directory", "check_summarizer"]
