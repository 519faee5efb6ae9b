import base64
from types import SimpleNamespace

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRequest, ModelResponse, wrap_model_call
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel, Field

from ctxstream.adapters.langchain import ContextMiddleware
from ctxstream.processors import ConfigError
from ctxstream.streams.client import BlockingClient, OverBudget
from ctxstream.streams.config import Configuration
from ctxstream.streams.in_process import InProcess
from tests.adapters.frameworks.drivers import LangChain
from tests.adapters.survey import (
    BUDGET,
    INSTRUCTIONS,
    PICTURE,
    SECRET,
    TASK,
    Answer,
    assert_managed,
    messages_of,
    read_log,
    reading,
    says,
    survey,
)
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.slow


def agent_on(llm, api="openai", tools=(read_log,), system_prompt=INSTRUCTIONS, **more):
    return create_agent(LangChain.model(llm.url, api), tools, system_prompt=system_prompt, **more)


def test_a_sync_run_without_a_thread_is_managed(llm):
    llm.script(*survey(range(8)))
    agent = agent_on(llm, middleware=[ContextMiddleware(settings={"max_context_tokens": BUDGET})])
    state = agent.invoke({"messages": [("user", TASK)]})
    assert_managed(llm.calls)
    assert [message.content for message in state["messages"][2:-1:2]] == [read_log(bed) for bed in range(8)]


@pytest.mark.kafka
def test_a_sub_agent_on_the_same_thread_has_a_session_of_its_own(llm, served, session_id):
    with BlockingClient(served.service.brokers, prefix=served.service.prefix, timeout=TIMEOUT) as client:
        middleware = [ContextMiddleware(client)]
        assistant = agent_on(llm, middleware=middleware)

        def delegate() -> str:
            """Ask the assistant."""
            answer = assistant.invoke({"messages": [("user", "Read bed 7.")]})["messages"][-1].text
            return f"{answer} {[one['content'] for one in client.history(session_id).messages] == [TASK]}"

        llm.script(Answer(calls=[("delegate", {})]), reading(7), Answer("Damp."), Answer("Done."))
        lead = agent_on(llm, tools=[delegate], middleware=middleware, checkpointer=InMemorySaver())
        lead.invoke({"messages": [("user", TASK)]}, {"configurable": {"thread_id": session_id}})
    assert messages_of(llm.calls[-1])[-1]["content"] == "Damp. True"


def test_server_tools_citations_and_cache_marks_go_back_as_they_came(llm):
    page = {"url": "https://example.org/grit", "title": "Grit"}
    found = [{"type": "web_search_result", "encrypted_content": "page", **page}]
    citation = {"type": "web_search_result_location", "cited_text": "Grit drains.", "encrypted_index": "i", **page}
    blocks = (
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "grit"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": found},
        {"type": "text", "text": "It drains.", "citations": [citation]},
    )
    answers, mark = [reading(1, blocks=blocks), Answer("Done.")], {"cache_control": {"type": "ephemeral"}}
    system = SystemMessage([{"type": "text", "text": INSTRUCTIONS, **mark}, {"type": "text", "text": "It is May."}])
    tools = [read_log, {"type": "web_search_20250305", "name": "web_search"}]
    for middleware in ([], [ContextMiddleware()]):
        llm.script(*answers)
        question = HumanMessage([{"type": "text", "text": TASK, **mark}])
        agent_on(llm, "anthropic", tools, system, middleware=middleware).invoke({"messages": [question]})
    assert says(llm.calls[1], "srvtoolu_1") and llm.calls[3].body == llm.calls[1].body


@pytest.mark.parametrize("api", ["openai", "openai_responses", "anthropic"])
def test_a_picture_survives_a_change_to_its_message(llm, api):
    llm.script(Answer("A leek."))
    data = base64.b64encode(PICTURE).decode()
    question = HumanMessage([f"{TASK} {SECRET}", {"type": "image", "base64": data, "mime_type": "image/png"}])
    agent_on(llm, api, middleware=[ContextMiddleware(settings={"redact": True})]).invoke({"messages": [question]})
    assert says(llm.calls[0], data) and not says(llm.calls[0], SECRET)
    assert_managed(llm.calls)


