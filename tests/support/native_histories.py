"""Valid conversations as each target's own API holds them, with all that it has beyond text and calls."""

import base64
import json
import random

from hypothesis import strategies as st

from tests.support.histories import WORDS, png_url
from tests.support.media import encoded, pdf, wav

PNG_URL = png_url(40, 30)
PNG, PDF, WAV = PNG_URL.partition(",")[2], encoded(pdf([["Firing schedule"]])), encoded(wav(1))
PDF_URL, LINK = f"data:application/pdf;base64,{PDF}", "https://example.org/cones.png"
SCHEMA = {"type": "object", "properties": {"shelf": {"type": "integer"}}}
TOOL = {"name": "stock", "description": "Counts a shelf."}


class Conversation:
    """`messages` ends where the model is due. Each of `said` marks words that every target must be sent."""

    tools: list

    def __init__(self, seed, turns, with_unknown=False):
        """`with_unknown` adds types and keys that no SDK knows yet."""
        self._chance, self._made, self._documents = random.Random(seed), 0, 0
        self._arguments, self.with_unknown, self.said = (seed, turns, with_unknown), with_unknown, []
        self.system = self.prompt() if self.sometimes(0.7) else []
        self.messages = []
        for turn in range(turns):
            self.messages += self.question()
            for _ in range(self._chance.choice([0, 0, 1, 2])):
                self.messages += self.step([self.id("call") for _ in range(self._chance.choice([1, 1, 3]))])
            self.messages += self.answer() if turn < turns - 1 else []

    def __repr__(self):
        return f"{type(self).__name__}{self._arguments}"

    @property
    def history(self):
        return [*self.system, *self.messages]

    def id(self, prefix):
        self._made += 1
        return f"{prefix}_{self._made}"

    def words(self):
        return " ".join(self._chance.choices(WORDS, k=self._chance.choice([2, 10, 60])))

    def text(self):
        self.said.append(f"[{self.id('said')}]")
        return f"{self.said[-1]} {self.words()}"

    def signature(self):
        return base64.b64encode(self._chance.randbytes(48)).decode()

    def arguments(self):
        return {"shelf": self._made}

    def sometimes(self, share=0.25):
        return self._chance.random() < share

    def one_of(self, *makers):
        return self._chance.choice(makers)()

    def some(self, *values, unknown=None):
        """A few of the blocks, in order."""
        return [one for one in (*values, *[unknown] * bool(unknown and self.with_unknown)) if self.sometimes()]

    def fields(self, **fields):
        """A few of the fields."""
        return {name: value for name, value in fields.items() if self.sometimes()}

    def documents(self, *documents):
        """No more than every target takes in one request."""
        chosen = self.some(*documents)[: 4 - self._documents]
        self._documents += len(chosen)
        return chosen


class Chat(Conversation):
    tools = [
        {"type": "function", "function": TOOL | {"parameters": SCHEMA, "strict": False}},
        {"type": "custom", "custom": {"name": "sql", "description": "Runs a query."}},
    ]

    def content(self):
        return self.one_of(self.text, lambda: [{"type": "text", "text": self.text()}])

    def prompt(self):
        return [{"role": role, "content": self.content()} for role in ("system", *self.some("developer"))]

    def question(self):
        media = self.some(
            {"type": "image_url", "image_url": {"url": PNG_URL, "detail": "original"}},
            {"type": "image_url", "image_url": {"url": LINK}},
            {"type": "input_audio", "input_audio": {"data": WAV, "format": "wav"}},
            {"type": "file", "file": {"file_id": "file-1"}},
            unknown={"type": "hologram", "hologram": {"depth": 3}},
        ) + self.documents({"type": "file", "file": {"filename": "plan.pdf", "file_data": PDF_URL}})
        content = [{"type": "text", "text": self.text()}, *media] if media else self.content()
        note = [{"role": "system", "content": self.text()}] if self.messages and self.sometimes(0.1) else []
        return [*note, {"role": "user", "content": content, **self.fields(name="Ann")}]

    def step(self, ids):
        function = {"type": "function", "function": {"name": "stock", "arguments": json.dumps(self.arguments())}}
        custom = {"type": "custom", "custom": {"name": "sql", "input": "select 1"}}
        calls = [{"id": one, **(custom if self.sometimes() else function)} for one in ids]
        calling = {"role": "assistant", "content": self.text() if self.sometimes() else None, "tool_calls": calls}
        return [calling, *({"role": "tool", "tool_call_id": one, "content": self.content()} for one in ids)]

    def answer(self):
        fields = self.one_of(
            lambda: {"content": self.content(), **self.fields(name="Potter")},
            lambda: {"content": self.content()},
            lambda: {"content": [{"type": "refusal", "refusal": self.text()}]},
            lambda: {"content": None, "audio": {"id": "audio_1"}},
        )
        return [{"role": "assistant", **fields}]


