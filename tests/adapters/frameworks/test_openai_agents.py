import pytest
from agents import Agent, RunConfig, Runner, ToolSearchTool, function_tool

from ctxstream.adapters.openai_agents import ContextFilter
from ctxstream.processors.errors import ConfigError
from ctxstream.streams.client import Client
from tests.adapters.frameworks.drivers import OpenAIAgents
from tests.adapters.survey import (
    BUDGET,
    INSTRUCTIONS,
    SECRET,
    TASK,
    Answer,
    assert_managed,
    read_log,
    reading,
    says,
    survey,
)

pytestmark = pytest.mark.slow

SMALL = {"max_context_tokens": BUDGET}


def agent_on(llm, name="Surveyor", **more):
    more = {"instructions": INSTRUCTIONS, "tools": [function_tool(read_log)], **more}
    return Agent(name, model=OpenAIAgents.model(llm.url, "openai_responses"), **more)


async def run(agent, context_filter, **more):
    config = RunConfig(call_model_input_filter=context_filter, tracing_disabled=True)
    return await Runner.run(agent, TASK, run_config=config, max_turns=30, **more)


async def test_a_run_without_a_session_id_is_managed(llm):
    llm.script(*survey(range(8)))
    result = await run(agent_on(llm), ContextFilter(settings=SMALL))
    assert_managed(llm.calls)
    assert [item["output"] for item in result.to_input_list() if "output" in item] == [
        read_log(bed) for bed in range(8)
    ]


async def test_deferred_tools_take_no_room(llm):
    llm.script(Answer("Yes."))
    deferred = {"description_override": "Reads a log. " * 100, "defer_loading": True}
    tools = [function_tool(read_log, name_override=f"log_{number}", **deferred) for number in range(20)]
    await run(agent_on(llm, tools=[*tools, ToolSearchTool()]), ContextFilter(settings={"max_context_tokens": 1000}))
    assert len(llm.calls[0].body["tools"]) == 21


async def test_after_a_handoff_to_an_agent_without_the_tool_nothing_names_read_history(llm):
    digger = agent_on(llm, "Digger", instructions=None)
    surveyor = agent_on(llm, handoffs=[digger])
    llm.script(*survey(range(6))[:-1], Answer(calls=[("transfer_to_digger", {})]), reading(9), Answer("Dug."))
    settings = SMALL | {"history_tool": True}
    ContextFilter(surveyor, settings=settings)  # Making a second one adds no second tool.
    await run(surveyor, ContextFilter(surveyor, settings=settings, session_id="plot"))
    assert_managed(llm.calls[:-2])
    assert "read_history" in str(llm.calls[-3].body["input"])
    assert not any(says(call, text) for call in llm.calls[-2:] for text in ("read_history", INSTRUCTIONS))


async def test_an_agent_used_as_a_tool_never_sees_its_callers_history(llm):
    lead = agent_on(llm, tools=[agent_on(llm, "Assistant").as_tool("delegate", "Ask the assistant.")])
    llm.script(Answer(calls=[("delegate", {"input": "Read bed 7."})]), reading(7), Answer("Damp."), Answer("Done."))
    await run(lead, ContextFilter(session_id="plot"))
    assert [says(call, TASK) for call in llm.calls] == [True, False, False, True]
    assert [says(call, read_log(7)) for call in llm.calls] == [False, False, True, False]


async def test_a_history_that_openai_holds_is_refused(llm):
    llm.script(reading(1))
    with pytest.raises(ConfigError, match="previous_response_id"):
        await run(agent_on(llm), ContextFilter(), previous_response_id="resp_1")


def test_misplaced_arguments_are_named():
    with pytest.raises(ConfigError, match="name the agents"):
        ContextFilter(settings={"history_tool": True})
    with pytest.raises(TypeError, match="client="):
        ContextFilter(Client())


async def test_a_definition_that_masking_would_change_is_named_in_the_log(llm, caplog):
    llm.script(Answer("Yes."))
    leaky = function_tool(read_log, name_override="leaky_log", description_override=f"It takes {SECRET}")
    await run(agent_on(llm, tools=[function_tool(read_log), leaky]), ContextFilter(settings={"redact": True}))
    assert "cannot mask the definition of leaky_log" in caplog.text
    assert "read_log" not in caplog.text and SECRET not in caplog.text
