import re

import pytest

from ctxstream.streams.config import Configuration
from ctxstream.streams.observability.metrics import GatewayMetrics, StreamMetrics
from ctxstream.streams.summarizer import Summaries
from grafana.source import render
from tests.support.dashboards import DASHBOARDS, GRAFANA, panels

# prometheus-client reads these from /proc, which only Linux has.
PROCESS_METRICS = {"ctxstream_process_cpu_seconds_total", "ctxstream_process_resident_memory_bytes"}


def test_the_committed_json_is_current():
    committed = {file.name: file.read_text() for file in (GRAFANA / "dashboards").iterdir()}

    assert committed == render(), "run `make dashboards`"


@pytest.mark.parametrize("name", DASHBOARDS)
def test_panels_are_explained_and_fill_the_grid_without_overlap(name):
    cells = []
    for panel in DASHBOARDS[name]["panels"]:
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells += [(column, row) for column in range(x, x + width) for row in range(y, y + height)]

    assert sorted(cells) == [(column, row) for column in range(24) for row in range(len(cells) // 24)]
    for panel in panels(name):
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
        assert panel["datasource"]["uid"] == "${datasource}"


@pytest.fixture
async def exported():
    async with Summaries(Configuration(), None) as summaries:
        text = (StreamMetrics().render(ready=True) + summaries.metrics.render(ready=True)).decode()
    text += GatewayMetrics().render(ready=True).decode()
    return {name for name in re.findall(r"# TYPE (\w+)", text) if not name.startswith("ctxstream_process_")}


def test_dashboards_and_alerts_name_only_metrics_that_exist(exported):
    text = "".join(render().values()) + (GRAFANA / "prometheus/alerts.yaml").read_text()

    used = {re.sub(r"_(bucket|sum|count)$", "", name) for name in re.findall(r"ctxstream_\w+", text)}

    assert used - exported == PROCESS_METRICS


def test_the_choice_of_profile_limits_exactly_the_metrics_that_have_one():
    labelled = {one.name for one in StreamMetrics().instruments.collect() if "profile" in one._labelnames}
    queries = " ".join(target["expr"] for name in DASHBOARDS for panel in panels(name) for target in panel["targets"])

    for name, matchers in re.findall(r"(ctxstream_\w+?)(?:_bucket|_sum|_count|_total)?\{(.*?)\}", queries):
        assert ('profile=~"$profile", pipeline=~"$pipeline"' in matchers) == (name in labelled), name
    assert "$profile" in queries


def test_every_metric_is_in_the_manual(exported):
    manual = (GRAFANA.parent / "docs/monitoring.md").read_text()

    assert [name for name in exported if f"`{name.removeprefix('ctxstream_')}`" not in manual] == []
