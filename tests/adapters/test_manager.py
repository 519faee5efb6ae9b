"""What the adapters share, with LangChain's messages as plain JSON and no framework."""

import asyncio
import copy
import sys
from itertools import islice
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from ctxstream.adapters.manager import Adapter, ModelCall
from ctxstream.adapters.transcript import Framework
from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.client import BrokerUnreachable, Client, ProcessorFailed, ReplyTimeout
from ctxstream.streams.config import Configuration
from ctxstream.streams.in_process import InProcess
from ctxstream.streams.kafka.topics import ensure_topics
from ctxstream.streams.observability import tracing
from ctxstream.streams.session.step import charge
from tests.adapters.survey import SECRET
from tests.support import garden
from tests.support.counting import tokens_of_request
from tests.support.llm_server import LlmServer, Text
from tests.support.sessions import Driver
from tests.support.waiting import wait_until

SMALL = {"max_context_tokens": 1500}
PROSE = "Every bed so far is too wet."


def adapter(client, settings, config, said=copy.deepcopy):
    class Plain(Adapter):
        def _describe(self):
            return Framework("langchain", said)

    return Plain(client, settings=settings, config=config)


def chat(length, start=0):
    return [said(one["content"], one["role"]) for one in islice(garden.chat(start=start), length)]


def said(text, role="user"):
    return {"type": {"user": "human", "assistant": "ai"}[role], "content": text}


def call_of(messages, session_id="plot", usage=None, owner=None):
    return ModelCall(session_id, owner, None, None, messages, [], usage)


def shown(manager, messages, **more):
    managed = manager.manage_blocking(call_of(messages, **more))
    return [messages[one]["content"] if isinstance(one, int) else one.text for one in managed.messages]


@pytest.fixture
def summarizer():
    with LlmServer(Text(PROSE)) as server:
        yield server


def with_summary(summarizer, session_id="plot", **config):
    """A manager whose session has the LLM's summary of a long chat. Starting over would lose that."""
    manager = adapter(None, SMALL, {"summarizer": summarizer.settings(), **config})
    wait_until(lambda: PROSE in str(shown(manager, chat(61), session_id=session_id)), "the LLM's summary")
    summarizer.hold()
    return manager


_MESSAGES = st.builds(said, st.sampled_from("ab"), st.sampled_from(["user", "assistant"]))


@given(
    st.lists(st.tuples(st.integers(0, 8), st.lists(_MESSAGES, max_size=4)), max_size=8), st.sampled_from(["x", None])
)
def test_whatever_came_before_under_an_id_the_model_gets_this_calls_history(changes, session_id):
    manager, history = adapter(None, None, None), [said("Hello")]
    for dropped, added in changes:
        history = [*history[: max(len(history) - dropped, 1)], *added, said("Well?")]
        assert shown(manager, history, session_id=session_id) == [one["content"] for one in history]
        assert manager.manage_blocking(call_of(history, session_id)).messages == list(range(len(history)))


async def test_calls_at_the_same_time_under_one_id_each_get_their_own_history():
    manager = adapter(None, None, None)

    async def converse(start):
        for length in range(1, 12, 2):
            history = [said("Hello"), said("Hi", "assistant"), *chat(length, start)]
            assert (await manager.manage(call_of(history))).messages == list(range(len(history)))

    await asyncio.gather(*map(converse, (0, 100, 200)))


@pytest.mark.parametrize("session_id", ["plot", None])
def test_the_summary_outlasts_retries_regenerating_editing_and_passing_reminders(summarizer, session_id):
    manager, history = with_summary(summarizer, session_id), chat(61)
    yes, no = said("Yes.", "assistant"), said("No.", "assistant")
    for ending in (
        [],
        [yes, said("Why?")],
        [],
        [no, said("Why not?")],
        [no, said("How so?")],
        [no, said("How so?"), said("Remember the time.")],
        [no, said("How so?"), yes, said("And? Remember the time.")],
        [no, said("How so?"), yes, said("And?"), no, said("Oh.")],
    ):
        texts = shown(manager, history + ending, session_id=session_id)
        assert PROSE in str(texts)
        assert texts[-len(ending) - 1 :] == [one["content"] for one in [history[-1], *ending]]


def test_conversations_without_ids_that_open_alike_keep_their_own_summaries(summarizer):
    manager = with_summary(summarizer, None)
    shown(manager, chat(2) + chat(59, start=500), session_id=None)
    assert PROSE in str(shown(manager, chat(63), session_id=None))


class Served(InProcess):
    """A client whose workers are in this process, so that several adapters can share them."""

    def __init__(self, **config):
        super().__init__(Configuration(config))
        self.transport, self.session_ids = self, set()

    async def ask(self, turn):
        self.session_ids.add(turn["session_id"])
        return await super().ask(turn)


