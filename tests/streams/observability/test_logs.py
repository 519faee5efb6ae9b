import json
import subprocess
import sys

PREAMBLE = """
import logging
from ctxstream.streams.observability.logs import configure_logging
configure_logging("debug")
own, library = logging.getLogger("ctxstream.part"), logging.getLogger("aiokafka")
"""


def logged(code):
    """In a process of its own, since logging is global."""
    result = subprocess.run([sys.executable, "-c", PREAMBLE + code], capture_output=True, text=True, check=True)
    assert "\x1b" not in result.stderr
    return [json.loads(line) for line in result.stderr.splitlines()]


def test_a_line_is_one_json_object_whatever_it_holds():
    [line] = logged(r"own.debug('assigned', extra={'partitions': [1], 'topic': 'a\n\x1b[31m\ud800'})")

    assert (line["level"], line["message"], line["partitions"]) == ("debug", "assigned", [1])
    assert line["topic"] == "a\n\x1b[31m\ud800"


def test_chat_text_in_exceptions_and_in_libraries_arguments_is_withheld():
    lines = logged("""
try:
    raise ValueError("my password")
except ValueError:
    own.exception("a step failed")
library.warning("cannot send %r to partition %d", b"my password", 3)
library.debug("fetched my password")
""")

    assert "password" not in json.dumps(lines)
    assert lines[0]["error"] == "ValueError" and lines[0]["stack"]
    assert lines[1]["message"] == "cannot send '<bytes>' to partition 3"


def test_a_library_that_repeats_itself_is_heard_once():
    lines = logged("for attempt in range(50): library.error('no broker, attempt %d', attempt); own.info('ours')")

    assert [line["message"] for line in lines] == ["no broker, attempt 0"] + ["ours"] * 50
