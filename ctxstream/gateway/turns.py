"""The turns API: the records of `turns` and `contexts` over HTTP, and the OpenAPI document that describes it."""

from functools import cache
from importlib.metadata import version
from typing import Any

from aiohttp import web
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from ctxstream.gateway.access import ERROR_CODES, Problem, json_response
from ctxstream.gateway.memory import Share
from ctxstream.gateway.state import Gateway
from ctxstream.processors.messages.json_text import JsonError, dumps, loads
from ctxstream.processors.messages.schema import MAX_ID_LENGTH
from ctxstream.streams.client.client import read_history
from ctxstream.streams.client.errors import TurnError, raise_for_error
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.reply import Reply, StoredHistory
from ctxstream.streams.records.turn import MAX_TURN_BYTES, Turn
from ctxstream.streams.records.wire import SCOPED, caller_of, scope_of

_SESSION_PATH = "/v1/sessions/{id}"
_PROXY_ERRORS = ("unknown_provider", "no_websocket", "unredacted", "upstream_unreachable")
_COPIES_OF_A_PAGE = 3  # Parsed, and in the response as text and as bytes.


class TurnsApi:
    """Each token has sessions of its own. With no tokens, callers share the ids that Kafka's users have."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def routes(self) -> list[web.RouteDef]:
        session = _SESSION_PATH.format(id="{id:[^/]+}")  # aiohttp's own pattern leaves out braces.
        return [
            web.post(f"{session}/turns", self._post),
            *(web.get(path, self._get) for path in (session, f"{session}/turns")),
            *(web.delete(path, self._delete) for path in (session, f"{session}/turns")),
            web.route("*", "/v1/sessions{rest:(/.*)?}", self._no_such_route),
        ]

    async def _post(self, request: web.Request) -> web.Response:
        session_id, memory = self._session_id(request), self._gateway.memory
        with Share(memory.bodies) as share:
            body = await memory.read_body(request, share, MAX_TURN_BYTES)
            async with memory.room_to_parse(body, self._gateway.settings.deadline_seconds):
                return await self._apply(request, session_id, body)

    async def _apply(self, request: web.Request, session_id: str, body: bytes) -> web.Response:
        try:
            turn = loads(body.removeprefix(b"\xef\xbb\xbf"))
        except JsonError as error:
            raise Problem("invalid_turn", f"not valid JSON: {error}") from None
        if not isinstance(turn, dict):
            raise Problem("invalid_turn", "a turn must be a JSON object")
        if turn.get("session_id") not in (None, request.match_info["id"]):
            raise Problem("invalid_turn", "session_id: differs from the one in the path")
        turn = _confined(turn, caller_of(session_id), self._gateway.config)
        return _response(await self._ask(request, session_id, turn))

    async def _get(self, request: web.Request) -> web.Response:
        session_id, turn = self._session_id(request), _options(request, "read", "limit", "before")

        async def page(limit: int | None, before: str | None) -> Reply:
            reply = await self._ask(request, session_id, turn | {"limit": limit, "before": before})
            share.take(_COPIES_OF_A_PAGE * len(reply.model_dump_json()))
            return raise_for_error(reply)

        try:
            with Share(self._gateway.memory.bodies) as share:
                history = await read_history(page, turn.get("limit"), turn.get("before"))
        except TurnError as error:
            assert error.reply is not None
            return _response(error.reply)
        if history.state == "unknown":
            raise Problem("not_found", "there is no such session")
        return json_response(history.model_dump_json().encode())

    async def _delete(self, request: web.Request) -> web.Response:
        return _response(await self._ask(request, self._session_id(request), _options(request, "forget")))

    async def _no_such_route(self, request: web.Request) -> web.Response:
        known = f"POST {_SESSION_PATH}/turns, and GET or DELETE {_SESSION_PATH}"
        is_session = request.rel_url.raw_path.removesuffix("/turns").count("/") == _SESSION_PATH.count("/")
        raise Problem("method_not_allowed" if is_session else "not_found", f"the turns API has {known}")

    def _session_id(self, request: web.Request) -> str:
        caller, given = self._gateway.access.caller(request, or_bearer=True), request.match_info["id"]
        if caller is None and given.startswith(SCOPED):
            raise Problem("forbidden", f"sessions whose ids start with {SCOPED} belong to other callers")
        scope = scope_of(caller)
        if len(scope + given) > MAX_ID_LENGTH:
            raise Problem("invalid_turn", f"session_id: may have {MAX_ID_LENGTH - len(scope)} characters at most")
        return scope + given

    async def _ask(self, request: web.Request, session_id: str, turn: dict[str, Any]) -> Reply:
        gateway = self._gateway
        reply = await gateway.workers.ask(turn | {"session_id": session_id}, gateway.settings.deadline_seconds)
        return reply.model_copy(update={"session_id": request.match_info["id"]})


def _options(request: web.Request, op: str, *others: str) -> dict[str, Any]:
    """Make a turn from the query. A misspelt `owner` must not pass for none."""
    turn: dict[str, Any] = dict(request.query)
    if unknown := sorted(turn.keys() - {"owner", *others}):
        raise Problem("invalid_turn", f"{unknown[0][:100]}: unknown parameter")
    if "limit" in turn:
        if not (turn["limit"].isdecimal() and len(turn["limit"]) < 10 and int(turn["limit"])):
            raise Problem("invalid_turn", "limit: expected a positive whole number")
        turn["limit"] = int(turn["limit"])
    return turn | {"op": op}


def _response(reply: Reply) -> web.Response:
    return json_response(reply.model_dump_json(exclude_unset=True).encode(), reply.error.code if reply.error else None)


def _confined(turn: dict[str, Any], caller: str | None, config: Configuration) -> dict[str, Any]:
    """Return the turn with its caller's profile. Raises `Problem` if it chooses another caller's."""
    assigned = config.service.gateway.profiles
    own = assigned.get(caller or "")
    closed = [name for name in assigned.values() if name != own]
    for field in ("settings", "overrides"):
        chosen = turn[field] if isinstance(turn.get(field), dict) else {}
        if chosen.get("profile") in closed or (own and chosen.get("profile") not in (None, own)):
            raise Problem("forbidden", f"{field}.profile: this caller may not choose that profile")
        if "pipeline" in chosen and _is_only_of(closed, chosen["pipeline"], config):
            raise Problem("forbidden", f"{field}.pipeline: this caller may not choose that pipeline")
        # The workers' file may lack `gateway.profiles`, so every turn names the profile, and no override resets it.
        is_due = "profile" in chosen or (field == "settings" and turn.get("op") not in ("read", "forget"))
        if own and is_due and turn.get(field) in (None, chosen):
            turn = turn | {field: chosen | {"profile": own}}
    return turn


def _is_only_of(profiles: list[str], pipeline: object, config: Configuration) -> bool:
    """Tell whether this is a pipeline of the operator's that these profiles use, and no others do."""
    users = [name for name, profile in config.service.profiles.items() if profile.settings.get("pipeline") == pipeline]
    is_open = pipeline == config.settings().pipeline or pipeline not in list(config.service.pipelines)
    return bool(users) and not is_open and all(name in profiles for name in users)


