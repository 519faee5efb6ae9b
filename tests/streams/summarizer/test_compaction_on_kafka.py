"""Compaction as a backend sees it, with both workers running on real Kafka."""

import asyncio
import json
import uuid
from contextlib import ExitStack
from itertools import islice
from types import SimpleNamespace

import pytest

from ctxstream.streams.client import Client
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.records.events import decode_summary_record
from tests.support import garden
from tests.support.commands import Commands
from tests.support.llm_server import Failure, HangUp, LlmServer, Text
from tests.support.topics import read_all, read_until

pytestmark = pytest.mark.kafka

BUDGET, THRESHOLD = 2000, 1600
PROSE = "The gardener has been overwatering."
BEHAVIOURS = {
    "working": Text(PROSE),
    "slow": Text(PROSE, delay=600),
    "down": HangUp(),
    "failing": Failure(503, message="frost-warning"),
    "musing": Text("<think>frost-warning, so first I", finish="length"),
}


@pytest.fixture(scope="module")
def stack(brokers, tmp_path_factory):
    """Both workers, with a profile and a scripted LLM for each behaviour."""
    prefix = f"test-{uuid.uuid4().hex[:10]}"
    with ExitStack() as resources:
        llms = {name: resources.enter_context(LlmServer(reply)) for name, reply in BEHAVIOURS.items()}
        profiles = {name: {"summarizer": llm.settings(backoff_seconds=0.01)} for name, llm in llms.items()}
        arguments = ["--set", f"profiles={json.dumps(profiles)}", "--set", f"max_context_tokens={BUDGET}"]
        commands = resources.enter_context(Commands(tmp_path_factory.mktemp("stack"), brokers, prefix))
        for worker in [commands.worker(name, *arguments, ready=False) for name in ("process", "summarize")]:
            worker.wait_ready()
        yield SimpleNamespace(service=ServiceConfig(brokers=brokers, prefix=prefix), llms=llms)


class Conversation:
    def __init__(self, service, client):
        self.service, self.client, self.id = service, client, uuid.uuid4().hex
        self.sent, self.replies = [], []

    async def say(self, messages, until=lambda reply: False, **options):
        """One message a turn. Returns the last reply that held a request."""
        for message in messages:
            self.sent.append(message)
            reply = await self.client.send(self.id, message, timeout=120, **options)
            if reply.request:
                assert reply.tokens.context <= BUDGET
                self.replies.append(reply)
                if until(reply):
                    break
        return self.replies[-1]

    async def summary_requests(self):
        records = await read_all(self.service, self.service.names.summary_requests)
        return [decode_summary_record(record.value) for record in records if record.key == self.id.encode()]

    async def await_the_llm_worker(self):
        def answered(records):
            return any(r.key == self.id.encode() and json.loads(r.value)["kind"] == "summary" for r in records)

        await read_until(self.service, self.service.names.session_log, answered)


@pytest.fixture
async def conversation(stack):
    async with Client(stack.service.brokers, prefix=stack.service.prefix) as client:
        yield Conversation(stack.service, client)


def at_threshold(reply):
    return reply.tokens.history >= THRESHOLD


async def test_the_summary_is_asked_for_at_80_percent_and_swapped_in_around_later_messages(stack, conversation):
    llm, messages, options = stack.llms["working"], garden.chat(), {"settings": {"profile": "working"}}
    llm.hold()

    await conversation.say(messages, until=at_threshold, **options)
    await asyncio.to_thread(llm.wait_for_calls, 1)
    meanwhile = list(islice(messages, 4))
    waiting = await conversation.say(meanwhile)

    [request] = await conversation.summary_requests()
    log = await read_all(stack.service, stack.service.names.session_log)
    turn_times = [json.loads(record.value)["at"] for record in log if record.key == conversation.id.encode()]
    assert len(conversation.sent) > 20
    assert request.requested_at == turn_times[-5] > turn_times[-7]
    assert (waiting.summary, waiting.request["messages"]) == (None, conversation.sent)

    llm.release()
    await conversation.await_the_llm_worker()
    swapped = await conversation.say(islice(messages, 2))

    shown = json.dumps(swapped.request)
    assert (swapped.summary.source, shown.count(PROSE)) == ("llm", 1)
    assert swapped.tokens.context < 0.6 * BUDGET
    assert swapped.request["messages"][-6:] == conversation.sent[-6:]
    assert [sent in swapped.request["messages"] for sent in conversation.sent[:3]] == [True, False, False]
    assert all(sent["content"] in shown or sent["content"] in llm.calls[0].prompt for sent in conversation.sent)

    await conversation.say(islice(messages, 60), until=lambda reply: reply.tokens.context >= THRESHOLD)
    await asyncio.to_thread(llm.wait_for_calls, 2)
    assert PROSE in llm.calls[1].prompt


@pytest.mark.parametrize("large_results", [1, 2])
async def test_no_llm_is_asked_while_clearing_old_results_is_enough(conversation, large_results):
    sizes = [200 // large_results] * large_results + [2] * (10 - large_results)
    loop = [message for number, rows in enumerate(sizes) for message in garden.reading(number, rows)]
    settings = {"profile": "working", "summary_max_tokens": 1}
    before = await conversation.say([garden.question(0), *loop], settings=settings)
    assert before.tokens.context == before.tokens.history < THRESHOLD

    after = await conversation.say(garden.reading(10, 40))

    results = [message["content"] for message in after.request["messages"] if message["role"] == "tool"]
    assert at_threshold(after) and len(conversation.sent) > 20
    assert ["cleared" in result for result in results] == [index < large_results for index in range(11)]
    assert await conversation.summary_requests() == []


async def test_replies_go_on_with_a_local_summary_while_a_slow_llm_has_not_answered(stack, conversation):
    messages = garden.chat()
    await conversation.say(messages, until=at_threshold, settings={"profile": "slow"})
    await asyncio.to_thread(stack.llms["slow"].wait_for_calls, 1)

    reply = await conversation.say(islice(messages, 40))

    assert reply.tokens.history > BUDGET
    assert reply.summary.source == "local"
    assert "B-0000" in json.dumps(reply.request)
    assert len(await conversation.summary_requests()) == 1


@pytest.mark.parametrize(
    ("profile", "reason"), [("down", "unavailable"), ("failing", "unavailable"), ("musing", "cut_off")]
)
async def test_a_failure_ends_as_a_local_summary_with_its_reason(conversation, profile, reason):
    messages = garden.chat()
    await conversation.say(messages, until=at_threshold, settings={"profile": profile})
    await conversation.await_the_llm_worker()

    reply = await conversation.say(islice(messages, 2))

    assert (reply.summary.source, reply.summary.reason) == ("local", reason)
    assert "B-0000" in json.dumps(reply.request)
    assert "frost-warning" not in reply.model_dump_json()


async def test_a_backfill_asks_for_nothing(conversation):
    for _ in range(3):
        await conversation.client.send(
            conversation.id, list(islice(garden.chat(), 101)), emit=False, settings={"profile": "working"}
        )

    assert await conversation.summary_requests() == []
