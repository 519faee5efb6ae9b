import re

import pytest

from ctxstream.replay.report.page import findings
from tests.replay.traffic import BUDGET, read_lines, say, support_chat, write_lines

PRICES = """
model = "m"
[models.m]
input_price = 4
cache_read_price = 1
cache_write_price = 5
context_window = 6000
"""


@pytest.fixture
def priced(ctxstream, tmp_path):
    """Replays turns at round prices, and gives the summary and each request's tokens."""
    (tmp_path / "prices.toml").write_text(PRICES)

    def replay(entries, *options):
        file = write_lines(tmp_path / "in.jsonl", entries)
        ran = ctxstream("replay", file, "--config", "prices.toml", "--json", "--output", "out.jsonl", *options)
        return ran.json, [reply["tokens"] for reply in read_lines(tmp_path / "out.jsonl") if reply["status"] == "ok"]

    return replay


def chat(*words, **last):
    """A question of each of these lengths, each but the last with a short answer."""
    turns = []
    for number, count in enumerate(words):
        turns += [
            say("s", f"q{number}", f"Note {number}:" + " kiln" * count),
            say("s", f"a{number}", "Yes.", "assistant"),
        ]
    return [*turns[:-2], turns[-2] | last]


def test_a_short_prefix_is_never_cached_and_a_long_one_is_written_and_then_read(priced):
    summary, tokens = priced(chat(100, 1500, 100))
    short, long, longer = (one["context"] for one in tokens)
    new = summary["new"]
    assert new["input_dollars"] == pytest.approx(
        (4 * short + 5 * long + 1 * long + 5 * (longer - long)) / 1e6, rel=0.01
    )
    assert new["uncached_input_dollars"] == pytest.approx(4 * (short + long + longer) / 1e6)
    assert (new["whole_history_dollars"], new["dollars_saved"]) == (new["input_dollars"], 0)
    assert new["prices"] == [{"model": "m", "input": 4, "cache_read": 1, "cache_write": 5}]
    assert [finding.headline for finding in findings(summary)] == ["Nothing", "No history"]


def test_a_compaction_starts_the_cache_anew_while_the_whole_history_keeps_it(priced):
    summary, (first, second) = priced(chat(3000, 3000))
    new = summary["new"]
    assert second["context"] < 6000 < second["history"]
    assert new["input_dollars"] == pytest.approx(5 * (first["context"] + second["context"]) / 1e6)
    assert new["whole_history_dollars"] == pytest.approx((5 * second["history"] + 1 * first["history"]) / 1e6)
    assert new["uncached_whole_history_dollars"] == pytest.approx(4 * (first["history"] + second["history"]) / 1e6)
    assert (new["shortened"], new["whole_too_long"]) == (1, 1)
    assert "Without ctxstream, 1 request would be too long for the model." in findings(summary)[0].lines


def test_another_model_has_no_use_of_the_cache(priced):
    summary, (first, second) = priced(
        chat(1500, 10, overrides={"model": "gpt-5.4"}), "--set", 'models."gpt-5.4".input_price=3'
    )
    assert summary["new"]["input_dollars"] == pytest.approx((5 * first["context"] + 3 * second["context"]) / 1e6)


def test_claude_caches_nothing_without_marks(priced):
    summary, _ = priced(chat(1500, 10), "--set", "target=anthropic", "--set", "cache_breakpoints=false")
    assert summary["new"]["input_dollars"] == summary["new"]["uncached_input_dollars"]


def test_a_proxied_call_to_claude_is_priced_with_the_callers_own_marks(priced):
    proxied = "--set", "target=anthropic", "--set", "cache_breakpoints=false", "--set", "repair=false"
    summary, _ = priced(chat(1500, 10), *proxied)
    assert summary["new"]["input_dollars"] < summary["new"]["uncached_input_dollars"]


def test_one_model_without_a_price_means_no_dollars(ctxstream, tmp_path):
    file = write_lines(tmp_path / "in.jsonl", chat(5, 5, overrides={"model": "my-qwen"}))
    table = ctxstream("replay", file).out
    assert "No price is known for my-qwen" in table and "$" not in table
    gated = ctxstream("replay", file, "--fail-if", "input_dollars > 1")
    assert gated.status == 2 and "this traffic gives no input_dollars" in gated.err


def test_the_table_gives_dollars_and_says_what_is_modelled(ctxstream, chats):
    new = ctxstream("replay", chats, *BUDGET, "--json").json["new"]
    ran = ctxstream("replay", chats, *BUDGET, "--fail-if", "input_dollars > 0.001")
    rows = [line.split() for line in ran.out.splitlines() if line.startswith(("Input cost  ", "  without"))]
    shown = [float(row[-1].removeprefix("$")) for row in rows[:2]]
    assert shown == pytest.approx([new["input_dollars"], new["whole_history_dollars"]], rel=0.01)
    assert "Dollars are modelled" in ran.out and ran.status == 1


def test_the_opening_says_so_when_a_configuration_costs_more(priced):
    summary, _ = priced([support_chat("ada")], "--against-set", "models.m.cache_write_price=4")
    saved = findings(summary)[0]
    assert (saved.headline[:10], saved.headline[-14:], saved.verdict) == ("Nothing: $", "more for input", "worse")


def test_the_opening_counts_refused_turns_and_missing_evidence_as_lost(priced):
    assert (
        findings(priced([say("s", "1", "Hi.", "nobody"), *chat(5)])[0])[1].headline == "1 turn that got an error reply"
    )
    asked = support_chat("ada") | {"qa": [{"question": "What was scanned?", "answer": "It", "evidence": [3]}]}
    lost = findings(priced([asked], *BUDGET, "--set", "recall=false")[0])[1]
    assert "1 of 1 questions lacked some of their evidence." in lost.lines


