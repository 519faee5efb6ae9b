"""These commands run until they are stopped. Each imports its own service, so that none loads another's."""

import os
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import click

from ctxstream.cli.local.broker import KAFKA_VERSION, LocalBroker, data_folder
from ctxstream.cli.local.child import LOOPBACK, free_port
from ctxstream.cli.local.stack import Stack, local_stack
from ctxstream.cli.options import KAFKA, PREFIX, command, shorthand
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.config.service import DEFAULT_CONSOLE_PORT, DEFAULT_PORT
from ctxstream.streams.kafka.patches import share_compressor
from ctxstream.streams.observability.logs import configure_logging
from ctxstream.streams.system.tasks import interrupt_on_termination
from ctxstream.streams.worker import require_proven_versions

_data_dir = partial(shorthand, "--data-dir", "DIR")
_http_port = partial(shorthand, "--http-port", "PORT", type=int)
_WORKER = _data_dir("where this worker keeps its local state"), _http_port("serves /metrics, /healthz and /readyz")
_PORT = click.option("--port", default=9092, help="Kafka's (default 9092); 0 picks a free one")


@command(*KAFKA, *_WORKER)
def process(config: Configuration) -> None:
    """Run the worker that answers turns."""
    require_proven_versions()
    from ctxstream.streams.worker.worker import run_worker

    configure_logging(config.service.log_level)
    run_worker(config)


@command(*KAFKA, *_WORKER)
async def summarize(config: Configuration) -> None:
    """Run the worker that makes LLM summaries."""
    from ctxstream.streams.summarizer.worker import run_worker

    configure_logging(config.service.log_level)
    await run_worker(config)


@command(*KAFKA, _http_port(f"serves the APIs, /metrics and the probes (default {DEFAULT_PORT})"))
@click.option("--in-process", is_flag=True, help="keep the sessions in memory, with no Kafka and no workers")
async def gateway(config: Configuration, in_process: bool) -> None:
    """Run the HTTP gateway."""
    from ctxstream.gateway.server import run_gateway

    configure_logging(config.service.log_level)
    share_compressor()
    await run_gateway(config, in_process)


@command(*KAFKA, _http_port(f"serves the page (default {DEFAULT_CONSOLE_PORT})"))
async def console(config: Configuration) -> None:
    """Serve a web page that shows each session, and what the model had of it."""
    from ctxstream.console.server import run_console

    configure_logging(config.service.log_level)
    await run_console(config)


@command(
    _data_dir("where topics and sessions are kept; by default ~/.local/share/ctxstream/dev"),
    PREFIX,
    _http_port("of `process`; by default a free one"),
)
@_PORT
@click.option("--gateway-port", type=click.IntRange(0, 65535), help=f"by default {DEFAULT_PORT}, if it is free")
def dev(config: Configuration, port: int, gateway_port: int | None) -> None:
    """Run a local Kafka, both workers, the gateway and the console until stopped."""
    interrupt_on_termination()
    gateway_port = free_port(DEFAULT_PORT) if gateway_port is None else gateway_port
    console_port = 0 if gateway_port == DEFAULT_CONSOLE_PORT else free_port(DEFAULT_CONSOLE_PORT)
    user_data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    folder = config.service.data_dir or user_data / "ctxstream/dev"
    with (
        local_stack(config, folder, port, gateway=gateway_port, console=console_port) as stack,
        suppress(KeyboardInterrupt),
    ):
        _relay_logs(stack, _greeting(stack, folder))


def _greeting(stack: Stack, folder: Path) -> str:
    service, names = stack.config.service, stack.config.service.names
    options = f" --brokers {service.brokers}" if service.brokers != ServiceConfig().brokers else ""
    options += f" --prefix {service.prefix}" if service.prefix != "ctx" else ""
    turn = '{"session_id": "s1", "message": {"role": "user", "content": "Hello"}}'
    *workers, gateway, console = stack.workers
    lines = [
        f"Kafka      {service.brokers}: turns go to {names.turns}, replies come on {names.contexts}",
        *(f"{worker.name:<9}  http://{LOOPBACK}:{worker.http_port}/metrics" for worker in workers),
        f"gateway    http://{LOOPBACK}:{gateway.http_port}",
        f"console    http://{LOOPBACK}:{console.http_port}",
        f"data       {folder}: kept for the next run; delete it to start afresh",
        "",
        f"  echo '{turn}' | ctxstream send - --wait{options}",
        "",
        "The stack is ready. Ctrl-C stops it.",
    ]
    return "\n".join(lines)


def _relay_logs(stack: Stack, greeting: str) -> None:
    """Greet, and then show what the workers log, until a part dies."""
    with ExitStack() as files:
        logs = [files.enter_context(worker.log_file.open(errors="replace")) for worker in stack.workers]
        for log in logs:
            log.seek(0, 2)
        print(greeting, flush=True)
        while True:
            for log in logs:
                print(log.read(), end="", file=sys.stderr, flush=True)
            stack.check()
            time.sleep(0.2)


@command(_data_dir("keep the data here; by default it is deleted on exit"))
@_PORT
def broker(config: Configuration, port: int) -> None:
    """Run a local Kafka alone."""
    interrupt_on_termination()
    with (
        data_folder(config.service.data_dir) as folder,
        LocalBroker(folder, port, quick_start=False) as kafka,
        suppress(KeyboardInterrupt),
    ):
        fate = f"Its data stays in {folder}" if config.service.data_dir else "With no --data-dir, its data goes too"
        print(f"Kafka {KAFKA_VERSION} is ready on {kafka.address}. Ctrl-C stops it. {fate}.", flush=True)
        while True:
            kafka.check()
            time.sleep(0.5)
