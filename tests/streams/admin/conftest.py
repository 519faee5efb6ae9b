from tests.streams.runtime.conftest import backend

__all__ = ["backend"]
