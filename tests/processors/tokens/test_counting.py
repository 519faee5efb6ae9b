import hashlib
import lzma
import random
import subprocess
import sys
import unicodedata

import pytest

from ctxstream.processors import build_context
from ctxstream.processors.testing import system, user
from ctxstream.processors.tokens import TokenCounter, count_text
from tests.support.counting import VOCABULARIES, published_encoding, tokens_of_text


def tokens(messages, **settings):
    return build_context(messages, settings).tokens.context


@pytest.mark.parametrize(("model", "name"), [("gpt-4o", "o200k_base"), ("gpt-4", "cl100k_base")])
def test_plain_messages_follow_the_cookbook_rule(model, name):
    messages = [system("Answer in 日本語, briefly."), user("Is porcelain vitrified at cone ten?", name="ines")]
    values = sum(len(published_encoding(name).encode(value)) for message in messages for value in message.values())
    assert tokens(messages, model=model) == values + 3 * len(messages) + 1 + 3


def test_flat_tool_definitions_follow_the_cookbook_formula():
    parameters = {"type": "object", "properties": {"cone": {"type": "string", "description": "Heat", "enum": ["six"]}}}
    tool = {"type": "function", "function": {"name": "fire", "description": "Start a kiln.", "parameters": parameters}}
    written = count_text("fire:Start a kiln") + count_text("cone:string:Heat") + count_text("six")
    assert tokens([user("Go")], tools=[tool]) - tokens([user("Go")]) == written + 7 + 3 + 3 + 12


def test_another_providers_model_gets_a_safety_factor_that_can_be_set():
    messages = [user("glaze " * 1000)]
    exact = tokens(messages)
    assert tokens(messages, model="claude-opus-4-6", target="anthropic") == pytest.approx(exact * 1.25, abs=3)
    assert tokens(messages, token_safety_factor=2) == exact * 2


def test_long_text_is_counted_in_pieces_with_the_same_result():
    text = "Stoneware shrinks by 12.5%,\n  then 陶土 dries.\n\n" * 3000
    assert count_text(text) == tokens_of_text(text)


@pytest.mark.parametrize("name", ["o200k_base", "cl100k_base"])
def test_any_text_is_counted_and_cut_as_by_tiktoken(name):
    ours, theirs, chance = TokenCounter(name), published_encoding(name), random.Random(0)
    common = [*"   \t\n\r\xa0/.-'(7é陶\u0301🙂", "kiln", "KILN", "Kiln", "'s", "'LL", "2048", "<|endoftext|>"]
    # The two differ on the letters that Unicode 17 added, which only toktok knows.
    rare = [one for one in map(chr, range(0x20000)) if unicodedata.ucd_3_2_0.category(one) not in ("Cn", "Cs")]
    for _ in range(3000):
        text = "".join(chance.sample([*chance.choices(common, k=20), *chance.choices(rare, k=2)], 20))
        expected = theirs.encode(text)
        assert ours.count(text) == len(expected)
        assert ours.edge(text, 9) == theirs.decode(expected[:9], errors="ignore")


def test_half_of_a_surrogate_pair_counts_as_the_character_that_replaces_it():
    assert count_text("cut \ud83d here") == tokens_of_text("cut \ufffd here")


def test_control_tokens_and_endless_runs_are_only_text():
    assert count_text("<|endoftext|>") > 1
    assert count_text(" " * 1_000_000 + "x") > 1000


@pytest.mark.parametrize("keep", range(1, 12))
def test_clipping_never_splits_a_character(keep):
    text = "🏺釉" * 200
    start, end = TokenCounter.shared().clip(text, keep, "|").split("|")
    assert text.startswith(start) and text.endswith(end)


def test_the_vocabularies_to_compare_with_are_the_published_ones():
    for line in (VOCABULARIES / "SHA256SUMS").read_text().splitlines():
        checksum, file = line.split()
        assert hashlib.sha256(lzma.decompress((VOCABULARIES / f"{file}.xz").read_bytes())).hexdigest() == checksum


SEARCH_OWN_MEMORY = """
import ctypes, sys
from ctxstream.processors.tokens import count_text

*counted, held = [word[::-1] for word in sys.argv[1:]]
count_text(" ".join(counted))
del counted
for length in range(200):  # This overwrites memory that is free but not yet cleared.
    count_text("x " * length)
regions = [line.split()[0].split("-") for line in open("/proc/self/maps") if line.split()[1].startswith("rw")]
memory = b"".join([ctypes.string_at(int(start, 16), int(end, 16) - int(start, 16)) for start, end in regions])
print([word[::-1] for word in sys.argv[1:] if word[::-1].encode() in memory])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_tokenizer_keeps_no_word_that_it_has_counted():
    """Faster tokenizers cache words for the life of the process. The last word is held on purpose, as a control."""
    words = ["Brandvoldt", "Okonkwoye", "Tessaline", "Quillfeather"]
    command = [sys.executable, "-c", SEARCH_OWN_MEMORY, *(word[::-1] for word in words)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "['Quillfeather']\n"


@pytest.mark.parametrize("repeats", [1, 1000])
def test_cached_counts_keep_no_text(repeats):
    text = " ".join(["zebrafish", "diagnosis"] * repeats)
    holders = sys.getrefcount(text)
    assert TokenCounter.shared().count_cached(text) == TokenCounter.shared().count_cached(text) == count_text(text)
    assert sys.getrefcount(text) == holders


def test_cached_counts_tell_apart_texts_with_the_same_bytes():
    narrow = "information!"
    wide = narrow.encode().decode("utf-16")
    assert [TokenCounter.shared().count_cached(text) for text in (narrow, wide)] == [2, count_text(wide)]
    assert count_text(wide) > 2


@pytest.mark.parametrize("keep", range(100, 107))
def test_clipping_keeps_short_lines_whole(keep):
    lines = [f"14:{minute:02} queue depth {minute * 1237}" for minute in range(60)]
    kept = TokenCounter.shared().clip("\n".join(lines), keep, "\n|\n").split("\n")
    assert set(kept) - set(lines) == {"|"}


@pytest.mark.parametrize("keep", [3000, 7001, 20_000])
def test_clipping_a_long_text_keeps_half_of_the_tokens_from_each_end(keep):
    text = " ".join(f"shelf {number}" for number in range(20_000))
    start, end = TokenCounter().clip(text, keep, "|").split("|")
    assert text.startswith(start) and text.endswith(end)
    assert (tokens_of_text(start), tokens_of_text(end)) == ((keep + 1) // 2, keep // 2)
