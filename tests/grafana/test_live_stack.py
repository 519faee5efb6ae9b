"""The dashboards' queries, run by a real Prometheus that scrapes three workers and a gateway under load."""

import asyncio
import json
import math
import os
import shutil
import statistics
import subprocess
import time
import uuid
from contextlib import suppress
from itertools import islice, pairwise
from types import SimpleNamespace

import httpx
import pytest

from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.client import Client
from tests.support import garden
from tests.support.commands import Commands
from tests.support.dashboards import DASHBOARDS, panels
from tests.support.llm_server import Failure, LlmServer, Text
from tests.support.prometheus import Prometheus
from tests.support.topics import produce, read_all
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.kafka,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("prometheus") and not os.environ.get("CI"), reason="needs Prometheus"),
]

SESSIONS, TURNS_EACH = 24, 120
SETTINGS = {"max_context_tokens": 1500, "system_prompt": "You advise allotment holders."}
# These show trouble or change that this run need not have, so zero is a right answer for them.
MAY_STAY_ZERO = {"Rebalances", "Restore", "Consumer lag", "Requests under way", "Fallbacks"}
MAY_STAY_ZERO |= {"Not managed", "Would have saved", "Open calls"}


async def converse(client, number):
    session, settings = f"plot-{number}", SETTINGS | ({"profile": "locked-out"} if number % 6 == 0 else {})
    await asyncio.sleep(number / 4)  # `rate` sees nothing of what happens before a series is first scraped.
    usage = None
    for index, message in enumerate(islice(garden.chat(rows=40 * (number % 4 == 1)), TURNS_EACH)):
        reply = await client.send(session, message, settings=None if index else settings, usage=usage, timeout=120)
        usage = reply.tokens and {"input_tokens": reply.tokens.context - 10, "cache_read_input_tokens": 10}
        await asyncio.sleep(0.05)  # Spreads the load over many scrapes.
    with suppress(CtxstreamError):
        await client.send(session, {"role": "narrator", "content": "No such role."}, timeout=120)


async def chat_through(gateway):
    async with httpx.AsyncClient(base_url=gateway.url, timeout=120, trust_env=False) as http:
        for end in range(1, 41, 2):
            body = {"model": "gpt-5.4", "messages": list(islice(garden.chat(rows=200), end)), "max_tokens": 100}
            await http.post("/v1/chat/completions", json=body)
            await asyncio.sleep(0.2)


async def put_under_load(service, gateway):
    names = service.names
    async with Client(service.brokers, prefix=service.prefix) as client:
        await asyncio.gather(chat_through(gateway), *(converse(client, number) for number in range(SESSIONS)))
    redelivered = await read_all(service, names.summary_requests)
    await produce(service, names.summary_requests, [(record.key, record.value) for record in redelivered])
    return await read_all(service, names.turns), await read_all(service, names.contexts), 2 * len(redelivered)


@pytest.fixture(scope="module")
def run(brokers, tmp_path_factory):
    folder, prefix = tmp_path_factory.mktemp("stack"), f"test-{uuid.uuid4().hex[:10]}"
    with (
        LlmServer(Text("The gardener overwaters.", usage=(1000, 20), delay=0.2)) as llm,
        LlmServer(Failure(401)) as locked_out,
        LlmServer(Text("Water less.")) as model,
        Commands(folder, brokers, prefix) as commands,
    ):
        arguments = llm.arguments(input_price=1, output_price=5, tokens_per_day=10**7)
        arguments += ["--set", f"profiles.locked-out.summarizer={json.dumps(locked_out.settings())}"]
        arguments += ["--set", "profiles.canary.share=0.3"]
        workers = [commands.worker(name, *arguments) for name in ("process", "process", "summarize")]
        wait_until(lambda: all("ctxstream_consumer_lag{" in worker.get("/metrics").text for worker in workers))
        model.script(*[model.default] * 10, Failure(400, "context_length_exceeded"))
        options = ("--set", f"gateway.upstreams.openai={model.url}/v1", "--set", "gateway.deadline_seconds=120")
        workers.append(commands.worker("gateway", *options))
        with Prometheus(folder, [worker.http_port for worker in workers]) as prometheus:
            start = time.time()
            prometheus.await_scrapes_after(start)
            turns, contexts, requests = asyncio.run(put_under_load(commands.service, workers[-1]))
            wait_until(lambda: prometheus.value("sum(ctxstream_llm_requests_total)", time.time()) >= requests)
            prometheus.await_scrapes_after(time.time())
            yield SimpleNamespace(
                prometheus=prometheus,
                start=start,
                end=time.time(),
                workers=workers,
                llm=llm,
                turns=turns,
                contexts=contexts,
            )


def filled(run, expression, processor=".+", profile=".+"):
    """As Grafana would fill in its variables."""
    seconds = math.ceil(run.end - run.start)
    values = {"$__rate_interval": "5s", "$__range": f"{seconds}s", "$job": ".+", "$processor": processor}
    values |= {"$profile": profile, "$pipeline": ".+"}
    for name, value in values.items():
        expression = expression.replace(name, value)
    return expression


def shown(run, target, processor=".+"):
    return run.prometheus.numbers(
        filled(run, target["expr"], processor), run.end if target["instant"] else run.start, run.end
    )


