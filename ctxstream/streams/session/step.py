"""The step: an event from the session log in, a row and outputs out. It does no I/O and reads no clock."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ctxstream.processors.engine.cache import RenderCache
from ctxstream.processors.engine.plan import COMPACTION_POLICY
from ctxstream.processors.engine.result import ContextResult, Explanation
from ctxstream.processors.errors import CannotFit, ConfigError, CtxstreamError, InvalidMessage, ProcessorError
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.recall.read_history import look_up
from ctxstream.processors.settings.models import input_budget
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.validation import frozen
from ctxstream.processors.state.agent import AgentState
from ctxstream.processors.state.history import History
from ctxstream.processors.tokens.calibration import read_cache_use
from ctxstream.streams.config import Configuration
from ctxstream.streams.config.service import WindowConfig
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.records.events import (
    Event,
    ExpireEvent,
    ForgetRequest,
    RejectedEvent,
    SummaryEvent,
    SummaryRequest,
    TranscriptLine,
    TurnEvent,
)
from ctxstream.streams.records.wire import DEAD_LETTERED, MAX_RECORD_BYTES, DeadLetter, Refusal, caller_of
from ctxstream.streams.session.aborted import allow, hide_newest, hide_repeats, reveal_if_asked_again
from ctxstream.streams.session.cost import Cost
from ctxstream.streams.session.edits import edits_for
from ctxstream.streams.session.ops import OPS, Change, Fields, apply_turn, check_owner, expire, finish, history_page
from ctxstream.streams.session.outputs import Outputs, Recipient, Report, Variant, take_reports
from ctxstream.streams.session.settings import Masks, masks_of, require_no_weaker_change, require_no_weaker_redaction
from ctxstream.streams.session.state import Session
from ctxstream.streams.session.sync import Mismatch, outline, sync
from ctxstream.streams.session.window import seconds_allowed
from ctxstream.streams.storage.codec import row_size
from ctxstream.streams.storage.rows import Row

Stepped = tuple[Row | None, Outputs]


async def step(session: Session, offset: int, event: Event, config: Configuration, *, explain: bool = False) -> Stepped:
    """Handle the event at this offset of the log. The session's state changes only with `Session.apply`."""
    row: Row | None
    if offset <= session.offset:
        row, outputs = None, Outputs()  # Redelivered. Its outputs were acknowledged before its row was written.
    elif isinstance(event, SummaryEvent):
        row, outputs = _take_summary(session, offset, event)
    elif isinstance(event, ExpireEvent):
        row, outputs = _expire(session, offset, event, config)
    elif event.source.offset <= session.sources.get(event.source.partition, -1):
        row, outputs = None, Outputs()  # Ingest repeated itself after a crash.
    else:
        change = _on_arrival(session, offset, event, config)
        row, outputs = await _answer(change, event, config, explain)
        outputs.variant = Variant.of(change.in_force or _stored_settings(session, config))
    if not outputs.obsolete:
        outputs.obsolete = session.rows_below(row.base.floor if row and row.base else session.floor)
    return row, outputs


def charge(session: Session, event: Event, outputs: Outputs) -> list[Cost]:
    """List what a step adds to the session's input cost. Call it once for each step, after `Session.apply`."""
    meter, costs = session.meter, []
    for report in outputs.reports:
        if report.kind == "overflow":
            costs += meter.overflow()
        elif report.kind == "usage" and isinstance(event, TurnEvent):
            costs += meter.usage(report.reported, read_cache_use(event.fields["usage"]))
    if (result := outputs.result) is not None:
        tokens, whole, _ = result.tokens
        costs.append(meter.request(result.settings, tokens, whole, session.active_at, result))
    return costs


