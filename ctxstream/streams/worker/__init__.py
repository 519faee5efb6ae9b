"""This package is `ctxstream process`, the Faust worker.

To follow a turn, read `feed`, `agents`, `lanes` and `writer` (the write order).
`assignment` runs them for as long as the worker has one set of partitions, and `worker` is the process around that.
"""

from importlib.metadata import version

from ctxstream.processors import CtxstreamError

PROVEN = {"faust-streaming": "0.15.3", "aiokafka": "0.14.0"}
"""The worker reaches into private parts of these, so it runs only on the releases that it was proven on."""


def require_proven_versions() -> None:
    """Call this before importing Faust, which fails to import beside a later aiokafka."""
    for name, proven in PROVEN.items():
        if (installed := version(name)) != proven:
            raise CtxstreamError(
                f"{name} {installed} is installed, but the worker is only known to lose no turns with {proven}: "
                f"pip install {name}=={proven}"
            )
