import pytest

from ctxstream.processors.errors import ConfigError
from ctxstream.streams.config.service import SummarizerConfig
from ctxstream.streams.summarizer import check_summarizer
from tests.support.llm_server import Failure, HangUp, Raw, Text


async def test_a_working_endpoint_costs_one_tiny_call(llm, api):
    llm.script(Text(None, finish="length"))  # A reasoning model spends so small a cap on thinking.

    await check_summarizer(SummarizerConfig(**llm.settings(api)), "summarizer")
    [call] = llm.calls
    assert [value for name, value in call.body.items() if name.startswith("max_")] == [16]


@pytest.mark.parametrize(
    ("reply", "ending"),
    [
        (Failure(401, message="Wrong key: sk-01***ef"), "refused the key (HTTP 401)"),
        (Failure(404, message="No such\nmodel\x1b"), "rejected the call (HTTP 404): No such model "),
        (Raw({"hello": "world"}), "cannot be understood (the answer is not in the openai format)"),
        (HangUp(), "without sending a response."),
    ],
)
async def test_a_fault_is_one_line_naming_the_place(llm, reply, ending):
    llm.script(reply)

    with pytest.raises(ConfigError) as refusal:
        await check_summarizer(SummarizerConfig(**llm.settings()), "profiles.pro.summarizer")

    assert str(refusal.value).startswith(f"profiles.pro.summarizer: {llm.url}/v1/chat/completions ")
    assert str(refusal.value).endswith(ending)
