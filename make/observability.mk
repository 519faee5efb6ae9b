.PHONY: dashboards check-dashboards check-deploy bench-metrics

dashboards: setup
	$(BIN)/python -m grafana.source

# Needs prometheus and promtool on the PATH.
check-dashboards: setup
	@command -v prometheus promtool >/dev/null || { echo "install Prometheus first" >&2; exit 2; }
	$(BIN)/pytest tests/grafana

# Checks whose tool (kubectl, Docker Compose, promtool) is not on the PATH are listed as skipped.
check-deploy: setup
	$(BIN)/pytest -rs tests/deploy

bench-metrics: setup
	$(BIN)/python -m benchmarks.metrics_cost
