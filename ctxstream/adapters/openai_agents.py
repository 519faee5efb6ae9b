"""Managed context for the OpenAI Agents SDK: `RunConfig(call_model_input_filter=ContextFilter(agent))`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ctxstream.adapters.manager import Adapter, ModelCall, PerCall, needs_extra, warn_once
from ctxstream.adapters.transcript import READ_HISTORY, STAND_IN, Framework
from ctxstream.processors import ConfigError
from ctxstream.processors.messages.sdk_objects import plain
from ctxstream.streams.client import BlockingClient, Client

with needs_extra("openai-agents"):
    from agents import Agent, AgentOutputSchema, AgentOutputSchemaBase, FunctionTool, RunContextWrapper, handoff
    from agents.models import get_default_model
    from agents.run import CallModelData, ModelInputData

__all__ = ["ContextFilter"]

_Data = CallModelData[Any]


class ContextFilter(Adapter[_Data]):
    """Gives the model ctxstream's request on each call. The run's items and its `Session` are left as they are."""

    def __init__(
        self,
        *agents: Agent[Any],
        client: Client | BlockingClient | None = None,
        settings: Mapping[str, Any] | None = None,
        config: str | Path | Mapping[str, Any] | None = None,
        session_id: PerCall[_Data] = None,
        owner: PerCall[_Data] = None,
    ) -> None:
        """`agents` are given `read_history` if that is on, since a filter cannot add tools later."""
        super().__init__(client, settings=settings, config=config, session_id=session_id, owner=owner)
        if not all(isinstance(agent, Agent) for agent in agents):
            raise TypeError("ContextFilter takes agents first; pass a client as client=")
        if self.offers_history:
            _register_history_tool(agents)

    def _describe(self) -> Framework:
        return Framework("openai_responses", plain)

    async def __call__(self, data: _Data) -> ModelInputData:
        items, instructions = data.model_data.input, data.model_data.instructions
        if items and str(plain(items[0]).get("type")).endswith("_call_output"):
            raise ConfigError(
                "the input opens with a tool's result, as when OpenAI holds the history; "
                "use a Session in place of previous_response_id or conversation_id"
            )
        call = ModelCall(*self._ids(data), _model_name(data.agent), instructions, items, await _tools(data))
        managed = await self.manage(call)
        for name in managed.masked_tools:
            warn_once(f"cannot mask the definition of {name}, since the framework does not let an adapter replace it")
        messages = [items[one] if type(one) is int else one for one in managed.messages]
        return ModelInputData(messages, instructions if managed.new_system is None else managed.new_system or None)


async def _stand_in(*_: object) -> str:
    return STAND_IN


def _register_history_tool(agents: Sequence[Agent[Any]]) -> None:
    if not agents:
        raise ConfigError("history_tool: name the agents that get the tool, as in ContextFilter(agent, ...)")
    name, description, parameters = READ_HISTORY
    tool = FunctionTool(name, description, parameters, _stand_in, strict_json_schema=False)
    for agent in agents:
        if not any(its.name == name for its in agent.tools):
            agent.tools = [*agent.tools, tool]


def _model_name(agent: Agent[Any]) -> str | None:
    name = get_default_model() if agent.model is None else getattr(agent.model, "model", agent.model)
    return name if isinstance(name, str) else None


async def _tools(data: _Data) -> list[dict[str, Any]]:
    """Handoffs and the output's schema take room in the request too.

    A deferred tool does not. Once a search has found it, its definition is among the items and is counted there.
    """
    agent = data.agent
    tools = await agent.get_all_tools(RunContextWrapper(data.context))
    functions = [tool for tool in tools if isinstance(tool, FunctionTool) and not tool.defer_loading]
    handoffs = [handoff(one) if isinstance(one, Agent) else one for one in agent.handoffs]
    found = {tool.name: (tool.description, tool.params_json_schema) for tool in functions}
    found |= {one.tool_name: (one.tool_description, one.input_json_schema) for one in handoffs}
    if (output := agent.output_type) not in (None, str):
        schema = output if isinstance(output, AgentOutputSchemaBase) else AgentOutputSchema(output, False)
        found |= {} if schema.is_plain_text() else {"final_output": ("", schema.json_schema())}
    return [{"name": name, "description": about, "parameters": schema} for name, (about, schema) in found.items()]
