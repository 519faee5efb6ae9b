from grafana_foundation_sdk.builders.dashboard import Dashboard

from grafana.source.parts import add_row, board, graph, headline
from grafana.source.promql import in_range, percentiles, quantile, rate, select, total


def gateway() -> Dashboard:
    result = board("gateway", "What the proxy manages, what it saves, and what it costs in time.")
    for add in (_headlines, _calls):
        add(result)
    return result


def _headlines(to: Dashboard) -> None:
    def saved(outcome: str) -> str:
        before, after = (f'outcome="{outcome}", stage="{stage}"' for stage in ("before", "after"))
        return f"{in_range('proxy_tokens_total', where=before)} - {in_range('proxy_tokens_total', where=after)}"

    calls, unmanaged = (in_range("proxy_calls_total", where=where) for where in ("", 'outcome=~"unchanged|refused"'))
    wait = quantile(0.5, in_range("proxy_wait_seconds_bucket", "le"))
    add_row(
        to,
        "In the selected time range",
        headline("Proxied calls", "Calls for a model's answer.", "short", calls),
        headline("Not managed", "Forwarded unchanged, or refused.", "percentunit", f"{unmanaged} / {calls}", 0.05),
        headline("Tokens saved", "Input that was not sent.", "short", saved("managed")),
        headline("Would have saved", "In observe mode.", "short", saved("observed")),
        headline("Median wait", "Before a call is forwarded.", "s", wait),
        headline("Gateways", "Those that are ready now.", "short", total(select("ready", 'worker="gateway"'))),
    )


def _calls(to: Dashboard) -> None:
    calls = {"{{api}}: {{outcome}} {{reason}}": rate("proxy_calls_total", "api, outcome, reason") + " > 0"}
    tokens = {"{{outcome}}: {{stage}}": "60 * " + rate("proxy_tokens_total", "outcome, stage")}
    responses = {"{{route}}: {{status}}": rate("gateway_responses_total", "route, status")}
    faults = {"{{kind}}": rate("proxy_upstream_faults_total", "kind")}
    add_row(
        to,
        "Calls",
        graph("Calls by outcome", "With the reason, if they were not managed.", "reqps", calls),
        graph("Tokens a minute", "The input before and after ctxstream.", "short", tokens),
        graph(
            "Wait", "For Kafka and the workers. Compare with deadline_seconds.", "s", percentiles("proxy_wait_seconds")
        ),
        graph("Responses", "The proxy's include the providers' errors.", "reqps", responses),
        graph("Upstream faults", "Overflows that were retried, and answers that broke off.", "ops", faults),
        graph("Open calls", "Streams included.", "short", {"{{instance}}": select("proxy_open_calls")}),
    )
