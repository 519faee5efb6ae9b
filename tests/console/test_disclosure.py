"""What the console shows, and to whom: masking, erasure, access, and a log that has lost its start."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest
from aiohttp import ClientSession
from aiohttp.test_utils import TestClient, TestServer
from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete

from ctxstream.console import playback
from ctxstream.console.index import ListedSession
from ctxstream.console.server import Console
from ctxstream.gateway.server import serve
from ctxstream.gateway.state import Gateway
from ctxstream.processors.errors import ConfigError
from ctxstream.streams.config import ConfigSources, Configuration
from ctxstream.streams.kafka.connection import admin_client
from ctxstream.streams.system.tasks import stop_all
from tests.replay.traffic import BUDGET, say, support_chat
from tests.support.model_apis import model_apis
from tests.support.topics import read_all, send_turns
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.kafka

KEY = "sk-madeup0123456789madeup"


def configuration(service, *assignments):
    return Configuration.load(
        ConfigSources(None, (f"brokers={service.brokers}", f"prefix={service.prefix}", *assignments))
    )


@pytest.fixture
async def start():
    """Starts a console in this process, and returns an HTTP client for it."""
    async with AsyncExitStack() as stack:

        async def started(service, *assignments):
            console = Console(configuration(service, *assignments))
            stack.push_async_callback(stop_all, asyncio.create_task(console.follow()))
            client = await stack.enter_async_context(TestClient(TestServer(console.application())))
            client.console = console
            return client

        yield started


async def listed(client, search, until, **options):
    """Return the sessions that match, once the function `until` accepts them."""
    give_up_at = time.monotonic() + TIMEOUT
    while True:
        answer = await (await client.get("/api/sessions", params={"search": search}, **options)).json()
        if "sessions" in answer and until(answer["sessions"]):
            return answer["sessions"]
        assert time.monotonic() < give_up_at, answer
        await asyncio.sleep(0.1)


def with_requests(*counts):
    return lambda sessions: sorted(session["requests"] for session in sessions) == list(counts)


async def opened(client, session_id, find="", **options):
    return await (await client.get("/api/session", params={"id": session_id, "find": find}, **options)).json()


def places(answer):
    return [(stretch["place"], stretch["turns"]) for stretch in answer["found"]]


async def test_masking_that_was_turned_on_later_covers_earlier_requests_and_the_search(served, session_id, start):
    masking = {"redact": True, "redact_personal": ["email"]}
    turns = [
        say(session_id, "1", f"Celadon {KEY} ada@example.com"),
        say(session_id, "2", f"Glaze {KEY}", settings=masking),
    ]
    await send_turns(served.service, turns)
    client = await start(served.service)

    [session] = await listed(client, session_id, with_requests(2))
    answer = await opened(client, session_id, find=KEY[:12])

    assert session["words"] == "Glaze [redacted]"
    assert "Celadon [redacted] [email]" in str(answer) and KEY not in str(answer)
    assert places(answer) == [("absent", ["1", "2"])]
    assert await listed(client, f"{session_id} {KEY[:12]}", lambda _: True) == []


async def test_masking_that_the_operator_adds_takes_effect_without_a_restart(served, session_id, start):
    await send_turns(served.service, [say(session_id, "1", f"Celadon {KEY}")])
    client = await start(served.service)
    assert (await listed(client, session_id, bool))[0]["words"] == f"Celadon {KEY}"

    client.console.configure(configuration(served.service, "redact=true"))

    assert (await listed(client, session_id, bool))[0]["words"] == "Celadon [redacted]"


@pytest.mark.parametrize("compacted", [False, True])
async def test_a_reused_id_shows_nothing_from_before_its_forget(served, session_id, start, monkeypatch, compacted):
    forget = {"session_id": session_id, "op": "forget"}
    await send_turns(served.service, [say(session_id, "1", "Old secret"), forget, say(session_id, "2", "New start")])
    client = await start(served.service)

    [session] = await listed(client, session_id, lambda found: found and found[0]["requests"] and "New" in str(found))
    if compacted:  # Once Kafka has removed a session's first rows, the whole log is searched for its start.
        monkeypatch.setattr(ListedSession, "has_first_row", False)
    answer = await opened(client, session_id, find="secret")

    assert (session["words"], session["requests"]) == ("New start", 1)
    assert "Old" not in str(answer) and answer["has_start"] and places(answer) == [("absent", ["2"])]


async def test_a_lost_start_is_admitted_and_a_forget_counts_before_a_worker_takes_it(commands, start):
    service, worker = commands.service, commands.worker("process")
    again = {"session_id": "s", "id": "3", "op": "replace", "messages": [{"role": "user", "content": f"Anew {KEY}"}]}
    await send_turns(service, [say("s", "1", "Gone", settings={"redact": True}), say("s", "2", f"Kept {KEY}"), again])
    await send_turns(service, [again | {"id": "4", "messages": [{"role": "user", "content": "Once more"}]}])
    client = await start(service)
    await listed(client, "", with_requests(4))
    first, *_ = await read_all(service, service.names.session_log)
    async with admin_client(service) as admin:
        partition = TopicPartition(service.names.session_log, first.partition)
        await admin.delete_records({partition: RecordsToDelete(first.offset + 1)})

    answer = await opened(client, "s", find="once more")
    inspected = await asyncio.to_thread(commands.run, "inspect", "s", "--find", "once more")

    assert not answer["has_start"] and KEY not in str(answer) and "Kept" not in str(answer)
    assert places(answer) == [("whole", ["4"])]
    assert "no longer holds the session's early turns" in inspected.stdout

    worker.kill()
    await send_turns(service, [{"session_id": "s", "op": "forget"}])
    assert (await opened(client, "s"))["error"]["code"] == "not_found"
    await listed(client, "", lambda sessions: not sessions)


async def test_a_caller_sees_only_its_own_sessions(served, session_id, start, monkeypatch):
    monkeypatch.setenv("ACME", "acme-token")
    own, *others = (f"{scope}{session_id}" for scope in ("gateway:token:acme:", "gateway:token:rival:", ""))
    await send_turns(served.service, [say(name, "1", "Hello") for name in (own, *others)])
    await listed(await start(served.service), session_id, with_requests(1, 1, 1))
    client, headers = await start(served.service, "gateway.token_env.acme=ACME"), {"authorization": "Bearer acme-token"}

    assert [session["id"] for session in await listed(client, session_id, bool, headers=headers)] == [own]
    assert "rival" not in await (await client.get("/api/sessions?caller=", headers=headers)).text()
    assert (await (await client.get("/api/sessions?caller=rival", headers=headers)).json())["sessions"] == []
    assert (await opened(client, own, headers=headers))["session"]["id"] == own
    for other in others:
        assert (await opened(client, other, headers=headers))["error"]["code"] == "not_found"
    for path in ("/api/sessions", f"/api/session?id={own}"):
        assert (await client.get(path, headers={"authorization": "Bearer wrong"})).status == 401


@pytest.mark.parametrize("anonymous", ["false", "true"])
async def test_with_no_tokens_it_answers_only_as_localhost(service, start, anonymous):
    client = await start(service, f"gateway.allow_anonymous={anonymous}")

    for headers in ({"host": "shop.example"}, {"origin": "https://shop.example"}):
        assert (await client.get("/api/sessions", headers=headers)).status == 403
    assert "default-src 'none'" in (await client.get("/")).headers["content-security-policy"]
    with pytest.raises(ConfigError, match="anyone who can reach"):
        Console(configuration(service, "http_host=0.0.0.0"))


@pytest.mark.parametrize(("mode", "last_matches"), [("manage", True), ("observe", False)])
async def test_a_proxied_request_counts_as_real_only_if_the_model_got_it(commands, start, mode, last_matches):
    service, messages = commands.service, support_chat("ada")["messages"]
    commands.worker("process", *BUDGET)
    async with model_apis() as model, ClientSession(headers={"authorization": "Bearer sk-key"}) as http:
        gateway = f"gateway.mode={mode}", f"gateway.upstreams.openai={model.upstreams['openai']}"
        config = configuration(service, BUDGET[1], f"gateway.deadline_seconds={TIMEOUT}", *gateway)
        client = await start(service, BUDGET[1], *gateway)
        async with serve(Gateway(config), "127.0.0.1", 0) as port:
            for count in (2, 46):
                url = f"http://127.0.0.1:{port}/v1/chat/completions"
                body = {"model": "gpt-5.4", "messages": messages[:count]}
                async with http.post(url, json=body, headers={"user-agent": "parcel-bot/1.0"}) as response:
                    assert response.status == 200
            [session] = await listed(client, "", with_requests(2))

    answer = await opened(client, session["id"])

    assert (session["client"], session["model"]) == ("parcel-bot", "gpt-5.4")
    assert (model.calls[-1].body["messages"] != messages[:46]) == last_matches
    assert [check["matches"] for check in answer["checks"]] == [True, last_matches]


async def test_a_replay_stops_at_its_limit_and_says_so(served, session_id, start, monkeypatch):
    monkeypatch.setattr(playback, "MAX_BYTES", 1000)
    await send_turns(served.service, [say(session_id, str(number), f"{number} " * 300) for number in range(5)])
    client = await start(served.service)
    await listed(client, session_id, with_requests(5))

    answer = await opened(client, session_id)

    assert answer["is_cut_short"] and [check["matches"] for check in answer["checks"]] == [True, True]
