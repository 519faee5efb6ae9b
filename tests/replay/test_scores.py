import json
from collections import Counter
from types import SimpleNamespace

import pytest

from ctxstream.processors import Memory
from ctxstream.processors.engine.result import TokenCounts
from ctxstream.processors.formats import plain_format
from ctxstream.processors.formats.base import REPLY_PRIMER
from ctxstream.processors.formats.reading import read_new
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.testing import play
from ctxstream.processors.tokens.calibration import Calibration
from ctxstream.replay.scores.request import SentRequest
from ctxstream.replay.scores.scorer import Scorer
from tests.replay.traffic import BUDGET, read_lines, say, support_chat, write_lines


def count_request(request):
    format = plain_format("openai")
    return REPLY_PRIMER + format.count_tools(request.get("tools", [])) + sum(map(format.count, request["messages"]))


def user(text):
    return {"role": "user", "content": text}


def calling(call_id="c", **arguments):
    function = {"name": "open", "arguments": json.dumps(arguments)}
    return {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}


def messages_in(turn):
    return [message for fields in turn.get("messages") or [turn["message"]] for message in read_new(fields, None)]


def add_turn(scorer, turn, counts):
    scorer.add_messages(messages_in(turn), counts)


def result(messages, history=500, budget=100):
    """What an engine might claim, rightly or not."""
    tokens = TokenCounts(min(history, budget), history, budget)
    request, memory = {"model": "gpt-5.4", "messages": messages}, Memory(calibration=(Calibration(0, budget, 1),))
    return SimpleNamespace(
        request_json=json.dumps(request).encode(), tokens=tokens, settings=SessionConfig(), memory=memory
    )


def test_a_request_is_recounted_and_checked_whatever_the_engine_says():
    scorer, counts = Scorer(), Counter()
    scorer.add_request(result([user("Hello")]), counts)
    assert (counts["invalid"], counts["over_budget"]) == (0, 0)
    scorer.add_request(result([user("word " * 100), calling()]), counts)
    assert (counts["invalid"], counts["over_budget"]) == (1, 1)


@pytest.mark.parametrize(("history", "used", "lost"), [(500, 2, 1), (50, 0, 0)])
def test_identifiers_count_if_the_history_held_them_and_exceeded_the_budget(history, used, lost):
    scorer, counts = Scorer(), Counter()
    add_turn(scorer, {"messages": [user("See /src/old_file.py and plain 12345"), user("And order_77")]}, counts)
    scorer.add_request(result([user("And order_77")], history), counts)
    add_turn(scorer, {"message": calling(text="plain 12345 brand_new\norder_77", path="old_file.py")}, counts)
    assert (counts["identifiers_used"], counts["identifiers_lost"]) == (used, lost)


@pytest.mark.parametrize(
    ("sent", "history", "budget", "judged", "lost"),
    [
        ("Earlier you were asked: Fix the parser.\nKeep its tests green. Go on.", 500, 100, 1, 0),
        ("Fix the parser.", 500, 100, 1, 1),
        ("Go on.", 100, 100, 0, 0),  # The history fits.
        ("Go on.", 500, 30, 0, 0),  # The task takes more than a third.
    ],
)
def test_the_task_is_lost_unless_the_first_user_message_is_there_whole(sent, history, budget, judged, lost):
    scorer, counts = Scorer(), Counter()
    opening = [{"role": "system", "content": "Be brief."}, user("Fix the parser.\nKeep its tests green.\n")]
    add_turn(scorer, {"messages": [*opening, user("Go on.")]}, counts)
    scorer.add_request(result([user(sent)], history, budget), counts)
    assert (counts["task_used"], counts["task_lost"]) == (judged, lost)


def answered(call_id, output="Done.", **arguments):
    return [calling(call_id, **arguments), {"role": "tool", "tool_call_id": call_id, "content": output}]


def losses(history, *requests, then=None):
    """The judged and lost counts of each score, over requests that each say `Go on.` and the given texts."""
    scorer, counts = Scorer(), Counter()
    add_turn(scorer, {"messages": history}, counts)
    for texts in requests:
        scorer.add_request(result([user("Go on."), *map(user, texts)], 90_000, 9000), counts)
    if then:
        add_turn(scorer, {"message": then}, counts)
    return {name[:-5]: (counts[name], counts[f"{name[:-5]}_lost"]) for name in counts if name.endswith("_used")}


