"""Options that several commands share. Each is shorthand for `--set`."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ctxstream.streams.config import ConfigSources

_SHORTHANDS = ("brokers", "prefix", "data_dir", "http_port")


def add_config_options(parser: ArgumentParser) -> None:
    default = os.environ.get("CTXSTREAM_CONFIG") or None
    parser.add_argument("--config", metavar="FILE", type=Path, default=default, help="a TOML configuration file")
    parser.add_argument("--set", metavar="NAME=VALUE", action="append", default=[], help="one setting; repeatable")


def add_kafka_options(parser: ArgumentParser) -> None:
    parser.add_argument("--brokers", metavar="HOST:PORT,...", help="bootstrap servers (default 127.0.0.1:9092)")
    parser.add_argument("--prefix", help="the start of topic and group names (default ctx)")


def add_worker_options(parser: ArgumentParser) -> None:
    add_kafka_options(parser)
    parser.add_argument("--data-dir", metavar="DIR", help="where this worker keeps its local state")
    parser.add_argument("--http-port", metavar="PORT", type=int, help="serves /metrics, /healthz and /readyz")


def sources_from(arguments: Namespace) -> ConfigSources:
    given = [(name, getattr(arguments, name, None)) for name in _SHORTHANDS]
    shorthands = [f"{name}={value}" for name, value in given if value is not None]
    return ConfigSources(arguments.config, (*arguments.set, *shorthands))
