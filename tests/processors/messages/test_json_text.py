import json

import pytest

from ctxstream.processors import build_context
from ctxstream.processors.testing import assistant, result, user
from tests.support.sessions import Driver

ORDER = 98765432109876543210987


@pytest.mark.parametrize("settings", [{}, {"target": "anthropic"}, {"redact": True}, {"max_context_tokens": 200}])
def test_long_integers_stay_exact(settings):
    use = {"type": "tool_use", "id": "c1", "name": "track", "input": {"order": ORDER, "note": "fragile " * 400}}
    built = build_context([user("Where is it?"), assistant([use]), result("c1", "In Porto.")], settings)
    assert str(ORDER) in json.dumps(built.request)


def test_long_integers_in_turns_outlast_a_restart():
    driver = Driver()
    use = {"type": "tool_use", "id": "c1", "name": "track", "input": {"order": ORDER}}
    driver.play([user("Where is it?"), assistant([use])])
    driver.restart()
    reply = driver.send(result("c1", "In Porto."), metadata=ORDER, overrides={"plugin_options": {"order": ORDER}})
    assert str(ORDER) in json.dumps(reply.request) and reply.metadata == ORDER
