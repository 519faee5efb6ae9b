"""A local stand-in for the four model APIs. It plays a model that reads a sensor `steps` times, and then answers."""

import json
from contextlib import asynccontextmanager
from typing import NamedTuple

from aiohttp import web

ANSWER = "Water less."
TOOL = "moisture"


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)


class ModelApis:
    """Handlers in `script` take the next calls, one each. They are given the request and the usual response."""

    def __init__(self):
        self.calls, self.script, self.steps, self.url = [], [], 0, ""
        self.count = None
        """Gives the input tokens to report for a body. Without it, they are 0."""

    @property
    def upstreams(self):
        return {"openai": f"{self.url}/v1", "anthropic": self.url, "gemini": self.url}

    async def handle(self, request):
        self.calls.append(Seen(request.method, request.raw_path, request.headers.copy(), await request.read()))
        usual = self._usual(request.path, self.calls[-1].raw)
        return await self.script.pop(0)(request, usual) if self.script else usual

    def _usual(self, path, raw):
        write = next((write for end, write in _WRITERS.items() if path.endswith(end)), None)
        if write is None:
            return web.json_response({"object": "list", "data": [], "input_tokens": len(raw), "totalTokens": len(raw)})
        step, self.steps = self.steps, max(self.steps - 1, 0)
        whole, events = write(step, self.count(json.loads(raw)) if self.count else 0)
        if "stream" not in path and b'"stream":true' not in raw.replace(b" ", b""):
            return web.json_response(whole)
        return web.Response(body=b"".join(map(_event, events)), content_type="text/event-stream")


@asynccontextmanager
async def model_apis(port=0):
    stub, app = ModelApis(), web.Application(client_max_size=2**26)
    app.router.add_route("*", "/{path:.*}", stub.handle)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port).start()
        stub.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield stub
    finally:
        await runner.cleanup()


def failure(status, error, headers=None):
    async def respond(request, usual):
        return web.json_response({"error": error}, status=status, headers=headers)

    return respond


def _event(event):
    if event == "[DONE]":
        return b"data: [DONE]\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _chat(step, tokens):
    call = {"id": f"call_{step}", "type": "function", "function": {"name": TOOL, "arguments": f'{{"bed": {step}}}'}}
    message = {"role": "assistant", **({"content": None, "tool_calls": [call]} if step else {"content": ANSWER})}
    end = {"index": 0, "finish_reason": "tool_calls" if step else "stop"}
    fields = {"id": "chatcmpl-1", "created": 1, "model": "m"}
    usage = {"usage": {"prompt_tokens": tokens, "completion_tokens": 5, "total_tokens": tokens + 5}}
    delta = message | ({"tool_calls": [call | {"index": 0}]} if step else {})
    chunks = [{"choices": [{"index": 0, "delta": delta}]}, {"choices": [end | {"delta": {}}]}, {"choices": [], **usage}]
    events = [fields | {"object": "chat.completion.chunk"} | chunk for chunk in chunks]
    return fields | {"object": "chat.completion", "choices": [end | {"message": message}], **usage}, [*events, "[DONE]"]


def _responses(step, tokens):
    thought = {"type": "reasoning", "id": f"rs_{step}", "summary": [], "encrypted_content": f"sealed{step}"}
    call = {"type": "function_call", "id": f"fc_{step}", "call_id": f"call_{step}", "name": TOOL}
    text = {"type": "output_text", "text": ANSWER, "annotations": []}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "content": [text]}
    item = (call | {"arguments": f'{{"bed": {step}}}'} if step else message) | {"status": "completed"}
    begun = {"id": "resp_1", "object": "response", "model": "m", "status": "in_progress", "output": []}
    whole = begun | {"status": "completed", "output": [thought, item], "usage": {"input_tokens": tokens}}
    return whole, [{"type": "response.created", "response": begun}, {"type": "response.completed", "response": whole}]


def _messages(step, tokens):
    use = {"type": "tool_use", "id": f"toolu_{step}", "name": TOOL, "input": {"bed": step}}
    block, end = (use, "tool_use") if step else ({"type": "text", "text": ANSWER}, "end_turn")
    usage = {"input_tokens": tokens // 2, "cache_read_input_tokens": tokens // 2, "output_tokens": 1}
    begun = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    return begun | {"content": [block], "stop_reason": end}, [
        {"type": "message_start", "message": begun},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": end}, "usage": {"output_tokens": 5}},
        {"type": "message_stop"},
    ]


def _gemini(step, tokens):
    call = {"functionCall": {"name": TOOL, "args": {"bed": step}}, "thoughtSignature": "c2lnbmVk"}
    content = {"content": {"role": "model", "parts": [call if step else {"text": ANSWER}]}}
    usage, end = {"usageMetadata": {"promptTokenCount": tokens}}, {"finishReason": "STOP"}
    return {"candidates": [content | end], **usage}, [{"candidates": [content]}, {"candidates": [end], **usage}]


_WRITERS = {"/chat/completions": _chat, "/responses": _responses, "/messages": _messages, "enerateContent": _gemini}