@pytest.mark.parametrize("length", [1, 3, 5])
def test_strangers_with_the_same_words_share_neither_a_session_nor_its_settings(length):
    client = Served(profiles={"acme": {"input_template": "For Acme: {{text}}"}})

    def ask(owner=None, **settings):
        call = call_of(chat(length), None, owner=owner)
        return str(adapter(client, settings, None).manage_blocking(call).messages)

    assert "For Acme" in ask(profile="acme")
    assert "For Acme" not in ask() + ask("amy") + ask("bob")
    assert len(client.session_ids) == 4


def test_strangers_of_whom_nothing_is_known_do_not_meet_at_their_greeting():
    manager = adapter(client := Served(), None, None)
    shown(manager, [said("Hi")], session_id=None)
    shown(manager, [said("Hi")], session_id=None)
    assert len(client.session_ids) == 2


@pytest.mark.parametrize(
    ("variable", "config"), [("CONFIG", None), ("REDACT", None), ("REDACT", {"redact": False}), ("REDACT", "off.toml")]
)
def test_the_environment_applies_in_process(variable, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "on.toml").write_text("redact = true")
    (tmp_path / "off.toml").write_text("redact = false")
    history = [said(f"My key is {SECRET}")]
    assert SECRET in shown(adapter(None, None, config), history)[0]
    monkeypatch.setenv(f"CTXSTREAM_{variable}", "on.toml" if variable == "CONFIG" else "true")
    assert SECRET not in shown(adapter(None, None, config), history)[0]


@pytest.mark.parametrize("config", [None, {}])
def test_a_misspelt_variable_shows_before_the_first_call(config, monkeypatch):
    monkeypatch.setenv("CTXSTREAM_REDACTION", "true")
    with pytest.raises(CtxstreamError, match="did you mean CTXSTREAM_REDACT"):
        adapter(None, None, config)


def test_a_changed_old_message_is_gone_from_the_summary_too(summarizer):
    manager = with_summary(summarizer)
    assert PROSE not in str(shown(manager, [said("Another opening."), *chat(63)[1:]]))


@pytest.mark.parametrize("session_id", ["plot", None])
def test_a_later_call_converts_only_its_new_messages_and_those_that_name_its_session(session_id):
    history, converted = chat(43), []
    manager = adapter(None, None, None, lambda one: converted.append(one) or dict(one))
    shown(manager, history[:41], session_id=session_id)
    converted.clear()

    managed = manager.manage_blocking(call_of(history, session_id))

    assert managed.messages == list(range(43))
    assert converted == history[: 0 if session_id else 4] + history[41:]


def test_a_system_message_with_a_picture_stays_at_the_head_of_the_history():
    picture = {"type": "image_url", "image_url": {"url": "https://example.com/bed.png"}}
    head = {"type": "system", "content": [{"type": "text", "text": "Mind this bed."}, picture]}
    manager = adapter(None, None, None)
    for length in (1, 3, 5):
        managed = manager.manage_blocking(call_of([head, *chat(length)]))
        assert "Mind this bed." in managed.new_system and len(managed.messages) == length


def test_a_retry_does_not_report_an_earlier_requests_usage_again():
    def sent(retries):
        manager = adapter(None, SMALL, None)
        shown(manager, chat(15))
        shown(manager, chat(17))
        for _ in range(retries):
            shown(manager, chat(17), usage={"input_tokens": 1400})
        return shown(manager, chat(25))

    assert sent(retries=1) == sent(retries=0)


def test_a_session_that_memory_had_no_room_for_is_sent_again(summarizer):
    manager = with_summary(summarizer, worker={"cache_bytes": 0})
    shown(manager, chat(1), session_id="other")
    texts = shown(manager, chat(63))
    assert PROSE not in str(texts) and texts[-1] == chat(63)[-1]["content"] and "B-0000" in str(texts)


def test_a_history_larger_than_a_turn_may_be_is_taken():
    history = [said(f"Note {number}.", ("user", "assistant")[number % 2]) for number in range(10_001)]
    assert shown(adapter(None, SMALL, None), history)[-1] == "Note 10000."


def test_the_models_own_count_makes_later_requests_smaller():
    def largest(factor):
        manager, sizes = adapter(None, SMALL, None), []
        for length in range(1, 80, 2):
            usage = {"input_tokens": factor * sizes[-1]} if sizes else None
            texts = shown(manager, chat(length), usage=usage)
            sizes.append(tokens_of_request({"messages": [{"role": "user", "content": text} for text in texts]}))
        return max(sizes)

    assert largest(2) <= 750 < largest(1)


