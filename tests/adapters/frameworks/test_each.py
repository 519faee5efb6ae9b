"""What holds for every framework. The model API is a stub; all between it and the agent's tools is real."""

import json
import re
from itertools import pairwise

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from ctxstream.streams.client import (
    BlockingClient,
    Client,
    Conflict,
    InvalidTurn,
    OverBudget,
)
from tests.adapters.frameworks.drivers import FRAMEWORKS, WITH_EACH_API, LangChain, OpenAIAgents, PydanticAI
from tests.adapters.survey import (
    BUDGET,
    INSTRUCTIONS,
    SECRET,
    TASK,
    Answer,
    assert_managed,
    messages_of,
    read_log,
    reading,
    says,
    size_of,
    survey,
)
from tests.support.topics import read_all
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.slow
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)
each_api = pytest.mark.parametrize(("framework", "api"), WITH_EACH_API)

SMALL = {"max_context_tokens": BUDGET}


def client_for(service, kind=Client, timeout=TIMEOUT):
    return kind(service.brokers, prefix=service.prefix, timeout=timeout)


def tools_of(call):
    return [tool.get("function", tool)["name"] for tool in call.body["tools"]]


@each_api
async def test_a_tool_loop_runs_past_its_budget_and_the_frameworks_history_stays_whole(framework, api, llm):
    llm.script(*survey(range(10), thinks=True), Answer("Two sacks."))
    agent = framework(llm.url, api, {"settings": SMALL})
    assert await agent.ask(TASK, "plot") == "Beds 2 and 5 need grit."
    assert await agent.ask("How much?", "plot") == "Two sacks."
    assert_managed(llm.calls)
    assert all(says(call, read_log(bed)) for bed, call in enumerate(llm.calls[1:11]))
    assert await agent.results("plot") == [read_log(bed) for bed in range(10)]


@each_framework
async def test_that_loop_is_far_over_the_budget_without_an_adapter(framework, llm):
    llm.script(*survey(range(10)))
    await framework(llm.url, "openai", None).ask(TASK, "plot")
    assert size_of(llm.calls[-1]) > 2.5 * BUDGET


@pytest.mark.kafka
@pytest.mark.parametrize(("framework", "kind"), [*((one, Client) for one in FRAMEWORKS), (LangChain, BlockingClient)])
async def test_with_a_client_the_workers_do_it_and_each_message_is_sent_once(framework, kind, llm, served, session_id):
    llm.script(*survey(range(10)))
    async with client_for(served.service) as reader:
        client = reader if kind is Client else client_for(served.service, kind)
        agent = framework(llm.url, "openai", {"client": client, "settings": SMALL, "owner": "ada"})
        await agent.ask(TASK, session_id)
        stored = await reader.history(session_id, owner="ada")
        if kind is BlockingClient:
            client.close()
    assert_managed(llm.calls)
    assert (len(stored.messages), stored.owner) == (21, "ada")
    records = await read_all(served.service, served.service.names.turns)
    turns = b"".join(record.value for record in records if record.key == session_id.encode())
    assert [turns.count(f"bed {bed}, hour 0".encode()) for bed in range(10)] == [1] * 10


@pytest.mark.kafka
@each_framework
async def test_another_process_continues_the_session_with_its_compaction(framework, llm, served, session_id):
    llm.script(*survey(range(8)), Answer("Two sacks."))
    async with client_for(served.service) as client:
        agent = framework(llm.url, "openai", {"client": client, "settings": SMALL, "owner": "ada"})
        await agent.ask(TASK, session_id)
        later = framework(llm.url, "openai", {"client": client, "settings": SMALL, "owner": "ada"})
        await later.taking_over(agent).ask("How much?", session_id)
        with pytest.raises(Conflict, match="owner"):
            await framework(llm.url, "openai", {"client": client, "owner": "bob"}).ask("Hello", session_id)
    earlier, last = map(messages_of, llm.calls[-2:])
    assert last[: len(earlier)] == earlier


