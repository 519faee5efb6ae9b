"""The step turns an event of the session log into a row and outputs. It does no I/O and reads no clock."""

from ctxstream.processors import (
    CannotFit,
    ConfigError,
    ContextResult,
    CtxstreamError,
    InvalidMessage,
    ProcessorError,
    RenderCache,
)
from ctxstream.processors.engine.result import Explanation
from ctxstream.processors.ledger.frozen import Thaw
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.recall.read_history import look_up
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.events import Event, ExpireEvent, ForgetRequest, RejectedEvent, SummaryEvent, TurnEvent
from ctxstream.streams.records.wire import DEAD_LETTERED, MAX_RECORD_BYTES, DeadLetter, Refusal
from ctxstream.streams.session import aborted, ops, window
from ctxstream.streams.session.cost import Cost
from ctxstream.streams.session.edits import edits_for
from ctxstream.streams.session.ops import Change, Fields
from ctxstream.streams.session.outputs import (
    Outputs,
    Report,
    error_reply,
    ok_reply,
    reply,
    summary_request,
    take_reports,
)
from ctxstream.streams.session.settings import Resolved, Variant
from ctxstream.streams.session.state import Session
from ctxstream.streams.session.sync import Mismatch, outline, sync
from ctxstream.streams.storage.rows import Row

Stepped = tuple[Row | None, Outputs]

_MAX_VALUE_BYTES = MAX_RECORD_BYTES - 2**21  # This leaves room for the key and the headers.
_OPS = ops.OPS | {"sync": sync}
_ABOUT_LAST_REQUEST = ("reasoning_floor", "sent", "numbered", "calibration")


async def step(session: Session, offset: int, event: Event, config: Configuration, *, explain: bool = False) -> Stepped:
    """Handle the event at this offset of the log. The session's state changes only with `Session.apply`."""
    if offset <= session.offset:
        row, outputs = None, Outputs()  # Redelivered. Its outputs were acknowledged before its row was written.
    elif isinstance(event, SummaryEvent):
        row, outputs = _take_summary(session, offset, event)
    elif isinstance(event, ExpireEvent):
        row, outputs = window.take_tick(session, offset, event, config)
    elif event.source.offset <= session.sources.get(event.source.partition, -1):
        row, outputs = None, Outputs()  # Ingest repeated itself after a crash.
    else:
        change = _on_arrival(session, offset, event, config)
        try:
            row, outputs = await _take_turn(change, event, config, explain)
        except Thaw:
            session.thaw()
            return await step(session, offset, event, config, explain=explain)
        outputs.variant = change.in_force.variant if change.in_force else _stored_variant(session, config)
    if (floor := row.base.floor if row and row.base else session.floor) and not outputs.obsolete:
        outputs.obsolete = session.rows_below(floor)
    return row, outputs


def charge(session: Session, outputs: Outputs) -> list[Cost]:
    """List what a step adds to the session's input cost. Call it once for each step, after `Session.apply`."""
    meter, costs = session.meter, []
    for report in outputs.reports:
        if report.kind == "overflow":
            costs += meter.overflow()
        elif report.usage:
            costs += meter.usage(report.usage)
    if (result := outputs.result) is not None:
        tokens, whole, _ = result.tokens
        costs.append(meter.request(result.settings, tokens, whole, session.active_at, result, session.resends))
    return costs


async def explain(session: Session, config: Configuration) -> Explanation:
    """Tell what a request built now would show of each message. The session is left as it is."""
    if not session.history:
        raise CtxstreamError(f"the session is {session.ended or 'empty'}, so it has no messages")
    result = await _preview(Change(session, session.offset), config, RenderCache(), explain=True)
    assert result.explanation is not None
    return result.explanation


def _take_summary(session: Session, offset: int, event: SummaryEvent) -> Stepped:
    if (pending := session.memory.pending) is None or not session.memory.awaits(event.request_id):
        return None, Outputs()
    change = Change(session, offset)
    change.memory = session.memory.with_summary(event.request_id, event.text, event.reason)
    return change.finish(), Outputs(summary_wait_ms=max(event.at - pending.requested_at, 0))


