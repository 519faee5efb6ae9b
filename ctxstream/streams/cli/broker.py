"""`ctxstream broker`."""

import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from ctxstream.streams.config import Configuration
from ctxstream.streams.local.broker import LocalBroker
from ctxstream.streams.local.distribution import KAFKA_VERSION
from ctxstream.streams.local.folders import data_folder
from ctxstream.streams.local.options import add_local_options
from ctxstream.streams.local.stopping import interrupt_on_termination


def configure(parser: ArgumentParser) -> None:
    add_local_options(parser)


def run(arguments: Namespace, config: Configuration) -> int:
    interrupt_on_termination()
    with (
        data_folder(config.service.data_dir) as folder,
        LocalBroker(folder, arguments.port, quick_start=False) as broker,
        suppress(KeyboardInterrupt),
    ):
        print(f"Kafka {KAFKA_VERSION} is ready on {broker.address}. Ctrl-C stops it.", flush=True)
        while True:
            broker.check()
            time.sleep(0.5)
    return 0
