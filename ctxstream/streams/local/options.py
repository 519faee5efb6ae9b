"""The options of the commands that leave a local Kafka running."""

from argparse import ArgumentParser

DEFAULT_PORT = 9092


def add_local_options(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help="Kafka's (default 9092); 0 picks a free one")
    parser.add_argument("--data-dir", metavar="DIR", help="keep the data here; by default it is deleted on exit")