async def _answer(change: Change, event: TurnEvent | RejectedEvent, config: Configuration, explain: bool) -> Stepped:
    session, to = change.session, Recipient.of(event, config.digest)
    if isinstance(event, RejectedEvent):
        outputs = Outputs(to.error(change, event.code, event.reason))
    elif event.fields.get("op") == "read":
        return None, await _read(change, event, to, config)
    else:
        try:
            outputs = await answer_turn(change, event, to, config, explain)
            if event.fields.get("dry_run"):
                return None, Outputs(outputs.reply)
            if row_size(row := finish(change)) > MAX_VALUE_BYTES:
                raise Refusal("too_large", f"the session's state would exceed {MAX_VALUE_BYTES} bytes")
        except Mismatch:
            change = _on_arrival(session, change.row.offset, event, config)
            return None, Outputs(to.found(change, outline=outline(change)))
        except Refusal as refusal:
            change = _on_arrival(session, change.row.offset, event, config)
            outputs = _refuse(change, event, to, refusal, config)
        else:
            return row, outputs
    outputs.ended = None if session.ended else change.row.ended
    return finish(change), outputs


def _on_arrival(session: Session, offset: int, event: TurnEvent | RejectedEvent, config: Configuration) -> Change:
    """A session that was idle for too long has expired, whether or not a tick came in time to say so."""
    change, source = Change(session, offset), event.source
    change.row.source = (source.partition, source.offset)
    if not session.seq:
        change.row.active_at = source.at
    elif not session.ended and source.at - session.active_at > config.service.window.idle_seconds * 1000:
        expire(change, source.at, config)
    return change


def _stored_settings(session: Session, config: Configuration) -> SessionConfig:
    try:
        return session.resolve(config, session.settings).settings
    except (ConfigError, ProcessorError):
        return config.settings(session_id=session.id)


async def _read(change: Change, event: TurnEvent, to: Recipient, config: Configuration) -> Outputs:
    try:
        check_owner(change, event.fields)
        if (arguments := event.fields.get("lookup")) is not None:
            return Outputs(to.found(change, page=await read_back(change, arguments, config)))
        return Outputs(to.found(change, history=history_page(change, event.fields)))
    except Refusal as refusal:
        return Outputs(to.error(change, refusal.code, refusal.reason))


def _refuse(change: Change, event: TurnEvent, to: Recipient, refusal: Refusal, config: Configuration) -> Outputs:
    outputs = Outputs(to.error(change, refusal.code, refusal.reason), failure=refusal.failure)
    if refusal.code in DEAD_LETTERED:
        topic = Names.of(config.service).turns
        outputs.dead_letter = DeadLetter.of(topic, event.source, refusal.code, refusal.reason, event.session_id)
    return outputs


def _take_summary(session: Session, offset: int, event: SummaryEvent) -> Stepped:
    pending = session.memory.pending
    if pending is None or not session.memory.awaits(event.request_id):
        return None, Outputs()
    change = Change(session, offset)
    change.memory = session.memory.with_summary(event.request_id, event.text, event.reason)
    return finish(change), Outputs(summary_wait_ms=max(event.at - pending.requested_at, 0))


def _expire(session: Session, offset: int, event: ExpireEvent, config: Configuration) -> Stepped:
    allowed = seconds_allowed(session.ended, session.resends, config.service)
    if event.newest_offset != session.offset or event.at - session.active_at < allowed * 1000:
        return None, Outputs()
    if session.ended or not session.seq:
        return None, Outputs(obsolete=session.rows_below(offset))
    change = Change(session, offset)
    expire(change, event.at, config)
    return finish(change), Outputs(ended="expired")


_SHAPES_COMPACTION = {*COMPACTION_POLICY, "pipeline"}
_ABOUT_LAST_REQUEST = ("reasoning_floor", "sent", "numbered", "calibration")
_SHARE_KEPT = 0.75  # Trimming costs a base row, so it takes a quarter at a time.
_SHORT_MESSAGE_TOKENS, _MOST_MESSAGES = 10, 100_000
MAX_VALUE_BYTES = MAX_RECORD_BYTES - 2**21  # Leaves room for the key and headers.

_OPS = OPS | {"sync": sync}
_MOVE_ON = ("message", "messages", "rewind")


