"""One module per forecast model.

Each has `fit(train, valid, settings, session) -> Weights` and `load(weights, settings, device)`,
which returns a function from a `Batch` to origins-by-steps outputs. `Weights` are plain arrays,
so a model file needs no code of its own.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fastpert._arrays import Array, Floats
from fastpert._extras import require
from fastpert.forecast.examples import Batch
from fastpert.forecast.settings import NEURAL

Weights: TypeAlias = dict[str, Array]
Predictor: TypeAlias = Callable[[Batch], Floats]


@dataclass(frozen=True)
class Session:
    """How a fit runs. `report` gets the share of the training done, and the validation loss."""

    device: str
    report: Callable[[float, float], None]


def module_of(model: str) -> Any:
    """Import a model's module."""
    if model in NEURAL:
        require("torch", "neural")
    return importlib.import_module(f"{__name__}.{'neural' if model in NEURAL else model}")


def tamed(values: Floats) -> Floats:
    """Compress large inputs, which a spike makes, and leave small ones as they are."""
    return np.arcsinh(values)
