"""`ctxstream demo` plays the conversation in `outage.json`, or the user's own, through a local stack."""

import asyncio
import itertools
import statistics
import textwrap
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import aclosing, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import click

from ctxstream.cli.local.stack import Stack, local_stack
from ctxstream.cli.options import FILES, FORMAT, command
from ctxstream.cli.traffic import Played, play
from ctxstream.processors import CtxstreamError
from ctxstream.processors.messages.json_text import loads
from ctxstream.replay.files import Conversation, FileTurn, read_traffic, read_turns
from ctxstream.replay.files.inputs import is_among
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.reply import Reply
from ctxstream.streams.system.tasks import first_of, interrupt_on_termination
from ctxstream.streams.system.terminal import counted, progress, table
from ctxstream.streams.system.textfile import explain_write_errors

REPLY_TIMEOUT_SECONDS = 300
_SHOWN_ERRORS = 3
_MESSAGE_WIDTH, _BAR_WIDTH = 36, 10
_WHAT_IS_DONE = {"cleared": "result", "summarized": "message", "cut": "message", "recalled": "message"}


@command()
@FILES
@FORMAT
@click.option("--output", metavar="FILE", type=Path, help="write every reply here, one a line")
def demo(config: Configuration, files: tuple[str, ...], format: str | None, output: Path | None) -> None:
    """Play a conversation through a local stack and show what happens. FILE holds your own; - is standard input."""
    interrupt_on_termination()
    turns, report = (_opened(files, format), ReplyTotals()) if files else (_outage_turns(config), TurnByTurn())
    with _created(output, files) if output else nullcontext() as replies, local_stack(config) as stack:
        asyncio.run(first_of(_play(stack, turns, report, replies), stack.watch()))
    print("", *table(report.rows()), sep="\n")


def _outage_turns(config: Configuration) -> Iterator[FileTurn]:
    """Yield the turns of `outage.json`, with traces on. What the user has configured wins over that file's settings."""
    [chat] = read_traffic(Path(__file__).with_name("outage.json"))
    assert isinstance(chat, Conversation)
    settings = {name: value for name, value in chat.settings.items() if name not in config.values}
    settings["include_context_trace"] = True
    settings = {name: value for name, value in settings.items() if name not in config.service.locked}
    return chat._replace(settings=settings).turns()


def _opened(paths: tuple[str, ...], format: str | None) -> Iterator[FileTurn]:
    """A file that cannot be read is reported before Kafka starts."""
    turns = read_turns(paths, format=format)
    return itertools.chain(list(itertools.islice(turns, 1)), turns)


def _created(path: Path, played: tuple[str, ...]) -> BinaryIO:
    if is_among(path, played):
        raise CtxstreamError(f"--output {path} would overwrite the file being played")
    with explain_write_errors(path):
        return path.open("wb")


