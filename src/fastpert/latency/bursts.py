"""Tasks that load makes wait more often, rather than all take longer.

A throttled service holds up a few requests for a long time and leaves the rest alone. Scaling every
task would put those waits into quiet states and thin them out in busy ones. For such a kind, a task
instead keeps its rank, and takes the delay that this rank had at each level of response.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from fastpert._arrays import Bools, Floats, Ints, ratio, split_by

_LEVELS, _MOST_GROUPS = 5, 128
_PIECES = _LEVELS + 1
# Per level. The shape of a few incidents says little about the next one's.
_LEAST_TASKS, _LEAST_READINGS = 50, 20
_LEAST_RISE, _LEAST_WIDENING, _SURE = 1.15, 0.1, 4
_SHORTEST = 0.01  # Of a kind's mean, for logarithms.


@dataclass(frozen=True)
class Bursts:
    """Each listed task's delay as a broken line in its kind's response, from 0 at 0.

    Attributes:
        kinds, knots: Of each group, which is one API's tasks of one kind: the kind, and the
            responses at which its pieces begin.
        tasks: Sorted positions among the traffic's tasks.
        group, slopes: Of each of those: its group, and its milliseconds per unit of each piece.
    """

    kinds: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    knots: Floats = field(default_factory=lambda: np.zeros((0, _PIECES)))
    tasks: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    group: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    slopes: Floats = field(default_factory=lambda: np.zeros((0, _PIECES), np.float32))

    def lengths(self, listed: Ints, segment: Ints, segments: int) -> tuple[Ints, sparse.csr_array]:
        """Return some listed tasks' groups, and the matrix from their `pieces` to segments."""
        groups, place = np.unique(self.group[listed], return_inverse=True)
        columns = place[:, None] * _PIECES + np.arange(_PIECES)
        entries = (self.slopes[listed].ravel(), (segment.repeat(_PIECES), columns.ravel()))
        return groups, sparse.csr_array(entries, (segments, len(groups) * _PIECES))

    def pieces(self, groups: Ints, responses: Floats, factors: Floats) -> Floats:
        """Return how far responses reach into each piece, times factors; both groups by states."""
        knots = self.knots[groups, :, None]
        reach = (responses[:, None] - knots).clip(0, np.diff(knots, axis=1, append=np.inf))
        reach = reach * factors[:, None]
        return reach.reshape(-1, reach.shape[2])


def find_bursts(
    position: Ints,
    pair: Ints,
    kind: Ints,
    mean: Floats,
    met: Floats,
    relieved: Floats,
    weight: Floats,
) -> tuple[Bursts, Bools]:
    """Find and mark the pairs of an API and a kind whose delays spread out under load.

    `kind` and `mean` run over pairs, and the rest over some of the traffic's tasks. `relieved` is
    an ordinary delay over the response that it `met`, and `mean` what that is in all the traffic.
    """
    by_pair, marked = split_by(pair, len(kind)), np.zeros(len(kind), bool)
    spent, found = mean * np.bincount(pair, weight, len(kind)), list[tuple[Any, ...]]()
    for i in np.argsort(-spent, kind="stable")[:_MOST_GROUPS]:
        at = by_pair[i]
        levels = _levels(met[at]) if len(at) >= 2 * _LEAST_TASKS else []
        if levels and spreads_out(*(relieved[at[levels[end]]] for end in (0, -1))):
            knots, slopes = _lines(levels, met[at], relieved[at], weight[at], mean[i])
            found.append(([kind[i]], [knots], position[at], np.full(len(at), len(found)), slopes))
            marked[i] = True
    if not found:
        return Bursts(), marked
    kinds, knots, tasks, group, slopes = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(tasks)
    return Bursts(
        kinds, knots, tasks[order], group[order], slopes[order].astype(np.float32)
    ), marked


def _levels(met: Floats) -> list[Ints]:
    """Split tasks into the quieter half and equal steps above; one with few joins the one below."""
    middle, top = np.quantile(met, [0.5, 0.995])
    if top < _LEAST_RISE * middle:
        return []
    edges = np.linspace(middle, top, _LEVELS)[:-1]
    level = np.searchsorted(edges, met)
    readings = np.bincount(np.searchsorted(edges, np.unique(met)))
    enough = (np.bincount(level) >= _LEAST_TASKS) & (readings >= _LEAST_READINGS)
    if not enough[-1]:
        return []
    filled = np.flatnonzero(enough[1:]) + 1
    return split_by(np.searchsorted(filled, level, "right"), len(filled) + 1)


def spreads_out(first: Floats, second: Floats) -> bool:
    """Say whether the second delays' geometric mean lies clearly further below their mean."""
    shares = [ratio(x, x.mean()).clip(_SHORTEST) for x in (first, second)]
    terms = [x - 1 - np.log(x) for x in shares]
    noise = np.sqrt(sum(x.var() / len(x) for x in terms))
    return bool(terms[1].mean() - terms[0].mean() > max(_LEAST_WIDENING, _SURE * noise))


def _lines(
    levels: list[Ints], met: Floats, relieved: Floats, weight: Floats, mean: float
) -> tuple[Floats, Floats]:
    """Return one group's knots, and its tasks' slopes."""
    levels = [at[np.argsort(relieved[at], kind="stable")] for at in levels]
    rank = np.empty(len(met))
    for at in levels:
        rank[at] = (weight[at].cumsum() - weight[at] / 2) / weight[at].sum()
    levels += levels[-1:] * (_LEVELS - len(levels))
    knots = np.array([0, *(np.average(met[at], weights=weight[at]) for at in levels)])
    delays = np.column_stack([np.interp(rank, rank[at], relieved[at]) for at in levels]) * knots[1:]
    delays = np.maximum.accumulate(delays, axis=1)
    beyond = mean * ratio(delays[:, -1], np.average(delays[:, -1], weights=weight))
    return knots, np.column_stack([ratio(np.diff(delays, prepend=0), np.diff(knots)), beyond])
