"""This is the older spelling of `ServiceConfig.names`."""

from ctxstream.streams.config import ServiceConfig, kafka


class Names:
    @staticmethod
    def of(service: ServiceConfig) -> kafka.Names:
        return service.names
