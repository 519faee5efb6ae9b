"""Write summaries with an LLM. `Summaries` answers a request without Kafka, and `worker` feeds it the topic.

A request passes through `summaries` (the cache, the breaker, limits and retries), `prompt` (what is asked, how it is
shrunk and what is accepted) and `endpoint` (HTTP, and each API's bodies).
"""

from ctxstream.streams.summarizer.cache import cache_directory
from ctxstream.streams.summarizer.endpoint import check_summarizer
from ctxstream.streams.summarizer.summaries import Summaries

__all__ = ["Summaries", "cache_directory", "check_summarizer"]