def test_a_plugins_failure_comes_with_its_cause(tmp_path, monkeypatch):
    plugin = "from ctxstream.processors import BaseProvider\nclass Broken(BaseProvider):\n def build(self, _): 1 / 0"
    (tmp_path / "broken_provider.py").write_text(plugin)
    monkeypatch.syspath_prepend(tmp_path)
    config = {"pipelines": {"own": {"processors": ["default", "broken_provider:Broken"]}}}
    with pytest.raises(ProcessorFailed) as failure:
        shown(adapter(None, {"pipeline": "own"}, config), chat(1))
    assert isinstance(failure.value.__cause__.__cause__, ZeroDivisionError)


@pytest.mark.kafka
async def test_no_call_goes_out_unmanaged_when_the_workers_are_away(service):
    await ensure_topics(service)
    client = Client(service.brokers, prefix=service.prefix, timeout=1)
    with pytest.raises((ReplyTimeout, BrokerUnreachable)):
        await adapter(client, None, None).manage(call_of(chat(1)))
    await client.close()


@pytest.mark.parametrize(
    ("client", "settings", "config", "problem"),
    [
        (None, {"max_context_token": 1}, None, "max_context_tokens"),
        (Client(), {"max_context_token": 1}, None, "max_context_tokens"),
        (None, {"max_context_tokens": 0}, None, "max_context_tokens"),
        (None, {"system_prompt": "Be brief."}, None, "from the agent"),
        (None, {"target": "gemini"}, None, "no target"),
        (Client(), None, {}, "the workers' configuration"),
        (None, None, "missing.toml", "missing.toml"),
        (None, None, {"summarizer": {"model": "m", "api_key_env": "NO_SUCH_KEY"}}, "NO_SUCH_KEY"),
        (None, None, {"pipelines": {"own": {"processors": ["nowhere:Thing"]}}}, "nowhere"),
    ],
)
def test_a_wrong_option_shows_before_the_first_call(client, settings, config, problem):
    with pytest.raises(CtxstreamError, match=problem):
        adapter(client, settings, config)


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [
        ("langchain", "langchain", "langchain"),
        ("openai_agents", "agents", "openai-agents"),
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
    ],
)
def test_a_missing_framework_names_its_extra(module, package, extra, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == package] + [package]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"ctxstream.adapters.{module}", raising=False)
    with pytest.raises(ImportError, match=rf"in a clone of ctxstream, pip install '\.\[{extra}\]'"):
        __import__(f"ctxstream.adapters.{module}")


def test_a_step_in_process_is_a_child_of_the_callers_span(monkeypatch):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(tracing, "_tracer", tracer := provider.get_tracer("test"))  # The global one is set for good.
    with tracer.start_as_current_span("agent") as agent:
        shown(adapter(None, SMALL, None), chat(1))
    [step] = [span for span in spans.get_finished_spans() if span.parent == agent.context]
    assert step.name == "ctxstream step"
    assert step.attributes["ctxstream.tokens.budget"] == 1500


def test_a_claude_session_that_reports_no_usage_is_priced_with_the_frameworks_own_cache_marks():
    prices = {"input_price": 4, "cache_read_price": 1, "cache_write_price": 5}
    driver, costs = Driver(models={"claude-own": prices}), []

    async def ask(turn):
        reply = driver.send(**turn)
        costs.extend(charge(driver.session, driver.outputs))
        return reply

    client = SimpleNamespace(transport=SimpleNamespace(ask=ask))
    manager = adapter(client, {"model": "claude-own"}, None)
    for length in (61, 63):
        shown(manager, chat(length), session_id="s")

    assert driver.outputs.result.settings.target == "anthropic"
    microdollars_a_token = costs[-1].whole / 1000 / driver.outputs.result.tokens.history
    assert prices["cache_read_price"] < microdollars_a_token < 1.3


@given(
    st.lists(st.tuples(st.integers(0, 4), st.lists(_MESSAGES, max_size=4)), min_size=1, max_size=6),
    st.sampled_from(["claude-sonnet-5-5", "gpt-5.4"]),
)
def test_a_target_that_joins_messages_gives_the_same_request_whatever_came_before(changes, model):
    config = {"redact_patterns": ["b"]}
    manager, history = adapter(None, {"model": model}, config), [said("Hello")]
    for dropped, added in changes:
        history = [*history[: max(len(history) - dropped, 1)], *added, said("Well?")]
        kept = [one for one in manager.manage_blocking(call_of(history)).messages if isinstance(one, int)]
        assert len(set(kept)) == len(kept)
    assert shown(manager, history) == shown(adapter(None, {"model": model}, config), history)
