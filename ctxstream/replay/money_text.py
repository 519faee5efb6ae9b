from ctxstream.streams.system.terminal import dollars

__all__ = ["dollars"]
