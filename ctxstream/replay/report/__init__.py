"""These are the HTML pages. `details` is gathered during a replay, `page` writes the report, and `report.js` draws it.

The console shares the report's scripts, and the page of tune's `candidates` shares its style.
"""

from importlib.resources import files

VIEWER_SCRIPTS = ("diff.js", "chart.js", "viewer.js")


def asset(name: str, package: str = __name__) -> str:
    return files(package).joinpath(name).read_text(encoding="utf-8")
