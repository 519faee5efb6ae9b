import os

import pytest

# No test may report to a framework's own service.
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
os.environ |= {"PYDANTIC_AI_NO_BANNER": "1", "PYDANTIC_AI_NO_VERSION_CHECK": "1", "DO_NOT_TRACK": "1"}

from tests.support.llm_server import LlmServer


@pytest.fixture
def llm():
    with LlmServer() as server:
        yield server


def pytest_ignore_collect(collection_path, config):
    """All those tests are slow, and only importing the frameworks takes ten seconds."""
    return (collection_path.name == "frameworks" and config.option.markexpr == "not slow") or None
