"""A small chat backend with a tool loop. It builds no prompts: each request comes from ctxstream.

    ctxstream dev
    OPENAI_API_KEY=... python examples/chat_backend.py
    curl -d '{"text": "What time is it in Tokyo and in Lima?"}' http://127.0.0.1:8000/chats/demo
    curl -X DELETE http://127.0.0.1:8000/chats/demo

It has no authentication, so it listens on loopback only.
"""

import argparse
import asyncio
import json
import sqlite3
import uuid
from datetime import datetime
from zoneinfo import ZoneInfo

from aiohttp import web
from openai import APIError, AsyncOpenAI, BadRequestError

from ctxstream.streams.client import Backfill, Client, ClusterError, Conflict, ReplyTimeout, TurnError

MAX_MODEL_CALLS = 8
LOCAL_TIME = {
    "name": "local_time",
    "description": "The current time in an IANA time zone, such as Europe/Lisbon.",
    "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}, "required": ["zone"]},
}
SETTINGS = {
    "model": "gpt-5.4",
    "max_context_tokens": 32_000,
    "system_prompt": "You are a helpful assistant.",
    "tools": [{"type": "function", "function": LOCAL_TIME}],
}


def run_tool(call):
    try:
        zone = json.loads(call.function.arguments)["zone"]
        result = f"{datetime.now(ZoneInfo(zone)):%A %H:%M} in {zone}"
    except (KeyError, OSError, TypeError, ValueError) as error:
        result = f"The call failed: {error}"  # The model can try again.
    return {"role": "tool", "tool_call_id": call.id, "content": result}


class Archive:
    """The backend's own record of its chats. ctxstream keeps a window, and is refilled from here after it expires."""

    def __init__(self, path):
        self._db = sqlite3.connect(path, isolation_level=None)
        self._db.execute("CREATE TABLE IF NOT EXISTS messages (chat TEXT, message TEXT)")

    def add(self, chat, messages):
        self._db.executemany("INSERT INTO messages VALUES (?, ?)", [(chat, json.dumps(one)) for one in messages])

    def last_id(self, chat):
        query = "SELECT message FROM messages WHERE chat = ? ORDER BY rowid DESC LIMIT 1"
        row = self._db.execute(query, (chat,)).fetchone()
        return json.loads(row[0])["id"] if row else None

    async def load(self, chat):
        rows = self._db.execute("SELECT message FROM messages WHERE chat = ? ORDER BY rowid", (chat,))
        return Backfill([json.loads(message) for (message,) in rows], SETTINGS)

    def erase(self, chat):
        self._db.execute("DELETE FROM messages WHERE chat = ?", (chat,))


class Backend:
    def __init__(self, archive):
        self.archive = archive
        self.ctx = Client(load_history=archive.load)
        self.llm = AsyncOpenAI()

    async def answer(self, chat, text):
        reply = await self.append(chat, [{"role": "user", "content": text}], settings=SETTINGS)
        for _ in range(MAX_MODEL_CALLS):
            response = await self.call_model(chat, reply)
            message = response.choices[0].message
            results = [run_tool(call) for call in message.tool_calls or ()]
            reply = await self.append(chat, [message.model_dump(exclude_none=True), *results], usage=response.usage)
            if not results:
                return message.content
        raise web.HTTPBadGateway(text="the model kept calling tools")

    async def call_model(self, chat, reply):
        """If the model finds the request too long, ctxstream learns from the error and builds a smaller one."""
        try:
            return await self.llm.chat.completions.create(**reply.request)
        except BadRequestError as error:
            if error.code != "context_length_exceeded":
                raise
            reply = await self.ctx.send(chat, overflow=error)
            return await self.llm.chat.completions.create(**reply.request)

    async def append(self, chat, messages, **options):
        """`parent_id` makes ctxstream notice a history that it lacks, and a second writer in the same chat."""
        messages = [{**message, "id": uuid.uuid4().hex} for message in messages]
        try:
            reply = await self.ctx.send(chat, messages, parent_id=self.archive.last_id(chat), **options)
        except TurnError as error:
            if error.applied:
                self.archive.add(chat, messages)
            raise
        self.archive.add(chat, messages)
        return reply

    async def post(self, request):
        try:
            text = (await request.json())["text"]
        except (KeyError, TypeError, ValueError):
            raise web.HTTPBadRequest(text='send {"text": "..."}') from None
        try:
            return web.json_response({"text": await self.answer(request.match_info["chat"], text)})
        except Conflict as error:
            raise web.HTTPConflict(text=str(error)) from None
        except TurnError as error:
            raise web.HTTPUnprocessableEntity(text=str(error)) from None
        except (APIError, ClusterError, ReplyTimeout) as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None

    async def delete(self, request):
        await self.ctx.forget(request.match_info["chat"])
        self.archive.erase(request.match_info["chat"])
        return web.Response(status=204)


async def serve(port, archive):
    backend = Backend(Archive(archive))
    app = web.Application()
    app.add_routes([web.post("/chats/{chat}", backend.post), web.delete("/chats/{chat}", backend.delete)])
    runner = web.AppRunner(app)
    async with backend.ctx, backend.llm:
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        print(f"Listening on http://127.0.0.1:{port}", flush=True)
        try:
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A small chat backend on ctxstream.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--archive", default=":memory:", help="an SQLite file in which to keep the chats")
    asyncio.run(serve(**vars(parser.parse_args())))