def headline(run, dashboard, title, profile=".+"):
    [panel] = [panel for panel in panels(dashboard) if panel["title"] == title]
    return run.prometheus.value(filled(run, panel["targets"][0]["expr"], profile=profile), run.end)


@pytest.mark.parametrize("dashboard", DASHBOARDS)
def test_every_query_returns_data_and_every_panel_moves(run, dashboard):
    results = {panel["title"]: [shown(run, target) for target in panel["targets"]] for panel in panels(dashboard)}

    assert [title for title, queries in results.items() if not all(queries)] == []
    assert {title for title, queries in results.items() if not any(map(any, queries))} <= MAY_STAY_ZERO


def test_the_variables_have_choices_and_each_processor_has_its_row(run):
    choices = {}
    for variable in DASHBOARDS["processors"]["templating"]["list"][1:]:
        selector, _, label = variable["query"].removeprefix("label_values(").removesuffix(")").rpartition(", ")
        choices[label] = run.prometheus.api(f"label/{label}/values", **{"match[]": filled(run, selector)})
    [runs] = [panel for panel in panels("processors") if panel["title"] == "Runs, skips and errors"]

    assert choices["job"] == ["ctxstream"]
    assert (choices["profile"], choices["pipeline"]) == (["canary", "default", "locked-out"], ["default"])
    assert len(choices["processor"]) > 5
    for processor in choices["processor"]:
        assert any(any(shown(run, target, processor)) for target in runs["targets"]), processor


def test_the_headlines_agree_with_the_contexts_topic(run):
    replies = [json.loads(record.value) for record in run.contexts]
    sent, whole = (sum(r["tokens"][name] for r in replies if r["status"] == "ok") for name in ("context", "history"))
    errors = sum(reply["status"] == "error" for reply in replies)
    expected = {"Compression": 1 - sent / whole, "Turns": len(replies)}
    expected["Errors"] = errors / len(replies)

    found = {title: headline(run, "overview", title) for title in expected}

    print("on the topic:", expected, "on the dashboard:", found)
    assert len(replies) >= SESSIONS * (TURNS_EACH + 1)
    assert run.prometheus.value("sum(ctxstream_turns_total)", run.end) == len(replies)
    assert run.prometheus.value("sum(ctxstream_context_tokens_sum)", run.end) == sent
    # `increase` extrapolates from the last scrape to the end of the range.
    assert found == pytest.approx(expected, rel=0.1)
    assert found["Compression"] == pytest.approx(expected["Compression"], abs=0.01)


def test_choosing_a_profile_leaves_only_its_sessions(run):
    replies = [json.loads(record.value) for record in run.contexts]
    canaries = {reply["session_id"] for reply in replies if reply.get("profile") == "canary"}
    theirs = sum(reply["session_id"] in canaries for reply in replies)

    assert 0 < len(canaries) < SESSIONS / 2
    assert run.prometheus.value('sum(ctxstream_turns_total{profile="canary"})', run.end) == theirs
    assert headline(run, "overview", "Turns", "canary") == pytest.approx(theirs, rel=0.1)


@pytest.mark.parametrize(("title", "percent"), [("Median latency", 50), ("p99 latency", 99)])
def test_the_latency_headlines_agree_with_the_times_on_the_topics(run, title, percent):
    arrived = {json.loads(record.value)["id"]: record.at for record in run.turns}
    seconds = [(record.at - arrived[json.loads(record.value)["turn_id"]]) / 1000 for record in run.contexts]
    on_topics = statistics.quantiles(seconds, n=100)[percent - 1]
    edges = sorted(
        map(float, run.prometheus.api("label/le/values", **{"match[]": "ctxstream_turn_latency_seconds_bucket"}))
    )
    low = next(low for low, high in pairwise([0, *edges]) if on_topics <= high)

    found = headline(run, "overview", title)

    print(f"{title}: {on_topics} s on the topics, {found} s on the dashboard")
    # The worker's figure also includes the acknowledgement's way back, and is only as fine as its buckets.
    assert low * 0.9 <= found <= 5 * on_topics + 0.1


def test_the_summary_headlines_agree_with_what_the_llm_saw(run):
    calls = len(run.llm.calls)

    assert headline(run, "summaries", "LLM tokens") == pytest.approx(calls * 1020, rel=0.1)
    assert headline(run, "summaries", "Cost") == pytest.approx(calls * 1100 / 1e6, rel=0.1)
    assert headline(run, "summaries", "Open breakers") == 1


def test_the_alerts_load_and_fire_for_the_trouble_in_this_run_alone(run):
    def firing():
        return {
            alert["labels"]["alertname"]
            for alert in run.prometheus.api("alerts")["alerts"]
            if alert["state"] == "firing"
        }

    wait_until(lambda: len(firing()) >= 2, "two alerts")

    assert firing() == {"CtxstreamDeadLetters", "CtxstreamSummarizerLockedOut"}
    assert {rule["health"] for group in run.prometheus.api("rules")["groups"] for rule in group["rules"]} == {"ok"}


def test_the_metrics_pass_promtools_lint_and_hold_no_session_id(run):
    for worker in run.workers:
        text = worker.get("/metrics").text
        subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
        assert "plot-" not in text
        assert "yellowing" not in worker.output()
