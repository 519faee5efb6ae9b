"""Serve `read_history` at `/mcp`, with the official SDK. Import this only when it is first called for."""

from collections.abc import MutableMapping
from typing import Any

from aiohttp import web
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from ctxstream.gateway.access import Problem
from ctxstream.gateway.memory import Share
from ctxstream.gateway.state import Gateway
from ctxstream.processors.settings.tools import HISTORY_TOOL

_LARGEST_BODY = 2**16
_TOOL = types.Tool(
    name=HISTORY_TOOL["function"]["name"],
    description=HISTORY_TOOL["function"]["description"],
    input_schema=HISTORY_TOOL["function"]["parameters"],
    annotations=types.ToolAnnotations(read_only_hint=True, open_world_hint=False),
)


async def answer(gateway: Gateway, request: web.Request) -> web.Response:
    """Answer one HTTP request. Each has a server of its own, so nothing of one caller's is left for the next."""
    caller, seconds = gateway.access.caller(request), gateway.settings.deadline_seconds

    async def list_tools(_context: object, _params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_TOOL])

    async def call_tool(_context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            if params.name != _TOOL.name:
                raise Problem("not_found", f"the only tool here is {_TOOL.name}")
            text = await gateway.read_back.page(request, caller, params.arguments or {}, seconds)
        except Problem as problem:
            return types.CallToolResult(content=[types.TextContent(text=problem.message)], is_error=True)
        return types.CallToolResult(content=[types.TextContent(text=text)])

    with Share(gateway.memory.bodies) as share:
        body = await gateway.memory.read_body(request, share, _LARGEST_BODY)
    server = Server("ctxstream", on_list_tools=list_tools, on_call_tool=call_tool)
    manager = StreamableHTTPSessionManager(server, json_response=True, stateless=True)
    async with manager.run():
        return await _through_asgi(manager, request, body)


async def _through_asgi(manager: StreamableHTTPSessionManager, request: web.Request, body: bytes) -> web.Response:
    """The SDK speaks ASGI, which aiohttp does not."""
    response, chunks = web.Response(), []
    incoming = iter([{"type": "http.request", "body": body}])

    async def receive() -> Any:
        return next(incoming, {"type": "http.disconnect"})

    async def send(message: MutableMapping[str, Any]) -> None:
        response.set_status(message.get("status", response.status))
        response.headers.update((name.decode(), value.decode()) for name, value in message.get("headers", ()))
        chunks.append(message.get("body", b""))

    headers = [(name.lower(), value) for name, value in request.raw_headers]
    scope = {"type": "http", "method": request.method, "path": request.path, "query_string": b"", "headers": headers}
    await manager.handle_request(scope, receive, send)
    response.body = b"".join(chunks)
    return response
