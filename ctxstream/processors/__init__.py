"""The context engine: a history in, a request for the model out. No Kafka, no network, no clock.

The public names are listed in `__init__.pyi`, and each is imported on first use: the client needs none of the engine.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
