"""Imports of optional dependencies."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {module}, from fastpert's '{extra}' extra. "
            f'In a clone of fastpert, run: pip install ".[{extra}]"'
        ) from error
