import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import pytest

from ctxstream.processors import (
    BaseProcessor,
    BaseProvider,
    CannotFit,
    Conditional,
    ConfigError,
    ContextEngine,
    History,
    HistoryTruncateProcessor,
    InvalidMessage,
    MessageTransform,
    ProcessorError,
    RenderCache,
    Sequential,
    SessionConfig,
    SystemRoleInjector,
    build_context,
    default_engine,
)
from ctxstream.processors.testing import assistant, make_context, play, run_processor, user
from tests.support.histories import chat, tool_loop


class Append(BaseProcessor):
    def __init__(self, text):
        self.name = self.text = text

    def process(self, context):
        context.messages[-1] = context.messages[-1].map_text(lambda text: text + self.text)
        return context


class Run(BaseProcessor):
    def __init__(self, action):
        self.action = action

    def process(self, context):
        return self.action(context)


class Slow(BaseProcessor):
    def __init__(self, seconds):
        self.seconds = seconds

    async def process(self, context):
        await asyncio.sleep(self.seconds)
        context.metadata["waited"] = True
        return context


def last_text(engine, **settings):
    return engine.process([user("x")], settings).messages[-1]["content"]


def spoil_then_fail(context):
    context.messages[0].content[0]["text"] = "spoiled"
    context.metadata["half"] = "done"
    raise ValueError("no")


def test_the_list_of_processors_can_be_edited_and_cloned():
    engine = ContextEngine([Append("a"), Append("c")]).add(Append("b"), before="c")
    clone = engine.clone()
    assert last_text(engine) == "xabc"
    assert last_text(engine.remove("b").remove("unknown")) == "xac"
    assert last_text(engine.clear()) == "x"
    assert [processor.name for processor in clone.processors] == ["a", "b", "c"]
    with pytest.raises(ConfigError, match="instances of BaseProcessor"):
        engine.add(Append)


def test_validate_names_each_problem():
    engine = ContextEngine([SystemRoleInjector(), HistoryTruncateProcessor(), Append("a"), Append("a")])
    assert engine.validate().errors == [
        "2 processors are named a",
        "HistoryTruncateProcessor must run before SystemRoleInjector",
    ]
    assert ContextEngine().validate().errors == ["the pipeline is empty"]
    assert default_engine().validate({"system_prompt": "Today is {{date}}."}) == ([], [])


@pytest.mark.parametrize("prompt", ["It is {{ time }}.", "It is {{clock}}."])
def test_validate_warns_of_a_prompt_that_changes_every_turn(prompt):
    review = default_engine().validate({"system_prompt": prompt, "variables": {"clock": "{{time}}"}})
    assert review.valid and "changes on every turn" in review.warnings[0]


def test_composition_nests():
    branch = Conditional(lambda context: context.state.model == "gpt-5.4", [Append("b"), Append("c")], Append("z"))
    engine = ContextEngine([Sequential([Append("a"), branch]), ContextEngine([Append("d")])])
    assert (last_text(engine), last_text(engine, model="other")) == ("xabcd", "xazd")


@pytest.mark.parametrize("option", [{"knowledge": "Cone six."}, {"memories": {"text": "Likes celadon."}}])
def test_one_item_in_place_of_a_list_is_refused(option):
    with pytest.raises(TypeError, match="are lists"):
        build_context([user("x")], **option)


def test_a_plugin_may_be_a_dataclass():
    @dataclass
    class Sign(MessageTransform):
        mark: str

        def transform_message(self, message, scope):
            return message.map_text(lambda text: text + self.mark)

    @dataclass
    class Rule(BaseProvider):
        text: str

        def build(self, context):
            return self.text

    engine = ContextEngine([Sign("!"), Sign("!").configured(name="again"), Sequential([Rule("Be brief.")])])
    assert [message["content"] for message in engine.process([user("x")]).messages] == ["Be brief.", "x!!"]


def test_a_group_of_sync_processors_runs_in_the_kit_and_under_a_subclass():
    class Wrapped(Sequential):
        async def process(self, context):
            return await super().process(context)

    members = [Append("a"), Run(lambda context: 1 / 0).configured(on_error="skip"), Sequential([Append("b")])]
    assert run_processor(Sequential(members), make_context([user("x")])).messages[0].text == "xab"
    assert last_text(ContextEngine([Wrapped(members)])) == "xab"


def test_a_nested_default_pipeline_still_keeps_the_budget():
    built = ContextEngine([default_engine(), Append("!")]).process(chat(40), {"max_context_tokens": 400})
    assert built.tokens.context <= 400 and built.messages[-1]["content"].endswith("!")


def test_processors_talk_through_metadata_and_see_the_running_count():
    def note(context):
        context.metadata["before"] = context.metadata.token_count
        return context

    def compare(context):
        metadata = context.metadata
        metadata["seen"] = (metadata.token_count - metadata["before"], metadata.budget, metadata.model)
        return context

    engine = ContextEngine([Run(note), Append(" clay clay"), Run(compare)])
    assert engine.process([user("x")], {"max_context_tokens": 99}).metadata["seen"] == (2, 99, "gpt-5.4")


def test_abort_skips_the_rest_and_gives_the_reason():
    built = ContextEngine([Append("a"), Run(lambda context: context.abort("flagged")), Append("b")]).process(
        [user("x")]
    )
    assert (built.abort_reason, built.messages) == ("flagged", [user("xa")])


