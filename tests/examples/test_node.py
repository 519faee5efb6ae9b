import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import clean_environment
from tests.support.waiting import TIMEOUT

pytestmark = [pytest.mark.kafka, pytest.mark.slow, pytest.mark.skipif(not shutil.which("npm"), reason="needs Node")]


def test_node_sends_turns_and_reads_their_compressed_replies(commands, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "examples/node", tmp_path / "node")

    def run(*command):
        env = clean_environment(**commands.env)
        return subprocess.check_output(command, cwd=folder, env=env, text=True, timeout=TIMEOUT)

    run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund")
    commands.worker("process")
    long_text = "Ça va? " * 5000
    turn_ids = run("node", "producer.js", "chat-1", "Hello", long_text).split()
    replies = [json.loads(line) for line in run("node", "consumer.js", "2").splitlines()]
    assert [reply["turn_id"] for reply in replies] == turn_ids
    assert replies[0]["request"]["messages"] == [{"role": "user", "content": "Hello"}]
    assert long_text.strip() in replies[1]["request"]["messages"][-1]["content"]
