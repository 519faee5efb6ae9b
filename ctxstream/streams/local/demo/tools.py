"""The tools of the demo's agent, and what they print. The shop and its outage are made up."""

from collections.abc import Callable
from typing import Any


def _definition(name: str, description: str, *parameters: str) -> dict[str, Any]:
    properties = {parameter: {"type": "string"} for parameter in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


DEFINITIONS = [
    _definition("query_metrics", "One metric over the last half hour.", "metric"),
    _definition("search_logs", "Recent log lines of a service.", "service", "contains"),
    _definition("run_sql", "A read-only query on the orders database.", "query"),
    _definition("shell", "A command in the deploy repository.", "command"),
]


def _lines(count: int, line: Callable[[int], str]) -> str:
    return "\n".join(map(line, range(count)))


def _wobble(index: int, spread: int) -> int:
    return (index * 7919 + 13) % spread


def series(unit: str, before: int, after: int, start: int = 0) -> str:
    """A metric that changes level after twelve minutes."""

    def point(index: int) -> str:
        level = before if index < 12 else after
        return f"14:{start + index:02}  {level + _wobble(index, level // 10 + 1)} {unit}"

    return _lines(30, point)


def checkout_errors() -> str:
    return _lines(
        14,
        lambda index: (
            f"14:2{index // 2}:{_wobble(index, 60):02} ERROR checkout order={88100 + index * 17} "
            f"PoolTimeout: no connection to orders-db within 5000 ms (waiting={31 + _wobble(index, 20)})"
        ),
    )


def payment_log() -> str:
    return _lines(
        14,
        lambda index: (
            f"14:2{index // 2}:{_wobble(index, 59):02} INFO payments charge=ch_{4100 + index * 3} "
            f"status=captured provider_ms={180 + _wobble(index, 70)}"
        ),
    )


def active_queries() -> str:
    return "pid | seconds | query\n" + _lines(
        16,
        lambda index: (
            f"{7300 + index * 11} | {3 + _wobble(index, 40) / 10:.1f} | "
            "SELECT count(*) FROM redemptions WHERE lower(coupon_code) = $1"
        ),
    )


def failed_orders() -> str:
    return "order | total | charged | state\n" + _lines(
        24,
        lambda index: (
            f"{88100 + index * 17} | {19 + _wobble(index, 140)}.{_wobble(index, 99):02} EUR | "
            f"{'yes' if index in (4, 11, 19) else 'no'} | abandoned"
        ),
    )


def rollout() -> str:
    return _lines(
        18,
        lambda index: (
            f"pod checkout-{index // 3} "
            + ("terminating version 2.41.0", "starting version 2.40.3", "ready, health check passed")[index % 3]
        ),
    )


def pytest_output() -> str:
    cases = ("upper_case_code", "mixed_case_code", "padded_code", "expired", "used_up", "single_use", "uses_index")
    lines = [f"tests/test_{area}.py::test_{case} PASSED" for area in ("coupons", "cart", "checkout") for case in cases]
    return "\n".join([*lines, f"{len(lines)} passed in 4.12s"])


DEPLOYS = """\
14:11 checkout 2.41.0  Accept coupon codes in any case (9c41e07)
13:20 search   5.7.2   Raise the synonym cache to 50,000 entries (11b8d3a)
11:05 payments 3.2.9   Renew the provider's certificate (e70f2c1)
09:48 checkout 2.40.3  Show delivery dates in the local time zone (5a90bd4)"""

DIFF = """\
--- a/checkout/coupons.py
+++ b/checkout/coupons.py
@@ -41,9 +41,9 @@ def times_redeemed(connection, code):
     row = connection.execute(
-        "SELECT count(*) FROM redemptions WHERE coupon_code = $1",
-        code,
+        "SELECT count(*) FROM redemptions WHERE lower(coupon_code) = $1",
+        code.lower(),
     ).fetchone()
     return row[0]"""

QUERY_PLAN = """\
Finalize Aggregate (actual time=4212.7..4218.3 rows=1)
  -> Gather (workers launched: 2)
    -> Parallel Seq Scan on redemptions (actual time=0.9..4190.2 rows=412)
         Filter: (lower(coupon_code) = 'spring15')
         Rows Removed by Filter: 13,704,551
Indexes on redemptions: redemptions_pkey (id), redemptions_code_idx (coupon_code)
Execution Time: 4218.9 ms"""