def test_the_task_and_the_request_are_what_a_person_typed_and_no_notice():
    notice = "<shell_state>cwd is /srv</shell_state>"
    history = [user(notice), user(f"{notice}\nFix the parser."), *answered("a"), user("Now the docs."), user(notice)]
    found = losses(history, ["Fix the parser."], ["Fix the parser.", "Now the docs."], [notice], ["Now the docs."])
    assert (found["task"], found["request"]) == ((4, 2), (4, 2))


def test_instructions_are_the_opening_and_the_newest_text_of_each_rule_file():
    history = [{"role": "system", "content": "Today is {{date}}. Be brief."}, user("Tidy up.")]
    history += [*answered("a", "Use tabs.", at="/r/AGENTS.md"), *answered("b", "Use spaces.", at="/r/AGENTS.md")]
    assert losses(history, ["Today is Monday. Be brief.", "Use spaces."])["instructions"] == (2, 0)
    assert losses(history, ["Today is Monday. Be brief.", "Use tabs."])["instructions"] == (2, 1)


def test_the_plan_is_the_newest_ones_open_items_until_the_next_request():
    def plan(call_id, *states):
        names = ("Read the code", "Write a test", "Mend it")
        return answered(call_id, jobs=[{"n": "1", "what": n, "state": s} for n, s in zip(names, states, strict=True)])

    history = [user("Fix it."), *plan("a", *["pending"] * 3), *plan("b", "completed", "in_progress", "pending")]
    assert losses(history, ["Write a test", "Mend it"], ["Read the code", "Mend it"])["plan"] == (2, 1)
    assert "plan" not in losses([*history, user("Never mind.")], [])


OLD = "def total(rows):\n    return sum(rows)"
PATCH = (
    "*** Begin Patch\n*** Update File: a.py\n@@\n def total(rows):\n-    return sum(rows)\n+    return 0\n*** End Patch"
)


@pytest.mark.parametrize("edit", [{"where": "/r/a.py", "was": OLD, "becomes": OLD + " + 1"}, {"script": PATCH}])
@pytest.mark.parametrize(
    ("shown", "lost"),
    [("  7\tdef total(rows):\n  8\t    return sum(rows)", 0), ("def total(rows):\n[…]\n    return sum(rows)", 1)],
)
def test_an_edit_is_lost_unless_its_old_text_is_there_in_one_piece(edit, shown, lost):
    history = [user("Fix it."), *answered("a", "1→def total(rows):\n2→    return sum(rows)", see="/r/a.py")]
    assert losses(history, [shown], then=calling(**edit))["edits"] == (1, lost)
    assert "edits" not in losses([user("Fix it.")], [shown], then=calling(**edit))


def test_the_new_name_in_a_renaming_need_not_be_shown():
    history = [user("Use read_settings_from_disk everywhere.")]
    renaming = calling(path="/r/a.py", old="read_settings", new="read_settings_from_disk")
    assert "edits" not in losses(history, [], then=renaming)


@pytest.mark.parametrize("fault", [answered("0"), answered("9")[:1], answered("9")[1:], [user(" ")]])
def test_a_fault_in_a_long_run_of_growing_requests_counts_for_as_long_as_it_is_there(fault):
    scorer, counts, messages = Scorer(), Counter(), [user("Go.")]
    for added in (*(answered(str(n)) for n in range(5)), fault, *(answered(str(n)) for n in range(5, 8))):
        messages += added
        scorer.add_request(result(messages), counts)
    assert counts["invalid"] == 4


@pytest.mark.parametrize("target", ["openai", "openai_responses", "anthropic", "gemini", "bedrock"])
def test_a_request_that_is_read_by_its_changes_equals_one_that_is_read_whole(target):
    chat, sent, extensions = support_chat("ada"), SentRequest(), set()
    for built in play(chat["messages"], {"target": target, "tools": chat["tools"], "max_context_tokens": 1500}):
        (whole := SentRequest()).update(built)
        sent.update(built)
        assert sent.fields == json.loads(built.request_json)
        assert (sent.sections, sent.tokens) == (whole.sections, whole.tokens)
        assert sent.shared < 5 or len(sent.added_json) < len(built.request_json)
        extensions.add(sent.extends_previous)
    assert extensions == {True, False}


