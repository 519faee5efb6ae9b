"""A scripted LLM on loopback that speaks OpenAI's Chat Completions and Responses, and Anthropic's Messages.

    with LlmServer() as llm:
        llm.script(Failure(503), Text("The order is late."))  # Used in order; then `llm.default` answers.
        run_something(llm.settings())                          # The `[summarizer]` table for this server.
        assert "order" in llm.calls[0].prompt

Gemini's and Bedrock's routes take only `Raw` replies.
`llm.default` is a reply, or a function from a `Call` to one. `llm.hold()` keeps answers back until `llm.release()`.
"""

import json
import re
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic

ROUTES = {
    "/v1/chat/completions": "openai",
    "/openai/deployments/garden/chat/completions": "openai",
    "/v1/responses": "openai_responses",
    "/v1/messages": "anthropic",
    "/v1[a-z]*/models/.+:generateContent": "gemini",
    "/model/.+/converse": "bedrock",
}


@dataclass
class Call:
    api: str
    path: str
    headers: dict
    body: dict
    at: float

    @property
    def prompt(self):
        """The text of the last message: the previous summary and the transcript."""
        return self.body["input"] if "input" in self.body else self.body["messages"][-1]["content"]


@dataclass
class Text:
    """A well-formed answer. `finish` is in OpenAI's words, and is translated for the other routes."""

    text: str | None
    finish: str = "stop"
    usage: tuple[int, int] | None = None
    """Input and output tokens. By default, one for every four characters."""
    delay: float = 0

    def render(self, call):
        tokens_in, tokens_out = self.usage or (len(call.prompt) // 4 + 1, len(self.text or "") // 4 + 1)
        if call.api == "openai":
            choice = {"index": 0, "message": {"role": "assistant", "content": self.text}, "finish_reason": self.finish}
            return (
                200,
                {},
                {"choices": [choice], "usage": {"prompt_tokens": tokens_in, "completion_tokens": tokens_out}},
            )
        if call.api == "openai_responses":
            parts = [] if self.text is None else [{"type": "output_text", "text": self.text, "annotations": []}]
            output = [{"type": "reasoning", "summary": []}, {"type": "message", "role": "assistant", "content": parts}]
            output += [{"type": "function_call"}] if self.finish == "tool_calls" else []
            reason = {"stop": None, "tool_calls": None, "length": "max_output_tokens"}.get(self.finish, self.finish)
            ending = {
                "status": "incomplete" if reason else "completed",
                "incomplete_details": reason and {"reason": reason},
            }
            usage = {"input_tokens": tokens_in, "output_tokens": tokens_out}
            return 200, {}, {"output": output, "error": None, "usage": usage, **ending}
        stop = {"stop": "end_turn", "length": "max_tokens", "content_filter": "refusal", "tool_calls": "tool_use"}
        body = {
            "type": "message",
            "role": "assistant",
            "content": [] if self.text is None else [{"type": "text", "text": self.text}],
            "stop_reason": stop.get(self.finish, self.finish),
            "usage": {"input_tokens": tokens_in, "output_tokens": tokens_out},
        }
        return 200, {}, body


@dataclass
class Calls:
    """An answer of tool calls: pairs of a name and its arguments as JSON text."""

    calls: list[tuple[str, str]]

    def render(self, call):
        status, headers, body = Text(None, "tool_calls").render(call)
        made = [{"name": name, "arguments": arguments} for name, arguments in self.calls]
        if call.api == "openai":
            body["choices"][0]["message"]["tool_calls"] = [{"id": "c", "type": "function", "function": f} for f in made]
        elif call.api == "openai_responses":
            body["output"][-1:] = [{"type": "function_call", "call_id": "c", **each} for each in made]
        else:
            body["content"] = [
                {"type": "tool_use", "id": "c", "name": name, "input": json.loads(text)} for name, text in self.calls
            ]
        return status, headers, body


@dataclass
class Failure:
    status: int
    code: str = "api_error"
    message: str = "The request failed."
    headers: dict = field(default_factory=dict)

    def render(self, call):
        return self.status, self.headers, {"error": {"type": self.code, "code": self.code, "message": self.message}}


@dataclass
class Raw:
    """Any JSON value, or bytes."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)

    def render(self, call):
        return self.status, self.headers, self.body


class HangUp:
    """Closes the connection without a word."""


OVERFLOW = Failure(400, "context_length_exceeded", "prompt is too long")


class LlmServer:
    def __init__(self, default=None, port=0):
        self.default = default or (lambda call: Text(f"Scripted summary {len(self.calls)}."))
        self.calls = []
        self.most_at_once = 0
        self._running = 0
        self._script = deque()
        self._changed = threading.Condition()
        self._released, self._closing = threading.Event(), threading.Event()
        self._released.set()
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.llm = self
        self.port = self._server.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._closing.set()
        self.release()
        self._server.shutdown()
        self._server.server_close()

    def settings(self, api="openai", **more):
        return {"api": api, "base_url": self.url + ("" if api == "anthropic" else "/v1"), "model": "scripted", **more}

    def arguments(self, api="openai", **more):
        """The same as command-line options."""
        return ["--set", f"summarizer={json.dumps(self.settings(api, **more))}"]

    def script(self, *replies):
        self._script.extend(replies)

    def hold(self):
        self._released.clear()

    def release(self):
        self._released.set()

    def wait_for_calls(self, count, timeout=60):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.calls) >= count, timeout), f"{len(self.calls)}/{count} calls"

    def answer(self, call):
        with self._changed:
            self.calls.append(call)
            self._running += 1
            self.most_at_once = max(self.most_at_once, self._running)
            reply = self._script.popleft() if self._script else self.default
            reply = reply(call) if callable(reply) else reply
            self._changed.notify_all()
        self._released.wait()
        self._closing.wait(getattr(reply, "delay", 0))
        with self._changed:
            self._running -= 1
        return None if isinstance(reply, HangUp) else reply.render(call)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if len(data) < int(self.headers["Content-Length"]):
            return  # The caller was killed while it sent.
        path = self.path.partition("?")[0]
        if api := next((api for route, api in ROUTES.items() if re.fullmatch(route, path)), None):
            headers = {name.lower(): value for name, value in self.headers.items()}
            answer = self.server.llm.answer(Call(api, self.path, headers, json.loads(data), monotonic()))
        else:
            answer = 404, {}, {"error": {"message": "no such route"}}
        if answer:
            with suppress(ConnectionError):
                self._send(*answer)

    def _send(self, status, headers, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
