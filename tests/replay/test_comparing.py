import pytest

from tests.replay.traffic import BUDGET, read_lines, say, write_lines


@pytest.fixture
def compare(ctxstream, chats, tmp_path):
    (tmp_path / "old.toml").write_text("max_context_tokens = 1200\n")
    (tmp_path / "new.toml").write_text("max_context_tokens = 1200\ncontext_compression_threshold = 0.5\n")
    return lambda *more: ctxstream("replay", chats, "--config", "new.toml", "--against", "old.toml", *more)


def test_the_figures_agree_with_the_replies_of_each_side(ctxstream, compare, chats, tmp_path):
    summary = compare("--json", "--output", "new.jsonl").json
    ctxstream("replay", chats, "--config", "old.toml", "--output", "old.jsonl")
    new, old = ([r for r in read_lines(tmp_path / f"{side}.jsonl") if r["status"] == "ok"] for side in ("new", "old"))
    assert summary["changed"] == sum(a["request"] != b["request"] for a, b in zip(new, old, strict=True)) > 0
    assert (summary["compared"], summary["sessions_changed"]) == (len(new), 2)
    assert summary["new"]["tokens"] == sum(reply["tokens"]["context"] for reply in new)
    assert summary["against"]["tokens"] == sum(reply["tokens"]["context"] for reply in old)
    assert summary["settings_changed"] == {"context_compression_threshold": {"against": 0.8, "new": 0.5}}
    assert sum(spent["total_ms"] for spent in summary["new"]["processors"].values()) > 0


def test_the_table_sets_the_sides_next_to_each_other(compare):
    lines = [line.split() for line in compare().out.splitlines()]
    assert ["context_compression_threshold:", "0.8", "→", "0.5"] in lines
    assert ["old.toml", "new.toml", "change"] in lines
    assert ["Requests", "50", "50"] in lines
    assert next(line for line in lines if line[:2] == ["Tokens", "sent"])[-1] == "better"


def test_a_setting_that_changes_no_request_passes_the_gate(ctxstream, chats):
    ran = ctxstream("replay", chats, "--against-set", "max_context_tokens=90000", "--fail-if", "changed > 0")
    assert ran.status == 0
    assert "No request changed, of 50." in ran.out


def test_a_request_that_becomes_an_error_is_a_change(ctxstream, chats):
    sides = ["--set", "max_context_tokens=10", "--against-set", "max_context_tokens=90000"]
    summary = ctxstream("replay", chats, *sides, "--json").json
    assert (summary["changed"], summary["new"]["errors_by_code"]) == (50, {"cannot_fit": 50})


@pytest.mark.parametrize(
    ("condition", "status"),
    [
        ("changed > 0", 1),
        ("changed>99%", 0),
        ("changed >= 10%", 1),
        ("errors != 0", 0),
        ("tokens > against.tokens", 0),
        ("tokens > against.tokens * 0.1", 1),
        ("prefix_reuse < 99%", 1),
    ],
)
def test_a_condition_sets_the_exit_status(compare, condition, status):
    ran = compare("--fail-if", "invalid > 0", "--fail-if", condition)
    assert (ran.status, f"Failed: {condition} (it is " in ran.err) == (status, bool(status))


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("chnaged > 0", "did you mean changed?"),
        ("changed", "expected a condition"),
        ("changed > 0", "needs --against"),
        ("tokens > 5%", "no share of anything"),
        ("evidence_recall < 0.5", "this traffic gives no evidence_recall"),
    ],
)
def test_a_condition_that_cannot_be_judged_does_not_pass(ctxstream, chats, condition, message):
    ran = ctxstream("replay", chats, *BUDGET, "--fail-if", condition)
    assert ran.status == 2
    assert message in ran.err


def test_a_file_name_cannot_steer_the_terminal(ctxstream, tmp_path):
    ran = ctxstream("replay", write_lines(tmp_path / "\x1b[2J.jsonl", [say("s", "1", "Hello")]))
    assert "\x1b" not in ran.out
    assert "1 turn in 1 session" in ran.out


def test_changed_settings_name_no_endpoint_or_credential(ctxstream, chats, tmp_path):
    (tmp_path / "new.toml").write_text(
        """
        brokers = "kafka.internal:9092"
        window.max_messages = 50
        gateway.upstreams.openai = "https://llm.internal/v1"
        gateway.token_env.shop = "SHOP_TOKEN"
        gateway.profiles.shop = "small"
        profiles.small.summarizer = { model = "tiny", base_url = "https://summaries.internal/v1" }
        """
    )
    (tmp_path / "old.toml").write_text("[profiles.small]")
    ran = ctxstream("replay", chats, "--config", "new.toml", "--against", "old.toml", "--json")
    assert ran.json["settings_changed"].keys() == {"window.max_messages", "gateway.profiles.shop"}
