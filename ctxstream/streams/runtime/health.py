"""Whether the brokers answer, said once for each outage."""

import asyncio
import logging
import time

from ctxstream.streams.runtime.group import Group

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 3


class BrokerWatch:
    def __init__(self) -> None:
        self.reachable = True

    async def run(self, group: Group) -> None:
        heard_at = time.monotonic()
        while True:
            await asyncio.sleep(0.5)
            if (member := group.member) is not None and member.started:
                await group.attend()
                # There are no heartbeats while the group is forming.
                joining = group.app.rebalancing and member.has_coordinator
                heard_at = time.monotonic() if joining else max(heard_at, member.confirmed_at)
            reachable = time.monotonic() - heard_at < _SILENCE_SECONDS
            if reachable != self.reachable:
                self.reachable = reachable
                if reachable:
                    log.info("Kafka answers again")
                else:
                    log.warning("Kafka does not answer; waiting for it")
