"""The demo's conversation: someone on call and an agent trace an outage, undo it and write it up."""

import json
from collections.abc import Iterator
from typing import Any

from ctxstream.streams.config import Configuration
from ctxstream.streams.files import Conversation, FileTurn
from ctxstream.streams.local.demo import tools

SETTINGS = {
    "system_prompt": "You help the engineer on call for an online shop. Check before you claim, and be brief.",
    "tools": tools.DEFINITIONS,
    "max_context_tokens": 2500,
}
Message = dict[str, Any]


def incident_turns(config: Configuration) -> Iterator[FileTurn]:
    """What the user has configured wins over the demo's own settings."""
    settings = {name: value for name, value in SETTINGS.items() if name not in config.values}
    settings["include_context_trace"] = True
    settings = {name: value for name, value in settings.items() if name not in config.service.locked}
    return Conversation("outage", _Script().write(), settings, None, 1).turns()


class _Script:
    def __init__(self) -> None:
        self._messages: list[Message] = []

    def write(self) -> list[Message]:
        self._find_the_cause()
        self._roll_back()
        self._fix()
        self._write_up()
        return self._messages

    def _find_the_cause(self) -> None:
        self._user("Checkout is timing out. Ticket is INC-2207. Whatever you do, do not restart orders-db.")
        self._call("query_metrics", tools.series("ms", 240, 5100), metric="checkout_latency_p99")
        self._call("search_logs", tools.checkout_errors(), service="checkout", contains="ERROR")
        self._assistant(
            "The p99 of checkout rose from about 250 ms to over 5 s at 14:12 and has stayed there. Every error is "
            "the same: a request waits five seconds for a connection to orders-db and gives up, with thirty to "
            "fifty others in the queue. So the pool is exhausted. Either we take more connections than before, or "
            "something holds each one for much longer."
        )
        self._user("Could it be the payment provider? They had trouble last week.")
        self._call("search_logs", tools.payment_log(), service="payments", contains="charge")
        self._call("run_sql", tools.active_queries(), query="SELECT pid, seconds, query FROM active_queries")
        self._assistant(
            "Not this time: charges are captured in 180 to 250 ms, as on any day. The database is where the time "
            "goes. All sixteen busy connections run one statement, a count over redemptions that filters on "
            "lower(coupon_code), and each has been at it for three to seven seconds. That statement used to take a "
            "few milliseconds, so I suspect that either the query or its index changed today."
        )
        self._user("What shipped today?")
        self._call("shell", tools.DEPLOYS, command="deploys --today")
        self._call("shell", tools.DIFF, command="git show 9c41e07")
        self._call("run_sql", tools.QUERY_PLAN, query="EXPLAIN ANALYZE the coupon count")
        self._assistant(
            "Found it. Checkout 2.41.0 went out at 14:11 with commit 9c41e07, which makes coupon codes "
            "case-insensitive by wrapping the column in lower(). The index redemptions_code_idx is on the bare "
            "column, so Postgres now scans 13.7 million rows for every cart with a coupon. Those carts fill the "
            "pool, and carts without a coupon queue behind them. Rolling back to 2.40.3 is safe: the release has "
            "no migration."
        )

    def _roll_back(self) -> None:
        self._user("Roll it back.")
        self._call("shell", tools.rollout(), command="deploy checkout 2.40.3")
        self._call("query_metrics", tools.series("ms", 5100, 240, start=30), metric="checkout_latency_p99")
        self._assistant(
            "All six pods run 2.40.3, and the p99 has been back at about 250 ms since 14:42. The queue for "
            "connections drained by itself, so orders-db needed no restart. The outage lasted thirty minutes. "
            "Coupon codes are case-sensitive again, which support should know, since this morning's newsletter "
            "prints the code in lower case."
        )
        self._user("Was anyone charged for a failed order?")
        self._call("run_sql", tools.failed_orders(), query="SELECT * FROM failed_orders WHERE day = today()")
        self._assistant(
            "Of 24 failed orders, three were charged: 88168, 88287 and 88423. In each case the payment was "
            "captured and the write that confirms the order then timed out. The other 21 failed before payment. "
            "I have changed nothing, because a refund needs your approval. We could also complete those three "
            "orders by hand, if the goods are still in stock."
        )
        self._user("Support will refund those three. Leave them alone.")
        self._assistant(
            "Understood. I will list 88168, 88287 and 88423 in the report as refunded by support. The gap between "
            "capturing a payment and confirming its order deserves a ticket of its own: any slow write can open it "
            "again, whatever the cause, and today we learned of it only by asking."
        )

    def _fix(self) -> None:
        self._user("How do we ship it safely next time?")
        self._assistant(
            "There are two ways. One is an index on lower(coupon_code), built concurrently before the code goes "
            "out; on 13.7 million rows that takes some minutes and about 400 MB. The other needs no index: every "
            "stored code is already upper case, so we can put the customer's input in upper case and keep the old "
            "query. I prefer the second, with a test that fails if the plan stops using the index."
        )
        self._user("Take the second, and run the tests.")
        self._call("shell", tools.pytest_output(), command="git apply upper-case-input.patch && pytest -v")
        self._call("query_metrics", tools.series("connections", 3, 3, start=30), metric="staging_pool_in_use")
        self._assistant(
            "The change is on the branch fix/coupon-case. All 21 tests pass, including the new ones that check the "
            "query plan. I replayed this afternoon's traffic on staging, and the pool stayed at three connections "
            "throughout, where 2.41.0 took all sixteen within a minute. It is ready for review, and I would ship it "
            "tomorrow morning, not tonight."
        )

    def _write_up(self) -> None:
        self._user("Why did no alert fire?")
        self._call("query_metrics", tools.series("errors per minute", 0, 1), metric="checkout_errors")
        self._assistant(
            "The only alert on checkout watches errors, and fires above five a minute. Most requests were slow but "
            "succeeded, so errors stayed near one a minute. An alert on a p99 above one second for three minutes "
            "would have fired at 14:15, and one on the queue for connections a little sooner."
        )
        self._user("Draft the incident report.")

    def _user(self, text: str) -> None:
        self._messages.append({"role": "user", "content": text})

    def _assistant(self, text: str) -> None:
        self._messages.append({"role": "assistant", "content": text})

    def _call(self, tool: str, result: str, **arguments: str) -> None:
        function = {"name": tool, "arguments": json.dumps(arguments)}
        call = {"id": f"call_{len(self._messages)}", "type": "function", "function": function}
        self._messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        self._messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
