"""The committed Grafana dashboards, as Grafana would read them."""

import json
from pathlib import Path

GRAFANA = Path(__file__).parents[2] / "grafana"
DASHBOARDS = {file.stem: json.loads(file.read_text()) for file in sorted((GRAFANA / "dashboards").glob("*.json"))}


def panels(dashboard):
    return [panel for panel in DASHBOARDS[dashboard]["panels"] if panel["type"] != "row"]
