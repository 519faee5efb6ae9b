import asyncio
import socket

import httpx
import pytest

from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.observability import http
from ctxstream.streams.observability.metrics import StreamMetrics
from tests.support.summaries import metric
from tests.support.waiting import wait_until


def get(port, path):
    return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False, timeout=30)


def serving(port=0, unready=None):
    return http.serve_http(ServiceConfig(http_port=port), StreamMetrics(), lambda: unready)


@pytest.mark.parametrize(("unready", "statuses"), [(None, [200, 200]), ("restoring", [200, 503])])
async def test_the_probes_and_the_ready_metric_say_what_the_worker_says(unready, statuses):
    with serving(unready=unready) as port:
        assert [get(port, path).status_code for path in ("/healthz", "/readyz?verbose")] == statuses
        assert get(port, "/readyz").text.strip() == (unready or "ok")
        assert metric(get(port, "/metrics").text, "ready") == (unready is None)
        assert get(port, "/").status_code == 404


async def test_a_blocked_event_loop_is_reported_while_it_is_blocked(monkeypatch):
    monkeypatch.setattr(http, "STUCK_SECONDS", 0.2)
    with serving() as port:
        wait_until(lambda: "stuck" in get(port, "/healthz").text)
        assert [get(port, path).status_code for path in ("/healthz", "/readyz")] == [503, 503]
        assert "stuck" in get(port, "/readyz").text
        assert metric(get(port, "/metrics").text, "ready") == 0
        await asyncio.to_thread(wait_until, lambda: get(port, "/healthz").status_code == 200)


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(CtxstreamError, match=f"{port}: address already in use"), serving(port):
            pass