async def answer_turn(change: Change, event: TurnEvent, to: Recipient, config: Configuration, explain: bool) -> Outputs:
    """Apply a turn to the change and make its reply. Raises `Refusal` if the turn must leave the session as it was."""
    turn, row = event.fields, change.row
    reports: tuple[Report, ...] = ()
    check_owner(change, turn)
    try:
        if _is_new(change, turn, to.turn_id):
            row.active_at, row.seq, row.turn_id = max(row.active_at, event.source.at), row.seq + 1, to.turn_id
            change.memory, reports = take_reports(change.memory, turn)
            apply_turn(change, turn, config, _OPS)
            if change.aborted:
                hide_repeats(change)
        if turn.get("op") == "forget":
            erasure = ForgetRequest(session_id=event.session_id, at=row.active_at, source=row.source)
            return Outputs(to.forgotten(change), erasure, ended="forgotten" if row.turn_id else None)
        settings = change.in_force = _settings_for(change, turn.get("overrides"), config)
        hidden, again = change.aborted, reveal_if_asked_again(change, turn) if change.aborted else []
        if _wants_request(change, turn, settings):
            outputs = await _request(change, turn, settings, to, config, explain)
        else:
            awaited = change.session.cache.grouping(change.shown_history).awaited(settings.answered_tools)
            outputs = Outputs(to.stored(change, awaited))
        if again and outputs.result:
            allow(change, again)
        elif again:
            change.aborted = hidden
        if row.turn_id and _overflows(change.history, config.service.window):
            await _trim(change, config)
    except ConfigError as error:
        raise Refusal("invalid_turn", "; ".join(error.problems[:3])) from None
    except InvalidMessage as error:
        raise Refusal("invalid_turn", str(error)) from None
    except ProcessorError as error:
        raise Refusal("processor_failed", str(error), error) from None
    outputs.added = row.append
    outputs.reports, outputs.removed = reports, change.session.resolve(config, change.settings).removed
    return outputs


async def explain(session: Session, config: Configuration) -> Explanation:
    """Tell what a request built now would show of each message. The session is left as it is."""
    if not session.history:
        raise CtxstreamError(f"the session is {session.ended or 'empty'}, so it has no messages")
    change = Change(session, session.offset)
    settings = _settings_for(change, None, config)
    state = agent_state(change, settings, _summary_wait_ms(settings, config))
    result = await config.engines[settings.pipeline].run(state, session.memory, RenderCache(), explain=True)
    assert result.explanation is not None
    return result.explanation


async def read_back(change: Change, arguments: Fields, config: Configuration) -> str:
    """Answer a call to `read_history` from the messages as the pipeline leaves them, so masked. Raises `Refusal`."""
    if not change.shown_history:
        raise Refusal("history_gap", "the conversation is no longer kept")
    try:
        result = await _build_request(change, {}, _settings_for(change, None, config), config, explain=False)
    except (CannotFit, ConfigError, ProcessorError) as error:
        raise Refusal("processor_failed", str(error)) from None
    if result.abort_reason is not None:
        raise Refusal("aborted", str(result.abort_reason))
    assert change.session.cache.ledger is not None
    return look_up(change.session.cache.ledger, dumps(arguments).decode())


def agent_state(
    change: Change, settings: SessionConfig, summary_wait_ms: int | None, metadata: Any = None
) -> AgentState:
    """Return the engine's input for the session as the change leaves it."""
    session_id, row, (knowledge, memories) = change.session.id, change.row, change.snippets
    sender = row.owner, caller_of(session_id), frozen(metadata)
    return AgentState(
        change.shown_history, settings, session_id, row.active_at, knowledge, memories, summary_wait_ms, *sender
    )


def _is_new(change: Change, turn: Fields, turn_id: str) -> bool:
    """Return False if the turn is to be answered without being applied."""
    turns, op = change.session.turns, turn.get("op", "append")
    is_retry = turn_id in turns
    if is_retry and turn_id != next(reversed(turns)):
        raise Refusal("superseded", "id: this turn was applied before, and later ones have followed it")
    if change.row.ended == "expired" and op != "forget" and (is_retry or op not in ("replace", "sync")):
        raise Refusal("history_gap", "the session has expired; send its history and settings with op replace")
    return not is_retry and not (turn.get("if_absent") and change.history)