class Cause(BaseModel):
    code: str
    message: str


class Failure(BaseModel):
    """An error reply, or the gateway's own error, which has only these fields."""

    status: str
    error: Cause
    turn_id: str | None = None


@cache
def openapi_document() -> bytes:
    models = [(model, "validation") for model in (Turn, Reply, StoredHistory, Failure)]
    schemas = models_json_schema(models, ref_template="#/components/schemas/{model}")[1]["$defs"]  # type: ignore[arg-type]
    session = [{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}]
    owner = _query("owner", "string", "Refuse if the session has another owner.")
    paging = [
        _query("limit", "integer", "The most messages to return, counted from the newest."),
        _query("before", "string", "Return only messages that precede the one with this id."),
    ]
    send = _operation("sendTurn", "Apply a turn, and get its reply.", Reply)
    read = _operation("readHistory", "Read the stored messages.", StoredHistory)
    forget = _operation("forgetSession", "Erase the session.", Reply)
    paths = {
        f"{_SESSION_PATH}/turns": {
            "parameters": session,
            "post": send | {"requestBody": {"required": True, "content": _json_of(Turn)}},
        },
        _SESSION_PATH: {
            "parameters": session,
            "get": read | {"parameters": [owner, *paging]},
            "delete": forget | {"parameters": [owner]},
        },
    }
    return dumps(
        {
            "openapi": "3.1.0",
            "info": {"title": "ctxstream turns API", "version": version("ctxstream")},
            "security": [{"token": []}, {}],
            "paths": paths,
            "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        }
    )


def _operation(name: str, summary: str, answer: type[BaseModel]) -> dict[str, Any]:
    responses = {"200": {"description": answer.__doc__, "content": _json_of(answer)}}
    for status, codes in ERROR_CODES.items():
        if own := [code for code in codes if code not in _PROXY_ERRORS]:
            responses[str(status)] = {"description": ", ".join(own), "content": _json_of(Failure)}
    return {"operationId": name, "summary": summary, "responses": responses}


def _query(name: str, kind: str, description: str) -> dict[str, Any]:
    return {"name": name, "in": "query", "description": description, "schema": {"type": kind}}


def _json_of(model: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}}
