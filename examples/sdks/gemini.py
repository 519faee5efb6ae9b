"""A conversation with a tool, through Gemini's API."""

from google import genai
from google.genai import types

from ctxstream.streams.client import BlockingClient

SESSION = "trip-gemini"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "Tomorrow's weather.", "parameters": PARAMETERS}]
SETTINGS = {"target": "gemini", "tools": TOOLS}


def weather(city: str) -> str:
    return f"Rain in {city}."


def answer(call: types.FunctionCall) -> types.FunctionResponse:
    return types.FunctionResponse(id=call.id, name=call.name, response={"output": weather(**call.args)})


llm = genai.Client()
with BlockingClient() as ctx:
    reply = ctx.send(SESSION, "Is tomorrow a day for Lisbon's beach?", settings=SETTINGS)
    while reply.request:
        response = llm.models.generate_content(**reply.request)
        results = [
            types.UserContent([types.Part(function_response=answer(call))]) for call in response.function_calls or ()
        ]
        reply = ctx.send(SESSION, [response, *results])
    print(response.text)