class ReplyTotals:
    in_flight = 256

    def __init__(self) -> None:
        self._statuses, self._sums, self._largest = Counter[str](), Counter[str](), Counter[str]()
        self._sessions: set[str] = set()
        self._errors: list[str] = []
        self._started = self._seconds = 0.0

    def add(self, played: Played) -> None:
        self._started = self._started or time.perf_counter() - played.seconds
        self._seconds = time.perf_counter() - self._started
        if played.reply is None:
            self._note_error(played, "the turn names no session, so it is only dead-lettered")
            return
        reply = Reply.model_validate(loads(played.reply))
        self._sessions.add(reply.session_id)
        if reply.error:
            self._note_error(played, f"turn {reply.turn_id}: {reply.error.code}: {reply.error.message}")
            return
        self._statuses[reply.status] += 1
        if tokens := reply.tokens:
            sizes = Counter(history=tokens.history, context=tokens.context)
            self._largest |= sizes
            self._sums.update(sizes, shortened=tokens.context < tokens.history, summarized=reply.summary is not None)
            self._sums["over"] += tokens.context > tokens.budget

    def rows(self) -> Iterator[tuple[str, str]]:
        statuses, sums, sessions = self._statuses, self._sums, counted(len(self._sessions), "session")
        errors = counted(statuses["error"], "error")
        yield "Played", f"{counted(statuses.total(), 'turn')} of {sessions} in {self._seconds:.1f} s"
        yield "Replies", f"{statuses['ok']:,} with a request, {statuses['stored']:,} stored, {errors}"
        if statuses["ok"]:
            shortened = f"{sums['shortened']:,} shortened, {sums['summarized']:,} with a summary"
            yield "Requests", f"{shortened}, {sums['over']:,} over budget"
            yield "Largest", f"history {self._largest['history']:,} tokens, context {self._largest['context']:,}"
            saved = 1 - sums["context"] / max(sums["history"], 1)
            fewer = f" ({saved:.0%} fewer)" if saved > 0 else ""
            yield "Tokens", f"{sums['context']:,} sent in place of {sums['history']:,}{fewer}"
        yield from (("Error", error) for error in self._errors)

    def _note_error(self, played: Played, text: str) -> None:
        self._statuses["error"] += 1
        if len(self._errors) < _SHOWN_ERRORS:
            self._errors.append(f"line {played.turn.line}, {text}")


class TurnByTurn(ReplyTotals):
    """This plays one turn at a time, so that each latency is that of a backend which waits for its reply."""

    in_flight = 1

    def __init__(self) -> None:
        super().__init__()
        self._latencies: list[float] = []
        self._tool_names: dict[str, str] = {}

    def rows(self) -> Iterator[tuple[str, str]]:
        yield from super().rows()
        if self._latencies:
            median = statistics.median(self._latencies) * 1000
            yield "Latency", f"median {median:.0f} ms from sending a turn to holding its request"

    def add(self, played: Played) -> None:
        """Count an answered turn, and print its row if it has a request."""
        super().add(played)
        reply = Reply.model_validate_json(played.reply or b"")
        message = loads(played.turn.value)["message"]
        self._tool_names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if (tokens := reply.tokens) is None:
            return
        if not self._latencies:
            print(f"\nAn agent looks into an outage, within {tokens.budget:,} tokens. Each row is a model call.\n")
            print(f"turn  {'new message':<{_MESSAGE_WIDTH}}  history  context  {'of budget':<{_BAR_WIDTH}}   ms  done")
        self._latencies.append(played.seconds)
        counters = sum((Counter(entry.counters) for entry in reply.trace or ()), Counter[str]())
        done = (f"{verb} {counted(counters[verb], noun)}" for verb, noun in _WHAT_IS_DONE.items() if counters[verb])
        filled = round(_BAR_WIDTH * tokens.context / tokens.budget)
        row = (
            f"{reply.seq:>4}  {self._label(message):<{_MESSAGE_WIDTH}}  {tokens.history:>7,}  {tokens.context:>7,}  "
            f"{'#' * filled:.<{_BAR_WIDTH}}  {played.seconds * 1000:>3.0f}  {', '.join(done)}"
        )
        print(row.rstrip(), flush=True)

    def _label(self, message: dict[str, Any]) -> str:
        if message["role"] == "tool":
            return f"  {self._tool_names[message['tool_call_id']]}: {len(message['content'].splitlines())} lines"
        return textwrap.shorten(f"{message['role']}: {message['content']}", _MESSAGE_WIDTH, placeholder="...")


async def _play(stack: Stack, turns: Iterable[FileTurn], report: ReplyTotals, output: BinaryIO | None) -> None:
    # One partition keeps the file's order, and gives a turn without an id the one that `replay` gives it.
    playing = play(stack.config.service, turns, in_flight=report.in_flight, partition=0, timeout=REPLY_TIMEOUT_SECONDS)
    with progress("turns answered", shown=not isinstance(report, TurnByTurn)) as advance:
        async with aclosing(playing):
            async for played in playing:
                advance()
                report.add(played)
                if output and played.reply:
                    output.write(played.reply + b"\n")
