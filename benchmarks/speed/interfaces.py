"""Milliseconds for each interface that users call, on a short and a long conversation.

It runs in the development environment, which has the agent frameworks.
"""

import asyncio
import json
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, redirect_stdout
from functools import partial
from statistics import median
from types import SimpleNamespace
from typing import Any

import agents
import httpx
from agents.run import CallModelData, ModelInputData
from langchain.agents.middleware import ModelRequest
from langchain_core.messages import convert_to_messages
from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestContext, ModelRequestParameters
from pydantic_ai.models.test import TestModel

from benchmarks.speed.measuring import Row, require
from benchmarks.speed.peers.trimming import count_afresh, trim
from benchmarks.speed.workloads import Author, Message
from ctxstream.adapters.langchain import ContextMiddleware
from ctxstream.adapters.openai_agents import ContextFilter
from ctxstream.adapters.pydantic_ai import ContextCapability
from ctxstream.processors import build_context
from ctxstream.streams.client import Client
from tests.soak.stack import PREFIX, Stack, running_stack
from tests.support.commands import run_ctxstream
from tests.support.model_apis import model_apis
from tests.support.waiting import TIMEOUT, wait_until

BUDGET = 200_000
"""The longest conversation fits, so that every interface passes all of it on."""
SETTINGS = {"max_context_tokens": BUDGET}
CALLS, ROUNDS = 9, 7
_AGENT = """
import os, sys, urllib.request
url, body = os.environ["OPENAI_BASE_URL"] + "/chat/completions", open(sys.argv[1], "rb").read()
answer = urllib.request.urlopen(urllib.request.Request(url, body, {"content-type": "application/json"}))
assert answer.headers["x-ctxstream-outcome"] == "managed"
"""

Call = Callable[[int], Awaitable[Sequence[Any]]]
"""It asks for a request with the conversation's first so many messages, and returns the request's messages."""


async def measure(stack: Stack, length: int) -> dict[str, float]:
    """Return the CPU of the interfaces that run in the caller's process, and the wait for the others."""
    chat = Author(length).chat(length + 1)
    rounds = [
        {name: await _later_call(call, chat, time.process_time) for name, call in _local(chat).items()}
        for _ in range(ROUNDS)
    ]
    times = {f"{name} (CPU)": median(one[name] for one in rounds) for name in rounds[0]}
    async with AsyncExitStack() as cleanup:
        client = await cleanup.enter_async_context(Client(stack.broker.address, prefix=PREFIX))
        http = await cleanup.enter_async_context(httpx.AsyncClient(timeout=TIMEOUT, trust_env=False))
        model = await cleanup.enter_async_context(model_apis())
        gateway, console = stack.commands.worker("gateway"), stack.commands.worker("console")
        cleanup.callback(gateway.stop)
        cleanup.callback(console.stop)

        async def by_client(end: int) -> Any:
            reply = await client.send(f"client-{length}", _unsent(chat, end), settings=SETTINGS)
            return reply.request["messages"]

        async def by_http(end: int) -> Any:
            turn = {"messages": _unsent(chat, end), "settings": SETTINGS}
            reply = await http.post(f"{gateway.url}/v1/sessions/http-{length}/turns", json=turn)
            return reply.json()["request"]["messages"]

        times["client"] = await _later_call(by_client, chat, time.perf_counter)
        times["turns API"] = await _later_call(by_http, chat, time.perf_counter)
        wait_until(lambda: f"http-{length}" in console.get("/api/sessions").text, "the console to list the session")
        pages = [await _wait_for(console.get, f"/api/session?id=http-{length}") for _ in range(ROUNDS)]
        require(all(page.is_success for _, page in pages), "the console did not show the session")
        times["console"] = median(wait for wait, _ in pages)

        file = stack.folder / f"chat-{length}.jsonl"
        file.write_text(json.dumps({"id": "chat", "model": "gpt-4o", "messages": chat}))
        for name, *arguments in (
            ("wrap", f"--set=gateway.upstreams.openai={model.url}/v1", "--", sys.executable, "-c", _AGENT, file),
            ("inspect", "chat", "--file", file),
            ("replay", file, "--jobs=1"),
            ("tune", file, "--jobs=1"),
        ):
            # These commands would use the brokers if the environment named them.
            run = partial(run_ctxstream, name, f"--set=max_context_tokens={BUDGET}", *arguments, timeout=600)
            times[name], ended = await _wait_for(run)
            require(not ended.returncode, f"{name} failed: {ended.stderr}")
    return times


def _local(chat: list[Message]) -> dict[str, Call]:
    """Each framework's own objects are made beforehand, as they would be in an agent's state."""
    objects, middleware = convert_to_messages(chat), ContextMiddleware(settings=SETTINGS)
    agent, context_filter = agents.Agent("bench", model="gpt-4o"), ContextFilter(settings=SETTINGS)
    capability, run = ContextCapability(settings=SETTINGS), SimpleNamespace(conversation_id="bench")
    turns = [
        ai.ModelRequest.user_text_prompt(one["content"])
        if one["role"] == "user"
        else ai.ModelResponse([ai.TextPart(one["content"])])
        for one in chat
    ]

    async def trimming(end: int) -> Any:
        return trim(objects[:end], BUDGET, count_afresh)

    async def library(end: int) -> Any:
        return build_context(chat[:end], SETTINGS).request["messages"]

    async def langchain(end: int) -> Any:
        request = ModelRequest(model=None, messages=objects[:end])
        return await middleware.awrap_model_call(request, lambda changed: asyncio.sleep(0, changed.messages))

    async def openai_agents(end: int) -> Any:
        return (await context_filter(CallModelData(ModelInputData(chat[:end], None), agent, None))).input

    async def pydantic_ai(end: int) -> Any:
        request = ModelRequestContext(
            model=TestModel(),
            messages=turns[:end],
            model_settings=None,
            model_request_parameters=ModelRequestParameters(),
        )
        return (await capability.prepare_model_request(run, request)).messages

    adapters = {"LangChain": langchain, "Agents SDK": openai_agents, "Pydantic AI": pydantic_ai}
    return {"trim_messages": trimming, "library, on a plain list": library, **adapters}


def _ends(chat: list[Message]) -> range:
    """Return how many messages the conversation has at each call. The last of them is always the user's."""
    return range(len(chat) - 2 * CALLS, len(chat) + 1, 2)


def _unsent(chat: list[Message], end: int) -> list[Message]:
    return chat[0 if end == _ends(chat)[0] else end - 2 : end]


async def _later_call(call: Call, chat: list[Message], clock: Callable[[], float]) -> float:
    """Return the median of the calls that follow a session's first."""
    seconds = []
    for end in _ends(chat):
        started = clock()
        messages = await call(end)
        seconds.append(clock() - started)
        require(len(messages) == end, f"{call.__name__} did not pass on the whole history")
    return median(seconds[1:]) * 1e3


async def _wait_for(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    value = await asyncio.to_thread(function, *arguments)
    return (time.perf_counter() - started) * 1e3, value


def rows(lengths: Sequence[int]) -> list[Row]:
    with running_stack() as stack:
        stack.commands.worker("process")
        times = {length: asyncio.run(measure(stack, length)) for length in lengths}
    columns = {f"{length}_messages_ms": one for length, one in times.items()}
    return [{"interface": name, **{key: one[name] for key, one in columns.items()}} for name in times[lengths[0]]]


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        measured = rows([int(length) for length in sys.argv[1:]])
    print(json.dumps(measured))
