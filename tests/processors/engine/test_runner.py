"""The runner caches every step. Whatever the plugins, it answers as if it cached nothing, and redoes little."""

import asyncio
import gc
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxstream.processors import (
    BaseProcessor,
    BaseProvider,
    CannotFit,
    Conditional,
    History,
    HistoryTruncateProcessor,
    Memory,
    Message,
    MessageCleanupProcessor,
    MessageTransform,
    PlaceholderVariablesProcessor,
    RenderCache,
    Sequential,
    SessionConfig,
    ToolCallProcessor,
    Transform,
    build_context,
    default_engine,
)
from ctxstream.processors.testing import assistant, play, system, user
from tests.support.histories import arbitrary_histories, chat
from tests.support.naive_runner import naive_messages


class Shout(MessageTransform):
    def transform_message(self, message, scope):
        scope.count("seen")
        return message.map_text(str.upper) if message.role == "user" else message


class Stamp(MessageTransform):
    def transform_message(self, message, scope):
        return message.map_text(lambda text: f"[{message.origin.at}] {text}") if message.role != "tool" else message


class Rebuild(MessageTransform):
    def transform_message(self, message, scope):
        return Message("user", f"{message.text}!") if message.origin.kind == "user" else message


class Remind(Transform):
    def transform(self, exchange, scope):
        is_question = exchange.messages[0].origin.kind == "user"
        return exchange.with_messages([Message("user", "Be brief."), *exchange.messages]) if is_question else exchange


class Picky(MessageTransform):
    def transform_message(self, message, scope):
        if "<m7>" in message.text.lower():
            raise ValueError("not that one")
        return message.map_text(lambda text: text.replace("kiln", "oven"))


class Hint(BaseProvider):
    placement = "tail"

    def build(self, context):
        return f"{len(context.messages)} messages, the last of {len(context.messages[-1].text)} characters."


class AsyncHint(Hint):
    placement = "head"

    async def build(self, context):
        await asyncio.sleep(0)
        return "Mind the clay." if "clay" in context.messages[-1].text else None


class Idle(BaseProcessor):
    def process(self, context):
        return context


class MarkLast(BaseProcessor):
    def process(self, context):
        context.messages[-1] = context.messages[-1].append_text("(latest)")
        return context


class Scribble(BaseProcessor):
    def process(self, context):
        for message in context.messages:
            for part in message.content if isinstance(message.content, list) else ():
                part.update({"text": part["text"] + "~"} if part["type"] == "text" else {})
        return context


class StopAtTimes(BaseProvider):
    reads_messages = False

    def build(self, context):
        if len(context.state.history) % 5 == 0:
            context.abort("fifth")


def is_odd(context):
    return len(context.state.history) % 2


PLUGINS = [Shout, Stamp, Rebuild, Remind, Hint, AsyncHint, Idle, MarkLast, Scribble, StopAtTimes]
PLUGINS += [
    lambda: Picky().configured(on_error="skip"),
    lambda: Sequential([Shout(), Picky(), MarkLast()]).configured(on_error="skip"),
    lambda: Conditional(is_odd, Shout(), [MarkLast(), Stamp()]),
]
plugins = st.lists(st.sampled_from(PLUGINS), max_size=3)
histories = arbitrary_histories(24)


def engine_with(makers, before="RedactionProcessor"):
    engine = default_engine()
    for make in makers:
        engine.add(make(), before=before)
    return engine


def turns(messages):
    history = History()
    for number, message in enumerate(messages, 1):
        history = history.add(message, at=number)
        yield history, number


async def outcome(engine, history, settings, **options):
    try:
        return await engine.aprocess(history, settings, **options)
    except CannotFit:
        return None


def comparable(built):
    trace = built and [entry | {"duration_ms": 0} for entry in built.trace or ()]
    return built and (built.request, built.tokens, built.memory, built.abort_reason, trace)


@given(plugins.filter(lambda makers: Remind not in makers or Hint not in makers), histories)
def test_it_gives_the_naive_runners_messages(makers, messages):
    engine, cache = engine_with(makers).remove("ProviderRulesProcessor"), RenderCache()
    settings = SessionConfig(system_prompt="You help potters.", max_context_tokens=10**6)
    for history, now in turns([user("Hello"), *messages]):
        built = engine.process(history, settings, now=now, cache=cache)
        assert (built.messages, built.abort_reason) == naive_messages(engine.processors, history, settings, now)


