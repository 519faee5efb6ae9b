import json
from urllib.parse import quote

import jsonschema
import pytest
from openapi_pydantic import OpenAPI

from ctxstream.cli.local.child import free_port
from ctxstream.processors.testing import user
from ctxstream.streams.client import Client
from ctxstream.streams.kafka.topics import ensure_topics
from tests.support.topics import read_all
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.kafka


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


async def test_a_session_is_written_read_and_forgotten_through_either_of_two_gateways(start_gateway, session_id):
    one, other, path = await start_gateway(), await start_gateway(), f"/v1/sessions/{session_id}"
    assert code_of(await one.get(path)) == (404, "not_found")

    await one.post(f"{path}/turns", json={"id": "1", "message": user("Hello")})
    reply = await other.post(f"{path}/turns", json={"id": "2", "message": user("Again"), "metadata": 2**70})

    assert reply.json()["request"]["messages"] == [user("Hello"), user("Again")]
    assert (reply.status_code, reply.json()["seq"], reply.json()["metadata"]) == (200, 2, 2**70)
    assert [message["id"] for message in (await one.get(path)).json()["messages"]] == ["1", "2"]
    assert (await one.get(f"{path}/turns", params={"limit": 1, "before": "2"})).json()["messages"][0]["id"] == "1"
    assert (await other.delete(path)).json()["status"] == "stored"
    assert (await one.get(path)).json().items() >= {"state": "forgotten", "messages": []}.items()


async def test_replies_are_those_on_kafka(start_gateway, served, session_id):
    http = await start_gateway()
    turns = [{"message": user("Hi")}, {"message": user("Hi"), "emit": False}, {"op": "nonsense"}]

    replies = [(await http.post(f"/v1/sessions/{session_id}/turns", json=turn)).json() for turn in turns]

    records = await read_all(served.service, served.service.names.contexts)
    assert replies == [json.loads(record.value) for record in records if record.key == session_id.encode()]


@pytest.mark.parametrize("name", ["a/b c?d#e", "{braces}", "会话 %41"])
async def test_with_no_token_any_id_names_the_session_that_kafka_users_see(start_gateway, served, session_id, name):
    http = await start_gateway()
    await http.post(f"/v1/sessions/{quote(session_id + name, safe='')}/turns", json={"message": user("Hello")})

    async with Client(served.service.brokers, prefix=served.service.prefix, timeout=TIMEOUT) as client:
        assert len((await client.history(session_id + name)).messages) == 1


async def test_errors_have_fitting_statuses_and_the_documented_shape(start_gateway, session_id):
    http, path = await start_gateway(), f"/v1/sessions/{session_id}"
    for number in "12":
        await http.post(f"{path}/turns", json={"id": number, "message": user("Hello"), "owner": "ada"})
    bodies = [
        ({"content": b"{"}, 400, "invalid_turn"),
        ({"json": []}, 400, "invalid_turn"),
        ({"json": {"mesage": user("Hi")}}, 400, "invalid_turn"),
        ({"json": {"id": 5, "message": user("Hi")}}, 400, "invalid_turn"),
        ({"json": {"session_id": "another", "message": user("Hi")}}, 400, "invalid_turn"),
        ({"content": b"not gzip", "headers": {"content-encoding": "gzip"}}, 400, "invalid_turn"),
        ({"json": {"parent_id": "1", "message": user("Hi"), "owner": "ada"}}, 409, "conflict"),
        ({"json": {"parent_id": "0", "message": user("Hi"), "owner": "ada"}}, 409, "history_gap"),
        ({"json": {"id": "1", "message": user("Hi"), "owner": "ada"}}, 409, "superseded"),
        ({"json": {"message": user("Hi")}}, 409, "conflict"),
        ({"json": {"message": user("x" * 2**23)}}, 413, "too_large"),
        ({"json": {"emit": True, "overrides": {"max_context_tokens": 1}, "owner": "ada"}}, 422, "cannot_fit"),
    ]
    responses = [await http.post(f"{path}/turns", **body) for body, _, _ in bodies]
    responses += [await http.get(path, params=query) for query in ({"limit": "many"}, {"onwer": "bo"}, {"owner": "bo"})]
    responses += [await http.delete(path, params={"owner": "bo"}), await http.put(path), await http.get(f"{path}/x/y")]

    assert list(map(code_of, responses)) == [
        *((status, code) for _, status, code in bodies),
        *[(400, "invalid_turn")] * 2,
        *[(409, "conflict")] * 2,
        (405, "method_not_allowed"),
        (404, "not_found"),
    ]
    document = (await http.get("/openapi.json")).json()
    documented = document["paths"]["/v1/sessions/{id}/turns"]["post"]["responses"]
    for response in [*responses, await http.post(f"{path}/turns", json={"emit": True})]:
        schema = documented[str(response.status_code)]["content"]["application/json"]["schema"]
        jsonschema.validate(response.json(), schema | {"components": document["components"]})
    assert OpenAPI.model_validate(document).paths.keys() == {"/v1/sessions/{id}", "/v1/sessions/{id}/turns"}


async def test_with_no_worker_a_turn_times_out_and_names_the_id_to_send_again(start_gateway, service):
    await ensure_topics(service)
    http = await start_gateway({"deadline_seconds": 1}, prefix=service.prefix)
    while (await http.get("/readyz")).status_code != 200:
        pass

    response = await http.post("/v1/sessions/s/turns", json={"message": user("Hello")})

    assert code_of(response) == (504, "timeout")
    assert response.json()["turn_id"] in response.json()["error"]["message"]


async def test_with_no_kafka_the_gateway_is_live_but_unready(start_gateway):
    http = await start_gateway({"deadline_seconds": 0.2}, brokers=f"127.0.0.1:{free_port()}")

    assert code_of(await http.post("/v1/sessions/s/turns", json={"message": user("Hello")})) == (503, "unavailable")
    assert [(await http.get(path)).status_code for path in ("/healthz", "/readyz")] == [200, 503]
    metrics = (await http.get("/metrics")).text
    assert 'ctxstream_gateway_responses_total{route="turns",status="503"} 1' in metrics
    assert 'ctxstream_ready{worker="gateway"} 0' in metrics
