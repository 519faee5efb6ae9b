import pytest

from ctxstream.processors.messages.failures import failure_in


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("Error: no seats left", "Error: no seats left"),
        ("Payment declined by the bank.", "Payment declined by the bank."),
        ("预订失败：余额不足", "预订失败：余额不足"),
        ('{"ok": false}', '{"ok": false}'),
        ("HTTP/1.1 503 Service Unavailable", "HTTP/1.1 503 Service Unavailable"),
        ("Traceback (most recent call last):\n  File 'a.py'\nKeyError: 'cone'", "KeyError: 'cone'"),
        ("Process exited with code 2\nusage: fire\nunknown flag", "unknown flag"),
    ],
)
def test_a_failure_is_told_by_the_line_that_names_it(output, reason):
    assert failure_in(output) == reason


@pytest.mark.parametrize(
    "output",
    [
        "",
        "12 passed, 0 failed",
        '{"error": null, "id": 4}',
        '[{"job": 1, "status": "failed"}]',
        "<returncode>0</returncode>\n<output>\nraise ValueError('invalid')\n</output>",
        "Errors are logged to the studio's journal,\nonce an hour,\nand kept for a week.",
    ],
)
def test_output_that_only_mentions_errors_is_no_failure(output):
    assert failure_in(output) is None
