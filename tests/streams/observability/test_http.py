import asyncio
import socket

import httpx
import pytest

from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.observability.http import Pulse, serve_http
from ctxstream.streams.observability.metrics import StreamMetrics
from tests.support.summaries import metric
from tests.support.waiting import wait_until


def get(port, path):
    return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False, timeout=30)


@pytest.mark.parametrize(
    ("live", "ready", "statuses"),
    [(None, None, [200, 200]), (None, "restoring", [200, 503]), ("stuck", None, [503, 503])],
)
def test_the_probes_and_the_ready_metric_say_what_the_worker_says(live, ready, statuses):
    with serve_http("127.0.0.1", 0, StreamMetrics(), lambda: live, lambda: ready) as port:
        assert [get(port, path).status_code for path in ("/healthz", "/readyz?verbose")] == statuses
        assert get(port, "/readyz").text.strip() == (live or ready or "ok")
        assert metric(get(port, "/metrics").text, "ready") == (statuses[1] == 200)
        assert get(port, "/").status_code == 404


async def test_a_blocked_event_loop_is_reported_while_it_is_blocked():
    pulse = Pulse(patience=0.2)
    beating = asyncio.create_task(pulse.beat())
    with serve_http("127.0.0.1", 0, StreamMetrics(), pulse, lambda: None) as port:
        wait_until(lambda: "stuck" in get(port, "/healthz").text)
        await asyncio.to_thread(wait_until, lambda: get(port, "/healthz").status_code == 200)
    beating.cancel()


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with (
            pytest.raises(CtxstreamError, match=f"{port}: address already in use"),
            serve_http("127.0.0.1", port, StreamMetrics(), lambda: None, lambda: None),
        ):
            pass
