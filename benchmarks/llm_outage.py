"""Reply latency while the LLM works, is down, or takes 30 seconds: `make bench-llm-outage`."""

import asyncio
import statistics
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import islice

from benchmarks.summary_stack import summary_stack
from tests.support import garden
from tests.support.llm_server import HangUp, LlmServer, Text

PROSE = "The gardener has been overwatering."
BEHAVIOURS = {"answers at once": Text(PROSE), "is down": HangUp(), "takes 30 s": Text(PROSE, delay=30)}
SESSIONS, TURNS, BUDGET = 5, 200, 2000


async def main() -> None:
    seconds, sources = defaultdict(list), defaultdict(Counter)
    with ExitStack() as servers:
        llms = {name: servers.enter_context(LlmServer(reply)) for name, reply in BEHAVIOURS.items()}
        async with summary_stack({name: llm.settings() for name, llm in llms.items()}) as (client, _):
            # The cases take turns, so that a noisy moment falls on all alike.
            for session in range(SESSIONS):
                for index, message in enumerate(islice(garden.chat(), TURNS)):
                    for name in BEHAVIOURS:
                        settings = None if index else {"profile": name, "max_context_tokens": BUDGET}
                        started = time.perf_counter()
                        reply = await client.send(f"{name} {session}", message, settings=settings)
                        if reply.tokens and reply.tokens.history > BUDGET:
                            seconds[name].append(time.perf_counter() - started)
                            sources[name][reply.summary.source] += 1
    print(
        "| The LLM | Requests | p50, ms | p99, ms | With an LLM summary | With a local one |\n|---|---|---|---|---|---|"
    )
    for name, times in seconds.items():
        cuts = statistics.quantiles(times, n=100)
        counts = f"{sources[name]['llm']} | {sources[name]['local']}"
        print(f"| {name} | {len(times)} | {cuts[49] * 1e3:.1f} | {cuts[98] * 1e3:.1f} | {counts} |")


if __name__ == "__main__":
    asyncio.run(main())
