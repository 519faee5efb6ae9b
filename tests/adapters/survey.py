"""An agent's job, and the answers of a model that does it, as each API would send them."""

import itertools
import json
from dataclasses import dataclass, field

from ctxstream.processors.formats.rules import violations
from tests.support.counting import tokens_of_request, tokens_of_text

INSTRUCTIONS = "You survey the allotments. Answer briefly."
TASK = "Read the log of every bed, and tell me which of them need grit."
MODELS = {"openai": "gpt-4.1", "openai_responses": "gpt-5.4", "anthropic": "claude-sonnet-5-5"}
BUDGET = 2000
SECRET = "sk-proj-" + "A1b2C3d4" * 6
PICTURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x08\0\0\0\x08\x08\x02\0\0\0\xfb\xff\xbf\xff"

_numbers = itertools.count()


def read_log(bed: int) -> str:
    """The moisture log of one bed."""
    return "\n".join(f"bed {bed}, hour {hour}: damp at {bed * 977 + hour * 31} ohms" for hour in range(40))


@dataclass
class Answer:
    """With `thinks`, it opens with signed reasoning where the API has that."""

    text: str | None = None
    calls: list[tuple[str, dict]] = field(default_factory=list)
    thinks: bool = False
    input_tokens: int | None = None
    blocks: tuple = ()
    """More of Anthropic's blocks."""
    number: int = field(default_factory=lambda: next(_numbers))

    def render(self, call):
        calls = [(f"call_{self.number}_{index}", *one) for index, one in enumerate(self.calls)]
        used = self.input_tokens or size_of(call)
        body = {"id": f"answer_{self.number}", "model": call.body["model"]} | getattr(self, f"_{call.api}")(calls, used)
        if not call.body.get("stream"):
            return 200, {}, body
        events = getattr(self, f"_{call.api}_events")(body)
        return 200, {"Content-Type": "text/event-stream"}, "".join(events).encode()

    def _openai(self, calls, used):
        message = {"role": "assistant", "content": self.text}
        if calls:
            message["tool_calls"] = [
                {
                    "index": index,
                    "id": id,
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(given)},
                }
                for index, (id, name, given) in enumerate(calls)
            ]
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
        usage = {"prompt_tokens": used, "completion_tokens": 9, "total_tokens": used + 9}
        return {"object": "chat.completion", "created": 1, "choices": [choice], "usage": usage}

    def _openai_events(self, body):
        [choice] = body["choices"]
        chunk = body | {"object": "chat.completion.chunk", "choices": [{**choice, "delta": choice["message"]}]}
        return [f"data: {json.dumps(chunk)}\n\n", "data: [DONE]\n\n"]

    def _openai_responses(self, calls, used):
        output, done = [], {"status": "completed"}
        if self.thinks:
            summary = [{"type": "summary_text", "text": text} for text in ("Next bed.", "Then the rest.")]
            output.append(
                {
                    "type": "reasoning",
                    "id": f"rs_{self.number}",
                    "summary": summary,
                    "encrypted_content": f"sealed{self.number}",
                }
            )
        if self.text:
            content = [{"type": "output_text", "text": self.text, "annotations": []}]
            output.append(
                {"type": "message", "id": f"msg_{self.number}", "role": "assistant", "content": content, **done}
            )
        output += [
            {
                "type": "function_call",
                "id": f"fc_{id}",
                "call_id": id,
                "name": name,
                "arguments": json.dumps(given),
                **done,
            }
            for id, name, given in calls
        ]
        details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
        usage = {"input_tokens": used, "output_tokens": 9, "total_tokens": used + 9, **details}
        return {"object": "response", "created_at": 1, "output": output, "usage": usage, **done}

    def _anthropic(self, calls, used):
        content = [{"type": "thinking", "thinking": "Next bed.", "signature": f"sealed{self.number}"}] * self.thinks
        content += [*self.blocks, *[{"type": "text", "text": self.text}] * bool(self.text)]
        content += [{"type": "tool_use", "id": id, "name": name, "input": given} for id, name, given in calls]
        ending = {
            "stop_reason": "tool_use" if calls else "end_turn",
            "usage": {"input_tokens": used, "output_tokens": 9},
        }
        return {"type": "message", "role": "assistant", "content": content, **ending}


def reading(*beds, **more):
    return Answer(calls=[("read_log", {"bed": bed}) for bed in beds], **more)


def survey(beds, **more):
    """Each bed's log has about 600 tokens."""
    return [*(reading(bed, **more) for bed in beds), Answer("Beds 2 and 5 need grit.", **more)]


def size_of(call):
    """In tokens, by tiktoken. Of the tools, it counts the descriptions."""
    tools = [tool.get("function", tool).get("description") or "" for tool in call.body.get("tools") or ()]
    return tokens_of_request(call.body) + sum(map(tokens_of_text, [call.body.get("instructions") or "", *tools]))


def messages_of(call):
    return call.body.get("messages") or call.body["input"]


def says(call, text):
    return json.dumps(text)[1:-1] in json.dumps(call.body)


def assert_managed(calls, budget=BUDGET):
    """Every request is valid, fits, and holds the instructions and the task."""
    for call in calls:
        assert violations(call.body, call.api) == []
        assert size_of(call) <= budget
        assert json.dumps(call.body).count(INSTRUCTIONS) == 1 and says(call, TASK)
