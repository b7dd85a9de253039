"""The cheapest choice of one option per service that keeps every API within its limit."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from scipy import optimize, sparse

from fastpert._arrays import Floats, Ints, offsets_of, owners, ranges, ratio

_ROUNDS, _POLISH_ROUNDS = 8, 60
_EXACT_OPTIONS = 120  # With more, whole-number solving takes longer than rounding and polishing.


class Constraint(Protocol):
    """One API's SLO, as a function of the options chosen for the `services` that it depends on."""

    services: Ints

    def usage(self, choices: Ints) -> tuple[Floats, Floats]:
        """Return, for each row of choices, latency over the limit, and a smoothed copy of that."""

    def work(self, service: Ints, option: Ints) -> Floats:
        """Return the API's work when each of its services in turn takes an option."""


class Search:
    """A higher option has more replicas and costs more; the highest ones must be feasible.

    Latency is close to a convex function of the services' work. So each round adds its tangent at
    the last choice to a linear program (Kelley's method), and a local search on the true latency
    finishes the job.
    """

    def __init__(self, costs: Sequence[Floats], constraints: Sequence[Constraint]) -> None:
        self.constraints = constraints
        self.sizes = np.array(list(map(len, costs)))
        self.first, self.cost = offsets_of(self.sizes)[:-1], np.concatenate(costs)
        self._known: dict[tuple[int, bytes], tuple[Floats, Floats]] = {}

    def cheapest(self, start: Ints) -> Ints:
        """Return the option of each service."""
        found: list[Ints] = []
        choice, cuts, bounds = start, [], []
        tables = [self._work_table(constraint) for constraint in self.constraints]
        for _ in range(_ROUNDS):
            for i, (places, work) in enumerate(tables):
                cut, bound = self._tangent(i, choice, places, work)
                cuts.append(sparse.csr_array((cut, places, [0, len(places)]), (1, len(self.cost))))
                bounds.append(bound)
            choice = self._solve(sparse.vstack(cuts), np.array(bounds))
            if any(np.array_equal(choice, earlier) for earlier in found):
                break
            found.append(choice)
        return self._polished(self._repaired(choice))

    def _price(self, choice: Ints) -> Floats:
        return self.cost[self.first + choice]

    def _moved(self, choice: Ints, step: int) -> Ints:
        return (choice + step).clip(0, self.sizes - 1)

    def _work_table(self, constraint: Constraint) -> tuple[Ints, Floats]:
        sizes = self.sizes[constraint.services]
        option, service = ranges(0 * sizes, sizes), owners(offsets_of(sizes))
        return self.first[constraint.services][service] + option, constraint.work(service, option)

    def _around(self, i: int, choice: Ints) -> tuple[Floats, Floats]:
        """Return an API's usage at a choice, then with each service one lower, then one higher."""
        services = self.constraints[i].services
        mine = choice[services]
        if (key := (i, mine.tobytes())) not in self._known:
            alone = np.eye(len(mine), dtype=bool)
            moves = [np.where(alone, self._moved(choice, step)[services], mine) for step in (-1, 1)]
            self._known[key] = self.constraints[i].usage(np.vstack([mine, *moves]))
        return self._known[key]

    def _tangent(self, i: int, choice: Ints, places: Ints, work: Floats) -> tuple[Floats, float]:
        services = self.constraints[i].services
        usage, smooth = self._around(i, choice)
        starts = offsets_of(self.sizes[services])[:-1]
        low, here, high = (
            work[starts + self._moved(choice, step)[services]] for step in (-1, 0, 1)
        )
        lower, higher = smooth[1:].reshape(2, -1)
        slope = ratio(lower - higher, low - high).clip(0)
        return slope.repeat(self.sizes[services]) * (
            work - here.repeat(self.sizes[services])
        ), 1 - usage[0]

    def _solve(self, cuts: sparse.csr_array, bounds: Floats) -> Ints:
        options = np.arange(len(self.cost))
        one_each = sparse.csr_array((np.ones(len(options)), options, offsets_of(self.sizes)))
        result = optimize.milp(
            self.cost,
            constraints=[
                optimize.LinearConstraint(one_each, 1, 1),
                optimize.LinearConstraint(cuts, ub=bounds),
            ],
            integrality=np.full(len(options), len(options) <= _EXACT_OPTIONS),
            bounds=optimize.Bounds(0, 1),
            options={"node_limit": 200},
        )
        if result.x is None:  # The tangents overshoot; the polish will come down from the top.
            return self.sizes - 1
        return np.rint(one_each @ (result.x * options)).astype(np.int64) - self.first

    def _effects(self, choice: Ints) -> tuple[Floats, Floats, Floats]:
        """Return each API's usage, and APIs by services: its change with one lower, or higher."""
        usage = np.zeros(len(self.constraints))
        changes = np.zeros((2, len(usage), len(choice)))
        for i, constraint in enumerate(self.constraints):
            around = self._around(i, choice)[0]
            usage[i], changes[:, i, constraint.services] = (
                around[0],
                around[1:].reshape(2, -1) - around[0],
            )
        return usage, changes[0], changes[1]

    def _repaired(self, choice: Ints) -> Ints:
        """Raise whatever removes most excess for its cost, until none is left."""
        while True:
            usage, _, up = self._effects(choice)
            if (usage <= 1).all():
                return choice
            higher = self._moved(choice, 1)
            gain = ratio(
                np.minimum(-up, (usage - 1).clip(0)[:, None]).clip(0).sum(axis=0),
                self._price(higher) - self._price(choice) + 1e-12,
            )
            raised = np.arange(len(choice)) == gain.argmax()
            if gain.max() <= 0:  # Parallel branches tie, so no single one helps.
                raised[
                    np.concatenate(
                        [c.services for c, u in zip(self.constraints, usage, strict=True) if u > 1]
                    )
                ] = True
            if np.array_equal(choice, choice := np.where(raised, higher, choice)):
                return self.sizes - 1

    def _polished(self, choice: Ints) -> Ints:
        """Lower what there is room for, and trade one raise for cheaper lowerings."""
        for _ in range(_POLISH_ROUNDS + len(choice)):
            better = next((c for c in self._candidates(choice) if self._holds(c, choice)), None)
            if better is None and len(self.cost) <= _EXACT_OPTIONS:
                better = self._traded(choice)
            if better is None:
                return choice
            choice = better
        return choice

    def _traded(self, choice: Ints) -> Ints | None:
        """Return the best cheaper choice that raises one service and lowers one by any amount."""
        alone = np.eye(len(choice), dtype=np.int64)
        lowered = [step * alone[s] for s in range(len(choice)) for step in range(1, choice[s] + 1)]
        trades = np.array([choice + up - down for up in alone for down in lowered], np.int64)
        trades = trades.reshape(-1, len(choice))
        trades = trades[(trades < self.sizes).all(axis=1)]
        trades = trades[self._price(trades).sum(axis=1) < self._price(choice).sum() - 1e-9]
        for constraint in self.constraints:
            if len(trades):
                own, same = np.unique(trades[:, constraint.services], axis=0, return_inverse=True)
                trades = trades[constraint.usage(own)[0][same.ravel()] <= 1]
        return trades[self._price(trades).sum(axis=1).argmin()] if len(trades) else None

    def _holds(self, candidate: Ints, choice: Ints) -> bool:
        changed = (c for c in self.constraints if (candidate != choice)[c.services].any())
        return all(c.usage(candidate[None, c.services])[0][0] <= 1 for c in changed)

    def _candidates(self, choice: Ints) -> list[Ints]:
        """Return cheaper choices that would hold if effects added up, the cheapest first."""
        usage, down, up = self._effects(choice)
        saving = self._price(choice) - self._price(self._moved(choice, -1))
        harm = ratio(down.clip(0), np.maximum(1 - usage, 1e-9)[:, None]).max(axis=0, initial=0)
        order = [s for s in np.argsort(ratio(harm, saving, np.inf), kind="stable") if saving[s] > 0]
        candidates = []
        for raised in (None, *np.flatnonzero(up.min(axis=0, initial=0) < 0)):
            moved, expected = choice.copy(), usage.copy()
            if raised is not None:
                moved[raised], expected = moved[raised] + 1, expected + up[:, raised]
            for service in order:
                if service != raised and (expected + down[:, service] <= 1).all():
                    moved[service], expected = moved[service] - 1, expected + down[:, service]
                    candidates += [moved.copy()] * (raised is None)
            candidates.append(moved)
        cheaper = [c for c in candidates if self._price(c).sum() < self._price(choice).sum() - 1e-9]
        return sorted(cheaper, key=lambda c: self._price(c).sum())
