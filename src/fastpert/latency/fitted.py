"""A fitted latency model, and its response to the metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fastpert._arrays import Bools, Floats, Ints, owners, ratio, split_by
from fastpert._sparse import values_at
from fastpert.latency.calibration import Calibration
from fastpert.latency.curves import Curves
from fastpert.latency.method import Method
from fastpert.latency.releases import Release
from fastpert.latency.rows import services_of
from fastpert.latency.sensors import Sensors
from fastpert.latency.stalls import with_stalls
from fastpert.latency.traffic import Traffic
from fastpert.latency.trees import Trees
from fastpert.latency.variants import Variant
from fastpert.latency.view import View
from fastpert.tables.metrics import Metrics

NOTABLE_SWAY = 0.1  # Of an API's mean.


@dataclass(frozen=True)
class Fitted:
    """Everything that a fit learns, and so everything in the model file.

    Attributes:
        curves, trees: The response to the metrics; one of them is None.
        usual: Each kind's mean delay.
        rounds: The trees that early stopping kept.
        max_age: Nanoseconds after which a state's row is stale.
        aliases: Names in the metric table that were mapped to services.
        until: The last interval of the training data.
        unloaded: Services whose utilisation didn't follow their request rate.
        queries: Those that made the metric table, if a client did.
        releases: Those to whose speed earlier requests were scaled.
        variants: The kinds that stand for another in one API.
    """

    method: Method
    sensors: Sensors
    curves: Curves | None
    trees: Trees | None
    usual: Floats
    traffic: Traffic
    calibration: Calibration
    rounds: int
    max_age: int
    aliases: dict[str, str]
    until: int
    unloaded: list[str]
    queries: dict[str, str]
    releases: tuple[Release, ...] = ()
    variants: tuple[Variant, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def kinds(self) -> pd.DataFrame:
        """The kinds of task."""
        return self.traffic.tasks.kinds

    @property
    def apis(self) -> pd.Index:
        """The names of the APIs."""
        return self.traffic.apis.index

    @cached_property
    def side_service(self) -> Ints:
        """Kinds by sides: positions among the sensors' services, or -1."""
        return services_of(self.kinds, self.sensors.services, self.sensors.source, self.method)

    @cached_property
    def main_service(self) -> Ints:
        """Of the services that each kind sees, the one whose readings move it most, or -1."""
        sides = self.side_service
        measured = np.append(~np.isnan(self.sensors.mean).all(axis=1), False)[sides]
        reach = 0 if self.curves is None else self.curves.reach(sides)
        main = sides[np.arange(len(sides)), np.where(measured, reach, -1).argmax(axis=1)]
        return np.where(measured.any(axis=1) | (self.trees is not None), main, -1)

    def delays(self, api: Ints, kind: Ints) -> Floats:
        """Return the mean delays, at slowdown 1, of some kinds in some APIs, which may be -1."""
        if self.trees is not None:
            return self.usual[kind]
        work, count = (values_at(m, api, kind) for m in (self.traffic.work, self.traffic.count))
        return np.where((api >= 0) & (count > 0), ratio(work, count), self.usual[kind])

    @cached_property
    def sway(self) -> Floats:
        """Services by columns: the largest share of an API's mean by which a reading moves it."""
        curves, work, shape = self.curves, self.traffic.path_work, self.sensors.mean.shape
        if curves is None:
            return 1.0 * ~np.isnan(self.sensors.mean)
        at = (owners(curves.first_curve), curves.service * shape[1] + curves.column)
        moves = sparse.csr_array((np.ptp(curves.values, axis=1), at), (work.shape[1], prod(shape)))
        moves, sway = (work @ moves).tocoo(), np.zeros(prod(shape))
        np.maximum.at(sway, moves.col, ratio(moves.data, work.sum(axis=1)[moves.row]))
        return sway.reshape(shape)

    def evidence(self, services: Ints, readings: Floats) -> tuple[Floats, Bools]:
        """Return `Sensors.evidence` for the readings that matter."""
        return self.sensors.evidence(services, readings, self.sway > NOTABLE_SWAY)

    @cached_property
    def _views(self) -> dict[bytes, View]:
        return {}

    def view(self, apis: Ints | None = None) -> View:
        """Return the model for some APIs, by default all."""
        apis = np.arange(len(self.apis)) if apis is None else apis.astype(np.int64)
        if 1 < len(apis) < len(self.apis):
            return View(self, apis)
        if apis.tobytes() not in self._views:
            self._views[apis.tobytes()] = View(self, apis)
        return self._views[apis.tobytes()]

    def blocks(self, api: Ints, interval: Ints, draws: bool) -> Iterator[tuple[View, Ints]]:
        """Split requests into views to evaluate at all of their intervals, and their positions."""
        known = np.flatnonzero(api >= 0)
        pairs = len(pd.unique(pd.factorize(interval[known])[0] * len(self.apis) + api[known]))
        # A view of one API costs about as much as evaluating it needlessly at this many intervals.
        spare = 1000 * (0.1 if draws else 1) * len(pd.unique(api[known]))
        if len(self.apis) * len(pd.unique(interval[known])) < 1.5 * pairs + spare:
            yield self.view(), known
            return
        for i, mine in enumerate(split_by(api, len(self.apis))):
            if len(mine):
                yield self.view(np.array([i])), mine

    def responses(self, kinds: Ints, services: Ints, readings: Floats) -> Floats:
        """Return kinds by states: the slowdown of ordinary time, which is that outside stalls.

        `readings` runs over sorted `services`, columns and states.
        """
        response = self.curves or self.trees
        assert response is not None
        return response.slowdowns(self.sensors, kinds, services, readings)

    def slowdowns(self, kinds: Ints, services: Ints, readings: Floats) -> Floats:
        """Return the same for the mean, stalls included."""
        response = self.responses(kinds, services, readings)
        return with_stalls(response, self.traffic.floor[kinds, None])

    def services_seen_by(self, kinds: Ints) -> Ints:
        """Return the sorted services whose metrics some kinds see."""
        services = np.unique(self.side_service[kinds])
        return services[services >= 0]

    def read(self, metrics: Metrics, services: Ints, times: Ints) -> Floats:
        """Return services by columns by times, joined as in training."""
        measured = metrics.services.get_indexer(
            self.sensors.services[self.sensors.source[services]]
        )
        method = self.method
        readings = metrics.at(
            np.repeat(measured, len(times)),
            np.tile(times, len(services)),
            method.features,
            method.join,
            method.summaries,
        )
        return readings.reshape(len(services), len(times), len(method.columns)).transpose(0, 2, 1)
