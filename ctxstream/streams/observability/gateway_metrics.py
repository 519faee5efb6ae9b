"""The metrics of `ctxstream gateway`."""

from ctxstream.streams.observability.worker_metrics import WorkerMetrics


class GatewayMetrics(WorkerMetrics):
    """See `WorkerMetrics` for readiness and reloads."""

    def __init__(self) -> None:
        super().__init__("gateway")
        new = self._instruments
        self._answers = new.counter("gateway_responses", "HTTP responses, by status.", "route", "status")
        self._answers.declare([("turns", "200")])

    def answered(self, route: str, status: int) -> None:
        """Count a response."""
        self._answers[route, str(status)].value += 1
