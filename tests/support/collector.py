"""An OTLP/HTTP collector on loopback, and the variables that make a process export to it."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from opentelemetry.instrumentation import auto_instrumentation
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.waiting import wait_until

_KINDS = (None, "internal", "server", "client", "producer", "consumer")


class Span(NamedTuple):
    name: str
    kind: str
    trace: str
    id: str
    parent: str
    failed: bool
    attributes: dict


class Collector:
    def __init__(self):
        self.bodies = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.bodies = self.bodies
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def env(self):
        """What docs/tracing.md sets. `opentelemetry-instrument` only adds this `PYTHONPATH`."""
        return {
            "PYTHONPATH": str(Path(auto_instrumentation.__file__).parent),
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._server.server_address[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_METRICS_EXPORTER": "none",
            "OTEL_LOGS_EXPORTER": "none",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }

    @property
    def spans(self):
        batches = [ExportTraceServiceRequest.FromString(body) for body in list(self.bodies)]
        scopes = [scope for batch in batches for group in batch.resource_spans for scope in group.scope_spans]
        return [_plain(span) for scope in scopes for span in scope.spans]

    def path_to(self, is_last, from_parent=""):
        """The spans from a trace's start to the first one that matches, once all of them have come."""

        def path():
            spans = self.spans
            by_id, found = {span.id: span for span in spans}, [span for span in spans if is_last(span)][:1]
            while found and found[0].parent in by_id:
                found.insert(0, by_id[found[0].parent])
            return found if found and found[0].parent == from_parent else None

        wait_until(path, "a whole trace")
        return path()


def _plain(span):
    attributes = {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes}
    ids = (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex())
    return Span(span.name, _KINDS[span.kind], *ids, span.status.code == span.status.STATUS_CODE_ERROR, attributes)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