def test_cache_marks_are_counted_in_the_whole_of_a_growing_request():
    scorer, counts, messages = Scorer(), Counter(), []
    for number in range(12):
        mark = {"cache_control": {"type": "ephemeral"}} if number % 2 else {}
        messages += [{"role": "assistant", "content": "Yes."}] * bool(number)
        messages += [user([{"type": "text", "text": "Go on.", **mark}])]
        claimed = result([])
        claimed.settings = SessionConfig(target="anthropic")
        claimed.request_json = json.dumps({"max_tokens": 9, "messages": messages}).encode()
        scorer.add_request(claimed, counts)
    assert counts["invalid"] == 3  # The fifth mark comes with the tenth request.


def test_masked_text_and_text_that_the_caller_took_back_are_not_lost(ctxstream, tmp_path):
    turns = [say("s", "rules", "Old rules.", "system"), say("s", "0", "Find order X-4711 for me.")]
    turns += [{"session_id": "s", "id": "gone", "op": "delete", "message_id": "rules"}]
    turns += [say("s", "1", "Well. " * 900, "assistant"), say("s", "2", "Is X-4711 late?")]
    options = ["--set", "max_context_tokens=600", "--set", 'redact_patterns=["X-[0-9]+"]', "--output", "out.jsonl"]
    new = ctxstream("replay", write_lines(tmp_path / "in.jsonl", turns), *options, "--json").json["new"]
    assert "X-4711" not in (tmp_path / "out.jsonl").read_text() and new["errors"] == 0
    assert (new["task_lost"], new["request_lost"], new["instructions_lost"]) == (0, 0, None)


def test_a_replaced_history_has_a_task_of_its_own():
    scorer, counts = Scorer(), Counter()
    add_turn(scorer, {"message": user("Book a flight.")}, counts)
    scorer.start_over(messages_in({"message": user("Cancel my hotel.")}))
    scorer.add_request(result([user("Cancel my hotel.")]), counts)
    assert (counts["task_used"], counts["task_lost"]) == (1, 0)


@pytest.mark.parametrize(
    "shown",
    [
        lambda text: {"role": "tool", "tool_call_id": "c", "content": text},
        lambda text: user([{"type": "tool_result", "tool_use_id": "c", "content": text}]),
    ],
)
def test_lines_count_if_a_multi_line_argument_quotes_them_from_a_tool_result(shown):
    kept, gone, said = 'total = sum(row["price"])', "return round(total * rate)", "a line that only the user wrote"
    scorer, counts = Scorer(), Counter()
    add_turn(scorer, {"messages": [user(said), shown(f"7: {kept}\r\n8:   {gone}\r\n9: too short")]}, counts)
    scorer.add_request(result([user(kept)]), counts)
    old = f"  {kept}\n\t{gone}\n{gone}\ntoo short\n{said}\na line that is altogether new"
    add_turn(scorer, {"message": calling(edit={"old": old})}, counts)
    assert (counts["lines_used"], counts["lines_lost"], counts["values_used"]) == (2, 1, 0)


def test_values_count_if_they_are_short_one_liners_that_the_history_held():
    scorer, counts = Scorer(), Counter()
    add_turn(scorer, {"message": user(f"Ana Silva flies to OSL on 2031-05-04, no bags. {'x' * 81}")}, counts)
    scorer.add_request(result([user("To OSL")]), counts)
    legs = [{"to": "OSL", "date": "2031-05-04"}, {"to": "BGO", "date": "2031-05-04"}]
    add_turn(scorer, {"message": calling(legs=legs, name="Ana Silva", bags="no", note="x" * 81)}, counts)
    assert (counts["values_used"], counts["values_lost"]) == (3, 2)


