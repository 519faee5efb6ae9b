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
    ("name", "settings", "most_lost", "most_cost", "least_recall"),
    [
        ("swe_recast", ["max_context_tokens=8000"], 0.01, 0.48, None),
        ("tau_airline", ["max_context_tokens=3000"], 0.02, 0.999, None),
        ("locomo", ["max_context_tokens=4000", "recall=true"], None, 0.65, 0.68),
    ],
)
def test_quality(data, ctxstream, name, settings, most_lost, most_cost, least_recall):
    options = [word for setting in settings for word in ("--set", setting)]
    scores = json.loads(ctxstream("replay", data / f"corpus/{name}.jsonl", "--without-tools", "--json", *options))[
        "new"
    ]
    assert scores["errors"] == scores["invalid"] == scores["over_budget"] == 0
    assert scores["cost"] <= most_cost
    assert scores["identifiers_lost"] <= most_lost if most_lost else scores["evidence_recall"] >= least_recall
