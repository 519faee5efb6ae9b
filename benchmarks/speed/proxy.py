"""The gateway's proxy beside Headroom's, on the same Chat Completions calls to a local stub."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import count, product, zip_longest
from statistics import median, quantiles
from typing import NamedTuple

import aiohttp
import psutil
from aiohttp import web

from benchmarks.speed.contenders import contenders
from benchmarks.speed.measuring import Row, Run, require, taking_turns
from benchmarks.speed.peers.headroom import HeadroomProxy
from benchmarks.speed.workloads import Author, Message
from ctxstream.cli.local.child import free_port
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.testing import system, user
from ctxstream.replay.files import Conversation
from tests.support.counting import tokens_of_request, tokens_of_text
from tests.support.model_apis import ModelApis, model_apis
from tests.support.waiting import TIMEOUT

_keys = count()


class _Proxy(NamedTuple):
    name: str
    url: str
    pids: dict[str, int]


class _Bench(NamedTuple):
    model: ModelApis
    http: aiohttp.ClientSession
    proxies: list[_Proxy]

    async def call(self, proxy: _Proxy, key: str, body: bytes) -> float:
        """The milliseconds until the whole answer has come."""
        headers = {"authorization": f"Bearer sk-{key}", "content-type": "application/json"}
        started = time.perf_counter()
        async with self.http.post(f"{proxy.url}/v1/chat/completions", data=body, headers=headers) as response:
            answer = await response.read()
        waited = (time.perf_counter() - started) * 1e3
        require(response.status == 200 and b"Water less" in answer, f"{proxy.name} answered {answer[:200]!r}")
        require(response.headers.get("x-ctxstream-outcome", "managed") == "managed", "a call was not managed")
        return waited


def measure_cpu(run: Run) -> list[Row]:
    """One call at a time, where nothing is batched, and eight. The stub reports usage, as a real model does."""

    async def measure(bench: _Bench) -> list[Row]:
        rows, rounds, bench.model.count = [], run.size(2, 1), _input_tokens
        for proxy in bench.proxies:
            await _play(bench, proxy, [Conversation("", _history(Author(), 30_000), None, None, 0)], 1)
        for workload, at_once in product((run.workloads.agent, run.workloads.support), (1, 8)):
            totals: dict[str, Counter[str]] = defaultdict(Counter)
            half = workload.conversations[at_once > 1 :: 2]  # Neither proxy sees a conversation twice.
            for number, proxy in taking_turns(bench.proxies, rounds):
                totals[proxy.name].update(await _play(bench, proxy, half[number::rounds], at_once))
            rows.append(
                {"workload": workload.name, "at_once": at_once, **_cpu_row(totals["ctxstream"], totals["headroom"])}
            )
        return rows

    return _run(run.workloads.agent.budget, measure)


def measure_latency(run: Run) -> list[Row]:
    """Tool loops that go on from a history of each size. It fits the budget, so all of it is forwarded."""

    async def added_ms(bench: _Bench, size: int) -> Row:
        author, direct, waits = Author(size), _Proxy("direct", bench.model.url, {}), defaultdict(list)
        bench.model.count = lambda _: size
        for _ in range(run.size(5, 1)):
            history, key = _history(author, size), str(next(_keys))
            for step in range(11):
                history += author.tool_use(1000 + step, 40)
                for proxy in (*bench.proxies, direct):
                    waits[proxy.name, step > 0].append(await bench.call(proxy, key, _body(history)))
                bench.model.calls.clear()
        row, base = {"tokens": size}, median(waits["direct", True])
        for name in (proxy.name for proxy in bench.proxies):
            row[f"{name}_p50_ms"] = median(waits[name, True]) - base
            row[f"{name}_p95_ms"] = quantiles(waits[name, True], n=20, method="inclusive")[-1] - base
            row[f"{name}_first_call_ms"] = median(waits[name, False]) - base
        return row

    async def measure(bench: _Bench) -> list[Row]:
        await added_ms(bench, 2_000)  # To warm up.
        return [await added_ms(bench, size) for size in (8_000, 100_000)]

    return _run(200_000, measure)


def measure_streams(run: Run) -> list[Row]:
    """Resident memory before and with this many answers under way, each to a history of 8,000 tokens."""
    author = Author()
    bodies = [_body(_history(author, 8_000), stream=True) for _ in range(run.size(500, 20))]

    async def measure(bench: _Bench) -> list[Row]:
        return [await _hold_open(bench, proxy, bodies) for proxy in bench.proxies]

    return _run(200_000, measure)


def _run(budget: int, measure: Callable[[_Bench], Awaitable[list[Row]]]) -> list[Row]:
    async def with_model(port: int, proxies: list[_Proxy]) -> list[Row]:
        async with model_apis(port) as model, aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            return await measure(_Bench(model, http, proxies))

    port = free_port()
    with contenders("proxy") as [ours], ExitStack() as cleanup:
        headroom = HeadroomProxy(ours.folder, f"http://127.0.0.1:{port}")
        cleanup.callback(headroom.kill)
        settings = [f"max_context_tokens={budget}", f"gateway.upstreams.openai=http://127.0.0.1:{port}/v1"]
        options = [f"--set={one}" for one in (*settings, "prefix=proxy", "gateway.deadline_seconds=60")]
        worker, gateway = (ours.commands.worker(name, *options) for name in ("process", "gateway"))
        headroom.wait_ready()
        pids = {"proxy": gateway.pid, "worker": worker.pid, "broker": ours.broker.child.pid}
        proxies = [_Proxy("ctxstream", gateway.url, pids), _Proxy("headroom", headroom.url, {"proxy": headroom.pid})]
        return asyncio.run(with_model(port, proxies))


async def _play(bench: _Bench, proxy: _Proxy, conversations: Sequence[Conversation], at_once: int) -> dict[str, float]:
    """The conversations advance together. Returns the calls, the tokens that the model got, and CPU seconds."""
    before, key, totals = _cpu_seconds(proxy), str(next(_keys)), Counter[str]()
    for layer in zip_longest(*map(_calls, conversations)):
        bodies = list(filter(None, layer))
        for start in range(0, len(bodies), at_once):
            await asyncio.gather(*(bench.call(proxy, key, body) for body in bodies[start : start + at_once]))
        totals.update(calls=len(bodies), tokens=sum(_input_tokens(seen.body) for seen in bench.model.calls))
        bench.model.calls.clear()
    await asyncio.sleep(0.2)  # For the last usage report.
    return {**totals, **{part: seconds - before[part] for part, seconds in _cpu_seconds(proxy).items()}}


def _calls(conversation: Conversation) -> Iterator[bytes]:
    messages, tools = conversation.messages, (conversation.settings or {}).get("tools")
    ends = (end for end, message in enumerate(messages) if end and message["role"] == "assistant")
    return (_body(messages[:end], **({"tools": tools} if tools else {})) for end in ends)


def _input_tokens(body: dict) -> int:
    return tokens_of_request(body) + tokens_of_text(dumps(body.get("tools", [])).decode())


def _cpu_seconds(proxy: _Proxy) -> dict[str, float]:
    return {part: sum(psutil.Process(pid).cpu_times()[:4]) for part, pid in proxy.pids.items()}


def _cpu_row(ours: Counter[str], theirs: Counter[str]) -> Row:
    calls = ours["calls"]
    return {
        "calls": calls,
        "gateway_ms": ours["proxy"] / calls * 1e3,
        "worker_ms": ours["worker"] / calls * 1e3,
        "headroom_ms": theirs["proxy"] / calls * 1e3,
        "share_of_headroom": (ours["proxy"] + ours["worker"]) / theirs["proxy"],
        "broker_ms": ours["broker"] / calls * 1e3,
        "tokens_a_call": ours["tokens"] / calls,
        "headroom_tokens_a_call": theirs["tokens"] / calls,
    }


async def _hold_open(bench: _Bench, proxy: _Proxy, bodies: list[bytes]) -> Row:
    begun, finish, key = asyncio.Semaphore(0), asyncio.Event(), str(next(_keys))

    async def slowly(request: web.Request, usual: web.Response) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        first, _, rest = usual.body.partition(b"\n\n")
        await response.write(first + b"\n\n")
        begun.release()
        await finish.wait()
        await response.write(rest)
        return response

    await bench.call(proxy, f"warm-{key}", bodies[0])
    process, bench.model.script = psutil.Process(proxy.pids["proxy"]), [slowly] * len(bodies)
    idle, calls = process.memory_info().rss, []
    for body in bodies:
        calls.append(asyncio.create_task(bench.call(proxy, key, body)))
        await asyncio.wait_for(begun.acquire(), TIMEOUT)
    busy = process.memory_info().rss
    finish.set()
    await asyncio.gather(*calls)
    return {"contender": proxy.name, "streams": len(bodies), "idle_mb": idle / 1e6, "with_streams_mb": busy / 1e6}


def _history(author: Author, tokens: int) -> list[Message]:
    history = [system(author.text(150)), user(author.text(300))]
    while tokens_of_request({"messages": history}) < tokens - 500:
        history += author.tool_use(len(history), 550)
    return history


def _body(messages: list[Message], **fields: object) -> bytes:
    return dumps({"model": "gpt-5.4", "messages": messages, **fields})
