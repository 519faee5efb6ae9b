"""Sessions of every kind, written by the released workers and client."""

import json
import re
import subprocess
import sys

from ctxstream.processors.testing import user
from tests.support.commands import clean_environment
from tests.support.histories import chat
from tests.support.llm_server import LlmServer, Text
from tests.support.waiting import TIMEOUT, wait_until

PROSE = "The potter has booked many kiln slots."
OPTIONS = ("--set", "max_context_tokens=1000", "--set", "window.max_messages=50")
_CLIENT = """
import json, sys
from ctxstream.streams.client import BlockingClient, TurnError
with BlockingClient(timeout=60) as client:
    for method, session_id, options in json.load(sys.stdin):
        try:
            print(getattr(client, method)(session_id, **options).model_dump_json())
        except TurnError as error:
            print(error.reply.model_dump_json())
"""


def call_client(commands, release, calls):
    """The release's replies to `(method, session id, options)`."""
    environment = clean_environment(**commands.env | release)
    program = [sys.executable, "-c", _CLIENT]
    output = subprocess.check_output(program, input=json.dumps(calls), env=environment, text=True, timeout=TIMEOUT)
    return [json.loads(line) for line in output.splitlines()]


def write_sessions(commands, release, groups):
    """For each group, sessions named `GROUP-KIND`. Returns the stopped worker and each session's last reply."""

    def each(kind, *calls):
        return [(method, f"{group}-{kind}", options) for group in groups for method, options in calls]

    def conversation(questions, **settings):
        turns = [("send", {"message": one, "id": f"t{number}"}) for number, one in enumerate(chat(questions))]
        return [("send", {"settings": {"target": "anthropic", "model": "claude-opus-5", **settings}}), *turns]

    def has_prose():
        replies[:] = call_client(commands, release, each("llm", ("send", {"emit": True})))
        return all(PROSE in json.dumps(reply["request"]) for reply in replies)

    replies = []
    with LlmServer(Text(PROSE)) as llm:
        worker = commands.worker("process", *OPTIONS, *llm.arguments(), env=release, ready=False)
        summarizer = commands.worker("summarize", *llm.arguments(), env=release)
        worker.wait_ready()
        call_client(commands, release, each("llm", *conversation(24)))
        wait_until(has_prose, "the LLM's summaries")
        summarizer.stop()
        calls = each("trimmed", *conversation(40, enable_ai_summary=False)) + each("pending", *conversation(24))
        calls += each("forgotten", ("send", {"message": user("Erase this.")}), ("forget", {"id": "erasure"}))
        replies += call_client(commands, release, calls)
        worker.stop()
    return worker, {reply["session_id"]: reply for reply in replies}


def assert_continued(commands, release, group, before):
    """With a `summarize` worker running, each of the group's sessions goes on from where `write_sessions` left it."""

    def send(kind, **options):
        return ("send", f"{group}-{kind}", options)

    kinds = ("llm", "trimmed", "pending", "forgotten")
    # Claude's tokens count more than they did, so at the old budget the stored summary would at once be condensed.
    roomy = {"overrides": {"max_context_tokens": 8000}}
    retries = [send("trimmed", message=user("Again"), id=turn_id, **roomy) for turn_id in ("t79", "t2")]
    calls = [*retries, *(send(kind, message=user("Which slot was the last?")) for kind in kinds)]
    retried, superseded, *replies = call_client(commands, release, calls)
    assert (retried["seq"], retried["head_id"]) == (before[f"{group}-trimmed"]["seq"], "t79")
    assert superseded["error"]["code"] == "superseded"
    assert [reply["seq"] - before[reply["session_id"]]["seq"] for reply in replies] == [1] * len(kinds)
    assert [reply["request"]["model"] for reply in replies[:3]] == ["claude-opus-5"] * 3
    llm, trimmed, _, forgotten = (json.dumps(reply["request"]) for reply in replies)
    assert PROSE in llm and "KS-024" in llm and "pottery studio" in llm
    only_in_the_summary = re.findall(r"KS-00\d", json.dumps(before[f"{group}-trimmed"]["request"]))
    assert len(set(only_in_the_summary)) > 5
    assert [slot for slot in only_in_the_summary if slot not in json.dumps(retried["request"])] == []
    assert "KS-001" in trimmed and "KS-040" in trimmed
    assert "Erase this." not in forgotten

    def pending_is_answered():
        [reply] = call_client(commands, release, [send("pending", emit=True)])
        return PROSE in json.dumps(reply["request"])

    wait_until(pending_is_answered, "the summary that the release asked for")
