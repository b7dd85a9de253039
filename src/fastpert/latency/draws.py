"""Choosing the traces to replay, so that a few stand for all whichever service gets slow.

Draws at even steps along the sorted latencies match those latencies' quantiles. Once a service is
several times slower, its own tail sets the API's, and that is left to chance. So each step takes,
of the traces that it spans, the one that keeps every service's tail closest to its true share.
"""

import numpy as np
from scipy import sparse

from fastpert._arrays import Array, Floats, Ints, split_by
from fastpert._kernels import kernel
from fastpert._sparse import summing
from fastpert.graph.tasks import Tasks

_STRATA = 40
_SLOWER, _MOST_SERVICES = 4, 32
_LEVELS = np.array([0.25, 0.5, 0.75, 0.88, 0.93, 0.96, 0.985])
_LEAST_CHOICE = 1.5  # Traces per draw.


def draw(tasks: Tasks, delay: Floats, api: Ints, chance: Floats, shape: tuple[int, int]) -> Ints:
    """Return APIs by draws: equally likely traces, given each one's `chance` and usual `delay`s.

    They are sorted by the latency that those delays give, and within strata as recorded.
    """
    latency = tasks.total(tasks.longest_path(delay) * delay)
    recorded = tasks.total(tasks.delay * tasks.weights("critical"))
    (apis, draws), drawn = shape, np.zeros(shape, np.int64)
    choice = np.bincount(api, minlength=apis) > _LEAST_CHOICE * draws
    work = _by_service(tasks, delay) if choice.any() else sparse.csr_array((0, 0))
    for i, mine in enumerate(split_by(api, apis)):
        if not len(mine):
            continue
        mine = mine[np.argsort(latency[mine], kind="stable")]
        stratum = (chance[mine].cumsum() * (_STRATA / chance[mine].sum())).astype(int)
        mine = mine[np.lexsort((recorded[mine], stratum))]
        ends = chance[mine].cumsum() * (draws / chance[mine].sum())
        chosen = np.searchsorted(ends, np.arange(draws) + 0.5)
        if choice[i]:
            grades = _grades(work[mine], latency[mine], chosen)
            _balance(grades, ends, 1 / (_LEVELS * (1 - _LEVELS)), chosen)
        drawn[i] = mine[chosen]
    return drawn


def _by_service(tasks: Tasks, delay: Floats) -> sparse.csr_array:
    """Return traces by services: time in each, which includes the way there and back."""
    callee, service = (tasks.kinds[name].to_numpy() for name in ("callee", "service"))
    names, group = np.unique(np.where(callee != "", callee, service), return_inverse=True)
    return tasks.by_kind(delay) @ summing(group, len(names)).T


def _grades(work: sparse.csr_array, latency: Floats, fair: Ints) -> Array:
    """Return traces by services: how many `_LEVELS` each passes if that service is slower.

    The levels are read from the `fair` traces.
    """
    spent = work[fair].sum(axis=0)
    services = np.argsort(-spent, kind="stable")[: min(_MOST_SERVICES, np.count_nonzero(spent))]
    slowed = latency[:, None] + (_SLOWER - 1) * work[:, services].toarray()
    grades = np.zeros(slowed.shape, np.int8)
    for bound in np.sort(slowed[fair], axis=0)[(_LEVELS * len(fair)).astype(int)]:
        grades += slowed > bound
    return grades


@kernel
def _balance(grades: Array, ends: Floats, weight: Floats, chosen: Ints) -> None:
    """Choose, for step j, among the traces whose share of the draws lies between j and j + 1."""
    services = grades.shape[1]
    excess = np.zeros((services, len(weight)))  # Draws that pass each level, over those due.
    first = 0
    for step in range(len(chosen)):
        last = first
        while last < len(ends) - 1 and ends[last] < step + 1:
            last += 1
        for trace in range(first, last + 1):
            due = min(ends[trace], step + 1) - (ends[trace - 1] if trace > first else step)
            for service in range(services):
                for level in range(grades[trace, service]):
                    excess[service, level] -= due
        least, middle = np.inf, chosen[step]
        for trace in range(first, last + 1):
            cost = 0.0
            for service in range(services):
                for level in range(grades[trace, service]):
                    cost += weight[level] * (excess[service, level] + 0.5)
            if cost < least or (cost == least and trace <= middle):
                least, chosen[step] = cost, trace
        for service in range(services):
            for level in range(grades[chosen[step], service]):
                excess[service, level] += 1
        first = last
