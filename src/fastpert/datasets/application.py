"""A random microservice application: its call trees, and the timing of requests through them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastpert._arrays import Floats, Ints

_OPTIONAL, _UNAWAITED, _PARALLEL = 0.2, 0.08, 0.35  # Shares of the calls.
OPERATIONS = 3


@dataclass(frozen=True)
class Call:
    """A place in an API's call tree. Its steps run in sequence, and a step's calls in parallel."""

    service: int
    operation: int
    steps: tuple[tuple["Call", ...], ...]
    chance: float = 1.0
    awaited: bool = True

    def services(self, chance: float = 1.0) -> Iterator[tuple[int, float]]:
        """Yield the service of every call in the tree, and the chance that it is made."""
        yield self.service, chance * self.chance
        for step in self.steps:
            for call in step:
                yield from call.services(chance * self.chance)


class Visit(NamedTuple):
    """One call, as made by some requests. Times are milliseconds from the request's start."""

    call: Call
    number: int
    parent: int
    requests: Ints
    begin: Floats
    end: Floats


def grow_apis(
    services: int, apis: int, calls: int, optional: float, rng: np.random.Generator
) -> list[Call]:
    """Return call trees that enter at service 0 and, between them, reach every service."""
    calls = max(calls, -(-(services - 1) // apis)) if services > 1 else 0
    # Services are dealt round, and only call ones with a higher number, so most are shared.
    deck = np.concatenate(
        [rng.permutation(services - 1) + 1 for _ in range(apis * calls // max(services - 1, 1) + 1)]
    )
    return [
        Call(0, api, _steps(np.sort(deck[api * calls : (api + 1) * calls]), optional, rng))
        for api in range(apis)
    ]


def _steps(below: Ints, optional: float, rng: np.random.Generator) -> tuple[tuple[Call, ...], ...]:
    steps: list[list[Call]] = []
    branch = rng.integers(rng.integers(2, 5), size=len(below))
    for members in (below[branch == number] for number in np.unique(branch)):
        call = Call(
            int(members[0]),
            int(rng.integers(OPERATIONS)),
            _steps(members[1:], optional, rng),
            chance=rng.uniform(0.3, 0.9) if rng.random() < optional else 1.0,
            awaited=len(members) > 1 or rng.random() >= _UNAWAITED,
        )
        if steps and rng.random() < _PARALLEL:
            steps[-1].append(call)
        else:
            steps.append([call])
    return tuple(map(tuple, steps))


@dataclass
class Run:
    """Requests on their way through one call tree."""

    work: Floats  # Mean milliseconds of each service's operations, when it is idle.
    spread: Floats  # Each service's standard deviation of log work.
    slowdown: Floats  # Intervals by services.
    interval: Ints  # Each request's.
    rng: np.random.Generator

    def visits(self, root: Call) -> list[Visit]:
        """Return the calls of all requests, the root's first."""
        visits: list[Visit] = []
        count = len(self.interval)
        self._visit(root, -1, np.arange(count), np.zeros(count), visits)
        return visits

    def _visit(
        self, call: Call, parent: int, requests: Ints, begin: Floats, visits: list[Visit]
    ) -> Floats:
        number, spread = len(visits), self.spread[call.service]
        visits.append(Visit(call, number, parent, requests, begin, begin))
        noise = self.rng.lognormal(-(spread**2) / 2, spread, len(requests))
        work = self.work[call.service, call.operation % OPERATIONS] * noise
        share = work * self.slowdown[self.interval[requests], call.service] / (len(call.steps) + 1)
        now = begin + share
        for step in call.steps:
            done = now.copy()
            for child in step:
                made = np.flatnonzero(self.rng.random(len(requests)) < child.chance)
                end = self._visit(child, number, requests[made], now[made], visits)
                if child.awaited:
                    done[made] = np.maximum(done[made], end)
            now = done + share
        visits[number] = visits[number]._replace(end=now)
        return now
