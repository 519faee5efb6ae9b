"""A conversation with a tool, through Anthropic's Messages API."""

from anthropic import Anthropic

from ctxstream.streams.client import BlockingClient

SESSION = "trip-claude"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "Tomorrow's weather.", "parameters": PARAMETERS}]
SETTINGS = {"target": "anthropic", "tools": TOOLS}


def weather(city: str) -> str:
    return f"Rain in {city}."


llm = Anthropic()
with BlockingClient() as ctx:
    reply = ctx.send(SESSION, "Is tomorrow a day for Lisbon's beach?", settings=SETTINGS)
    while reply.request:
        response = llm.messages.create(**reply.request)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": weather(**block.input)}
            for block in response.content
            if block.type == "tool_use"
        ]
        reply = ctx.send(SESSION, [response, {"role": "user", "content": results}] if results else response)
    print(response.content[-1].text)
