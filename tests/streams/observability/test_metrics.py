import json
import time
import tracemalloc
from itertools import islice

import pytest

from ctxstream.streams.config import Configuration
from ctxstream.streams.observability.instruments import MAX_PENDING, MAX_SERIES
from ctxstream.streams.observability.metrics import StreamMetrics
from ctxstream.streams.session.settings import Variant
from tests.support import garden
from tests.support.sessions import Driver
from tests.support.summaries import metric


async def measured(turns, **settings):
    """The metrics after these turns, and each turn's outputs."""
    metrics, outputs = StreamMetrics(), await garden.stepped(turns, config := Configuration(settings))
    metrics.configured(config)
    for each in outputs:
        metrics.stepped(each)
    return metrics.render(ready=True).decode(), outputs


async def test_the_totals_are_those_of_the_replies():
    turns = [{"message": message} for message in islice(garden.chat(rows=30), 100)]
    turns += [{"message": garden.question(0), "parent_id": "unknown"}, {"op": "forget"}]

    shown, outputs = await measured(turns, max_context_tokens=1000)

    replies = [json.loads(each.reply.value) for each in outputs]
    requests = [reply for reply in replies if reply["status"] == "ok"]
    assert metric(shown, "turns_total") == len(turns)
    assert metric(shown, "turns_total", status="error", code="history_gap") == 1
    assert metric(shown, "sessions_ended_total", reason="forgotten") == 1
    for name in ("context", "history"):
        assert metric(shown, f"{name}_tokens_sum") == sum(reply["tokens"][name] for reply in requests)
    half_full = sum(reply["tokens"]["context"] <= 500 for reply in requests)
    assert 0 < metric(shown, "budget_use_ratio_bucket", le="0.5") == half_full < len(requests)
    assert 0 < metric(shown, "summarized_contexts_total", source="local") == sum(bool(r["summary"]) for r in requests)
    assert 0 < metric(shown, "prefix_reused_tokens_total") < metric(shown, "context_tokens_sum")
    assert metric(shown, "compaction_actions_total", action="summarized") > 0


async def test_reported_usage_is_set_beside_the_estimate():
    usage = {"input_tokens": 40, "cache_read_input_tokens": 160}
    turns = [{"message": {"role": "user", "content": "Weeds? " * 50}}, {"usage": usage}, {"usage": {}}]

    shown, outputs = await measured([*turns, {"overflow": "too long"}])

    assert metric(shown, "estimated_input_tokens_total") == json.loads(outputs[0].reply.value)["tokens"]["context"]
    assert (metric(shown, "reported_input_tokens_total"), metric(shown, "reported_cached_tokens_total")) == (200, 160)
    assert metric(shown, "reported_over_estimated_ratio_sum") == 200 / metric(shown, "estimated_input_tokens_total")
    for kind in ("usage", "unusable_usage", "overflow"):
        assert metric(shown, "model_reports_total", kind=kind) == 1


async def test_a_sessions_model_that_has_shut_down_is_logged_once(caplog):
    turns = [{"message": garden.question(number), "settings": {"model": "retired"}} for number in range(2)]

    await measured(turns, models={"retired": {"shutdown_date": "2020-02-02"}})

    assert [record.detail for record in caplog.records] == ["the model retired was due to shut down on 2020-02-02"]


async def test_rare_errors_are_shown_at_zero_so_that_a_rate_sees_the_first():
    shown, _ = await measured([], profiles={"next": {}})

    assert metric(shown, "turns_total", code="aborted", profile="default") == 0
    assert metric(shown, "turns_total", code="internal_error", profile="next") == 0
    assert 'ctxstream_dead_letters_total{reason="internal_error",worker="process"} 0.0' in shown


async def test_each_processor_has_its_runs_skips_and_tokens():
    turns = [{"message": message} for message in islice(garden.chat(), 60)]

    shown, _ = await measured(turns, max_context_tokens=1000, system_prompt="Advise gardeners.")

    assert metric(shown, "processor_duration_seconds_count", processor="TokenBudget") == 30
    assert metric(shown, "processor_skips_total", processor="Recall") == 30
    assert metric(shown, "processor_tokens_added_total", processor="SystemRoleInjector") > 0
    assert metric(shown, "processor_tokens_removed_total", processor="TokenBudget") > 0
    assert metric(shown, "processor_errors_total") == 0