def _on_arrival(session: Session, offset: int, event: TurnEvent | RejectedEvent, config: Configuration) -> Change:
    """A session that was idle for too long has expired, whether or not a tick came in time to say so."""
    change, source = Change(session, offset), event.source
    change.row.source = (source.partition, source.offset)
    if not session.seq:
        change.row.active_at = source.at
    elif source.at - session.active_at > config.service.window.idle_seconds * 1000 and not session.ended:
        window.expire(change, source.at, config)
    return change


async def _take_turn(change: Change, event: TurnEvent | RejectedEvent, config: Configuration, explain: bool) -> Stepped:
    """A refused turn gets a row too, so that a repeat of it is recognized. That row is made from a fresh change."""
    session = change.session
    if isinstance(event, RejectedEvent):
        outputs = Outputs(error_reply(event, change, config, event.code, event.reason))
    else:
        turn, op = event.fields, event.fields.get("op", "append")
        try:
            if change.row.owner is not None and turn.get("owner") != change.row.owner:
                problem = "another owner" if turn.get("owner") else "an owner, and the turn names none"
                raise Refusal("conflict", f"owner: the session has {problem}")
            if op == "read":  # It stores nothing, so it neither creates a session nor keeps one from expiring.
                return None, Outputs(reply(event, change, config, await _read(change, turn, config)))
            outputs = await _answer(change, event, op, config, explain)
            if turn.get("dry_run"):
                return None, Outputs(outputs.reply)
            if (row := change.finish()).size > _MAX_VALUE_BYTES:
                raise Refusal("too_large", f"the session's state would exceed {_MAX_VALUE_BYTES} bytes")
            return row, outputs
        except Mismatch:
            change = _on_arrival(session, change.row.offset, event, config)
            return None, Outputs(reply(event, change, config, {"outline": outline(change)}))
        except Refusal as refusal:
            change, code, reason = _on_arrival(session, change.row.offset, event, config), refusal.code, refusal.reason
            outputs = Outputs(error_reply(event, change, config, code, reason), failure=refusal.failure)
            if op == "read":
                return None, outputs
            if code in DEAD_LETTERED:
                outputs.dead_letter = DeadLetter.of(config.service.names.turns, event.source, code, reason, session.id)
    outputs.ended = None if session.ended else change.row.ended
    return change.finish(), outputs


async def _answer(change: Change, event: TurnEvent, op: str, config: Configuration, explain: bool) -> Outputs:
    """Apply a turn to the change and make its reply. Raises `Refusal` if the turn must leave the session as it was."""
    turn, row, turn_id = event.fields, change.row, event.turn_id
    reports: tuple[Report, ...] = ()
    try:
        if _is_new(change, turn, op, turn_id):
            row.active_at, row.seq, row.turn_id = max(row.active_at, event.source.at), row.seq + 1, turn_id
            if "usage" in turn or "overflow" in turn:
                change.memory, reports = take_reports(change.memory, turn)
            ops.apply_turn(change, turn, _OPS[op], config)
            if change.aborted:
                aborted.hide_repeats(change)
        if op == "forget":
            # This reply tells readers of the topic that the session's earlier replies are erased.
            answer = reply(event, change, config, {"pending_tool_call_ids": (), "forgotten": True})
            erasure = ForgetRequest(session_id=event.session_id, at=row.active_at, source=row.source)
            return Outputs(answer, erasure, ended="forgotten" if row.turn_id else None)
        in_force = change.in_force = change.settle(config, turn.get("overrides"))
        hidden = change.aborted
        again = hidden and aborted.reveal_if_asked_again(change, turn)
        if (awaited := _awaited_calls(change, turn, op, in_force)) is None:
            outputs = await _request(change, event, in_force, config, explain)
        else:
            outputs = Outputs(reply(event, change, config, {"pending_tool_call_ids": awaited}))
        if again and outputs.result:
            aborted.allow(change, again)
        elif again:
            change.aborted = hidden
        if row.turn_id and window.overflows(change.history, config.service.window):
            await window.trim(change, config)
    except ConfigError as error:
        raise Refusal("invalid_turn", "; ".join(error.problems[:3])) from None
    except InvalidMessage as error:
        raise Refusal("invalid_turn", str(error)) from None
    except ProcessorError as error:
        raise Refusal("processor_failed", str(error), error) from None
    outputs.added, outputs.reports, outputs.removed = row.append, reports, in_force.removed
    return outputs


