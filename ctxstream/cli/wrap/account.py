"""Keep account of a wrapped command's calls, for the closing summary and for `--record`."""

import itertools
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, BinaryIO

from ctxstream.processors import SessionConfig
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.tokens.calibration import read_usage
from ctxstream.replay.files.own_format import TURNS, Recorded
from ctxstream.streams.client.transport import KafkaTransport, encode_turn, with_id
from ctxstream.streams.config import Configuration
from ctxstream.streams.in_process import InProcess
from ctxstream.streams.records.reply import Reply
from ctxstream.streams.records.wire import Record
from ctxstream.streams.session.cost import NANODOLLARS, Meter
from ctxstream.streams.system.terminal import counted, dollars

log = logging.getLogger(__name__)


class Account:
    """This is a `Transport` that passes each turn on, to sessions in this process or else to Kafka."""

    def __init__(self, config: Configuration, in_process: bool, record: BinaryIO | None) -> None:
        self._config, self._own = config, InProcess(config) if in_process else None
        self._transport = self._own or KafkaTransport(config.service, None, 0, config.service.gateway.deadline_seconds)
        self.connect, self.close = self._transport.connect, self._transport.close
        # Offsets rise from one run to the next, since replay takes a lower one for a repeat.
        self._record, self._offsets = record, itertools.count(time.time_ns() // 1000)
        self._sums = Counter[str]()
        self._meters = defaultdict[str, Meter](Meter)
        self._models: dict[str, SessionConfig] = {}
        self._warning: str | None = None

    async def ask(self, turn: Mapping[str, Any], timeout: float | None = None, spent: float = 0) -> Reply:
        if turn.get("dry_run") or turn.get("op") != "sync":
            return await self._transport.ask(turn, timeout, spent)
        turn = with_id(turn)
        if self._record:
            self._write(self._record, turn)
        reply = await self._transport.ask(turn, timeout, spent)
        if reply.outline is None:
            self._add(turn, reply)
        return reply

    def summary(self) -> list[str]:
        sums = self._sums
        if not sums["calls"]:
            return ["no model call was managed; the command may have a base URL or a way of signing in of its own"]
        saved = max(sums["whole_tokens"] - sums["tokens"], 0)
        sent = f"{counted(sums['calls'], 'call')} sent {sums['tokens']:,} input tokens"
        tokens = f"{sent}, and saved {saved:,} ({saved / sums['whole_tokens']:.0%})"
        return [tokens, self._money(), *filter(None, [self._warning])]

    def _money(self) -> str:
        sums = self._sums
        if not sums["whole"]:
            return 'no price is known for the model; to see dollars, set input_price under [models."NAME"]'
        paid = sums["sent"] / NANODOLLARS + (self._own.summary_dollars if self._own else 0)
        saved = sums["whole"] / NANODOLLARS - paid
        outcome = f"{'saved' if saved >= 0 else 'lost'} {dollars(abs(saved))}"
        unpriced = ", not counting models that have no price" if sums["unpriced"] else ""
        return f"net of the prompt cache, input cost about {dollars(paid)} at list prices, and {outcome}{unpriced}"

    def _add(self, turn: Mapping[str, Any], reply: Reply) -> None:
        if given := turn.get("settings"):
            model = {name: given[name] for name in ("target", "model") if name in given}
            self._models[reply.session_id] = self._config.settings(dumps(model))
        meter, settings = self._meters[reply.session_id], self._models.get(reply.session_id)
        costs = meter.overflow() if turn.get("overflow") else []
        if usage := read_usage(turn.get("usage")):
            costs += meter.usage(usage)
        if (tokens := reply.tokens) and not turn.get("overflow"):
            self._sums.update(calls=1, tokens=tokens.context, whole_tokens=tokens.history)
        if tokens and settings and reply.edits:
            costs.append(meter.request(settings, tokens.context, tokens.history, int(time.time() * 1000), resends=True))
            budget = min(tokens.budget, settings.compact_from_tokens or tokens.budget)
            if 2 * reply.edits.fixed_tokens > budget:
                self._warning = (
                    f"the prompt and tools take {reply.edits.fixed_tokens:,} tokens, over half of the budget of "
                    f"{budget:,}; raise max_context_tokens, or offer fewer tools"
                )
        for cost in costs:
            self._sums.update({"sent": cost.sent, "whole": cost.whole} if cost.is_priced else {"unpriced": 1})

    def _write(self, file: BinaryIO, turn: Mapping[str, Any]) -> None:
        at, key = int(time.time() * 1000), turn["session_id"].encode()
        line = Recorded(TURNS, Record(0, next(self._offsets), at, key, encode_turn(turn))).encode()
        try:
            file.write(line + b"\n")
        except OSError as error:
            self._record = None
            log.error("the recording has stopped", extra={"cause": error.strerror})
