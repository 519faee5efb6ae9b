"""Input that is too long for the LLM."""

import pytest

from tests.support.llm_server import OVERFLOW, Failure, Raw, Text
from tests.support.summaries import summary_request

READINGS = [("tool", f"sensor-{number} " + "dry " * 250) for number in range(10)]
NOTES = [f"note-{number}: " + "mulch the beds " * 20 for number in range(16)]


def window(llm, characters):
    """Script a model that overflows above this size. Returns the list of prompts that it accepted."""
    accepted = []

    def reply(call):
        if len(call.prompt) > characters:
            return OVERFLOW
        accepted.append(call.prompt)
        return Text(f"Digest {len(accepted)}.")

    llm.default = reply
    return accepted


@pytest.mark.parametrize(
    "overflow",
    [
        Raw(b"", 413),
        Failure(400, "context_length_exceeded"),
        Failure(400, "exceed_context_size_error"),
        Failure(400, message="prompt is too long: 210000 tokens > 200000 maximum"),
        Failure(400, message="input length and `max_tokens` exceed context limit"),
        Raw([{"error": {"message": "The input token count exceeds the maximum number of tokens allowed"}}], 400),
    ],
)
async def test_each_providers_overflow_leads_to_a_shorter_call(open_summaries, llm, overflow):
    llm.script(overflow)

    assert (await (await open_summaries()).answer(summary_request(*READINGS))).text
    assert len(llm.calls[1].prompt) < len(llm.calls[0].prompt)


async def test_tool_results_are_shortened_stage_by_stage_from_the_middle(open_summaries, llm):
    accepted = window(llm, 7000)

    event = await (await open_summaries()).answer(summary_request("Check every sensor.", *READINGS))

    assert event.text == "Digest 1."
    assert [call.prompt.count("shortened") for call in llm.calls] == [0, 1, 2, 5]
    assert [text in accepted[0] for _, text in READINGS] == [True] * 2 + [False] * 5 + [True] * 3
    assert all(f"sensor-{number}" in accepted[0] for number in range(10))


async def test_a_span_is_then_split_and_each_piece_merged_into_the_summary_before_it(open_summaries, llm):
    accepted = window(llm, 1700)

    event = await (await open_summaries()).answer(summary_request(*NOTES, previous="Digest 0."))

    assert event.text == f"Digest {len(accepted)}." != "Digest 1."
    assert all(f"Digest {number}." in prompt for number, prompt in enumerate(accepted))
    assert ["".join(accepted).count(note) for note in NOTES] == [1] * len(NOTES)


@pytest.mark.parametrize("text", ["START " + "mulch " * 2000 + "END", "START" + "施肥🌱" * 3000 + "END"])
async def test_one_oversized_message_is_split_rather_than_dropped(open_summaries, llm, text):
    accepted = window(llm, 4000)

    assert (await (await open_summaries()).answer(summary_request(("assistant", text)))).text

    pieces = [prompt.partition('"assistant">')[2].partition("</message>")[0] for prompt in accepted]
    assert all(pieces)
    assert "".join(pieces).replace(" ", "") == text.replace(" ", "")


@pytest.mark.parametrize("lines", [NOTES, READINGS, ["Hello."], [NOTES[0]] * 8, ["x" * 100_000]])
async def test_a_server_that_always_overflows_never_gets_the_same_call_twice(open_summaries, llm, lines):
    llm.default = OVERFLOW
    summaries, request = await open_summaries(), summary_request(*lines)

    assert [(await summaries.answer(request)).reason for _ in range(2)] == ["overflow"] * 2
    assert len({call.prompt for call in llm.calls}) == len(llm.calls) < 15


async def test_a_known_window_is_kept_to_without_a_failed_call(open_summaries, llm):
    accepted = window(llm, 3000)

    assert (await (await open_summaries(max_input_tokens=700)).answer(summary_request(*NOTES))).text
    assert len(accepted) == len(llm.calls) > 1