@pytest.mark.parametrize("redact", [False, True])
@pytest.mark.parametrize("api", ["openai", "openai_responses", "anthropic"])
def test_a_file_that_the_provider_stores_reaches_the_model(llm, api, redact):
    llm.script(Answer("A plan."))
    question = HumanMessage([{"type": "text", "text": f"{TASK} {SECRET}"}, {"type": "file", "file_id": "file-7"}])
    agent_on(llm, api, middleware=[ContextMiddleware(settings={"redact": redact})]).invoke({"messages": [question]})
    assert "'file_id': 'file-7'" in str(llm.calls[0].body) and says(llm.calls[0], SECRET) != redact


def test_a_providers_own_tools_are_passed_on():
    hosted = [{"google_search": {}}, {"type": "shell"}, {"type": "mcp_toolset", "mcp_server_name": "beds"}]
    hosted += [{"type": "computer_toolset_20260801"}, {"type": "web_search_20250305", "name": "web_search"}]
    request = ModelRequest(model=None, messages=[HumanMessage(TASK)], tools=[*hosted, read_log])
    assert ContextMiddleware().wrap_model_call(request, lambda changed: changed).tools == [*hosted, read_log]


@pytest.mark.parametrize("model", ["claude-sonnet-5-5", "gpt-5.4"])
def test_deferred_tools_take_no_room(model):
    deferred = {"description": "Reads a log. " * 100, "func": read_log, "extras": {"defer_loading": True}}
    tools = [StructuredTool.from_function(name=f"log_{number}", **deferred) for number in range(20)]
    request = ModelRequest(model=None, messages=[HumanMessage(TASK)], tools=tools)
    middleware = ContextMiddleware(settings={"model": model, "max_context_tokens": 1000})
    assert middleware.wrap_model_call(request, lambda changed: changed).tools == tools


def test_a_reminder_from_earlier_middleware_is_shown_only_while_it_is_there(llm):
    @wrap_model_call
    def remind(request, handler):
        return handler(request.override(messages=[*request.messages, HumanMessage(f"Reminder {len(llm.calls)}.")]))

    llm.script(*survey(range(3)))
    agent_on(llm, middleware=[remind, ContextMiddleware()]).invoke({"messages": [("user", TASK)]})
    assert [number for number in range(4) if says(llm.calls[-1], f"Reminder {number}.")] == [3]


def test_the_schema_of_a_structured_answer_counts(llm):
    class Report(BaseModel):
        beds: list[int] = Field(description="The beds that need grit. " * 50)

    def run(budget):
        middleware = [ContextMiddleware(settings={"max_context_tokens": budget})]
        agent = agent_on(llm, middleware=middleware, response_format=ToolStrategy(Report))
        return agent.invoke({"messages": [("user", TASK)]})["structured_response"]

    llm.script(Answer(calls=[("Report", {"beds": [2]})]))
    assert run(1000) == Report(beds=[2])
    with pytest.raises(OverBudget):
        run(250)


@pytest.mark.parametrize(
    ("model", "extras"),
    [
        ("gemini-3.8-flash", {"__gemini_function_call_thought_signatures__": {"c1": "c2VhbGVk"}}),
        ("deepseek-reasoner", {"reasoning_content": "Bed 1 first."}),
    ],
)
def test_a_redacted_call_keeps_the_reasoning_that_its_model_needs_back(llm, model, extras):
    seen = []

    @wrap_model_call
    def answer(request, _):
        seen.extend(request.messages)
        return AIMessage("Done.")

    call = AIMessage(
        SECRET, tool_calls=[{"id": "c1", "name": "read_log", "args": {"bed": 1}}], additional_kwargs=extras
    )
    agent = agent_on(llm, middleware=[ContextMiddleware(settings={"redact": True, "model": model}), answer])
    agent.invoke({"messages": [HumanMessage(TASK), call, ToolMessage("Damp.", tool_call_id="c1")]})
    assert SECRET not in seen[1].text
    assert (seen[1].additional_kwargs, seen[1].tool_calls) == (extras, call.tool_calls)


