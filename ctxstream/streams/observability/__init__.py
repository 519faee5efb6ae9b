"""These are the metrics, health endpoints, structured logs and traces of the workers and the gateway."""
