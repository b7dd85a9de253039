"""A lasting step in one task's log delays over time, which its utilisations don't explain."""

import numpy as np
from scipy import linalg

from fastpert._arrays import Floats
from fastpert.latency.sensors import NEAR_LIMIT, queueing

LEAST_INTERVALS, _LEAST_SHARE = 90, 0.08  # On each side. In fewer, noise passes for a release.
_LEAST_LASTED = 0.15  # Of the intervals. A shorter stretch may be an outage.
_LEAST_MATCHED = 15  # Intervals at utilisations that the other side had too.
_LEAST_JUMPED, _JUMPED_SHARE = 8, 0.02  # Those next to it, which must show most of the step.
_BLOCK = 30  # Intervals whose median shows a speed.
_LEAST_STEP = np.log(1.25)
_SURE = 13  # Five standard errors of a difference of medians, in median deviations.
LONGEST = 10  # Times the median. Delay beyond that is a stall or a wait, and no matter of speed.


def _without_stalls(delay: Floats) -> Floats:
    return delay.clip(*(np.median(delay) + np.log(LONGEST) * np.array([-1, 1])))


def _terms(busy: Floats) -> Floats:
    load = np.log(queueing(busy))
    return np.column_stack([np.ones(len(busy)), load, load**2])


def likeliest_step(delay: Floats, busy: Floats) -> int:
    """Return where a step would best explain what utilisation leaves of some log delays, or 0."""
    if len(delay) < 2 * LEAST_INTERVALS:
        return 0
    delay, basis = _without_stalls(delay), linalg.orth(_terms(busy), 1e-6)
    # A step gains by the part of it that the load's terms can't imitate.
    own = np.arange(1, len(delay) + 1) - (basis.cumsum(axis=0) ** 2).sum(axis=1)
    return int(((delay - basis @ (basis.T @ delay)).cumsum() ** 2 / own.clip(1e-3)).argmax()) + 1


def clear_step(delay: Floats, busy: Floats, first: int, must_jump: bool) -> float:
    """Return by how much log delays step at a place, at equal utilisation; 0 unless it is clear."""
    size = len(delay)
    least = max(LEAST_INTERVALS, int(_LEAST_SHARE * size))
    if min(first, size - first) < least or size - first < _LEAST_LASTED * size:
        return 0
    delay, terms = _without_stalls(delay), _terms(busy)
    after = np.arange(size) >= first
    low, high = np.stack([np.quantile(x, [0.02, 0.98], 0) for x in np.split(busy, [first])], 1)
    if (high[1] < np.quantile(busy[:first], 0.85, 0)).any():
        return 0  # Only quiet times have come since, and a night or a weekend has its own speed.
    # Near its limit, a service may be slow for its load alone, however abruptly.
    matched = ((busy >= low.max(0)) & (busy <= high.min(0)) & (busy < NEAR_LIMIT)).all(axis=1)
    # Only the nearest count, since other releases may lie further off.
    sides = np.flatnonzero(matched & ~after)[-least:], np.flatnonzero(matched & after)[:least]
    if (count := min(map(len, sides))) < _LEAST_MATCHED:
        return 0
    near = np.concatenate(sides)
    slopes = linalg.lstsq(np.column_stack([terms, after])[near], delay[near], 1e-6)[0]
    left = delay - terms @ slopes[:-1]
    old, new = (np.median(left[side]) for side in sides)
    step, spread = new - old, np.median(np.abs(left - np.where(after, new, old))[near])
    # A speed that comes and goes is no release.
    for side, other in ((after, old), (~after, new)):
        blocks = np.array_split(
            left[matched & side], np.clip((matched & side).sum() // _BLOCK, 1, 32)
        )
        if any(abs(np.median(block) - other) < abs(step) / 3 for block in blocks):
            return 0
    jump = step
    if must_jump:  # A slow drift makes no jump, and neither does a step in the readings alone.
        count = max(_LEAST_JUMPED, int(_JUMPED_SHARE * size))
        jump = np.median(delay[first:][:count]) - np.median(delay[:first][-count:])
    needed = max(2 / 3 * abs(step), _SURE * spread / np.sqrt(count))
    return step if abs(step) > _LEAST_STEP and jump * np.sign(step) > needed else 0