def _settings_for(change: Change, overrides: Mapping[str, Any] | None, config: Configuration) -> SessionConfig:
    """Return the session's settings after the change, with the turn's overrides. The change notes what they redact."""
    session = change.session
    before = _masks_before(change, config) if change.settings != session.settings else ()
    lasting = session.resolve(config, change.settings)
    if before:
        require_no_weaker_change("settings", before, lasting.settings, config)
    if lasting.removed:
        require_no_weaker_redaction(lasting, session.masks, session.memory)
    else:
        change.masks = lasting.masks
    if not overrides:
        return lasting.settings
    profile = loads(lasting.usable).get("profile")
    config.check_change("overrides", overrides, profile, overrides.get("profile", profile), session.id)
    settings = config.settings(lasting.usable, overrides, session.id)
    require_no_weaker_change("overrides", masks_of(lasting.settings, config), settings, config)
    return settings


def _masks_before(change: Change, config: Configuration) -> Masks:
    """Return what the session masked before this turn's settings. A new one has the operator's masking."""
    session = change.session
    with suppress(ConfigError):  # The turn may be mending settings that today's configuration refuses.
        if not (earlier := session.resolve(config, session.settings)).removed:
            return masks_of(earlier.settings, config)
    return session.masks or ()


def _wants_request(change: Change, turn: Fields, settings: SessionConfig) -> bool:
    if (emit := turn.get("emit")) is not None:
        return bool(emit)
    if turn.get("overflow"):
        return True
    moves_on = turn.get("op", "append") in ("append", "replace", "sync") and any(map(turn.get, _MOVE_ON))
    return moves_on and change.session.cache.grouping(change.shown_history).awaits_model(settings.answered_tools)


async def _request(
    change: Change, turn: Fields, settings: SessionConfig, to: Recipient, config: Configuration, explain: bool
) -> Outputs:
    """The errors answered here leave the turn applied: the message is sound, though no request can be made of it."""
    try:
        result = await _build_request(change, turn, settings, config, explain)
    except CannotFit as error:
        return Outputs(to.error(change, "cannot_fit", str(error)))
    if result.abort_reason is not None:
        if turn.get("op") == "edit":
            raise Refusal("aborted", str(result.abort_reason))  # The message keeps the words that it had.
        hide_newest(change)
        return Outputs(to.error(change, "aborted", str(result.abort_reason)))
    edits = turn.get("edits") and edits_for(change, turn["edits"], result.warnings, config.service.window)
    reply, request = to.ok(change, result, edits), _summary_request(change.session.id, result)
    if len(reply.value) > MAX_VALUE_BYTES:
        reason = f"the reply has {len(reply.value)} bytes; the limit is {MAX_VALUE_BYTES}"
        return Outputs(to.error(change, "too_large", reason), request)
    return Outputs(reply, request, result=result)


async def _build_request(
    change: Change, turn: Fields, settings: SessionConfig, config: Configuration, explain: bool
) -> ContextResult:
    """Run the session's pipeline, and note in the change what compaction decided."""
    session = change.session
    lasting = session.resolve(config, change.settings).settings
    # An override of the budget or the policy is for this reply alone, and so is the compaction that it causes.
    overrides_compaction = settings is not lasting and (
        input_budget(settings) != input_budget(lasting)
        or any(getattr(settings, name) != getattr(lasting, name) for name in _SHAPES_COMPACTION)
    )
    wait_ms = None if overrides_compaction else _summary_wait_ms(settings, config)
    state = agent_state(change, settings, wait_ms, turn.get("metadata"))
    overflow = turn.get("overflow") if change.row.turn_id else None  # A retry must not shrink the request again.
    result = await config.engines[settings.pipeline].run(state, change.memory, session.cache, explain, overflow)
    if overrides_compaction:
        change.memory = change.memory._replace(**{name: getattr(result.memory, name) for name in _ABOUT_LAST_REQUEST})
    elif result.abort_reason is None:
        change.memory = result.memory
    return result


