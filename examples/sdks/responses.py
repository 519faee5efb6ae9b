"""A conversation with a tool, through OpenAI's Responses API."""

import json

from openai import OpenAI

from ctxstream.streams.client import BlockingClient

SESSION = "trip-responses"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "Tomorrow's weather.", "parameters": PARAMETERS}]
SETTINGS = {"target": "openai_responses", "tools": TOOLS}


def weather(city: str) -> str:
    return f"Rain in {city}."


llm = OpenAI()
with BlockingClient() as ctx:
    reply = ctx.send(SESSION, "Is tomorrow a day for Lisbon's beach?", settings=SETTINGS)
    while reply.request:
        response = llm.responses.create(**reply.request)
        results = [
            {"type": "function_call_output", "call_id": item.call_id, "output": weather(**json.loads(item.arguments))}
            for item in response.output
            if item.type == "function_call"
        ]
        reply = ctx.send(SESSION, [response, *results])
    print(response.output_text)
