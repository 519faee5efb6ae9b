import json

import pytest

from ctxstream.processors.testing import play, violations
from tests.support.counting import tokens_of_request
from tests.support.sdk_types import assert_sdk_accepts

BUDGETS = {
    "crosswoz": 300,
    "kdconv": 300,
    "locomo": 2000,
    "swe_native": 8000,
    "swe_recast": 8000,
    "swe_text": 8000,
    "tau_airline": 6000,
}


@pytest.mark.parametrize("target", ["openai", "anthropic"])
@pytest.mark.parametrize(("name", "budget"), BUDGETS.items())
def test_every_request_is_acceptable_and_within_budget(lines, name, budget, target):
    for conversation in lines(f"corpus/{name}.jsonl"):
        settings = {"target": target, "max_context_tokens": budget, "tools": conversation.get("tools"), "recall": True}
        for built in play(conversation["messages"], settings):
            request = built.request
            assert violations(request, target) == [], conversation["id"]
            assert_sdk_accepts(request, target)
            assert tokens_of_request(request) <= built.tokens.context <= budget


@pytest.mark.parametrize(
    ("name", "settings", "at_most", "at_least"),
    [
        (
            "swe_recast",
            ["max_context_tokens=8000"],
            {"lines_lost": 0.12, "values_lost": 0.06, "identifiers_lost": 0.01, "cost": 0.60},
            {},
        ),
        (
            "tau_airline",
            ["max_context_tokens=3000"],
            {"values_lost": 0.015, "identifiers_lost": 0.01, "cost": 0.97},
            {},
        ),
        ("locomo", ["max_context_tokens=4000", "recall=true"], {"cost": 0.55}, {"evidence_recall": 0.74}),
    ],
)
def test_quality(data, ctxstream, name, settings, at_most, at_least):
    options = [word for setting in settings for word in ("--set", setting)]
    report = json.loads(ctxstream("replay", data / f"corpus/{name}.jsonl", "--without-tools", "--json", *options))
    scores = report["new"]
    assert scores["errors"] == scores["invalid"] == scores["over_budget"] == scores["task_lost"] == 0
    assert {score: scores[score] for score, most in at_most.items() if scores[score] > most} == {}
    assert {score: scores[score] for score, least in at_least.items() if scores[score] < least} == {}