def test_a_surcharge_applies_to_each_request_that_is_long_enough(priced):
    tier = "models.m.price_tiers=[{above_tokens = 5500, input_factor = 2}]"
    summary, (first, second) = priced(chat(3000, 3000), "--set", tier)
    new = summary["new"]
    assert second["context"] <= second["budget"] < 5500 < second["history"]
    assert new["uncached_input_dollars"] == pytest.approx(4 * (first["context"] + second["context"]) / 1e6)
    assert new["uncached_whole_history_dollars"] == pytest.approx((4 * first["history"] + 8 * second["history"]) / 1e6)


def timed(*pauses):
    """A long question, and then a short one after each pause."""
    messages, times = [{"role": "user", "content": "kiln " * 1500}], [1_800_000_000]
    for pause in pauses:
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
        times += [times[-1], times[-1] + pause]
    return {"id": "s", "messages": messages, "times": times}


def dated(conversation):
    pairs = zip(conversation["messages"], conversation["times"], strict=True)
    return {"id": "s", "messages": [message | {"created_at": 1000 * time} for message, time in pairs]}


@pytest.mark.parametrize("written", [dict, dated])
def test_the_cache_expires_after_five_minutes_and_the_session_outlives_any_pause(priced, written):
    summary, tokens = priced([written(timed(300, 301, 10**8))])
    first, warm, cold, colder = (one["context"] for one in tokens)
    expected = 5 * first + (1 * first + 5 * (warm - first)) + 5 * cold + 5 * colder
    assert summary["new"]["input_dollars"] == pytest.approx(expected / 1e6)


def usage(tokens, cached):
    return {"prompt_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}}


@pytest.mark.parametrize(
    ("reported", "price"),
    [
        (usage(2000, 1792), 1 * 1792 + 5 * 208),
        (usage(2000, 0), 5 * 2000),
        ({"input_tokens": 8, "cache_read_input_tokens": 1900, "cache_creation_input_tokens": 92}, 1 * 1900 + 5 * 100),
        ({"input_tokens": 2000, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}, 4 * 2000),
    ],
)
def test_reported_usage_replaces_the_estimate_on_both_sides(priced, reported, price):
    summary, (first, _) = priced([*chat(1500, 10), say("s", "end", "Yes.", "assistant", usage=reported)])
    new = summary["new"]
    assert new["input_dollars"] == pytest.approx((5 * first["context"] + price) / 1e6)
    assert new["dollars_saved"] == 0


def test_usage_that_says_nothing_of_the_cache_is_no_miss(priced):
    turns = [*chat(1500, 10), say("s", "end", "Yes.", "assistant", usage={"prompt_tokens": 2000})]
    summary, (first, _) = priced(turns)
    assert summary["new"]["input_dollars"] == pytest.approx((5 * first["context"] + 2000) / 1e6, rel=0.02)


def test_a_request_that_overflowed_costs_nothing(priced):
    summary, (_, second) = priced([*chat(900), {"session_id": "s", "id": "again", "overflow": "prompt is too long"}])
    assert summary["new"]["input_dollars"] == pytest.approx(4 * second["context"] / 1e6)


def test_summaries_are_paid_from_the_saving_and_there_is_one_ratio(priced):
    summarizer = ["--set", "summarizer.model=m", "--set", "summarizer.base_url=http://127.0.0.1:1/v1"]
    new = priced(chat(*[900] * 8), *summarizer)[0]["new"]
    spent = new["input_dollars"] + new["summary_dollars"]
    assert 4 * 900 / 1e6 < new["summary_dollars"] / new["summaries_requested"] < 4 * 6000 / 1e6
    assert new["dollars_saved"] == pytest.approx(new["whole_history_dollars"] - spent)
    assert new["cost"] == pytest.approx(spent / new["whole_history_dollars"])


@pytest.mark.parametrize(
    ("by", "groups"),
    [
        ("profile", {"gold": 2, "default": 2}),
        ("caller", {"acme": 2, "zenith": 1, "(none)": 1}),
        ("owner", {"acme: ada": 2, "zenith: ada": 1, "(none)": 1}),
    ],
)
def test_the_figures_are_split_and_the_groups_add_up(ctxstream, tmp_path, by, groups):
    turns = [
        say("gateway:token:acme:s", "1", "kiln " * 2000, owner="ada", settings={"profile": "gold"}),
        say("gateway:token:acme:s", "2", "Hello?", owner="ada"),
        say("gateway:token:zenith:s", "1", "kiln " * 50, owner="ada"),
        say("s", "1", "Hello."),
    ]
    replay = ("replay", write_lines(tmp_path / "in.jsonl", turns), "--set", "profiles.gold.max_context_tokens=1000")
    summary = ctxstream(*replay, "--by", by, "--json").json
    found = {name: group["new"] for name, group in summary["groups"].items()}
    assert [(name, group["requests"]) for name, group in found.items()] == list(groups.items())
    assert sum(group["dollars_saved"] for group in found.values()) == pytest.approx(summary["new"]["dollars_saved"])
    assert summary["new"]["dollars_saved"] == ctxstream(*replay, "--json").json["new"]["dollars_saved"] != 0
    table = ctxstream(*replay, "--by", by, "--against-set", "model=gpt-4o").out
    assert all(re.search(rf"^{re.escape(name)} +{count} → {count} ", table, re.M) for name, count in groups.items())