def _is_new(change: Change, turn: Fields, op: str, turn_id: str) -> bool:
    """Return False if the turn is to be answered without being applied."""
    is_retry = turn_id in change.session.turns
    if is_retry and turn_id != next(reversed(change.session.turns)):
        raise Refusal("superseded", "id: this turn was applied before, and later ones have followed it")
    if change.row.ended == "expired" and op != "forget" and (is_retry or op not in ("replace", "sync")):
        raise Refusal("history_gap", "the session has expired; send its history and settings with op replace")
    return not (is_retry or (op == "replace" and turn.get("if_absent") and change.history))


def _awaited_calls(change: Change, turn: Fields, op: str, in_force: Resolved) -> list[str] | None:
    """Return None if the turn is due a request, and otherwise the ids of the calls that still lack a result."""
    emit = turn.get("emit")
    if emit or turn.get("overflow"):
        return None
    grouping, answered = change.session.cache.grouping(change.shown_history), in_force.settings.answered_tools
    moves_on = op not in ("edit", "delete") and (turn.get("message") or turn.get("messages") or turn.get("rewind"))
    return grouping.awaited_unless_due(answered) if emit is None and moves_on else grouping.awaited(answered)


async def _request(
    change: Change, event: TurnEvent, in_force: Resolved, config: Configuration, explain: bool
) -> Outputs:
    """The errors answered here leave the turn applied: the message is sound, though no request can be made of it."""
    turn, engine = event.fields, config.engines[in_force.settings.pipeline]
    state = change.agent_state(in_force.settings, in_force.summary_wait_ms, turn.get("metadata"))
    overflow = turn.get("overflow") if change.row.turn_id else None  # A retry must not shrink the request again.
    try:
        result = await engine.run(state, change.memory, change.session.cache, explain, overflow)
    except CannotFit as error:
        return Outputs(error_reply(event, change, config, "cannot_fit", str(error)))
    if in_force.overrides_compaction:
        change.memory = change.memory._replace(**{name: getattr(result.memory, name) for name in _ABOUT_LAST_REQUEST})
    elif result.abort_reason is None:
        change.memory = result.memory
    if result.abort_reason is not None:
        if turn.get("op") == "edit":
            raise Refusal("aborted", str(result.abort_reason))  # The message keeps the words that it had.
        aborted.hide_newest(change)
        return Outputs(error_reply(event, change, config, "aborted", str(result.abort_reason)))
    edits = turn.get("edits") and edits_for(change, turn["edits"], result.warnings, config.service.window)
    answer = ok_reply(event, change, config, result, edits)
    request = summary_request(event.session_id, result) if result.summary_task else None
    if len(answer.value) > _MAX_VALUE_BYTES:
        reason = f"the reply has {len(answer.value)} bytes; the limit is {_MAX_VALUE_BYTES}"
        return Outputs(error_reply(event, change, config, "too_large", reason), request)
    return Outputs(answer, request, result=result)


async def _preview(change: Change, config: Configuration, cache: RenderCache, explain: bool = False) -> ContextResult:
    """Build a request that no model will get, so what compaction decides for it is not kept."""
    in_force = change.settle(config)
    state = change.agent_state(in_force.settings, in_force.summary_wait_ms)
    return await config.engines[in_force.settings.pipeline].run(state, change.memory, cache, explain)


async def _read(change: Change, turn: Fields, config: Configuration) -> dict[str, object]:
    """A `lookup` is a call to `read_history`. It gets the messages as the pipeline leaves them, so masked."""
    if turn.get("lookup") is None:
        return {"history": ops.history_page(change, turn)}
    if not change.shown_history:
        raise Refusal("history_gap", "the conversation is no longer kept")
    try:
        result = await _preview(change, config, change.session.cache)
    except (CannotFit, ConfigError, ProcessorError) as error:
        raise Refusal("processor_failed", str(error)) from None
    if result.abort_reason is not None:
        raise Refusal("aborted", str(result.abort_reason))
    assert change.session.cache.ledger is not None
    return {"page": look_up(change.session.cache.ledger, dumps(turn["lookup"]).decode())}


def _stored_variant(session: Session, config: Configuration) -> Variant:
    try:
        return session.resolve(config, session.settings).variant
    except (ConfigError, ProcessorError):
        return Variant.of(config.settings(session_id=session.id))
