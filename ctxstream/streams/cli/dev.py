"""`ctxstream dev`."""

import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, suppress

from ctxstream.streams.config import Configuration
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.local.child import LOOPBACK
from ctxstream.streams.local.options import DEFAULT_PORT, add_local_options
from ctxstream.streams.local.stack import Stack, local_stack
from ctxstream.streams.local.stopping import interrupt_on_termination


def configure(parser: ArgumentParser) -> None:
    add_local_options(parser)
    parser.add_argument("--prefix", help="the start of topic and group names (default ctx)")
    parser.add_argument("--http-port", metavar="PORT", type=int, help="of `process`; by default a free one")


def run(arguments: Namespace, config: Configuration) -> int:
    interrupt_on_termination()
    with local_stack(config, config.service.data_dir, arguments.port) as stack, suppress(KeyboardInterrupt):
        _relay_logs(stack)
    return 0


def _greeting(stack: Stack) -> str:
    service, names = stack.config.service, Names.of(stack.config.service)
    options = f" --brokers {service.brokers}" if stack.broker.port != DEFAULT_PORT else ""
    options += f" --prefix {service.prefix}" if service.prefix != "ctx" else ""
    turn = '{"session_id": "s1", "message": {"role": "user", "content": "Hello"}}'
    lines = [
        f"Kafka      {service.brokers}: turns go to {names.turns}, replies come on {names.contexts}",
        *(f"{worker.name:<9}  http://{LOOPBACK}:{worker.http_port}/metrics" for worker in stack.workers),
        "",
        f"  echo '{turn}' | ctxstream send - --wait{options}",
        "",
        "The stack is ready. Ctrl-C stops it.",
    ]
    return "\n".join(lines)


def _relay_logs(stack: Stack) -> None:
    """Greet, and then show what the workers log, until a part dies."""
    with ExitStack() as files:
        logs = [files.enter_context(worker.log_file.open(errors="replace")) for worker in stack.workers]
        for log in logs:
            log.seek(0, 2)
        print(_greeting(stack), flush=True)
        while True:
            for log in logs:
                print(log.read(), end="", file=sys.stderr, flush=True)
            stack.check()
            time.sleep(0.2)
