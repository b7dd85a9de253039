"""Predict microservice latency and SLO breaches from traces and metrics."""

import lazy_loader

__version__ = "0.5.0"

# The public names stand in `__init__.pyi`. Each one's module is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
