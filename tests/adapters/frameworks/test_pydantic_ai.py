import base64
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import (
    Agent,
    BinaryContent,
    FunctionToolset,
    MCPServerTool,
    ModelResponse,
    ModelRetry,
    NativeOutput,
    RunContext,
    TextContent,
    TextPart,
    ThinkingPart,
    Tool,
    ToolCallPart,
    UploadedFile,
)
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.messages import DataCapabilityPart, OperatorSource
from pydantic_ai.models.function import FunctionModel

from ctxstream.adapters.pydantic_ai import ContextCapability
from tests.adapters.frameworks.drivers import PydanticAI
from tests.adapters.survey import (
    BUDGET,
    INSTRUCTIONS,
    PICTURE,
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

each_api = pytest.mark.parametrize("api", ["openai", "openai_responses", "anthropic"])


def locked_tools():
    tools = FunctionToolset()
    tools.add_function(lambda: bool(tools.add_function(read_log)), name="unlock")
    return tools


def test_a_sync_run_with_a_system_prompt_and_a_structured_answer_is_managed(llm):
    class Report(BaseModel):
        beds: list[int]

    llm.script(*survey(range(8))[:-1], Answer(calls=[("final_result", {"beds": [2]})]))
    capabilities = [ContextCapability(settings={"max_context_tokens": BUDGET})]
    model = PydanticAI.model(llm.url, "openai")
    agent = Agent(model, system_prompt=INSTRUCTIONS, tools=[read_log], output_type=Report, capabilities=capabilities)
    assert agent.run_sync(TASK).output == Report(beds=[2])
    assert_managed(llm.calls)


@each_api
async def test_retries_and_tools_added_in_a_run_reach_the_model_as_they_would_without(llm, api):
    answers = [Answer(calls=[("unlock", {})]), reading("north"), reading(1), Answer("Maybe."), Answer("Bed 1.")]
    for capabilities in ([], [ContextCapability()]):
        llm.script(*answers)
        tools = locked_tools()
        agent = Agent(
            PydanticAI.model(llm.url, api), instructions=INSTRUCTIONS, toolsets=[tools], capabilities=capabilities
        )

        @agent.output_validator
        def is_definite(answer):
            if answer == "Maybe.":
                raise ModelRetry("Name a bed.")
            return answer

        await agent.run(TASK)
    assert says(llm.calls[4], "Name a bed.")
    assert [call.body for call in llm.calls[5:]] == [call.body for call in llm.calls[:5]]


@each_api
@pytest.mark.parametrize("redact", [False, True])
async def test_a_file_that_the_provider_stores_reaches_the_model(llm, api, redact):
    llm.script(Answer("A plan."))
    model = PydanticAI.model(llm.url, api)
    file = UploadedFile("file-7", model.system, media_type="application/pdf")
    await Agent(model, capabilities=[ContextCapability(settings={"redact": redact})]).run([f"{TASK} {SECRET}", file])
    assert "'file_id': 'file-7'" in str(llm.calls[0].body) and says(llm.calls[0], SECRET) != redact


@dataclass(kw_only=True)
class Reading(DataCapabilityPart, namespace="garden", tag="reading"):
    pass


@each_api
async def test_changing_instructions_and_what_a_capability_says_are_masked(llm, api):
    llm.script(Answer(calls=[("measure", {})]), Answer("Damp."))
    agent = Agent(PydanticAI.model(llm.url, api), capabilities=[ContextCapability(settings={"redact": True})])

    @agent.instructions(name="gate", on_change="append")
    def gate():
        return f"Gate {len(llm.calls)} opens with {SECRET}"

    @agent.tool
    def measure(ctx: RunContext) -> str:
        ctx.enqueue(Reading(content=f"The probe takes {SECRET}", source=OperatorSource()))
        ctx.enqueue(Reading(content=[TextContent(f"So does the pump: {SECRET}")], source=OperatorSource()))
        return "Measured."

    await agent.run(TASK)
    assert says(llm.calls[1], "Gate 1 opens") and says(llm.calls[1], "The probe takes")
    assert not any(says(call, SECRET) for call in llm.calls)


@each_api
async def test_a_picture_survives_redaction_and_the_history_keeps_what_was_masked(llm, api):
    llm.script(Answer("A leek."))
    capabilities, instructions = [ContextCapability(settings={"redact": True})], f"{INSTRUCTIONS} {SECRET}"
    agent = Agent(PydanticAI.model(llm.url, api), instructions=instructions, capabilities=capabilities)
    result = await agent.run([f"{TASK} {SECRET}", BinaryContent(PICTURE, media_type="image/png")])
    assert says(llm.calls[0], base64.b64encode(PICTURE).decode()) and not says(llm.calls[0], SECRET)
    request = result.all_messages()[0]
    assert request.instructions == instructions and request.parts[0].content[0] == f"{TASK} {SECRET}"


@pytest.mark.parametrize(
    ("model", "thoughts", "details"),
    [
        ("gemini-3.8-flash", [], {"thought_signature": "c2VhbGVk"}),
        ("deepseek-reasoner", [ThinkingPart("Bed 1 first.", id="reasoning_content")], None),
    ],
)
async def test_a_redacted_call_keeps_the_reasoning_that_its_model_needs_back(model, thoughts, details):
    seen = []

    def answer(messages, _):
        seen.append(messages)
        call = ToolCallPart("read_log", {"bed": 1}, "c1", provider_name="own", provider_details=details)
        parts = [*thoughts, TextPart(SECRET), call] if len(messages) == 1 else [TextPart("Done.")]
        return ModelResponse(parts, provider_name="own")

    capabilities = [ContextCapability(settings={"redact": True})]
    await Agent(FunctionModel(answer, model_name=model), tools=[read_log], capabilities=capabilities).run(TASK)
    *kept, text, call = seen[-1][1].parts
    assert SECRET not in text.content and call.provider_details == details
    assert [(part.content, part.id) for part in kept] == [(part.content, part.id) for part in thoughts]


async def test_settings_deferred_and_native_tools_and_a_native_schema_are_masked_but_not_the_credentials(llm):
    class Verdict(BaseModel):
        bed: int = Field(description=f"The bed that {SECRET} opens.")

    llm.script(Answer('{"bed": 2}'))
    token = "sk-" + "server" * 5
    server = MCPServerTool(id="beds", url=llm.url, description=f"Beds {SECRET}", authorization_token=token)
    agent = Agent(
        PydanticAI.model(llm.url, "openai_responses"),
        tools=[Tool(read_log, description=f"Logs {SECRET}", defer_loading=True)],
        output_type=NativeOutput(Verdict),
        model_settings={"extra_body": {"hint": f"Hint {SECRET}"}},
        capabilities=[NativeTool(server), ContextCapability(settings={"redact": True})],
    )

    assert (await agent.run(TASK)).output == Verdict(bed=2)
    assert all(says(llm.calls[0], text) for text in ("Hint ", "Beds ", "Logs ", "The bed that ", token))
    assert not says(llm.calls[0], SECRET)


async def test_a_masking_plugin_covers_the_settings(llm, tmp_path, monkeypatch):
    (tmp_path / "hide_names.py").write_text(
        "from ctxstream.processors import MessageTransform\n"
        "class Hide(MessageTransform):\n"
        "    redacts = True\n"
        "    def transform_message(self, message, scope):\n"
        "        return message.map_text(lambda text: text.replace('Plot 9', '[place]'))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    config = {"pipelines": {"own": {"processors": ["default", "hide_names:Hide"]}}}
    llm.script(Answer("Yes."))
    capability = ContextCapability(settings={"pipeline": "own"}, config=config)
    agent = Agent(PydanticAI.model(llm.url, "openai"), capabilities=[capability])
    await agent.run(TASK, model_settings={"stop_sequences": ["End of Plot 9"]})
    assert llm.calls[0].body["stop"] == ["End of [place]"]


async def test_the_models_own_settings_are_masked(llm):
    llm.script(Answer("Yes."))
    model = PydanticAI.model(llm.url, "anthropic")
    model.settings["stop_sequences"] = [f"Stop at {SECRET}"]
    await Agent(model, capabilities=[ContextCapability(settings={"redact": True})]).run(TASK)
    assert llm.calls[0].body["stop_sequences"] == ["Stop at [redacted]"]
