"""The README's integration example, run as it is printed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import clean_environment
from tests.support.llm_server import LlmServer, Text
from tests.support.waiting import TIMEOUT

ROOT = Path(__file__).parents[2]


def readme_example():
    found = re.search(
        r"<!-- example: quickstart -->\s*```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
    )
    assert found, "the README has lost its example, or the marker before it"
    return found[1]


def test_the_file_and_the_readme_agree():
    assert readme_example() == (ROOT / "examples/quickstart.py").read_text()


@pytest.mark.kafka
def test_it_holds_a_conversation(served):
    with LlmServer() as llm:
        llm.script(Text("Walk the Alfama."), Text("Visit the tile museum."))
        env = clean_environment(**served.env, OPENAI_BASE_URL=f"{llm.url}/v1", OPENAI_API_KEY="scripted")
        printed = subprocess.check_output([sys.executable, "-c", readme_example()], env=env, text=True, timeout=TIMEOUT)
    assert printed == "Walk the Alfama.\nVisit the tile museum.\n"
    second = llm.calls[1].body["messages"]
    assert [message["role"] for message in second] == ["user", "assistant", "user"]
    assert second[1]["content"] == "Walk the Alfama."