@given(plugins, st.sampled_from(["SystemRoleInjector", "RedactionProcessor", None]), histories, st.booleans())
async def test_neither_the_cache_nor_the_trace_changes_the_answer(makers, before, messages, traces):
    engine, memory, cache = engine_with(makers, before), Memory(), RenderCache()
    settings = {"system_prompt": "You help potters.", "max_context_tokens": 700, "include_context_trace": traces}
    for history, now in turns([user("Hello"), *messages]):
        options = {"memory": memory, "now": now, "knowledge": ["Cone six is 1222 °C."] * (now // 4 % 2)}
        live = await outcome(engine, history, settings, cache=cache, **options)
        restored = await outcome(engine, history, settings, **options)
        other = await outcome(engine, history, settings | {"include_context_trace": not traces}, **options)
        assert comparable(live) == comparable(restored)
        assert (live and comparable(live)[:-1]) == (other and comparable(other)[:-1])
        memory = live.memory if live else memory


@given(st.sampled_from([Remind, Rebuild]), histories)
def test_a_processor_that_does_nothing_changes_nothing(plugin, messages):
    settings, messages = {"max_context_tokens": 2000}, [user("Hello"), *messages]
    plain, idle = (list(play(messages, settings, engine_with(makers))) for makers in ([plugin], [plugin, Idle]))
    assert [built.request for built in plain] == [built.request for built in idle]


@pytest.mark.parametrize(
    "plugin",
    [
        Hint(),
        AsyncHint(),
        MarkLast(),
        HistoryTruncateProcessor(),
        Sequential([Shout()]),
        Conditional(lambda context: True, Shout()),
        Picky().configured(on_error="skip"),
    ],
    ids=lambda plugin: plugin.name,
)
@pytest.mark.parametrize("traces", [False, True])
def test_later_steps_see_only_what_changed(plugin, traces):
    seen = Counter()

    class Watch(MessageTransform):
        def transform_message(self, message, scope):
            seen[message.origin.position] += 1
            return message

    messages = [system("Hi"), user("<m7>"), *chat(12)[2:]]
    engine = default_engine().add(plugin, before="ToolMessageReorder").add(Watch())
    list(play(messages, {"include_context_trace": traces, "max_turns": 50}, engine))
    assert len(seen) >= len(messages) and max(seen[position] for position in range(1, len(messages))) <= 2


def test_a_plugin_sees_its_own_sessions_request_params():
    class Show(MessageTransform):
        def transform_message(self, message, scope):
            return message.replace(content=scope.settings.request_params["user"])

    engine, cache = engine_with([Show]), RenderCache()
    for name in ("first", "second"):
        assert engine.process([user("?")], {"request_params": {"user": name}}, cache=cache).messages == [user(name)]


def test_the_engine_keeps_no_prompt_of_a_session_that_is_gone():
    engine = default_engine()
    engine.process([user("Hi")], {"system_prompt": "salt glaze".upper()})
    gc.collect()
    assert not [one for one in gc.get_objects() if type(one) is SessionConfig and one.system_prompt == "SALT GLAZE"]


def test_an_abort_skips_later_providers_and_compaction():
    engine = engine_with([StopAtTimes], before="SystemRoleInjector")
    messages = [user("a " * 99), assistant("b"), user("c"), assistant("d"), user("e")]
    built = engine.process(messages, {"system_prompt": "You help potters.", "max_context_tokens": 50})
    assert (built.abort_reason, built.messages) == ("fifth", messages)


def test_a_setting_given_as_a_keyword_is_refused():
    with pytest.raises(TypeError, match="max_context_tokens is not an option"):
        build_context([user("Hi")], max_context_tokens=10)


@pytest.mark.parametrize("built_in", [MessageCleanupProcessor, PlaceholderVariablesProcessor, ToolCallProcessor])
def test_a_subclass_of_a_built_in_transform_sees_bare_text(built_in):
    class Loud(built_in):
        def transform_message(self, message, scope):
            return super().transform_message(message, scope).map_text(str.upper)

    assert engine_with([Loud]).process([user("Hello")]).messages == [{"role": "user", "content": "HELLO"}]


def test_a_prompt_with_a_date_in_it_is_not_masked_again_on_every_turn():
    seen = []

    class Masker(MessageTransform):
        redacts = True

        def transform_message(self, message, scope):
            seen.append(message.text)
            return message

    engine = default_engine().add(Masker(), before="MessageCleanupProcessor")
    history, cache, settings = History(), RenderCache(), SessionConfig(system_prompt="It is {{year}}.")
    for second in range(5):
        history = history.add(user("Hello"))
        engine.process(history, settings, cache=cache, now=1_800_000_000_000 + 1000 * second)
    assert seen.count("It is 2027.") == 1
