"""An empty stock Faust app that moves ctxstream's bytes over the same two hops.

It parses nothing and has no table or metrics: it looks up the reply that ctxstream gave to the same turn.
Arguments: BROKERS PREFIX FOLDER. The folder holds the replies.
"""

import asyncio
import pickle
import sys
from collections import Counter
from pathlib import Path

import faust

from ctxstream.streams.kafka.connection import MAX_BATCH_BYTES


def main(brokers: str, prefix: str, folder: str) -> None:
    replies: dict[bytes, list[bytes]] = pickle.loads(Path(folder, "replies.pickle").read_bytes())
    answered: Counter[bytes] = Counter()
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    app = faust.App(
        f"{prefix}.process",
        broker=f"kafka://{brokers}",
        datadir=folder,
        key_serializer="raw",
        value_serializer="raw",
        producer_compression_type="zstd",
        producer_max_request_size=MAX_BATCH_BYTES,
        web_enabled=False,
    )
    turns, log, contexts = (app.topic(f"{prefix}.{name}") for name in ("turns", "session-log", "contexts"))

    @app.agent(turns)
    async def forward(stream: faust.StreamT[bytes]) -> None:
        async for key, value in stream.items():
            await log.send(key=key, value=value)

    @app.agent(log)
    async def answer(stream: faust.StreamT[bytes]) -> None:
        async for key, _ in stream.items():
            answered[key] += 1
            await contexts.send(key=key, value=replies[key.partition(b"/")[2]][answered[key] - 1])

    faust.Worker(app, loglevel="warning", loop=loop).execute_from_commandline()


if __name__ == "__main__":
    main(*sys.argv[1:])