def test_a_failure_names_its_processor_and_keeps_its_cause():
    with pytest.raises(ProcessorError, match="Run failed: ZeroDivisionError") as raised:
        ContextEngine([Sequential([Run(lambda context: 1 / 0)])]).process([user("x")])
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_a_skipped_processor_leaves_the_context_as_it_was():
    messages = [user([{"type": "text", "text": "x"}])]
    engine = ContextEngine([Run(spoil_then_fail).configured(on_error="skip")])
    built = engine.process(messages, {"include_context_trace": True})
    assert (built.messages, dict(built.metadata), built.trace[0]["error"]) == (messages, {}, "ValueError: no")


@pytest.mark.parametrize("action", [lambda context: None, lambda context: context.messages.append({}) or context])
def test_malformed_output_is_refused(action):
    with pytest.raises(ProcessorError, match="Run failed: returned"):
        run_processor(Run(action), make_context([user("x")]))


def test_an_async_processor_runs_from_sync_code():
    assert ContextEngine([Sequential([Slow(0)])]).process([user("x")]).metadata["waited"]


async def test_both_calls_work_inside_a_running_loop():
    engine = ContextEngine([Slow(0)])
    assert (await engine.aprocess([user("x")])).metadata == engine.process([user("x")]).metadata == {"waited": True}


def test_an_async_processor_is_timed_out():
    with pytest.raises(ProcessorError, match=r"Slow failed: no result after 0\.01 s"):
        ContextEngine([Slow(60).configured(timeout=0.01)]).process([user("x")])


async def test_time_in_which_something_else_blocks_the_loop_does_not_count_against_a_processor():
    running = asyncio.create_task(ContextEngine([Slow(0.01).configured(timeout=0.2)]).aprocess([user("x")]))
    await asyncio.sleep(0)
    time.sleep(0.3)
    assert (await running).messages == [user("x")]


async def test_a_processor_that_ignores_its_time_out_is_left_behind():
    released = asyncio.Event()

    class Stubborn(BaseProcessor):
        async def process(self, context):
            with suppress(asyncio.CancelledError):
                await released.wait()
            await released.wait()

    with pytest.raises(ProcessorError, match="Stubborn failed: no result after"):
        await ContextEngine([Stubborn().configured(timeout=0.01)]).aprocess([user("x")])
    released.set()


def test_a_processor_whose_own_work_is_cancelled_has_failed():
    class Cancelled(BaseProcessor):
        async def process(self, context):
            raise asyncio.CancelledError

    with pytest.raises(ProcessorError, match="Cancelled failed: was cancelled"):
        ContextEngine([Cancelled()]).process([user("x")])


def test_an_async_provider_can_read_the_question():
    class Echo(BaseProvider):
        placement = "tail"

        async def build(self, context):
            await asyncio.sleep(0)
            return f"About: {context.messages[-1].text}"

    assert default_engine().add(Echo()).process([user("kilns")]).messages == [user("About: kilns"), user("kilns")]


def test_text_that_a_plugin_adds_counts_against_the_budget_wherever_it_stands():
    engine = default_engine().add(Append(" and more" * 50))
    assert all(built.tokens.context <= 500 for built in play(chat(30), {"max_context_tokens": 500}, engine))


def test_a_transform_sees_each_closed_exchange_once():
    seen = []

    class Watch(MessageTransform):
        def transform_message(self, message, scope):
            seen.append(message.origin.position)
            return message

    messages = tool_loop(30)
    list(play(messages, {"max_context_tokens": 1000}, default_engine().add(Watch())))
    assert sorted(seen) == list(range(len(messages)))


def test_a_shared_cache_follows_a_history_that_branches():
    cache, start = RenderCache(), History.of([user("a"), assistant("b")])
    for question in ("left", "right", "left"):
        assert build_context(start.add(user(question)), cache=cache).messages == [
            user("a"),
            assistant("b"),
            user(question),
        ]


def test_the_trace_accounts_for_every_token():
    settings = {"max_context_tokens": 400, "system_prompt": "unused", "input_template": "Customer says: {{text}}"}
    built = build_context(chat(30), settings | {"include_context_trace": True})
    steps = {entry["processor"]: entry for entry in built.trace}
    assert all(one["tokens_after"] == other["tokens_before"] for one, other in pairwise(built.trace))
    assert built.trace[0]["tokens_before"] == build_context(chat(30)).tokens.context
    assert built.trace[-1]["tokens_after"] == built.tokens.context
    assert steps["InputTemplateProcessor"]["counters"] == {"wrapped": 30}
    assert steps["TokenBudget"]["counters"]["summarized"] > 0
    assert build_context(chat(30), settings).request == built.request


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([user("x"), {"role": "wizard"}], r"messages\.1\.role"),
        ([user([{"type": "text"}])], r"messages\.0\.content\.0: a part of type text needs text"),
        ([{"role": "user", "body": "Hello"}], r"messages\.0\.content: missing.*`body`"),
        ([], "nothing to send"),
    ],
)
def test_bad_messages_are_named(messages, reason):
    with pytest.raises(InvalidMessage, match=reason):
        build_context(messages)


def test_an_unknown_setting_suggests_the_nearest():
    with pytest.raises(ConfigError, match="did you mean max_context_tokens"):
        build_context([user("x")], {"max_context_token": 5})


def test_a_pipeline_without_a_compactor_never_exceeds_the_budget_silently():
    with pytest.raises(CannotFit):
        build_context(chat(30), {"pipeline": "lobechat", "max_context_tokens": 300})


def test_a_run_without_a_cache_sees_tools_that_were_added_to_the_same_settings():
    settings = SessionConfig(tools=[{"type": "function", "function": {"name": "fire"}}])
    build_context([user("Go")], settings)
    settings.tools.append({"type": "function", "function": {"name": "cool"}})
    assert len(build_context([user("Go")], settings).request["tools"]) == 2
