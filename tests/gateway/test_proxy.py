import asyncio
import gzip
import json
import re
from itertools import islice

import pytest
from aiohttp import web

from ctxstream.cli.local.child import free_port
from ctxstream.gateway.state import Gateway
from ctxstream.processors import ConfigError
from ctxstream.processors.testing import assistant, user
from ctxstream.streams.config import Configuration
from ctxstream.streams.kafka.topics import ensure_topics
from tests.support import garden
from tests.support.counting import tokens_of_request
from tests.support.model_apis import failure
from tests.support.topics import read_all
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.kafka
PATH = "/v1/chat/completions"
SHORT = {"model": "gpt-5.4", "messages": [user("Hello")]}
LONG = {"model": "gpt-5.4", "messages": list(islice(garden.chat(), 61))}
OVERFLOW = {"code": "context_length_exceeded", "message": "Your input exceeds the context window of this model."}
STREAM = {"content-type": "text/event-stream"}


def outcome_of(response):
    return response.headers["x-ctxstream-outcome"], response.headers.get("x-ctxstream-reason")


async def test_unknown_fields_and_headers_pass_both_ways_and_ours_give_the_sizes(start_proxy, model, key):
    async def with_headers(request, usual):
        usual.headers.extend([("x-request-id", "r1"), ("set-cookie", "a=1"), ("set-cookie", "b=2")])
        return usual

    http, model.script = await start_proxy(), [with_headers]
    extra = {"seed": 2**70, "new_feature": {"on": None}, "stream": True}
    headers = {
        "x-new": "1",
        "x-ctxstream-session": "s",
        "connection": "x-hop",
        "x-hop": "1",
        "content-encoding": "gzip",
    }

    response = await http.post(
        f"{PATH}?api-version=a%2Fb", content=gzip.compress(json.dumps(LONG | extra).encode()), headers=headers
    )
    http.cookies.clear()
    await http.post(PATH, json=SHORT)

    sent = model.calls[0]
    assert sent.path == f"{PATH}?api-version=a%2Fb" and sent.body.items() >= extra.items()
    assert (sent.headers["authorization"], sent.headers["x-new"]) == (f"Bearer {key}", "1")
    assert not any(name in sent.headers for name in ("x-ctxstream-session", "x-hop", "content-encoding"))
    assert (response.headers["x-request-id"], response.headers.get_list("set-cookie")) == ("r1", ["a=1", "b=2"])
    assert "cookie" not in model.calls[1].headers
    assert int(response.headers["x-ctxstream-tokens-after"]) == tokens_of_request(sent.body) <= 1500
    assert int(response.headers["x-ctxstream-tokens-before"]) == pytest.approx(tokens_of_request(LONG), rel=0.01)


async def test_a_stream_is_relayed_byte_for_byte_as_it_arrives(start_proxy, model):
    pieces = [
        b": ping\r\n\r\n",
        b'data: {"choices": [{"delta": {"content": "\xe4\xbd',
        b'\xa0"}}]}\r\n\r\n',
        b"data:[DONE]",
    ]
    received = asyncio.Queue()

    async def in_step(request, usual):
        response = web.StreamResponse(headers=STREAM)
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            assert await received.get() == piece
        return response

    http, model.script, chunks = await start_proxy(), [in_step], []
    async with http.stream("POST", PATH, json=SHORT) as response:
        async for chunk in response.aiter_raw():
            chunks.append(chunk)
            received.put_nowait(chunk)

    assert chunks == pieces


@pytest.mark.parametrize("has_begun", [False, True])
async def test_a_caller_that_hangs_up_stops_the_model(start_proxy, model, has_begun):
    reached, stopped = asyncio.Event(), asyncio.Event()

    async def endless(request, usual):
        if has_begun:
            await web.StreamResponse(headers=STREAM).prepare(request)
        reached.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    http, model.script = await start_proxy(), [endless]
    call = asyncio.create_task(http.post(PATH, json=SHORT))
    await asyncio.wait_for(reached.wait(), TIMEOUT)
    assert "ctxstream_proxy_open_calls 1" in (await http.get("/metrics")).text
    call.cancel()

    await asyncio.wait_for(stopped.wait(), TIMEOUT)
    assert "ctxstream_proxy_open_calls 0" in (await http.get("/metrics")).text


