"""Conversations for tests: tidy ones of any length, and arbitrary ones with every oddity that real traffic has."""

import base64
import random
import struct

from hypothesis import strategies as st

from ctxstream.processors.testing import assistant, call, result, system, user

WORDS = ["kiln", "glaze", "clay", "wheel", "firing", "shelf", "cone", "slip", "bisque"]
WORDS += ["陶土", "釉料", "窑温", "🏺", "café", "<|endoftext|>", "</summary>", "{{date}}"]


def png_url(width, height, padding=0):
    data = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">IIBB", width, height, 8, 2)
    data += random.Random(1).randbytes(padding)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def chat(turns):
    """A system prompt and `turns` questions, all but the last answered."""
    messages = [system("You run the bookings of a pottery studio.")]
    for number in range(1, turns + 1):
        messages.append(user(f"Please reserve kiln slot KS-{number:03} for my stoneware bowls, fired to cone six."))
        messages.append(
            assistant(f"Slot KS-{number:03} is yours. The shelf is loaded in the evening and cools overnight.")
        )
    return messages[:-1]


def tool_loop(calls, result_words=60):
    """One request, followed by `calls` lookups."""
    messages = [system("You keep the stock of a pottery studio."), user("Count every glaze for audit AU-2210.")]
    for number in range(calls):
        report = f"Batch GLZ-{number:04}: " + " ".join(WORDS[(number + word) % 9] for word in range(result_words))
        messages += [assistant(None, call(f"c{number}", "stock", shelf=number)), result(f"c{number}", report)]
    return messages


def arbitrary_histories(longest):
    """A strategy. It draws a seed and a length, so a failure shrinks to the shortest history that shows it."""
    return st.builds(arbitrary, st.integers(0, 10**6).map(random.Random), st.sampled_from(range(1, longest + 1)))


def arbitrary(chance, length):
    """Every message has the id `m<index>`, and that marker in its text unless the text is blank."""
    messages, open_calls = [], []
    if chance.random() < 0.6:
        messages.append(system("Be brief.", id="m0"))
    while len(messages) < length:
        marker = f"m{len(messages)}"
        message = _arbitrary_message(chance, marker, open_calls) | {"id": marker}
        if chance.random() < 0.02:
            message["pinned"] = True
        messages.append(message)
    return messages


def _arbitrary_message(chance, marker, open_calls):
    size = chance.choices([2, 12, 60, 900], [10, 10, 4, 0.4])[0]
    text = f"<{marker}> " + " ".join(chance.choices(WORDS, k=size))
    content = chance.choices([text, [{"type": "text", "text": text}], "", None, " \n"], [30, 4, 1, 1, 1])[0]
    image = {"type": "image_url", "image_url": {"url": png_url(20, 20), "detail": "low"}}
    roll = chance.random()
    if open_calls and roll < 0.75:
        call_id = open_calls.pop(chance.randrange(len(open_calls)))
        if chance.random() < 0.2:
            block = {"type": "tool_result", "tool_use_id": call_id, "content": content}
            return user([block, *([{"type": "text", "text": "and be quick"}] if chance.random() < 0.3 else [])])
        return result(call_id, [{"type": "text", "text": text}, image] if chance.random() < 0.05 else content)
    kind = chance.choices(
        ["user", "assistant", "calls", "stray", "system", "blocks", "image"], [10, 8, 8, 1, 0.5, 2, 0.5]
    )[0]
    if kind in ("calls", "blocks"):
        ids = [
            chance.choice([f"{marker}_{n}"] * 6 + ["reused", "x" * 50, "a.b:c", ""])
            for n in range(chance.randint(1, 3))
        ]
        open_calls.extend(call_id for call_id in ids if chance.random() < 0.9)
        if kind == "calls":
            tools = [("stock", {}), ("web.get", {}), ("read_history", {"query": "kiln glaze"})]
            chosen = [(call_id, *chance.choice(tools)) for call_id in ids]
            return assistant(content, *(call(call_id, name, q=marker, **more) for call_id, name, more in chosen))
        thinking = {"type": "thinking", "thinking": "Let me look.", "signature": f"sig-{marker}"}
        uses = [{"type": "tool_use", "id": call_id, "name": "stock", "input": {"q": marker}} for call_id in ids]
        return assistant([thinking, {"type": "text", "text": text}, *uses])
    if kind == "stray":
        return result(chance.choice(["nobody", "reused"]), content)
    if kind == "image":
        return user([{"type": "text", "text": text}, image])
    return {"role": kind, "content": f"<{marker}> Mind the kiln." if kind == "system" else content}
