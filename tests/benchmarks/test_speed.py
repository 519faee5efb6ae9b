import json

import pytest

from benchmarks.speed import workloads
from benchmarks.speed.measuring import WrongAnswer, check_replies, taking_turns
from benchmarks.speed.offline import Offline
from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.config import Configuration


@pytest.fixture(scope="module")
def played():
    turns = workloads.load(None, quick=True).support.turns("a")
    offline = Offline(Configuration())
    return turns, [(turn.key, offline.play(turn).reply.value) for turn in turns]


def test_generated_turns_get_a_request_whenever_the_model_is_due(played):
    turns, replies = played
    due = [json.loads(turn.value)["message"]["role"] in ("user", "tool") for turn in turns]
    assert any(due)
    assert check_replies("ours", turns, replies) == due


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda replies: replies[:-1], id="missing"),
        pytest.param(lambda replies: [*replies, replies[-1]], id="repeated"),
        pytest.param(lambda replies: replies[::-1], id="out of order"),
        pytest.param(lambda replies: [(k, v.replace(b'"stored"', b'"error"')) for k, v in replies], id="refused"),
    ],
)
def test_a_contender_that_skips_work_is_caught(played, spoil):
    turns, replies = played
    with pytest.raises(WrongAnswer):
        check_replies("peer", turns, spoil(replies))


def test_each_contender_goes_first_once():
    assert "".join(name for _, name in taking_turns("abc", 3)) == "abcbcacab"


def test_a_missing_conversation_file_is_named(tmp_path):
    with pytest.raises(CtxstreamError, match=r"tau_airline\.jsonl"):
        workloads.load(tmp_path, quick=True)
