"""What the adapters and the gateway stored under format 2 carries on."""

import copy

import aiohttp

from ctxstream.adapters.manager import Adapter, ModelCall
from ctxstream.adapters.transcript import Framework
from ctxstream.gateway.server import serve
from ctxstream.gateway.state import Gateway
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.testing import assistant, user
from ctxstream.streams.client.errors import raise_for_error
from ctxstream.streams.config import Configuration
from tests.streams.storage.test_recorded import FORMAT_2, apart, opened
from tests.support.model_apis import model_apis


class ForItems(Adapter):
    def _describe(self):
        return Framework("openai_responses", dict)


class RecordedSession:
    """A client and its transport, which send every turn to one recorded session."""

    def __init__(self, name):
        self.recorded = copy.deepcopy(FORMAT_2["sessions"][name])
        self.driver, self.transport, self.turns = opened(self.recorded), self, []

    async def connect(self):
        pass

    close = connect

    async def ask(self, turn, *_):
        self.turns.append(turn := loads(dumps(turn)))
        return raise_for_error(self.driver.send(**turn | {"session_id": "s"}))


async def test_the_gateways_session_takes_only_the_new_messages():
    session, added = RecordedSession("gateway"), [assistant("All counted."), user("Thanks.")]
    body = session.recorded["last_call"]
    body["messages"] += added

    async with model_apis() as model, aiohttp.ClientSession() as http:
        config = Configuration(session.driver.config.values | {"gateway": {"upstreams": model.upstreams}})
        async with serve(Gateway(config, session), "127.0.0.1", 0) as port:
            await http.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body)

    assert apart(model.calls[0].body["messages"])[0] == apart([*session.recorded["request"]["messages"], *added])[0]
    assert session.turns and [one for turn in session.turns for one in turn["messages"] if one not in added] == []


async def test_an_adapters_session_starts_over_once_and_then_counts_as_resending():
    session = RecordedSession("adapter")
    manager = ForItems(session)
    items = session.recorded["last_call"]
    for number in range(2):
        items.extend(added := [assistant(f"Shelf {number} is counted."), user("Go on.")])
        session.turns.clear()

        managed = await manager.manage(ModelCall("s", "ann", "gpt-5.4", "Keep stock.", items, [{"name": "stock"}]))

        sent = managed.messages
        assert (sent[0], sent[-1]) == (items[0], items[-1]) and "~ctx" not in str(sent)
    assert [turn["messages"] for turn in session.turns] == [added]
    assert session.driver.session.resends
