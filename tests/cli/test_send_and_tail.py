import json
import signal
import subprocess

import pytest

from ctxstream.cli.local.child import free_port
from tests.support.commands import CTXSTREAM, clean_environment, run_ctxstream
from tests.support.topics import read_until
from tests.support.waiting import TIMEOUT, wait_until

pytestmark = pytest.mark.kafka


def turn(session_id, text="Hello", role="user"):
    return json.dumps({"session_id": session_id, "message": {"role": role, "content": text}}) + "\n"


def test_a_conversation_is_answered_in_order_and_tail_shows_the_same(served, session_id):
    messages = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    sent = served.run("send", "-", "--wait", input=json.dumps({"id": session_id, "messages": messages}))
    replies = [json.loads(line) for line in sent.stdout.splitlines()]
    assert [(reply["turn_id"], reply["status"]) for reply in replies] == [("0", "ok"), ("1", "stored"), ("2", "ok")]
    assert (sent.returncode, sent.stderr) == (0, f"sent 3 turns to {served.service.prefix}.turns\n")
    assert served.run("tail", "--no-follow", "--session", session_id).stdout == sent.stdout


def test_bad_turns_give_status_1_and_brief_lines_hold_no_control_characters(served, session_id):
    session_id += "\x1b[2J"
    sent = served.run("send", "-", "--wait", input=turn(session_id, role="robot") + "not json\n" + turn(session_id))
    assert (sent.returncode, sent.stdout.count("\n")) == (1, 2)
    assert "line 2" in sent.stderr and "2 with errors" in sent.stderr
    brief = served.run("tail", "--from-beginning", "--brief", "-n", "2", "--session", session_id).stdout
    assert "error  invalid_turn: message.role" in brief and "\\u001b[2J" in brief and "\x1b" not in brief


@pytest.mark.slow
async def test_turns_wait_on_the_topic_when_no_worker_has_started(commands, service):
    result = commands.run("send", "-", "--wait", "--timeout", "3", input=turn("s"))
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1 and "line 1 in 3 s" in result.stderr
    assert len(await read_until(service, service.names.turns, 1)) == 1


@pytest.mark.slow
def test_tail_follows_new_replies_and_send_answers_a_pipe_that_stays_open(served, session_id):
    served.run("send", "-", "--wait", input=turn(session_id, "earlier"))
    tail = served.start("tail", "--session", session_id, "--brief", "-n", "1")
    wait_until(lambda: "following" in tail.output())
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*CTXSTREAM, "send", "-", "--wait"], env=clean_environment(**served.env), **pipes) as send:
        send.stdin.write(turn(session_id, "later", "assistant").encode())
        send.stdin.flush()
        assert json.loads(send.stdout.readline())["seq"] == 2
        send.send_signal(signal.SIGINT)
        assert send.wait(TIMEOUT) == 130
        assert send.stderr.read().count(b"\n") == 1
    assert tail.wait(TIMEOUT) == 0
    assert tail.output().endswith("stored\n")


def test_an_unreachable_broker_gives_one_line():
    address = f"127.0.0.1:{free_port()}"
    result = run_ctxstream("tail", "--brokers", address)
    assert (result.returncode, result.stderr) == (
        2,
        f"ctxstream: cannot reach Kafka at {address}: Connection refused\n",
    )