def _summary_request(session_id: str, result: ContextResult) -> SummaryRequest | None:
    """Return the work for the LLM worker, if the run asked for a summary."""
    task, pending = result.summary_task, result.memory.pending
    if task is None or pending is None:
        return None
    return SummaryRequest(
        session_id=session_id,
        id=task.id,
        profile=result.settings.profile,
        previous=task.previous,
        transcript=[TranscriptLine(role=role, text=text) for role, text in task.transcript],
        max_tokens=task.max_tokens,
        requested_at=pending.requested_at,
        deadline=pending.deadline,
    )


def _summary_wait_ms(settings: SessionConfig, config: Configuration) -> int | None:
    summarizer = config.service.summarizer_for(settings.profile)
    return int(summarizer.deadline_seconds * 1000) if summarizer else None


def _overflows(history: History, window: WindowConfig) -> bool:
    return len(history) > window.max_messages or history.size > window.max_bytes


async def _trim(change: Change, config: Configuration) -> None:
    """Keep the session within its window: summarize the oldest messages and drop them, in a base row."""
    session, history = change.session, change.history
    settings = session.resolve(config, change.settings).settings
    if not _overflows(history, window := _widened(config.service.window, settings)):
        return
    permanent = History(message for message in history if message.permanent)
    if _overflows(permanent, window):
        raise Refusal("too_large", "pinned and the opening system messages alone exceed the session's window")
    state = agent_state(change, settings, None)
    engine = config.engines[state.settings.pipeline]
    boundary = max(_boundary(history, permanent, window), change.memory.floor)
    if state.history:
        memory, needed = await engine.release(state, change.memory, session.cache, boundary)
    else:  # Every message was aborted, so there is nothing to summarize.
        memory, needed = change.memory._replace(floor=boundary, cut=boundary), frozenset()
    staying = History(one for one in history if one.permanent or (one.position < boundary and one.position in needed))
    if needed and _overflows(_from(history, boundary, needed), window):
        # What stays from before the boundary needs room too. If that is most of the window, it is summarized instead.
        fits = 2 * (staying.size - permanent.size) <= window.max_bytes - permanent.size
        boundary = max(_boundary(history, staying if fits else permanent, window), boundary)
        memory, needed = await engine.release(state, change.memory, session.cache, boundary, keeps_more=fits)
    change.memory, change.history = memory, _from(history, boundary, needed)
    change.first = max(boundary, change.first)
    if change.base_from is None:
        rows = [mark for mark in session.rows if mark.offset >= session.floor]
        reaching = [mark.offset for mark in rows if mark.start <= boundary]
        change.base_from = reaching[-1] if reaching else rows[0].offset if rows else change.row.offset


def _widened(window: WindowConfig, settings: SessionConfig) -> WindowConfig:
    """If neither a budget nor a cap on messages was set, the window holds as many as the model could take."""
    if settings.has_budget or "max_messages" in window.model_fields_set:
        return window
    fitting = min(settings.max_context_tokens // _SHORT_MESSAGE_TOKENS, _MOST_MESSAGES)
    return window.model_copy(update={"max_messages": max(window.max_messages, fitting)})


def _from(history: History, boundary: int, needed: frozenset[int]) -> History:
    return History(one for one in history if one.position >= boundary or one.position in needed)


def _boundary(history: History, staying: History, window: WindowConfig) -> int:
    """Find the oldest position to keep, beside the messages that stay in any case."""
    messages = (window.max_messages - len(staying)) * _SHARE_KEPT
    size = (window.max_bytes - staying.size) * _SHARE_KEPT
    boundary = None
    for message in reversed(history):
        if not message.permanent:
            messages, size = messages - 1, size - len(message.json)
            if boundary is not None and (messages < 0 or size < 0):
                break
            boundary = message.position
    return boundary or 0