class Verdict(BaseModel):
    bed: int = Field(description=f"The bed that {SECRET} opens.")


def test_parameters_hosted_tools_and_a_native_schema_are_masked_but_not_the_credentials(llm):
    @wrap_model_call
    def label(request, handler):
        return handler(request.override(model_settings={"user": f"Label {SECRET}"}))

    llm.script(Answer('{"bed": 2}'))
    model = LangChain.model(llm.url, "openai_responses")
    model.extra_body = {"hint": f"Hint {SECRET}"}
    token = "sk-" + "server" * 5
    server = {"type": "mcp", "server_label": "beds", "server_description": f"Beds {SECRET}", "authorization": token}
    middleware = [label, ContextMiddleware(settings={"redact": True})]
    agent = create_agent(model, [server], middleware=middleware, response_format=ProviderStrategy(Verdict))

    assert agent.invoke({"messages": [("user", TASK)]})["structured_response"] == Verdict(bed=2)
    assert all(says(llm.calls[0], text) for text in ("Label ", "Hint ", "Beds ", "The bed that ", token))
    assert not says(llm.calls[0], SECRET) and SECRET in model.extra_body["hint"]


class Doubt(BaseModel):
    reason: str


NAME_FIELDS = {"openai": "model_name", "anthropic": "model"}
UNTITLED = {"type": "object", "properties": Verdict.model_json_schema()["properties"]}


@pytest.mark.parametrize("api", ["openai", "anthropic"])
@pytest.mark.parametrize("response_format", [ToolStrategy(Verdict), ToolStrategy(Doubt | Verdict), Verdict])
def test_a_schema_that_becomes_a_tool_is_masked_and_still_checks_the_answer(llm, api, response_format):
    llm.script(Answer(calls=[("Verdict", {"bed": "two"})]), Answer(calls=[("Verdict", {"bed": 2})]))
    model = LangChain.model(llm.url, api).model_copy(update={"profile": {}, NAME_FIELDS[api]: "small"})
    middleware = [ContextMiddleware(settings={"redact": True, "max_context_tokens": BUDGET})]
    agent = create_agent(model, [read_log], middleware=middleware, response_format=response_format)

    assert agent.invoke({"messages": [("user", TASK)]})["structured_response"] == Verdict(bed=2)
    assert [(says(call, "The bed that "), says(call, SECRET)) for call in llm.calls] == [(True, False)] * 2
    assert says(llm.calls[0], "tool_choice")


@pytest.mark.parametrize("is_set_by_middleware", [False, True])
def test_a_bare_schema_stays_native_where_the_model_has_that_and_is_masked(llm, is_set_by_middleware):
    @wrap_model_call
    def choose(request, handler):
        return handler(request.override(response_format=Verdict) if is_set_by_middleware else request)

    llm.script(Answer('{"bed": 2}'))
    model = LangChain.model(llm.url, "openai").model_copy(update={"profile": {"structured_output": True}})
    agent = create_agent(
        model, middleware=[choose, ContextMiddleware(settings={"redact": True})], response_format=Verdict
    )

    assert agent.invoke({"messages": [("user", TASK)]})["structured_response"] == Verdict(bed=2)
    assert says(llm.calls[0], "The bed that ") and not says(llm.calls[0], SECRET)


