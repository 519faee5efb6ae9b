import asyncio

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.worker.faust_adapter import App


async def test_the_consumer_keeps_trying_a_broker_that_goes_away_just_before_it_starts():
    attempts = asyncio.Queue()

    def hang_up(_, connection):
        connection.close()
        attempts.put_nowait(None)

    async with await asyncio.start_server(hang_up, "127.0.0.1", 0) as server:
        app = App(ServiceConfig(brokers=f"127.0.0.1:{server.sockets[0].getsockname()[1]}"))
        starting = asyncio.create_task(app.group.start())
        try:
            async with asyncio.timeout(30):
                for _ in range(3):
                    await attempts.get()
            assert not starting.done()
        finally:
            await app.group.stop()
            starting.cancel()
