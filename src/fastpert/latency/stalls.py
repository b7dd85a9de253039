"""Stalls: intervals in which a task took far longer than its metrics account for.

A network fault, a restart or the backlog after an overload adds its delay at any utilisation. Left
with a task's ordinary time, it would bend the curves where it happened to fall, and a busy state
would multiply it. So it is set apart, and added back as it was.
"""

import numpy as np

from fastpert._arrays import Floats, ratio
from fastpert.latency.rows import Rows

STALL, _CHANCE = 2.5, 3.0  # Times the prediction, and the allowance for few tasks.
_LEAST_ORDINARY, _STEPS = 0.01, 8
_TINY = 1e-9


def stall_bound(size: Floats) -> Floats:
    """Return how many times its prediction the mean of `size` delays may be without a stall."""
    return STALL * (1 + _CHANCE / np.sqrt(size))


def with_stalls(response: Floats, floor: Floats) -> Floats:
    """Return the mean slowdown, given that of ordinary time and the share that stalls make up."""
    return floor + (1 - floor) * response


def find_stalls(rows: Rows, response: Floats, usual: Floats) -> tuple[Floats, Floats]:
    """Return the share of each kind's time that goes to stalls at response 1, and each row's."""
    busy = rows.mean_by_kind(response, 1.0)  # Far from 1 if a refresh brings only quiet times.
    response = response / busy[rows.kind]
    # Where load explains most of a slowdown, in logarithms, the rest is how incidents differ.
    load = response / np.exp(rows.mean_by_kind(np.log(response + _TINY)))[rows.kind]
    seen, bound = rows.delay / usual[rows.kind], np.maximum(stall_bound(rows.size), load) * response
    # Stalls inflate the usual delay that they are measured against, so it is found in steps.
    level = whole = rows.mean_by_kind(seen)
    for _ in range(_STEPS):
        capped = rows.mean_by_kind(np.minimum(seen, bound * level[rows.kind]))
        level = np.maximum(capped, _LEAST_ORDINARY * whole)
    stalled = (seen > bound * level[rows.kind]) * (1 - ratio(response * level[rows.kind], seen))
    in_stalls = rows.mean_by_kind(seen * stalled)
    floor = ratio(in_stalls, in_stalls + (whole - in_stalls) / busy)
    return floor.clip(max=1 - _LEAST_ORDINARY), stalled
