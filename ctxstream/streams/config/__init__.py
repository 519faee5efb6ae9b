"""Read the operator's configuration from a TOML file, `CTXSTREAM_*` variables and `--set`."""

from ctxstream.streams.config.configuration import Configuration
from ctxstream.streams.config.service import ServiceConfig
from ctxstream.streams.config.sources import ConfigSources

__all__ = ["ConfigSources", "Configuration", "ServiceConfig"]
