"""Tasks that load makes wait more often, rather than all take longer.

A throttled service holds up a few requests for a long time and leaves the rest alone. Scaling every
task would put those waits into quiet states and thin them out in busy ones. For such a kind, a task
instead keeps its rank, and takes the delay that this rank had at each level of response.
"""

from dataclasses import dataclass, field

import numpy as np

from fastpert._arrays import Floats, Ints, ratio, split_by

LEVELS = 5
_MOST_KINDS = 64
# Per level. The shape of a few incidents says little about the next one's.
_LEAST_TASKS, _LEAST_READINGS = 50, 20
_LEAST_RISE, _LEAST_WIDENING, _SURE = 1.15, 0.1, 4
_SHORTEST = 0.01  # Of a kind's mean, for logarithms.


@dataclass(frozen=True)
class Bursts:
    """Each listed task's delay as a broken line in its kind's response, from 0 at 0.

    Attributes:
        kinds: Sorted.
        knots: For each of those, the responses at which the pieces begin.
        tasks: Sorted positions among the traffic's tasks.
        slopes: For each of those, its milliseconds per unit of response in each piece.
    """

    kinds: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    knots: Floats = field(default_factory=lambda: np.zeros((0, LEVELS + 1)))
    tasks: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    slopes: Floats = field(default_factory=lambda: np.zeros((0, LEVELS + 1), np.float32))

    def pieces(self, kinds: Ints, responses: Floats) -> Floats:
        """Return how far responses (some of `kinds` by states) reach into each piece."""
        knots = self.knots[np.searchsorted(self.kinds, kinds), :, None]
        return (responses[:, None] - knots).clip(0, np.diff(knots, axis=1, append=np.inf))


def find_bursts(
    position: Ints, kind: Ints, met: Floats, relieved: Floats, mean: Floats, weight: Floats
) -> Bursts:
    """Find the kinds whose delays spread out under load, among some of the traffic's tasks.

    `relieved` is a task's ordinary delay over the response that it `met`, and `mean` what that is
    on average for its API and kind.
    """
    relative, spent = ratio(relieved, mean), np.bincount(kind, weight * mean)
    by_kind, found = split_by(kind, len(spent)), []
    for k in np.sort(np.argsort(-spent, kind="stable")[:_MOST_KINDS]):
        at = by_kind[k]
        levels = _levels(met[at]) if len(at) >= 2 * _LEAST_TASKS else []
        if len(levels) > 1 and _spreads_out(*(relative[at[levels[i]]] for i in (0, -1))):
            knots, slopes = _lines(levels, met[at], relative[at], weight[at])
            found.append(([k], [knots], position[at], slopes * mean[at, None]))
    if not found:
        return Bursts()
    kinds, knots, tasks, slopes = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(tasks)
    return Bursts(kinds, knots, tasks[order], slopes[order].astype(np.float32))


def _levels(met: Floats) -> list[Ints]:
    """Split tasks into the quieter half and equal steps above; one with few joins the one below."""
    middle, top = np.quantile(met, [0.5, 0.995])
    if top < _LEAST_RISE * middle:
        return []
    edges = np.linspace(middle, top, LEVELS)[:-1]
    level = np.searchsorted(edges, met)
    readings = np.bincount(np.searchsorted(edges, np.unique(met)))
    enough = (np.bincount(level) >= _LEAST_TASKS) & (readings >= _LEAST_READINGS)
    if not enough[-1]:
        return []
    filled = np.flatnonzero(enough[1:]) + 1
    return split_by(np.searchsorted(filled, level, "right"), len(filled) + 1)


def _spreads_out(quiet: Floats, busy: Floats) -> bool:
    """Compare how far the geometric mean lies below the mean."""
    shares = [ratio(x, x.mean()).clip(_SHORTEST) for x in (quiet, busy)]
    terms = [x - 1 - np.log(x) for x in shares]
    noise = np.sqrt(sum(x.var() / len(x) for x in terms))
    return bool(terms[1].mean() - terms[0].mean() > max(_LEAST_WIDENING, _SURE * noise))


def _lines(
    levels: list[Ints], met: Floats, relative: Floats, weight: Floats
) -> tuple[Floats, Floats]:
    """Return one kind's knots, and its tasks' slopes relative to their mean."""
    levels = [at[np.argsort(relative[at], kind="stable")] for at in levels]
    rank = np.empty(len(met))
    for at in levels:
        rank[at] = (weight[at].cumsum() - weight[at] / 2) / weight[at].sum()
    levels += levels[-1:] * (LEVELS - len(levels))
    knots = np.array([0, *(np.average(met[at], weights=weight[at]) for at in levels)])
    delays = np.column_stack([np.interp(rank, rank[at], relative[at]) for at in levels]) * knots[1:]
    delays = np.maximum.accumulate(delays, axis=1)
    beyond = ratio(delays[:, -1], np.average(delays[:, -1], weights=weight))
    return knots, np.column_stack([ratio(np.diff(delays, prepend=0), np.diff(knots)), beyond])
