"""What the probe spends, and what it does when the model fails."""

import json
import re

import pytest

from tests.replay.traffic import BUDGET, quiz
from tests.support.llm_server import OVERFLOW, Failure, Raw, Text

RIDDLES = [quiz("red", "red", "red")]
ONE_BY_ONE = {"context_window": 1, "concurrency": 1}


def test_nothing_is_sent_without_the_flag(ctxstream, chats, model, tmp_path):
    arguments = ["--set", f"probe={json.dumps(model.settings())}", "--data-dir", "data", "--json"]
    assert "probe" not in ctxstream("replay", chats, *BUDGET, *arguments).json
    assert not model.calls and not (tmp_path / "data").exists()


def test_a_missing_section_or_key_is_named(ctxstream, chats, probe):
    assert "needs a [probe] section" in ctxstream("replay", chats, "--probe", 5).err
    assert "probe.api_key_env: the environment variable NO_KEY" in probe(RIDDLES, 1, api_key_env="NO_KEY").err


def test_equal_requests_are_paid_for_once_and_a_second_run_is_free(probe, model):
    model.default = Text("red", usage=(1000, 10))
    prices = ["--set", 'models={"scripted": {"input_price": 100, "output_price": 1000}}']
    arguments = [*BUDGET, *prices, "--against-set", "locale=de-DE", "--json"]
    first, second = (probe(RIDDLES, 3, *arguments, **ONE_BY_ONE) for _ in range(2))
    spent = [
        [ran.json["probe"][name] for name in ("calls", "cached", "input_tokens", "dollars")] for ran in (first, second)
    ]
    assert spent == [[3, 0, 3000, 0.33], [0, 3, 0, 0]] and len(model.calls) == 3
    assert first.json["probe"]["comparisons"] == second.json["probe"]["comparisons"]
    assert re.search(r"3 calls to scripted .* up to 6,144 out, at most \$6\.\d\d", first.err)
    probe(RIDDLES, 3, *arguments, **ONE_BY_ONE, model="another")
    assert len(model.calls) == 6


@pytest.mark.parametrize(("above", "dollars", "at_most"), [(1, 0.69, "18"), (2000, 0.33, "6")])
def test_each_long_call_is_priced_with_its_surcharge(probe, model, above, dollars, at_most):
    model.default = Text("red", usage=(1000, 10))
    tier = {"above_tokens": above, "input_factor": 2, "output_factor": 3}
    models = json.dumps({"scripted": {"input_price": 100, "output_price": 1000, "price_tiers": [tier]}})
    ran = probe(RIDDLES, 3, *BUDGET, "--set", f"models={models}", "--json", **ONE_BY_ONE)
    assert ran.json["probe"]["dollars"] == dollars and f"at most ${at_most}." in ran.err


def test_a_run_that_could_pass_the_cap_sends_nothing(probe, model):
    ran = probe(RIDDLES, 3, *BUDGET, **ONE_BY_ONE, max_total_tokens=6500)
    assert (ran.status, model.calls) == (2, []) and "3 calls" in ran.err and "so it sent nothing" in ran.err


def test_a_model_that_counts_more_is_stopped_at_the_cap_and_the_run_resumes(probe, model):
    model.default = Text("red", usage=(4500, 10))
    stopped, resumed = (probe(RIDDLES, 3, *BUDGET, **ONE_BY_ONE, max_total_tokens=10_000) for _ in range(2))
    assert stopped.status == 2 and "could exceed probe.max_total_tokens" in stopped.err
    assert (resumed.status, len(model.calls)) == (0, 3) and "Already cached: 2" in resumed.err


def test_a_busy_endpoint_is_tried_again(probe, model):
    model.script(*(Failure(status, headers={"retry-after-ms": "1"}) for status in (429, 503)), Text("red"))
    assert probe(RIDDLES, 1, *BUDGET, "--json", **ONE_BY_ONE).json["new"]["answer_f1"] == 1


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (Failure(401, message="Wrong key sk-made-up-key"), "refused the key"),
        (Failure(503), "is not available"),
        (Failure(404, message="No such model."), "No such model."),
        (Raw({"choices": [{"message": {"tool_calls": [{}]}}]}), "a tool call is not in the openai format"),
    ],
)
def test_a_failing_endpoint_gives_no_score(probe, model, monkeypatch, failure, cause):
    monkeypatch.setenv("PROBE_KEY", "sk-made-up-key")
    model.default = failure
    ran = probe(RIDDLES, 3, *BUDGET, max_attempts=1, api_key_env="PROBE_KEY")
    assert (ran.status, ran.out) == (2, "") and cause in ran.err and "sk-made" not in ran.err
    assert model.calls[0].headers["authorization"] == "Bearer sk-made-up-key"


def test_a_request_that_one_side_loses_counts_for_neither(probe, model):
    def answer(call):
        if len(call.body["messages"]) == 25:
            return OVERFLOW
        is_lost = "Riddle 0" in call.prompt
        return (
            Failure(400, message="Odd.")
            if is_lost and "Be old." in str(call.body)
            else Text("blue" if is_lost else "red")
        )

    model.default = answer
    summary = probe(RIDDLES, 3, *BUDGET, "--against-set", "system_prompt=Be old.", "--json").json
    assert (summary["probe"]["requests"], summary["probe"]["whole"]["requests"], summary["new"]["answer_f1"]) == (
        2,
        0,
        1,
    )
    assert "rejected 1 request, and the probe scores 2 turns of 3" in summary["notes"][0]


def test_answers_that_were_cut_off_are_counted(probe, model):
    model.default = Text("The colour is", "length")
    assert (
        "stopped at probe.max_output_tokens, and were scored as they stood: 3"
        in probe(RIDDLES, 3, *BUDGET, **ONE_BY_ONE).err
    )
