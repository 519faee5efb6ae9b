"""A conversation with a tool, through Bedrock's Converse API."""

import boto3

from ctxstream.streams.client import BlockingClient

SESSION = "trip-bedrock"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "Tomorrow's weather.", "parameters": PARAMETERS}]
SETTINGS = {"target": "bedrock", "tools": TOOLS}


def weather(city: str) -> str:
    return f"Rain in {city}."


llm = boto3.client("bedrock-runtime")
with BlockingClient() as ctx:
    reply = ctx.send(SESSION, "Is tomorrow a day for Lisbon's beach?", settings=SETTINGS)
    while reply.request:
        response = llm.converse(**reply.request)
        uses = [block["toolUse"] for block in response["output"]["message"]["content"] if "toolUse" in block]
        results = [
            {"toolResult": {"toolUseId": use["toolUseId"], "content": [{"text": weather(**use["input"])}]}}
            for use in uses
        ]
        reply = ctx.send(SESSION, [response, {"role": "user", "content": results}] if results else response)
    print(response["output"]["message"]["content"][-1]["text"])
