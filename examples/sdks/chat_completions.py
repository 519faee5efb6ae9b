"""A conversation with a tool, through OpenAI's Chat Completions API."""

import json

from openai import OpenAI

from ctxstream.streams.client import BlockingClient

SESSION = "trip-chat_completions"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "Tomorrow's weather.", "parameters": PARAMETERS}]
SETTINGS = {"target": "openai", "tools": TOOLS}


def weather(city: str) -> str:
    return f"Rain in {city}."


llm = OpenAI()
with BlockingClient() as ctx:
    reply = ctx.send(SESSION, "Is tomorrow a day for Lisbon's beach?", settings=SETTINGS)
    while reply.request:
        response = llm.chat.completions.create(**reply.request)
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": weather(**json.loads(call.function.arguments))}
            for call in response.choices[0].message.tool_calls or ()
        ]
        reply = ctx.send(SESSION, [response, *results])
    print(response.choices[0].message.content)
