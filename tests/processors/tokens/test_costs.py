"""What images, documents, recordings, schemas and reasoning cost, and what happens when they do not fit."""

import base64
import io
import json
import struct
import tracemalloc
import zipfile

import pytest

from ctxstream.processors import build_context
from ctxstream.processors.testing import assistant, call, result, user
from tests.support.counting import tokens_of_request, tokens_of_text
from tests.support.histories import png_url
from tests.support.media import docx, encoded, pdf, wav

QUESTION = {"type": "text", "text": "Is it cracked?"}
CLAUDE = {"target": "anthropic", "model": "claude-sonnet-4-6"}
LINES = [f"Shelf {number} holds a celadon bowl with a hairline crack." for number in range(40)]
SIGNATURE = encoded(bytes(range(256)) * 90)


def cost(part, **settings):
    """The tokens that a part adds to a question."""
    settings |= {"max_context_tokens": 120_000}
    with_part, without = (build_context([user(parts)], settings) for parts in ([QUESTION, part], [QUESTION]))
    assert "cut" not in with_part.actions
    return with_part.tokens.context - without.tokens.context


def image(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def document(content):
    return {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": encoded(content)}}


def file(content, media_type):
    return {"type": "file", "file": {"filename": "a", "file_data": f"data:{media_type};base64,{encoded(content)}"}}


def step(*blocks, **fields):
    return [user("Fire it."), assistant(list(blocks) or None, call("a")) | fields, result("a", "Cone six.")]


def data_url(data):
    return "data:image/x;base64," + base64.b64encode(data).decode()


SQUARES_OF_1024 = {
    "png": png_url(1024, 1024, padding=200_000),
    "gif": data_url(b"GIF89a" + struct.pack("<HH", 1024, 1024) + bytes(8)),
    "jpeg": data_url(b"\xff\xd8\xff\xe0\0\4ab\xff\xc0\0\x11\x08" + struct.pack(">HH", 1024, 1024) + bytes(12)),
    "webp": data_url(b"RIFF\0\0\0\0WEBPVP8X" + bytes(8) + (1023).to_bytes(3, "little") * 2),
}


@pytest.mark.parametrize("url", SQUARES_OF_1024.values(), ids=SQUARES_OF_1024)
def test_an_image_costs_by_its_dimensions(url):
    assert cost(image(url), model="gpt-4o") == 765


@pytest.mark.parametrize(
    ("settings", "size", "detail", "tokens"),
    [
        ({"model": "gpt-4o-mini"}, (1024, 1024), "high", 2833 + 4 * 5667),
        ({"model": "gpt-4o"}, (1024, 1024), "low", 85),
        ({"model": "gpt-5.4"}, (640, 320), "auto", 1.2 * 20 * 10),
        ({"model": "gpt-5.4"}, (3200, 3200), "auto", 1.2 * 2500),
        ({"model": "gpt-5.5"}, (3200, 3200), "auto", 1.2 * 10_000),
        ({"model": "gpt-5.5"}, (3200, 3200), "high", 1.2 * 2500),
        ({"model": "gpt-6-luna"}, (6400, 3200), "auto", 1.2 * 20_000),
        ({"model": "gemini-3.8-flash"}, (64, 64), "auto", 1120),
        (CLAUDE, (280, 560), "auto", 10 * 20),
        (CLAUDE, (1960, 1960), "auto", 1568),
        (CLAUDE | {"model": "claude-sonnet-5-5"}, (1960, 1960), "auto", 4784),
    ],
)
def test_each_family_has_its_rule_for_images(settings, size, detail, tokens):
    assert cost(image(png_url(*size), detail=detail), **settings) == pytest.approx(tokens, abs=2)


def test_a_linked_image_counts_as_a_large_one():
    assert cost(image("https://example.com/bowl.png"), model="gpt-5.4") == 3000


def test_a_pdf_costs_a_picture_and_the_text_of_each_page():
    text = 12 * tokens_of_text("\n".join(LINES))
    assert cost(document(pdf([LINES] * 12)), **CLAUDE) == pytest.approx(12 * 1600 + 1.25 * text, rel=0.01)
    assert cost(file(pdf([LINES] * 12), "application/pdf"), model="gpt-4o") == pytest.approx(12 * 765 + text, rel=0.01)


def test_a_damaged_pdf_counts_a_dense_page_for_each_that_can_be_found():
    damaged = b"%PDF-1.7" + (b"<</Type /Page>>" + bytes(100_000)) * 5
    assert cost(document(damaged), **CLAUDE) == pytest.approx(5 * (1600 + 3000), rel=0.01)


def test_a_binary_document_counts_by_its_legible_text_and_not_its_bytes():
    text = " ".join(LINES * 20)
    content = b"\xd0\xcf\x11\xe0" + text.encode("utf-16-le") + b"\xff\x81" * 300_000
    added = cost(file(content, "application/msword"), target="bedrock")
    assert 1.25 * tokens_of_text(text) < added < 2 * tokens_of_text(text) + 3100


def test_a_text_document_costs_its_text_in_any_wrapping():
    text = "\n".join(LINES * 20)
    inline = {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": text}]}}
    assert cost(file(text.encode(), "text/plain")) == tokens_of_text(text)
    assert 1.25 <= cost(inline, **CLAUDE) / tokens_of_text(text) < 1.5
    assert 1 <= cost(file(docx(LINES * 20), "application/octet-stream")) / tokens_of_text(text) < 2


def archive(text, method):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as members:
        members.writestr("a.xml", text)
    return content.getvalue()


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_a_damaged_archive_costs_what_any_binary_file_does(method):
    whole = archive("\n".join(LINES), method)
    assert 3000 <= cost(file(whole[:40] + b"\xff" * 8 + whole[48:], "application/zip")) < 3100


def test_an_archive_is_not_unpacked_whole_to_be_counted():
    part = file(archive(bytes(2**24), zipfile.ZIP_BZIP2), "application/zip")
    cost(QUESTION)  # This loads the tokenizer.
    tracemalloc.start()
    try:
        cost(part)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_audio_costs_by_its_length():
    assert cost({"type": "input_audio", "input_audio": {"data": encoded(wav(10)), "format": "wav"}}) == 320


def test_a_response_schema_takes_room_from_the_messages():
    schema = {"type": "json_schema", "json_schema": {"name": "shelf", "schema": {"description": " ".join(LINES)}}}
    settings = {"max_context_tokens": 1000, "request_params": {"response_format": schema}}
    built = build_context([user(" ".join(LINES))], settings)
    size = tokens_of_request(built.request) + tokens_of_text(json.dumps(schema, separators=(",", ":")))
    assert built.request["response_format"] == schema and size == built.tokens.context <= 1000


@pytest.mark.parametrize(
    "block",
    [{"type": "thinking", "thinking": "", "signature": SIGNATURE}, {"type": "redacted_thinking", "data": SIGNATURE}],
    ids=["hidden", "redacted"],
)
def test_reasoning_costs_what_its_signature_holds_and_gives_way_if_it_must(block):
    whole, without = (build_context(history, CLAUDE) for history in (step(block), step()))
    assert whole.tokens.context - without.tokens.context == pytest.approx(len(SIGNATURE) * 3 / 16, abs=2)
    assert build_context(step(block), CLAUDE | {"max_context_tokens": 2000}).messages == without.messages


def test_a_calls_signature_is_not_counted_as_text():
    history = step()
    history[1]["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": SIGNATURE}}
    tokens = build_context(history, {"model": "gemini-3.8-flash"}).tokens.context
    assert len(SIGNATURE) / 8 < tokens < len(SIGNATURE) / 4 < tokens_of_text(SIGNATURE)


def test_plain_reasoning_is_cut_like_other_text():
    settings = {"model": "deepseek-reasoner", "max_context_tokens": 300}
    built = build_context(step(reasoning_content=" ".join(LINES)), settings)
    assert built.messages[1]["reasoning_content"].startswith("Shelf 0") and tokens_of_request(built.request) <= 300


@pytest.mark.parametrize(
    ("part", "settings"),
    [(document(pdf([LINES] * 12)), CLAUDE), (image(png_url(3200, 3200)), {"model": "gpt-5.5"})],
    ids=["pdf", "image"],
)
def test_media_that_cannot_fit_gives_way_to_a_note(part, settings):
    small = image(png_url(64, 64))
    built = build_context([user([part, small, QUESTION])], settings | {"max_context_tokens": 4000})
    note, kept, question = built.messages[0]["content"]
    assert "not shown" in note["text"] and kept["type"].startswith("image") and question["text"] == QUESTION["text"]
    assert built.actions["cut"] == 1


@pytest.mark.parametrize(
    ("target", "model", "tool", "added"),
    [
        ("anthropic", "claude-sonnet-5-5", {"type": "computer_toolset_20260801"}, 4500 + 354),
        ("anthropic", "claude-sonnet-5-5", {"type": "browser_toolset_20260801"}, 6600 + 354),
        ("anthropic", "claude-haiku-4-5", {"type": "bash_20250124", "name": "bash"}, 245 + 497),
        ("bedrock", "us.anthropic.claude-opus-4-7", {"name": "stock", "input_schema": {"type": "object"}}, 675),
        ("anthropic", "kimi-k2", {"name": "stock", "input_schema": {"type": "object"}}, 0),
    ],
)
def test_what_anthropic_adds_for_tools_is_counted(target, model, tool, added):
    settings = {"target": target, "model": model}
    bare, equipped = (build_context([user("Hi")], settings | {"tools": tools}).tokens.context for tools in ([], [tool]))
    assert added < equipped - bare < added + 60
