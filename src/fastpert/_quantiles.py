"""Quantiles as users give them, and as columns are named."""

from collections.abc import Sequence

import numpy as np

from fastpert._arrays import Floats
from fastpert.errors import InputError


def check_quantiles(quantiles: float | Sequence[float]) -> Floats:
    """Return quantiles as an array, refusing any that is not strictly between 0 and 1."""
    levels = np.atleast_1d(np.asarray(quantiles, np.float64))
    if levels.ndim != 1 or not ((levels > 0) & (levels < 1)).all():
        raise InputError(f"quantiles={quantiles!r} must lie strictly between 0 and 1; p95 is 0.95.")
    return levels


def quantile_name(quantile: float) -> str:
    """Return `p95` for 0.95."""
    return f"p{100 * quantile:.10g}"
