"""A slow async plugin, so that the soak's events finish out of order."""

import asyncio
import os
import zlib

from ctxstream.processors import BaseProvider
from ctxstream.streams.session import snapshot

# Every worker of the soak loads this module. Its sessions are short, and would otherwise never get a snapshot.
snapshot._LEAST_MESSAGES, snapshot._INTERVAL, snapshot._INTERVAL_IF_OUTDATED = 8, 8, 4

REPLAYING = "SOAK_REPLAYING"
"""Set by the verifier, which takes one event at a time and so skips the waits that change no reply."""


class SlowLookup(BaseProvider):
    """By the last message: one request in five waits 50 ms, one in 200 a second, and one in 4,000 times out."""

    placement, timeout = "tail", 4

    async def build(self, context):
        draw = zlib.crc32(context.messages[-1].text.encode()) % 4000 if context.messages else 4000
        if draw == 0:
            await asyncio.Event().wait()
        if draw <= 800 and REPLAYING not in os.environ:
            await asyncio.sleep(1 if draw <= 20 else 0.05)
        return f"Looked up: {draw}."
