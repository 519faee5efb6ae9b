"""The public surface is what the manual gives, so the code must have all of that."""

import re

import aiohttp
import pytest

from tests.docs import surface
from tests.support.manual import PAGES
from tests.support.model_apis import model_apis

ABOUT_THE_INSIDE = {"architecture.md", "contributing.md", "runtime.md", "performance.md"}
MANUAL = {name: page.read_text() for name, page in PAGES.items() if name not in ABOUT_THE_INSIDE}
CHECKS = surface.commands_and_flags, surface.settings, surface.variables, surface.python_names, surface.words

# The manual also gives these, which only look like public names of ours.
NOT_PUBLIC = {
    *("trim_messages", "messages_to_dict"),  # LangChain
    *("ChatCompletion", "GenerateContentResponse", "RunConfig", "Session", "cache_tools_list"),  # The providers' SDKs
    "ModelSettings",  # The Agents SDK
    "--mcp-config",  # Claude Code
    "CTXSTREAM_WRAP_SECRET",  # `wrap` sets it, and it is no setting
    "rule_files",  # Prometheus
    "CTXSTREAM_REDACTION",  # An example of a misspelling
    "ctxstream step",  # A span
    "Item",  # Named for contributors, in the steps for changing a stored format
}


@pytest.mark.parametrize("page", MANUAL)
def test_the_code_has_every_name_that_a_page_gives(page):
    missing = {name for check in CHECKS for name in check(MANUAL[page])}
    assert missing - NOT_PUBLIC == set(), "mend the code or the page, or add another program's name to NOT_PUBLIC"


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("`ctxstream replay`", "`ctxstream rerun`"),
        ("| Command | Job |\n| `tail` | |\n\n", "| Command | Job |\n| `trail` | |\n\n"),
        ("```sh\nctxstream tail \\\n --brief\n```", "```sh\nctxstream send \\\n --brief\n```"),
        ("`tail --brief`", "`tail --wait`"),
        ("`--html FILE`", "`--pdf FILE`"),
        ("`--set summarizer.model=x`", "`--set summarizer.target=x`"),
        ("`worker.stuck_seconds`", "`window.stuck_seconds`"),
        ("`[profiles.NAME.summarizer]`", "`[profiles.NAME.probe]`"),
        ("## Settings\n| `sasl.username` | |", "## Settings\n| `sasl.nickname` | |"),
        ("CTXSTREAM_KAFKA_SASL_USERNAME", "CTXSTREAM_KAFKA_USERNAME"),
        ("`ctxstream.processors.testing`", "`ctxstream.processors.tests`"),
        ("```python\nfrom ctxstream.processors import History\n```", "```python\nfrom ctxstream import History\n```"),
        ("`Memory.sent`", "`Memory.received`"),
        ("`Client`", "`LocalBroker`"),
        ("`Client.history(session_id, limit=None)`", "`Client.history(session_id, newest=None)`"),
        ("`lines_lost`", "`lines_mislaid`"),
        ("`x-ctxstream-outcome`", "`x-ctxstream-verdict`"),
    ],
)
def test_a_name_that_the_code_lacks_is_found(right, wrong):
    assert [name for check in CHECKS for name in check(right)] == []
    assert [name for check in CHECKS for name in check(wrong)] != []


@pytest.mark.kafka
async def test_the_running_services_have_every_route_and_metric(commands):
    async def is_served(method, path):
        """The proxy forwards any path, so a route of a model API counts only if the gateway knows whose it is."""
        url, headers = gateway.url + path.replace("{id}", "s1"), {"authorization": "Bearer key"}
        async with http.request(method, url, headers=headers, json={} if method == "POST" else None) as response:
            return not re.search("no such path|the turns API has|unknown_provider", await response.text())

    manual = "\n".join(MANUAL.values())
    async with model_apis() as model, aiohttp.ClientSession() as http:
        upstreams = [f"--set=gateway.upstreams.{name}={url}" for name, url in model.upstreams.items()]
        services = [commands.worker(name, *upstreams, ready=False) for name in ("process", "summarize", "gateway")]
        *_, gateway = [service.wait_ready() for service in services]

        routes = surface.routes(manual)
        assert {("GET", "/readyz"), ("DELETE", "/v1/sessions/{id}"), ("POST", "/v1/messages")} <= routes
        absent = {("GET", "/livez"), ("POST", "/v1/sessions/{id}/ends"), ("POST", "/v1/sonnets")}
        assert {route for route in routes | absent if not await is_served(*route)} == absent

    exported = re.findall(r"# TYPE (\w+)", "".join(service.get("/metrics").text for service in services))
    absent = "\n## Metrics\n| `turns_ratio` H | |\n\nSee `ctxstream_turns_lost` and `naps_total`."
    assert set(surface.metrics(manual + absent, exported)) == {"turns_ratio", "ctxstream_turns_lost", "naps_total"}