async def test_each_turn_counts_under_its_own_profile_and_pipeline():
    turns = [{}, {"settings": {"profile": "pro"}}, {"overrides": {"pipeline": "lobechat"}}, {"parent_id": "unknown"}]
    turns += [{"unknown": 1}, {"settings": {"profile": "tiny"}}]
    profiles = {"pro": {}, "tiny": {"max_context_tokens": 1}}

    shown, _ = await measured([turn | {"message": garden.question(0)} for turn in turns], profiles=profiles)

    def count(name, profile, pipeline="default", **labels):
        return metric(shown, name, profile=profile, pipeline=pipeline, **labels)

    assert [count("turns_total", *one) for one in (["default"], ["pro"], ["pro", "lobechat"], ["tiny"])] == [1, 3, 1, 1]
    assert (count("turns_total", "pro", status="error"), count("turns_total", "tiny", code="cannot_fit")) == (2, 1)
    assert (count("context_tokens_count", "pro"), count("context_tokens_count", "tiny")) == (1, 0)
    assert count("processor_skips_total", "pro", processor="Recall") == 1
    assert count("processor_skips_total", "pro", "lobechat", processor="Recall") is None


def test_a_fallback_is_counted_under_the_default_and_logged_once(caplog):
    driver, metrics = Driver(profiles={"gone": {}}), StreamMetrics()
    driver.send(settings={"profile": "gone"})
    driver.config = Configuration()

    for number in range(2):
        driver.send(garden.question(number))
        metrics.stepped(driver.outputs)

    shown = metrics.render(ready=True).decode()
    assert metric(shown, "fallbacks_total", setting="profile") == metric(shown, "turns_total", profile="default") == 2
    assert [(record.levelname, record.profile) for record in caplog.records] == [("WARNING", "gone")]
    assert "gone" not in shown


async def test_nothing_that_a_turn_chooses_becomes_a_label():
    settings = {"model": "chosen-model", "variables": {"chosen": "1"}}
    turns = [{"id": "chosen-id", "message": {"role": "user", "content": "chosen"}, "settings": settings}]
    turns += [{"message": garden.question(0), "settings": {name: "chosen"}} for name in ("profile", "pipeline")]

    shown, _ = await measured(turns)

    assert metric(shown, "dead_letters_total", reason="invalid_turn") == 2
    assert "chosen" not in shown


def test_latency_runs_from_the_turns_time_and_a_fast_clock_does_not_make_it_negative(monkeypatch):
    metrics = StreamMetrics()
    monkeypatch.setattr(time, "time", lambda: 1000.0)

    metrics.replied([(at, Variant("next", "default")) for at in (999_970, 1_005_000)])

    shown = metrics.render(ready=True)
    assert metric(shown, "turn_latency_seconds_sum", profile="next") == pytest.approx(0.03)
    assert [metric(shown, "turn_latency_seconds_bucket", le=edge) for edge in ("0.02", "0.035", "+Inf")] == [1, 2, 2]


def test_a_partition_that_has_moved_away_shows_no_lag():
    metrics = StreamMetrics()

    metrics.set_lag({("turns", 0): 5, ("turns", 1): 7})
    metrics.set_lag({("turns", 1): 2})

    assert metric(metrics.render(ready=True), "consumer_lag") == 2


def test_a_runaway_label_is_capped_and_still_counted():
    metrics = StreamMetrics()

    for number in range(MAX_SERIES + 100):
        metrics.dead_letters.add(f"code-{number}")

    shown = metrics.render(ready=True).decode()
    assert shown.count("ctxstream_dead_letters_total{") == MAX_SERIES + 1
    assert metric(shown, "dead_letters_total") == MAX_SERIES + 100


async def test_histograms_count_each_request_once_and_stay_small_whether_or_not_they_are_scraped():
    [outputs] = await garden.stepped([{"message": garden.question(0)}], Configuration())
    metrics, turns = StreamMetrics(), 20 * MAX_PENDING + 7
    metrics.stepped(outputs)
    metrics.render(ready=True)

    tracemalloc.start()
    for _ in range(turns - 1):
        metrics.stepped(outputs)
        metrics.replied([(0, outputs.variant)])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert held < 4 * turns  # A list of one histogram's values would take twice that.
    for shown in (metrics.render(ready=True), metrics.render(ready=True)):
        assert metric(shown, "context_tokens_sum") == turns * outputs.result.tokens.context
        assert metric(shown, "processor_duration_seconds_count", processor="TokenBudget") == turns
        assert metric(shown, "processor_skips_total", processor="Recall") == turns
