"""What state each series' history is in, and so how its forecast was made."""

from typing import Any

import numpy as np

from fastpert._arrays import NS_PER_SECOND, Floats, Ints
from fastpert.forecast.grid import Grid, Lengths

STALE_STEPS = 3
_LITTLE_TRUST = 0.5


def statuses(
    grid: Grid, origins: Ints, lengths: Lengths, trust: Floats, now: int | None, untrained: bool
) -> tuple[Any, Any]:
    """Return each origin's status and its reason. The first that applies is given."""
    lookback, rows = lengths.lookback, grid.rows[origins]
    own = np.arange(lookback, 0, -1) <= grid.age[origins, None] + 1
    gaps = ((grid.past(grid.rows, origins, lookback) == 0) & own).sum(axis=1)
    merged = (grid.past(grid.merged, origins, lookback) & own).sum(axis=1)
    flat = (
        (grid.past(grid.values[0], origins, lookback) == grid.values[0, origins, None]) | ~own
    ).all(axis=1)
    silence = np.zeros(len(origins)) if now is None else (now - grid.time[origins]) / NS_PER_SECOND
    cases = [
        (
            "stale",
            silence > STALE_STEPS * lengths.step / NS_PER_SECOND,
            silence,
            "the newest row is {:.0f} s old; its value is repeated",
        ),
        (
            "short",
            rows < lookback,
            rows,
            f"{{}} of the {lookback} rows needed; the last value is repeated",
        ),
        (
            "untrained",
            np.full(len(origins), untrained),
            np.zeros(len(origins)),
            "fit had too little history to learn from; the last value is repeated",
        ),
        ("flat", flat & (lookback > 1), rows, f"the last {lookback} steps are equal"),
        (
            "gaps",
            gaps > 0,
            gaps,
            f"{{}} of the last {lookback} steps are missing, and repeat the one before",
        ),
        ("irregular", merged > 0, merged, f"{{}} of the last {lookback} steps had several rows"),
        (
            "distrusted",
            trust < _LITTLE_TRUST,
            trust.round(2),
            "the last value has done better lately; trust is {:.2f}",
        ),
    ]
    status, reason = np.full(len(origins), "ok", object), np.full(len(origins), "", object)
    for name, applies, numbers, words in reversed(cases):
        distinct, which = np.unique(numbers[applies], return_inverse=True)
        status[applies], reason[applies] = (
            name,
            np.array([words.format(n) for n in distinct], object)[which],
        )
    return status, reason