def test_what_is_lost_is_shown_and_can_fail_a_run(ctxstream, tmp_path):
    line = "timeout = settings.read('timeout')"
    messages = [user("Raise the timeout in Lisbon."), calling(), {"role": "tool", "tool_call_id": "c", "content": line}]
    messages += [
        {"role": "assistant", "content": "Well. " * 900},
        user("Go on."),
        calling(old=f"{line}\n", at="Lisbon"),
    ]
    file = write_lines(tmp_path / "chat.jsonl", [{"id": "a", "messages": messages}])
    limit = ["--set", "history_count=1", "--set", "summary_max_tokens=1", "--set", "max_context_tokens=600"]
    ran = ctxstream("replay", file, *limit, "--fail-if", "lines_lost > 12%", "--fail-if", "values_lost > 1")
    assert ran.status == 1 and "Failed: lines_lost > 12%" in ran.err and "values_lost" not in ran.err
    assert all(label in ran.out for label in ("Task lost", "Request lost", "Lines lost", "Values lost"))
    roomy = ctxstream("replay", file, "--json").json["new"]
    assert (roomy["task_lost"], roomy["lines_lost"], roomy["values_lost"]) == (None, None, None)


def test_reuse_and_cost_follow_their_definitions(ctxstream, chats, tmp_path):
    def price(file):
        previous, sent, reused, cached = {}, 0, 0, 0
        for reply in (reply for reply in read_lines(tmp_path / file) if reply["status"] == "ok"):
            request, before = reply["request"], previous.get(reply["session_id"])
            previous[reply["session_id"]] = messages = request["messages"]
            sent += count_request(request)
            if before:
                shared = max(n for n in range(len(before) + 1) if messages[:n] == before[:n])
                prefix = count_request(request | {"messages": messages[:shared]}) - count_request({"messages": []})
                reused, cached = reused + prefix, cached + prefix * (prefix >= 1024)
        return reused / sent, 0.1 * cached + (sent - cached)

    whole = ctxstream("replay", chats, "--output", "whole.jsonl", "--json").json["new"]
    small = ctxstream("replay", chats, *BUDGET, "--output", "small.jsonl", "--json").json["new"]
    assert (whole["cost"], whole["compression"]) == (pytest.approx(1), 0)
    assert small["prefix_reuse"] == pytest.approx(price("small.jsonl")[0])
    assert small["cost"] == pytest.approx(price("small.jsonl")[1] / price("whole.jsonl")[1], rel=0.01)


def test_moving_cache_breakpoints_do_not_count_as_a_broken_prefix(ctxstream, chats):
    scores = ctxstream("replay", chats, "--set", "target=anthropic", "--json").json["new"]
    assert scores["cost"] == pytest.approx(1, abs=0.05)
    assert (scores["invalid"], scores["over_budget"]) == (0, 0)


def test_every_fourth_answerable_question_is_asked_after_the_chat(ctxstream, tmp_path):
    messages = [
        {"role": role, "content": f"Day {day}. " + "The weather was mild and nothing much happened. " * 8}
        for day in range(30)
        for role in ("user", "assistant")
    ]
    messages[10]["content"] += "That evening my ferret Quill escaped into the greenhouse."
    early = {"question": "Where did the ferret Quill escape to?", "answer": "greenhouse", "evidence": [10]}
    late = {"question": "And lately?", "answer": 29, "evidence": [58, 59]}
    unanswerable = [early | {"answer": None}, early | {"evidence": []}]
    qa = [*unanswerable, early, late, late, late, late]
    file = write_lines(tmp_path / "chat.jsonl", [{"id": "diary", "messages": messages, "qa": qa}])
    sides = ["--set", "max_context_tokens=2000", "--set", "recall=true", "--against-set", "recall=false"]
    summary = ctxstream("replay", file, *sides, "--json", "--output", "out.jsonl").json
    assert (summary["questions"], summary["turns"], len(read_lines(tmp_path / "out.jsonl"))) == (2, 60, 60)
    assert (summary["against"]["evidence_recall"], summary["new"]["evidence_recall"]) == (0.5, 1)
    assert summary["new"]["recalled"] > summary["against"]["recalled"] == 0


def test_tool_definitions_can_be_left_out(ctxstream, chats):
    assert '"tools"' in ctxstream("replay", chats, "--output", "-").out
    assert '"tools"' not in ctxstream("replay", chats, "--without-tools", "--output", "-").out