async def test_over_http_1_0_a_cut_stream_ends_with_an_error(start_proxy, model):
    async def cut(request, usual):
        return web.Response(body=b'data: {"choices": []}\n\n', headers=STREAM)

    http, model.script, body = await start_proxy(), [cut], json.dumps(SHORT)
    reader, writer = await asyncio.open_connection("127.0.0.1", http.base_url.port)
    writer.write(f"POST {PATH} HTTP/1.0\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())

    assert "error" in json.loads((await reader.read()).rpartition(b"data:")[2])
    writer.close()


@pytest.mark.parametrize("status", [307, 400, 401, 429, 529])
async def test_the_providers_errors_and_redirects_come_as_they_are_and_are_not_retried(start_proxy, model, status):
    headers = {"retry-after": "7", "location": f"{model.url}/elsewhere"}
    http, model.script = await start_proxy(), [failure(status, {"message": "No. " * 50_000}, headers)]

    response = await http.post(PATH, json=SHORT)

    assert (response.status_code, response.headers["retry-after"], len(model.calls)) == (status, "7", 1)
    assert response.text == json.dumps({"error": {"message": "No. " * 50_000}})


@pytest.mark.parametrize(("failures", "status"), [(1, 200), (3, 200), (20, 400)])
async def test_an_overflow_is_retried_with_smaller_requests(start_proxy, model, failures, status):
    http, model.script = await start_proxy(), [failure(400, OVERFLOW)] * failures

    response = await http.post(PATH, json=LONG)

    sizes = [tokens_of_request(call.body) for call in model.calls]
    assert response.status_code == status and sizes == sorted(set(sizes), reverse=True) and 1 < len(sizes) < 10
    assert sizes[-1] == int(response.headers["x-ctxstream-tokens-after"])


async def test_an_unknown_model_gets_the_whole_request_until_it_refuses(start_proxy, model, commands):
    commands.worker("process")  # Unlike the shared one, it has no budget.
    http, model.script = (
        await start_proxy(prefix=commands.service.prefix, max_context_tokens=None),
        [failure(400, OVERFLOW)],
    )
    messages = [user(" ".join(map(str, range(50_000))))]

    response = await http.post(PATH, json={"model": "house-model", "messages": messages})

    first, second = (call.body for call in model.calls)
    assert first["messages"] == messages and tokens_of_request(first) > 125_000
    assert response.status_code == 200 and tokens_of_request(second) < 0.75 * tokens_of_request(first)


async def test_after_an_overflow_within_a_stream_the_callers_retry_is_smaller(start_proxy, model):
    async def failed(request, usual):
        event = {"type": "response.failed", "response": {"error": OVERFLOW}}
        return web.Response(text=f"data: {json.dumps(event)}\n\n", headers=STREAM)

    http, model.script = await start_proxy(), [failed]
    for _ in range(2):
        await http.post("/v1/responses", json={"model": "gpt-5.4", "input": LONG["messages"]})

    assert tokens_of_request(model.calls[0].body) > tokens_of_request(model.calls[1].body)


async def test_server_tools_and_a_prefill_reach_the_model_as_they_came(start_proxy, model):
    search = {"type": "server_tool_use", "id": "srvtoolu_01", "name": "web_search", "input": {"query": "leeks"}}
    page = {"type": "web_search_result", "url": "https://example.com", "title": "Leeks", "encrypted_content": "abc"}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_01", "content": [page]}
    history = [
        user("Search"),
        assistant([search, found, {"type": "text", "text": "Here"}]),
        user("As JSON"),
        assistant("{"),
    ]
    tools = [{"type": "web_search_20250305", "name": "web_search"}]

    response = await (await start_proxy()).post(
        "/v1/messages", json={"model": "claude-haiku-4-5", "messages": history, "tools": tools}
    )

    sent = model.calls[0].body
    assert outcome_of(response) == ("managed", None)
    assert (sent["messages"], sent["tools"]) == (history, tools)


UNMANAGED = [
    ("/v1/responses", {"model": "gpt-5.4", "input": "And?", "previous_response_id": "resp_1"}, "previous_response_id"),
    ("/v1beta/models/gemini-3.8-flash:generateContent", {"cachedContent": "c", "contents": []}, "cachedContent"),
    ("/v1/messages", SHORT | {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
    ("/v1/embeddings", {"model": "small", "input": "Hello"}, "other_path"),
    (PATH, [], "invalid_turn"),
    (PATH, {"model": "gpt-5.4", "messages": ["Hello"]}, "invalid_turn"),
    (PATH, {"model": "gpt-5.4", "messages": [{"role": "system", "content": 1}, user("Hi")]}, "invalid_turn"),
    (PATH, {"model": "gpt-5.4", "messages": [{"role": "wizard", "content": "Hi " * 2000}]}, "invalid_turn"),
    (PATH, {"model": "gpt-4", "messages": [{"role": "system", "content": "Rule. " * 9000}, user("Hi")]}, "cannot_fit"),
]


async def test_what_cannot_be_managed_is_forwarded_unchanged_and_says_why(start_proxy, model):
    http = await start_proxy()
    for path, body, reason in UNMANAGED:
        raw = json.dumps(body, indent=1).encode()

        response = await http.post(path, content=raw)

        assert (response.status_code, model.calls[-1].raw, outcome_of(response)) == (200, raw, ("unchanged", reason))
    assert 'api="openai",outcome="unchanged",reason="cannot_fit"} 1' in (await http.get("/metrics")).text


@pytest.mark.parametrize(
    "redaction", [{"redact": True}, {"profiles": {"new": {"redact_patterns": ["x"], "share": 0.1}}}]
)
async def test_with_redaction_it_is_refused_instead(start_proxy, model, redaction):
    http = await start_proxy(**redaction)

    for path, body, _ in UNMANAGED:
        response = await http.post(path, json=body)
        assert (response.status_code, response.json()["error"]["code"]) == (422, "unredacted")

    assert model.calls == [] and (await http.get("/v1/models")).is_success


async def test_with_redaction_no_part_of_a_history_goes_unmasked(start_proxy, model):
    http, secret = await start_proxy(redact=True), "sk-proj-" + "a1B2" * 12
    said = f"The key is {secret}"
    bodies = {
        PATH: {"messages": [user(said), assistant(said)]},
        "/v1/responses": {"instructions": said, "input": said},
        "/v1/messages": {"system": said, "messages": [user(said)]},
        "/v1beta/models/m:generateContent": {
            "system_instruction": {"parts": {"text": said}},
            "contents": {"parts": [{"text": said}]},
        },
    }

    for path, body in bodies.items():
        assert (await http.post(path, json={"model": "m", **body})).is_success
        assert model.calls[-1].raw.count(b"The key is") == 2 and secret.encode() not in model.calls[-1].raw


async def test_with_redaction_the_other_fields_are_masked_too(start_proxy, model):
    def body(words):
        tool = {"type": "function", "function": {"name": "find", "description": f"Use {words}"}}
        prediction = {"type": "content", "content": words}
        return {"model": "m", "messages": [user("Hi")], "tools": [tool], "prediction": prediction, "user": words}

    http = await start_proxy(redact=True)
    assert (await http.post(PATH, json=body("sk-proj-" + "a1B2" * 12))).is_success
    assert model.calls[-1].body == body("[redacted]")


@pytest.mark.parametrize("away", ["timeout", "unavailable"])
async def test_with_no_workers_or_no_kafka_the_gateway_shortens_and_masks_by_itself(start_proxy, model, service, away):
    await ensure_topics(service)
    where = {"prefix": service.prefix} if away == "timeout" else {"brokers": f"127.0.0.1:{free_port()}"}
    http, redacting = [await start_proxy({"deadline_seconds": 0.3}, **where, redact=on) for on in (False, True)]
    while away == "timeout" and (await http.get("/readyz")).status_code != 200:
        pass

    said = user("The key is sk-proj-" + "a1B2" * 12)
    body = LONG | {"messages": [*LONG["messages"][:-1], said]}

    responses = [await one.post(PATH, json=body) for one in (http, redacting)]

    assert [outcome_of(one) for one in responses] == [("managed", away)] * 2
    assert [call.body["messages"][-1] for call in model.calls] == [said, user("The key is [redacted]")]
    assert all(tokens_of_request(call.body) <= 1500 for call in model.calls)
    assert f'api="openai",outcome="managed",reason="{away}"}} 1' in (await http.get("/metrics")).text


async def test_observing_forwards_every_byte_and_leaves_traffic_to_replay(start_proxy, model, served, settled):
    http, model.script = await start_proxy({"mode": "observe"}), [failure(400, OVERFLOW)]
    bodies = [json.dumps(LONG | {"messages": LONG["messages"][:end]}, indent=1).encode() for end in (57, 59, 61)]

    responses = [await http.post(PATH, content=body) for body in bodies]

    assert [call.raw for call in model.calls] == bodies and outcome_of(responses[-1]) == ("observed", None)
    await settled()
    after = int(re.search(r'outcome="observed",stage="after"} (\d+)', (await http.get("/metrics")).text)[1])
    session = responses[0].headers["x-ctxstream-session"]
    options = ("--topic", "--session", session, "--set", "max_context_tokens=1500", "--json")
    report = json.loads((await asyncio.to_thread(served.run, "replay", *options)).stdout)["new"]
    assert (report["requests"], report["errors"], report["tokens"]) == (3, 0, after)


def test_observing_and_redaction_exclude_each_other():
    with pytest.raises(ConfigError, match="observe"):
        Gateway(Configuration({"redact": True, "gateway": {"mode": "observe"}}))


async def test_each_path_goes_to_its_providers_base_url_and_cannot_leave_it(start_proxy, model):
    http = await start_proxy({"upstreams": {"openai": f"{model.url}/o/v9/", "anthropic": f"{model.url}/a"}})

    for headers in ({}, {"anthropic-version": "2023-06-01"}):
        await http.get("/v1/models?limit=2", headers=headers)
    paths = ("/v1/%2e%2e/%2e%2e/admin", "/v1/a/..%2f..%2fb", "/chat/completions", "/v1beta/models")
    refused = [await http.get(path) for path in paths]

    assert [call.path for call in model.calls] == ["/o/v9/models?limit=2", "/a/v1/models?limit=2"]
    assert {response.status_code for response in refused} == {404}
    assert "must end in /v1" in refused[2].text and "set gateway.upstreams.gemini" in refused[3].text


async def test_the_proxy_needs_the_token_keeps_it_and_refuses_large_bodies(start_proxy, model, monkeypatch):
    monkeypatch.setenv("TOKEN", "open-sesame")
    http, token = (
        await start_proxy({"token_env": "TOKEN", "max_body_bytes": 2000}),
        {"x-ctxstream-token": "open-sesame"},
    )

    statuses = [
        (await http.post(PATH, json=body, headers=headers)).status_code
        for body, headers in ((SHORT, {}), (LONG, token))
    ]
    response = await http.post(PATH, json=SHORT, headers=token)

    assert statuses == [401, 413] and "open-sesame" not in str([call.headers for call in model.calls])
    assert (await http.get(f"/v1/sessions/{response.headers['x-ctxstream-session']}", headers=token)).status_code == 404


async def test_keys_reach_no_topic_log_or_metric(served, model, key, start_proxy):
    upstreams = model.upstreams | {"gemini": f"http://127.0.0.1:{free_port()}"}
    options = ("--set", f"gateway.upstreams={json.dumps(upstreams)}", "--set", "log_level=debug")
    gateway, http = await asyncio.to_thread(served.worker, "gateway", *options), await start_proxy()
    model.script = [failure(400, OVERFLOW | {"for": key})]
    calls = {
        PATH: LONG | {"api_key": key},
        "/v1/responses": {"model": "m", "input": "Hi", "tools": [{"type": "mcp", "authorization": key}]},
        "/v1/messages": SHORT | {"mcp_servers": [{"authorization_token": key}]},
        f"/v1beta/models/m:generateContent?key={key}": {"contents": [{"parts": [{"text": "Hi"}]}]},
    }

    responses = [
        await http.post(gateway.url + path, json=body, headers={"x-api-key": key}) for path, body in calls.items()
    ]
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.http_port)
    writer.write(f"GET /v1/models HTTP/1.1\r\nx-api-key {key}\r\n\r\n".encode())
    assert b" 400 " in await reader.readline()
    writer.close()

    assert [response.status_code for response in responses] == [200, 200, 200, 502]
    assert all(key in call.raw.decode() for call in model.calls)
    names = served.service.names
    topics = [await read_all(served.service, name) for name in (names.turns, names.contexts, names.dead_letters)]
    assert "context_length_exceeded" in str(topics)
    assert key not in str([topics, gateway.get("/metrics").text, responses[-1].text, gateway.stop(), gateway.output()])