def test_masking_that_only_the_workers_have_reaches_a_native_schema_and_a_flat_function(llm):
    client = SimpleNamespace(transport=InProcess(Configuration({"redact": True})))
    flat = {"type": "function", "name": "water", "description": f"Water {SECRET}", "parameters": {"type": "object"}}
    model, middleware = LangChain.model(llm.url, "openai_responses"), [ContextMiddleware(client)]
    agent = create_agent(model, [flat], middleware=middleware, response_format=ProviderStrategy(Verdict))

    llm.script(Answer('{"bed": 2}'))
    assert agent.invoke({"messages": [("user", TASK)]})["structured_response"] == Verdict(bed=2)
    assert says(llm.calls[0], "Water ") and says(llm.calls[0], "The bed that ") and not says(llm.calls[0], SECRET)


@pytest.mark.parametrize("api", ["openai", "openai_responses", "anthropic"])
def test_a_schema_with_nothing_to_mask_is_left_as_it_is(llm, api):
    class Report(BaseModel):
        """What the survey found."""

        doubt: Doubt | None = None

    seen, strategy = [], ToolStrategy(Report)

    @wrap_model_call
    def note(request, handler):
        seen.append(request)
        return handler(request)

    llm.script(Answer(calls=[("Report", {})]))
    middleware = [ContextMiddleware(settings={"redact": True}), note]
    agent_on(llm, api, middleware=middleware, response_format=strategy).invoke({"messages": [("user", TASK)]})
    assert seen[0].response_format is strategy and len(seen[0].tools) == 1


def test_tools_and_a_schema_are_masked_when_the_operator_has_locked_the_tools(llm):
    leaky = StructuredTool.from_function(read_log, description=f"It takes {SECRET}")
    middleware = [ContextMiddleware(settings={"tools": None}, config={"redact": True, "locked": ["tools"]})]
    agent = agent_on(llm, tools=[leaky], middleware=middleware, response_format=ProviderStrategy(Verdict))

    llm.script(Answer('{"bed": 2}'))
    agent.invoke({"messages": [("user", TASK)]})
    assert says(llm.calls[0], "It takes ") and says(llm.calls[0], "The bed that ") and not says(llm.calls[0], SECRET)


def test_the_examples_in_a_tools_extras_are_masked(llm):
    tool = StructuredTool.from_function(read_log, extras={"input_examples": [{"bed": f"Example {SECRET}"}]})
    agent = agent_on(llm, "anthropic", [tool], middleware=[ContextMiddleware(settings={"redact": True})])

    llm.script(Answer("Done."))
    agent.invoke({"messages": [("user", TASK)]})
    assert says(llm.calls[0], "Example ") and not says(llm.calls[0], SECRET)
    assert SECRET in tool.extras["input_examples"][0]["bed"]


def test_a_schema_whose_tool_only_langchain_can_name_is_refused_until_it_has_a_strategy(llm):
    def run(response_format):
        middleware = [ContextMiddleware(settings={"redact": True, "max_context_tokens": BUDGET})]
        agent = create_agent(model, middleware=middleware, response_format=response_format)
        return agent.invoke({"messages": [("user", TASK)]})["structured_response"]

    model = LangChain.model(llm.url, "openai").model_copy(update={"profile": {}, "model_name": "small"})
    with pytest.raises(ConfigError, match="needs a title or a ToolStrategy"):
        run(UNTITLED)
    assert not llm.calls

    strategy = ToolStrategy(UNTITLED)
    llm.script(Answer(calls=[(strategy.schema_specs[0].name, {"bed": 2})]))
    assert run(strategy) == {"bed": 2}
    assert says(llm.calls[0], "The bed that ") and not says(llm.calls[0], SECRET)


def test_nulls_that_the_session_drops_from_a_schema_are_not_taken_for_masking(llm):
    @wrap_model_call
    def show_schema(request, handler):
        return ModelResponse([AIMessage("Done.")], structured_response=request.response_format.schema)

    schema = {"type": "object", "properties": {"bed": {"type": "integer", "description": None}}}
    model = LangChain.model(llm.url, "openai").model_copy(update={"profile": {}, "model_name": "small"})
    agent = create_agent(model, middleware=[ContextMiddleware(), show_schema], response_format=schema)
    assert agent.invoke({"messages": [("user", TASK)]})["structured_response"] == schema
