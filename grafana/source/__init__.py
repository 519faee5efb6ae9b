"""The dashboards as code. `make dashboards` writes their JSON into `grafana/dashboards`."""

from grafana.source.gateway import gateway
from grafana.source.overview import overview
from grafana.source.parts import to_json
from grafana.source.processors import processors
from grafana.source.summaries import summaries


def render() -> dict[str, str]:
    """Each dashboard's JSON, by file name."""
    return {f"{build.__name__}.json": to_json(build()) for build in (overview, processors, summaries, gateway)}
