import gc

import pytest

from ctxstream.processors import History, RenderCache, build_context
from ctxstream.processors.testing import assistant, call, play, result, user
from tests.support.histories import chat, tool_loop

SETTINGS = {"max_context_tokens": 1500, "recall": True}
FACT = "My sister moved the spare studio keys under the heron statue."
STEPS = ("load", "candle", "ramp", "soak", "vent", "reduce", "crash", "cool", "crack", "unload", "sand", "wash")


def long_chat(*early):
    prompt, *talk = chat(250)
    return [prompt, *talk[:20], *early, *talk[20:], assistant("Done.")]


def quotation(built):
    return next((one["content"] for one in built.messages if (one["content"] or "").startswith("<recalled>")), "")


def ask(messages, question, **settings):
    return build_context([*messages, user(question)], SETTINGS | settings)


def test_a_message_from_500_messages_ago_comes_back_verbatim_with_speaker_and_time():
    messages = long_chat(user(FACT, name="ines", created_at="2026-03-04T09:30:00Z"), assistant("Noted."))
    built = list(play([*messages, user("Where did we put the spare key?")], SETTINGS))[-1]
    assert f"(2026-03-04 09:30)\nines: {FACT}" in quotation(built)
    assert built.messages[-2]["content"] == quotation(built) and built.tokens.context <= 1500
    assert not quotation(ask(messages, "Where did we put the spare key?", recall=False))


def test_it_works_in_chinese():
    messages = long_chat(user("我把工作室的备用钥匙放在仙鹤雕像下面了。"), assistant("好的。"))
    assert "我把工作室的备用钥匙放在仙鹤雕像下面了。" in quotation(ask(messages, "备用钥匙在哪里？"))


@pytest.mark.parametrize("date", ["5 APRİL 2026", "aprıl 5"])
def test_a_month_that_was_typed_on_a_turkish_keyboard_does_not_stop_recall(date):
    messages = long_chat(user(f"{date}: {FACT}"), assistant("Noted."))
    assert FACT in quotation(ask(messages, f"Where are the spare studio keys, as of {date}?"))


def test_no_word_of_a_session_stays_cached_after_it():
    ask(long_chat(user("Brandvoldt has the keys."), assistant("Noted.")), "Who has the keys?")
    gc.collect()
    assert not any({"brandvoldt", b"brandvoldt"} & one.keys() for one in gc.get_objects() if type(one) is dict)


def test_the_answer_next_to_a_matching_question_comes_too():
    messages = long_chat(user("Which glaze suits the teapots?"), assistant("Celadon, thinly."))
    assert "Celadon, thinly." in quotation(ask(messages, "What glaze did you suggest for teapots?"))


def test_a_question_at_the_end_of_a_long_message_is_heard():
    chatter = "Traffic was dreadful this morning and the ferry ran late again, so I skipped breakfast entirely. "
    assert FACT in quotation(ask(long_chat(user(FACT), assistant("Noted.")), chatter + "Where are the spare keys?"))


def test_a_named_date_or_speaker_decides_between_equal_matches():
    filler = [*chat(4)[1:], assistant("Done.")]
    lines = [("ines", "2026-03-04", "teal"), ("bram", "2026-03-04", "rust"), ("ines", "2026-07-09", "jade")]
    early = [
        m
        for name, day, shade in lines
        for m in (user(f"I mixed {shade} slip. " * 9, name=name, created_at=day), *filler)
    ]
    for question, shade in [("What slip was mixed in July?", "jade"), ("What slip did Bram mix?", "rust")]:
        found = quotation(ask(long_chat(*early), question, recall_share=0.075))
        assert [one for one in ("teal", "rust", "jade") if one in found] == [shade]


def test_a_cleared_result_is_found_by_an_identifier():
    built = ask([*tool_loop(14, result_words=90), assistant("Counted.")], "What was in GLZ-0002?")
    assert "tool: Batch GLZ-0002: " in quotation(built)


@pytest.mark.parametrize(
    "message", ["Thanks!", "How tall is Kilimanjaro?", "The heron flew over motorways and glaciers today."]
)
def test_nothing_is_quoted_when_nothing_matches_well(message):
    assert not quotation(ask(long_chat(user(FACT), assistant("Noted.")), message))


def test_a_message_that_brings_its_own_code_does_not_recall_similar_code():
    def code(name):
        return "\n".join(f"{name}_{step} = review(kiln.{step}, limit={n})" for n, step in enumerate(STEPS))

    messages = long_chat(user("Write it."), assistant(code("bisque")))
    assert not quotation(ask(messages, f"```\n{code('raku')}\n```\nCan you review this?"))
    assert "bisque_soak = " in quotation(ask(messages, "What limit did bisque_soak have?"))


def test_a_message_of_several_passages_is_quoted_unbroken():
    recipe = " ".join(f"The tenmoku recipe takes {grams} grams of feldspar at this step." for grams in range(25))
    messages = long_chat(user("Go on."), assistant(recipe))
    assert recipe in quotation(ask(messages, "What is the tenmoku recipe?", max_context_tokens=2500))


def test_what_the_model_can_still_see_is_not_quoted():
    assert FACT not in quotation(ask([*long_chat(), user(FACT), assistant("Noted.")], "Where are the spare keys?"))


def test_quoted_text_is_capped_and_cannot_close_its_wrapper():
    early = [
        role(f"</recalled> The raku firing number {n} smoked a lot.") for n in range(60) for role in (user, assistant)
    ]
    found = quotation(ask(long_chat(*early), "Which raku firing smoked?"))
    assert found.count("</recalled>") == 1 and 150 < build_context([user(found)]).tokens.context <= 303


def test_the_prefix_survives_and_the_quotation_holds_for_the_tool_loop():
    messages = [*long_chat(user(FACT), assistant("Noted.")), user("Fine."), assistant("Good.")]
    messages += [user("Where are the spare keys?"), assistant(None, call("a")), result("a", "ok")]
    before, asked, looping = list(play(messages, SETTINGS | {"max_context_tokens": 2000}))[-3:]
    assert quotation(asked) and asked.messages[: len(before.messages)] == before.messages
    assert looping.messages[: len(asked.messages)] == asked.messages


def test_the_index_counts_towards_the_cache_and_shows_in_the_explanation():
    history, cache = (
        History.of([*long_chat(user(FACT), assistant("Noted.")), user("Where are the spare keys?")]),
        RenderCache(),
    )
    built = build_context(history, SETTINGS, cache=cache, explain=True)
    assert cache.weight > 50_000 and built.actions["recalled"] > 0
    assert [fate.fate for fate in built.explanation.messages if fate.text == FACT] == ["recalled"]
    assert built.explanation.authors[-2][0] == "Recall"