@each_framework
async def test_a_streamed_run_is_managed_too(framework, llm):
    llm.script(*survey(range(6)))
    assert (
        await framework(llm.url, "openai", {"settings": SMALL}).ask(TASK, "plot", stream=True)
        == "Beds 2 and 5 need grit."
    )
    assert all(call.body["stream"] for call in llm.calls)
    assert_managed(llm.calls)


@each_api
async def test_within_the_budget_the_model_gets_what_it_would_without_an_adapter(framework, api, llm, caplog):
    answers = [reading(1, 2, text="Two at once.", thinks=True), *survey([3], thinks=True), Answer("Two sacks.")]
    for adapter in (None, {}):
        llm.script(*answers)
        agent = framework(llm.url, api, adapter)
        await agent.ask(TASK, "plot")
        await agent.ask("How much?", "plot")
    assert [call.body for call in llm.calls[4:]] == [call.body for call in llm.calls[:4]]
    assert "ctxstream changed" not in caplog.text


@each_framework
async def test_most_requests_extend_the_last_so_the_prompt_cache_holds(framework, llm):
    api = "openai_responses"
    llm.script(*survey(range(24)))
    await framework(llm.url, api, {"settings": {"max_context_tokens": 8000}}).ask(TASK, "plot")
    assert_managed(llm.calls, 8000)
    rewrites = [later[: len(earlier)] != earlier for earlier, later in pairwise(map(messages_of, llm.calls))]
    assert 1 <= sum(rewrites) <= 4


@each_api
async def test_secrets_are_masked_wherever_they_are_and_signed_thinking_survives_that(framework, api, llm):
    llm.script(Answer(f"Using {SECRET}.", [("read_log", {"bed": SECRET})], thinks=True), Answer("No luck."))
    agent = framework(llm.url, api, {"settings": {"redact": True}}, instructions=f"{INSTRUCTIONS} Key: {SECRET}")
    await agent.ask(f"{TASK} The key is {SECRET}", "plot")
    assert_managed(llm.calls)
    assert not any(says(call, SECRET) for call in llm.calls)
    assert says(llm.calls[-1], "Using ") and (api != "anthropic" or says(llm.calls[-1], "sealed"))


@pytest.mark.parametrize(("framework", "api"), [pair for pair in WITH_EACH_API if pair[0] is not OpenAIAgents])
async def test_a_secret_in_a_tools_description_is_masked_and_the_tool_still_runs(framework, api, llm, monkeypatch):
    monkeypatch.setattr(read_log, "__doc__", f"Read a log with the key {SECRET}")
    llm.script(*survey([3]))
    await framework(llm.url, api, {"settings": {"redact": True}}).ask(TASK, "plot")
    assert all(says(call, "Read a log with the key") and not says(call, SECRET) for call in llm.calls)
    assert says(llm.calls[-1], read_log(3))


@pytest.mark.parametrize("framework", [LangChain, PydanticAI])
async def test_an_old_message_that_is_changed_in_place_is_noticed(framework, llm):
    llm.default = Answer("Yes.")
    driver = framework(llm.url, "openai", {"settings": {"redact": True}, "session_id": "plot"})
    if framework is LangChain:
        first = HumanMessage([{"type": "text", "text": "Bed one."}])
        history, config = [first, AIMessage("Seen."), HumanMessage("And?")], {"configurable": {"thread_id": "plot"}}
        driver.agent.checkpointer = None
        await driver.agent.ainvoke({"messages": history}, config)
        first.content[0]["text"] = f"Bed two. {SECRET}"
        await driver.agent.ainvoke({"messages": history}, config)
    else:
        await driver.ask(["Bed one."], "plot")
        driver.histories["plot"][0].parts[0].content[0] = f"Bed two. {SECRET}"
        await driver.ask("And?", "plot")
    assert says(llm.calls[-1], "Bed two.") and not says(llm.calls[-1], SECRET)


