from pathlib import Path

from grafana.source import render

for name, text in render().items():
    (Path(__file__).parents[1] / "dashboards" / name).write_text(text)