class Responses(Conversation):
    tools = [
        {"type": "function", **TOOL, "parameters": SCHEMA, "strict": None},
        {"type": "custom", "name": "sql"},
        {"type": "web_search"},
    ]

    def content(self):
        media = self.some(
            {"type": "input_image", "image_url": PNG_URL, "detail": "high"},
            {"type": "input_image", "file_id": "file-1", "detail": "auto"},
            {"type": "input_file", "file_url": "https://example.org/plan.pdf"},
            unknown={"type": "input_hologram", "depth": 3},
        ) + self.documents({"type": "input_file", "filename": "plan.pdf", "file_data": PDF_URL})
        return [{"type": "input_text", "text": self.text()}, *media] if media or self.sometimes() else self.text()

    def prompt(self):
        return [{"role": "developer", "content": self.text()}]

    def question(self):
        return [{"role": "user", "content": self.content(), **self.fields(type="message")}]

    def opening(self):
        search = {"type": "search", "query": "cone six"}
        return self.some(
            {"type": "reasoning", "id": self.id("rs"), "summary": [], "encrypted_content": self.signature()},
            {"type": "web_search_call", "id": self.id("ws"), "status": "completed", "action": search},
            unknown={"type": "dream_call", "id": self.id("dr"), "depth": 3},
        )

    def message(self, phase):
        cited = {"type": "url_citation", "url": "https://example.org/a", "title": "A", "start_index": 0, "end_index": 1}
        part = {"type": "output_text", "text": self.text(), "annotations": self.some(cited)}
        item = {"type": "message", "id": self.id("msg"), "status": "completed", "role": "assistant", "content": [part]}
        return item | self.fields(phase=phase)

    def step(self, ids):
        calls, outputs = zip(*map(self.pair, ids), strict=True)
        return [*self.opening(), *([self.message("commentary")] if self.sometimes() else []), *calls, *outputs]

    def pair(self, call_id):
        if self.sometimes(0.15):
            call = {"type": "shell_call", "id": self.id("sh"), "action": {"commands": ["ls"]}}
            output = [{"stdout": self.text(), "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
        elif self.sometimes():
            call, output = {"type": "custom_tool_call", "name": "sql", "input": "select 1"}, self.text()
        else:
            call = {"type": "function_call", "id": self.id("fc"), "name": "stock", "arguments": '{"shelf": 1}'}
            output = self.content()
        return call | {"call_id": call_id}, {"type": f"{call['type']}_output", "call_id": call_id, "output": output}

    def answer(self):
        if self.sometimes():
            return [{"role": "assistant", "content": self.text()}]
        return [*self.opening(), self.message("final_answer")]


class Anthropic(Conversation):
    tools = [TOOL | {"input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}]
    _marks = 0
    _owed = ()

    def block(self):
        return {"type": "text", "text": self.text(), **self.mark()}

    def mark(self):
        self._marks += (is_marked := self._marks < 4 and self.sometimes(0.1))
        return {"cache_control": {"type": "ephemeral"}} if is_marked else {}

    def media(self):
        source = {"type": "text", "media_type": "text/plain", "data": "Cone six."}
        return self.some(
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
            {"type": "image", "source": {"type": "url", "url": LINK}},
            {"type": "search_result", "source": LINK, "title": "Cones", "content": [{"type": "text", "text": "Six"}]},
            unknown={"type": "hologram", "depth": 3},
        ) + self.documents(
            {"type": "document", "source": source, "title": "Rules", "context": "New.", "citations": {"enabled": True}},
            {
                "type": "document",
                "source": {"type": "base64", "media_type": "application/pdf", "data": PDF},
                "citations": {"enabled": True},
            },
        )

    def prompt(self):
        return [{"role": "system", "content": [self.block(), self.block()]}]

    def question(self):
        return [{"role": "user", "content": self.one_of(self.text, lambda: [*self.media(), self.block()])}]

    def search(self):
        use = {"type": "server_tool_use", "id": self.id("srvtoolu"), "name": "web_search", "input": {"query": "cones"}}
        page = {"type": "web_search_result", "url": LINK, "title": "Cones", "encrypted_content": self.signature()}
        return [use, {"type": "web_search_tool_result", "tool_use_id": use["id"], "content": [page]}]

    def opening(self):
        owed, self._owed = self._owed, ()
        thoughts = self.some(
            {"type": "thinking", "thinking": self.words(), "signature": self.signature()},
            {"type": "redacted_thinking", "data": self.signature()},
            unknown={"type": "dream", "depth": 3},
        )
        return [*owed, *thoughts, *(self.search() if self.sometimes() else ())]

    def step(self, ids):
        blocks = [*self.opening(), *([self.block()] if self.sometimes() else ())]
        if self.sometimes():  # A server tool that is called beside the application's is answered in the next message.
            use, *self._owed = self.search()
            blocks.append(use)
        blocks += [{"type": "tool_use", "id": one, "name": "stock", "input": self.arguments()} for one in ids]
        results = [self.result(one) for one in ids] + ([self.block()] if not self._owed and self.sometimes() else [])
        return [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]

    def result(self, call_id):
        content = self.one_of(self.text, lambda: [{"type": "text", "text": self.text()}, *self.media()])
        outcome = self.one_of(dict, dict, lambda: {"is_error": True}, lambda: {"status": "failed"})
        return {"type": "tool_result", "tool_use_id": call_id, "content": content, **outcome, **self.mark()}

    def answer(self):
        cited = {"type": "web_search_result_location", "url": LINK, "title": "Cones", "cited_text": "Six"}
        citations = self.fields(citations=[cited | {"encrypted_index": self.signature()}])
        return [{"role": "assistant", "content": [*self.opening(), self.block() | citations]}]


class Gemini(Conversation):
    tools = [{"functionDeclarations": [TOOL | {"parametersJsonSchema": SCHEMA}]}, {"googleSearch": {}}]

    def prompt(self):
        return [{"role": "system", "parts": [{"text": self.text()}]}]

    def question(self):
        media = self.some(
            {"inlineData": {"mimeType": "image/png", "data": PNG}},
            {"inlineData": {"mimeType": "audio/wav", "data": WAV}},
            {"fileData": {"mimeType": "video/mp4", "fileUri": "gs://studio/wheel.mp4"}},
            unknown={"hologram": {"depth": 3}},
        ) + self.documents({"inlineData": {"mimeType": "application/pdf", "data": PDF}})
        return [{"role": "user", "parts": [*media, {"text": self.text()}]}]

    def opening(self):
        code = [
            {"executableCode": {"language": "PYTHON", "code": "print(6)"}},
            {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "6"}},
        ]
        return self.some({"text": self.words(), "thought": True}) + (code if self.sometimes() else [])

    def step(self, ids):
        names = [{"name": "stock", "id": one} for one in ids] if self.sometimes(0.5) else [{"name": "stock"}] * len(ids)
        first, *others = [{"functionCall": one | {"args": self.arguments()}} for one in names]
        parts = [*self.opening(), first | {"thoughtSignature": self.signature()}, *others]
        results = [{"functionResponse": one | self.response()} for one in names]
        return [{"role": "model", "parts": parts}, {"role": "user", "parts": results}]

    def response(self):
        response = {self._chance.choice(["output", "output", "error", "found"]): self.text()}
        return {"response": response, **self.fields(parts=[{"inlineData": {"mimeType": "image/png", "data": PNG}}])}

    def answer(self):
        parts = [*self.opening(), {"text": self.text(), **self.fields(thoughtSignature=self.signature())}]
        return [{"role": "model", "parts": parts + self.some({"text": "", "thoughtSignature": self.signature()})}]


class Bedrock(Conversation):
    tools = [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}]
    _marks = 0

    def marked(self, *blocks):
        self._marks += (is_marked := self._marks < 4 and self.sometimes(0.15))
        return [*blocks, *[{"cachePoint": {"type": "default"}}] * is_marked]

    def image(self):
        return {"image": {"format": "png", "source": {"bytes": base64.b64decode(PNG)}}}

    def prompt(self):
        return [{"role": "system", "content": self.marked({"text": self.text()})}]

    def question(self):
        stored = {"image": {"format": "png", "source": {"s3Location": {"uri": "s3://studio/cones.png"}}}}
        media = self.some(self.image(), stored, unknown={"hologram": {"depth": 3}}) + self.documents(
            {
                "document": {
                    "format": "pdf",
                    "name": f"Plan {len(self.said)}",
                    "source": {"bytes": base64.b64decode(PDF)},
                }
            },
            {"document": {"format": "md", "name": f"Notes {len(self.said)}", "source": {"bytes": b"# Cone six"}}},
        )
        return [{"role": "user", "content": self.marked(*media, {"text": self.text()})}]

    def opening(self):
        return self.some(
            {"reasoningContent": {"reasoningText": {"text": self.words(), "signature": self.signature()}}},
            {"reasoningContent": {"redactedContent": self._chance.randbytes(48)}},
        )

    def step(self, ids):
        uses = [{"toolUse": {"toolUseId": f"t.{one}", "name": "stock", "input": self.arguments()}} for one in ids]
        results = [{"toolResult": {"toolUseId": f"t.{one}", **self.outcome()}} for one in ids]
        return [
            {"role": "assistant", "content": self.opening() + uses},
            {"role": "user", "content": self.marked(*results)},
        ]

    def outcome(self):
        block = self.one_of(lambda: {"text": self.text()}, lambda: {"json": {"found": self.text()}})
        status = self.fields(status=self._chance.choice(["success", "error"]))
        return {"content": [block, *self.some(self.image())], **status}

    def answer(self):
        cited = {"title": "Cones", "location": {"web": {"url": LINK}}}
        block = self.one_of(
            lambda: {"text": self.text()},
            lambda: {"citationsContent": {"content": [{"text": self.text()}], "citations": [cited]}},
        )
        return [{"role": "assistant", "content": self.marked(*self.opening(), block)}]


CONVERSATIONS = {
    "openai": Chat,
    "openai_responses": Responses,
    "anthropic": Anthropic,
    "gemini": Gemini,
    "bedrock": Bedrock,
}


def conversations(format, with_unknown=False, most_turns=4):
    """A strategy. It draws a seed and a length, so a failure shrinks to a short conversation."""
    seeds, turns = st.integers(0, 10**6), st.integers(1, most_turns)
    return st.builds(CONVERSATIONS[format], seeds, turns, st.just(with_unknown))