@each_api
async def test_the_model_reads_back_a_result_that_was_removed(framework, api, llm):
    def ask_for_the_first(call):
        first_id = re.search(r"#\d+", json.dumps(messages_of(call))).group()
        return Answer(calls=[("read_history", {"id": first_id})], thinks=True)

    search = Answer(calls=[("read_history", {"query": "1008 ohms"}), ("read_log", {"bed": 50})], thinks=True)
    llm.script(*survey(range(12))[:-1], ask_for_the_first, search, Answer("Found."), Answer("Yes."))
    agent = framework(llm.url, api, {"settings": {"max_context_tokens": 6500, "history_tool": True}})
    await agent.ask(TASK, "plot")
    await agent.ask("Sure?", "plot")
    assert_managed(llm.calls, 6500)
    before, paged, searched, _ = llm.calls[-4:]
    assert not says(before, read_log(0)) and says(paged, read_log(0))
    assert (
        not says(paged, "1008 ohms")
        and says(searched, "bed 1, hour 1: damp at 1008 ohms")
        and says(searched, read_log(50))
    )
    assert messages_of(searched)[: len(messages_of(paged))] == messages_of(paged) or api != "openai_responses"
    assert not any(says(call, "ctxstream gives") for call in llm.calls)
    assert sorted(tools_of(llm.calls[0])) == ["read_history", "read_log"]
    assert all(call.body["tools"] == llm.calls[0].body["tools"] for call in llm.calls)


@each_framework
async def test_read_history_is_never_named_unless_it_is_on(framework, llm):
    llm.script(*survey(range(6)))
    await framework(llm.url, "openai", {"settings": SMALL}).ask(TASK, "plot")
    assert not says(llm.calls[-1], read_log(0)) and not any(says(call, "read_history") for call in llm.calls)


@each_framework
async def test_conversations_with_the_same_opening_and_id_never_mix(framework, llm):
    agent = framework(llm.url, "openai", {"settings": SMALL | {"history_tool": True}, "session_id": "shared"})
    beds = {"north": iter(range(100, 106)), "south": iter(range(200, 206))}
    seen = {name: [] for name in beds}
    for question in (TASK, "Go on.", "Go on."):
        for name, own in beds.items():
            search = Answer(calls=[("read_history", {"query": "hour 39"})])
            llm.script(reading(next(own)), reading(next(own)), search, Answer("So far so good."))
            await agent.ask(question, name)
            seen[name] += llm.calls[-4:]
    assert_managed(llm.calls)
    for name, other in (("north", r"bed\W+20\d"), ("south", r"bed\W+10\d")):
        assert not any(re.search(other, json.dumps(call.body)) for call in seen[name])


@each_framework
async def test_the_tools_and_instructions_count_against_the_budget(framework, llm):
    llm.default = Answer("Yes.")
    await framework(llm.url, "openai", {"settings": {"max_context_tokens": 200}}).ask("Hello", "plot")
    with pytest.raises(OverBudget):
        await framework(llm.url, "openai", {"settings": {"max_context_tokens": 40}}).ask("Hello", "plot")
    with pytest.raises(OverBudget):
        await framework(llm.url, "openai", {"settings": {"max_context_tokens": 200}}, INSTRUCTIONS * 30).ask(
            "Hello", "plot"
        )


@each_framework
async def test_an_operators_locked_prompt_replaces_the_agents(framework, llm, tmp_path):
    llm.default = Answer("Yes.")
    (config := tmp_path / "ctxstream.toml").write_text(
        'system_prompt = "Speak only of soil."\nlocked = ["system_prompt"]'
    )
    with pytest.raises(InvalidTurn, match="system_prompt: locked"):
        await framework(llm.url, "openai", {"config": config}).ask(TASK, "plot")
    await framework(llm.url, "openai", {"config": config, "settings": {"system_prompt": None}}).ask(TASK, "plot")
    assert [message["content"] for message in messages_of(llm.calls[0])] == ["Speak only of soil.", TASK]
