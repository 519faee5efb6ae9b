"""The probe's scores, against a scripted model whose right answers are worked out by hand."""

import re

import pytest

from tests.replay.traffic import BUDGET, errand, quiz
from tests.support.llm_server import Calls, Raw, Text

BOOK, PAY = ("book", '{"seat": "4A", "bags": 1}'), ("pay", "{}")
TWO_SIDES = [*BUDGET, "--against-set", "system_prompt=You are the old side."]


def side_of(call):
    if "You are the old side." in str(call.body):
        return "against"
    return "whole" if len(call.body["messages"]) == 25 else "new"


def riddle(call):
    return int(re.search(r"Riddle (\d+)", call.prompt)[1])


@pytest.mark.parametrize(
    ("right", "said", "f1"),
    [
        ("The Eiffel Tower", "eiffel tower.", 1),
        ("7 May 2023", "It was in May 2023", 2 * (2 / 5) * (2 / 3) / (2 / 5 + 2 / 3)),
        ("no no", "no", 2 / 3),
        (2022, "2022", 1),
        ("北京大学", "在北京。", 2 * (2 / 3) * (2 / 4) / (2 / 3 + 2 / 4)),
        ("A", "a", 1),
        ("Paris", "<think>Paris or Rome?</think>Rome", 0),
        ("Paris", None, 0),
    ],
)
def test_answer_f1_compares_words(probe, model, right, said, f1):
    model.default = Text(said)
    new = probe([quiz(right)], 1, *BUDGET, "--json").json["new"]
    assert (new["answer_f1"], new["next_call_agreement"]) == (pytest.approx(f1), None)


@pytest.mark.parametrize(
    ("recorded", "answer", "same_call", "same_tool"),
    [
        ([BOOK], Calls([("book", '{"bags":1.0,"seat":"4A"}')]), 1, 1),
        ([BOOK], Calls([("book", '{"seat": "4B", "bags": 1}')]), 0, 1),
        ([BOOK], Calls([("book", '{"seat": "4A", "bags": true}')]), 0, 1),
        ([BOOK], Calls([("book", '{"seat": "4A", "ba')]), 0, 1),
        ([BOOK], Calls([("cancel", BOOK[1])]), 0, 0),
        ([BOOK], Text("book"), 0, 0),
        ([PAY], Calls([("pay", "")]), 1, 1),
        ([BOOK, PAY], Calls([PAY, BOOK]), 1, 1),
        ([BOOK, PAY], Calls([BOOK]), 1 / 2, 1 / 2),
        ([BOOK], Calls([BOOK, BOOK, PAY, PAY]), 1 / 4, 1 / 4),
    ],
)
def test_agreement_needs_the_same_tool_and_the_same_arguments(probe, model, recorded, answer, same_call, same_tool):
    model.default = answer
    new = probe([errand(*recorded)], 1, *BUDGET, "--json").json["new"]
    assert (new["next_call_agreement"], new["next_tool_agreement"], new["answer_f1"]) == (same_call, same_tool, None)


@pytest.mark.parametrize("api", ["openai", "openai_responses"])
def test_a_call_of_a_custom_tool_is_scored_like_any_other(probe, model, api):
    patch = {"name": "apply_patch", "input": "*** Begin Patch"}
    message = {"role": "assistant", "tool_calls": [{"id": "c", "type": "custom", "custom": patch}]}
    chat = errand(BOOK)
    chat["messages"][-1] = message
    item = {"type": "custom_tool_call", "call_id": "c", **patch}
    model.default = Raw({"choices": [{"message": message}]} if api == "openai" else {"output": [item]})
    ran = probe([chat], 1, *BUDGET, "--set", f"target={api}", "--json", "--html", "report.html", api=api)
    assert (ran.status, ran.json["new"]["next_call_agreement"]) == (0, 1)


def test_each_side_and_the_whole_history_are_compared_in_pairs(probe, model):
    right_below = {"against": 6, "new": 18, "whole": 20}
    model.default = lambda call: Text("red" if riddle(call) < right_below[side_of(call)] else "blue")
    summary = probe([quiz(*["red"] * 20)], 20, *TWO_SIDES, "--json").json
    sides = summary["against"], summary["new"], summary["probe"]["whole"]
    assert [side["answer_f1"] for side in sides] == [0.3, 0.9, 1]
    found = [(each["side"], each["baseline"], each["verdict"]) for each in summary["probe"]["comparisons"]]
    assert found == [("new", "against", "better"), ("new", "whole", None), ("against", "whole", "worse")]
    wins, losses = 13 / 22, 1 / 22  # Twelve wins in twenty, with one win and one loss added.
    margin = 1.96 * ((wins + losses - (wins - losses) ** 2) / 22) ** 0.5
    first = summary["probe"]["comparisons"][0]
    expected = [20, 0.6, wins - losses - margin, wins - losses + margin]
    assert [first[name] for name in ("requests", "change", "low", "high")] == pytest.approx(expected, abs=1e-4)


def test_the_table_says_when_the_sample_is_too_small_to_tell(probe, model):
    model.default = lambda call: Text("blue" if side_of(call) == "against" else "red")
    few, more = (probe([quiz(*["red"] * 8)], count, *TWO_SIDES).out for count in (3, 8))
    assert re.search(r"Answer F1 +new +100.0% +old +0.0% +3 +\+100.0 pt +-10.1 to \+100.0 +too few to tell", few)
    assert re.search(r"Answer F1 +new +100.0% +old +0.0% +8 +\+100.0 pt .* better", more)


def test_the_ceiling_is_compared_only_where_the_whole_history_fits(probe, model):
    long = quiz("blue", name="long")
    long["messages"] *= 3
    model.default = Text("red")
    summary = probe([quiz("red"), long], 2, *BUDGET, "--json", context_window=3000, max_output_tokens=50).json
    [each] = summary["probe"]["comparisons"]
    assert (summary["new"]["answer_f1"], each["requests"], each["score"], each["baseline_score"]) == (0.5, 1, 1, 1)
    assert len(model.calls) == 3


@pytest.mark.parametrize(
    ("condition", "status"),
    [
        ("answer_f1 < against.answer_f1", 1),
        ("answer_f1 < 50%", 0),
        ("answer_f1 < whole.answer_f1 * 0.9", 1),
        ("answer_f1_change < -0.4", 1),
        ("answer_f1_change_low < -50%", 1),
        ("answer_f1_change_high < 0", 0),
        ("next_call_agreement < 0.5", 2),
    ],
)
def test_the_scores_gate_a_change(probe, model, condition, status):
    model.default = lambda call: Text("blue" if side_of(call) == "new" and riddle(call) else "red")
    assert probe([quiz("red", "red")], 2, *TWO_SIDES, "--fail-if", condition).status == status


def test_a_gate_on_a_score_needs_the_probe(ctxstream, chats):
    ran = ctxstream("replay", chats, "--fail-if", "answer_f1 < 0.5")
    assert ran.status == 2 and "answer_f1 needs --probe" in ran.err
