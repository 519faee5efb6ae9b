"""The same agent in each framework, on its real model classes. `adapter` is the adapter's options, or None for none."""

import agents
import pydantic_ai
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from openai import AsyncOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from ctxstream.adapters.langchain import ContextMiddleware
from ctxstream.adapters.openai_agents import ContextFilter
from ctxstream.adapters.pydantic_ai import ContextCapability
from tests.adapters.survey import INSTRUCTIONS, MODELS, read_log

KEY = "stub-key"


class LangChain:
    def __init__(self, url, api, adapter, instructions=INSTRUCTIONS, before=()):
        self.middleware = [*before, ContextMiddleware(**adapter)] if adapter is not None else []
        self.agent = create_agent(
            self.model(url, api),
            [read_log],
            system_prompt=instructions,
            middleware=self.middleware,
            checkpointer=InMemorySaver(),
        )

    @staticmethod
    def model(url, api):
        if api == "anthropic":
            return ChatAnthropic(model=MODELS[api], base_url=url, api_key=KEY, max_tokens=1000, max_retries=0)
        return ChatOpenAI(
            model=MODELS[api], base_url=f"{url}/v1", api_key=KEY, use_responses_api=api != "openai", max_retries=0
        )

    async def ask(self, text, conversation, stream=False):
        given = {"messages": [("user", text)]}, {"configurable": {"thread_id": conversation}}
        if stream:
            return "".join(
                [
                    chunk.text
                    async for chunk, _ in self.agent.astream(*given, stream_mode="messages")
                    if chunk.type != "tool"
                ]
            )
        return (await self.agent.ainvoke(*given))["messages"][-1].text

    def taking_over(self, other):
        self.agent.checkpointer = other.agent.checkpointer
        return self

    async def results(self, conversation):
        state = await self.agent.aget_state({"configurable": {"thread_id": conversation}})
        return [message.content for message in state.values["messages"] if message.type == "tool"]


class OpenAIAgents:
    def __init__(self, url, api, adapter, instructions=INSTRUCTIONS):
        tools = [agents.function_tool(read_log)]
        self.agent = agents.Agent("Surveyor", instructions=instructions, model=self.model(url, api), tools=tools)
        options = {"session_id": lambda data: data.context, **(adapter or {})}
        shaping = None if adapter is None else ContextFilter(self.agent, **options)
        self.config = agents.RunConfig(call_model_input_filter=shaping, tracing_disabled=True)
        self.sessions = {}

    @staticmethod
    def model(url, api):
        kind = agents.OpenAIChatCompletionsModel if api == "openai" else agents.OpenAIResponsesModel
        return kind(MODELS[api], AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0))

    async def ask(self, text, conversation, stream=False):
        session = self.sessions.setdefault(conversation, agents.SQLiteSession(conversation))
        options = {"context": conversation, "session": session, "run_config": self.config, "max_turns": 50}
        if not stream:
            return (await agents.Runner.run(self.agent, text, **options)).final_output
        run = agents.Runner.run_streamed(self.agent, text, **options)
        async for _ in run.stream_events():
            pass
        return run.final_output

    def taking_over(self, other):
        self.sessions = other.sessions
        return self

    async def results(self, conversation):
        return [item["output"] for item in await self.sessions[conversation].get_items() if "output" in item]


class PydanticAI:
    def __init__(self, url, api, adapter, instructions=INSTRUCTIONS):
        capabilities = [] if adapter is None else [ContextCapability(**adapter)]
        self.agent = pydantic_ai.Agent(
            self.model(url, api), instructions=instructions, tools=[read_log], capabilities=capabilities
        )
        self.histories = {}

    @staticmethod
    def model(url, api):
        if api == "anthropic":
            provider = AnthropicProvider(base_url=url, api_key=KEY)
            return AnthropicModel(MODELS[api], provider=provider, settings={"max_tokens": 1000})
        kind = OpenAIChatModel if api == "openai" else OpenAIResponsesModel
        return kind(MODELS[api], provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY))

    async def ask(self, text, conversation, stream=False):
        async def watch(_, events):
            async for _ in events:
                pass

        options = {"conversation_id": conversation, "message_history": self.histories.get(conversation)}
        result = await self.agent.run(text, event_stream_handler=watch if stream else None, **options)
        self.histories[conversation] = result.all_messages()
        return result.output

    def taking_over(self, other):
        self.histories = other.histories
        return self

    async def results(self, conversation):
        parts = (part for message in self.histories[conversation] for part in message.parts)
        return [part.content for part in parts if part.part_kind == "tool-return"]


FRAMEWORKS = (LangChain, OpenAIAgents, PydanticAI)
WITH_EACH_API = [(one, api) for one in FRAMEWORKS for api in MODELS if (one, api) != (OpenAIAgents, "anthropic")]
