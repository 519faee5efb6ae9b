"""The demo's output: a table for its own conversation, and a summary for any."""

import statistics
import sys
import time
from collections import Counter
from typing import Any

import orjson

from ctxstream.streams.client.playing import Played
from ctxstream.streams.records.reply import Reply
from ctxstream.streams.system.terminal import printable

SHOWN_ERRORS = 3
_MESSAGE_WIDTH = 36
_BAR_WIDTH = 10


class Summary:
    in_flight = 256

    def __init__(self) -> None:
        self._statuses: Counter[str] = Counter()
        self._sessions: set[str] = set()
        self._errors: list[str] = []
        self._history = self._context = self._shortened = self._summarized = self._over_budget = 0
        self._longest_history = self._longest_context = 0
        self._started: float | None = None
        self._seconds = 0.0

    def add(self, played: Played) -> None:
        self._started = self._started or time.perf_counter() - played.seconds
        self._seconds = time.perf_counter() - self._started
        if played.reply is None:
            self._note_error(played, "the turn names no session, so it is only dead-lettered")
            return
        reply = Reply.model_validate(orjson.loads(played.reply))
        self._sessions.add(reply.session_id)
        if reply.error:
            self._note_error(played, f"turn {reply.turn_id}: {reply.error.code}: {reply.error.message}")
        else:
            self._statuses[reply.status] += 1
            self._measure(reply)
        self._show(played, reply)

    def finish(self) -> None:
        if sys.stderr.isatty():
            print("\x1b[K", end="", file=sys.stderr, flush=True)
        statuses, turns = self._statuses, self._statuses.total()
        rows = {
            "Played": f"{_count(turns, 'turn')} of {_count(len(self._sessions), 'session')} in {self._seconds:.1f} s",
            "Replies": f"{statuses['ok']:,} with a request, {statuses['stored']:,} stored, "
            + _count(statuses["error"], "error"),
        }
        if statuses["ok"]:
            rows["Requests"] = (
                f"{self._shortened:,} shortened, {self._summarized:,} with a summary, {self._over_budget:,} over budget"
            )
            rows["Largest"] = f"history {self._longest_history:,} tokens, context {self._longest_context:,}"
            rows["Tokens"] = self._saving()
        print("", *(f"{name:<9} {text}" for name, text in rows.items()), sep="\n")
        for error in self._errors:
            print(f"{'Error':<9} {error}")

    def _saving(self) -> str:
        saved = 1 - self._context / max(self._history, 1)
        return f"{self._context:,} sent in place of {self._history:,}" + (f" ({saved:.0%} fewer)" if saved > 0 else "")

    def _measure(self, reply: Reply) -> None:
        if tokens := reply.tokens:
            self._history += tokens.history
            self._context += tokens.context
            self._shortened += tokens.context < tokens.history
            self._summarized += reply.summary is not None
            self._over_budget += tokens.context > tokens.budget
            self._longest_history = max(self._longest_history, tokens.history)
            self._longest_context = max(self._longest_context, tokens.context)

    def _note_error(self, played: Played, text: str) -> None:
        self._statuses["error"] += 1
        if len(self._errors) < SHOWN_ERRORS:
            self._errors.append(printable(f"line {played.turn.line}, {text}"))

    def _show(self, played: Played, reply: Reply) -> None:
        if sys.stderr.isatty() and (turns := self._statuses.total()) % 100 == 0:
            print(f"{turns:,} turns answered", end="\r", file=sys.stderr, flush=True)


class TurnByTurn(Summary):
    """One turn at a time, so that each latency is that of a backend which waits for its reply."""

    in_flight = 1

    def __init__(self) -> None:
        super().__init__()
        self._latencies: list[float] = []
        self._tool_names: dict[str, str] = {}

    def finish(self) -> None:
        super().finish()
        if self._latencies:
            median = statistics.median(self._latencies) * 1000
            print(f"{'Latency':<9} median {median:.0f} ms from sending a turn to holding its request")

    def _show(self, played: Played, reply: Reply) -> None:
        message = orjson.loads(played.turn.value)["message"]
        self._tool_names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if (tokens := reply.tokens) is None:
            return
        if not self._latencies:
            print(f"\nAn agent looks into an outage, within {tokens.budget:,} tokens. Each row is a model call.\n")
            print(f"turn  {'new message':<{_MESSAGE_WIDTH}}  history  context  {'of budget':<{_BAR_WIDTH}}   ms  done")
        self._latencies.append(played.seconds)
        filled = round(_BAR_WIDTH * tokens.context / tokens.budget)
        row = (
            f"{reply.seq:>4}  {self._label(message):<{_MESSAGE_WIDTH}}  {tokens.history:>7,}  {tokens.context:>7,}  "
            f"{'#' * filled:.<{_BAR_WIDTH}}  {played.seconds * 1000:>3.0f}  {_what_was_done(reply)}"
        )
        print(row.rstrip(), flush=True)

    def _label(self, message: dict[str, Any]) -> str:
        if message["role"] == "tool":
            return f"  {self._tool_names[message['tool_call_id']]}: {len(message['content'].splitlines())} lines"
        text = f"{message['role']}: {message['content']}"
        return (
            text if len(text) <= _MESSAGE_WIDTH else text[: _MESSAGE_WIDTH - 3].rsplit(" ", 1)[0].rstrip(".,") + "..."
        )


def _what_was_done(reply: Reply) -> str:
    counters: Counter[str] = Counter()
    for entry in reply.trace or ():
        counters.update(entry.counters)
    nouns = {"cleared": "result", "summarized": "message", "cut": "message", "recalled": "message"}
    return ", ".join(f"{verb} {_count(counters[verb], noun)}" for verb, noun in nouns.items() if counters[verb])


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
