"""A fitted latency model, and its answers as arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special

from fastpert._arrays import Bools, Floats, Ints, owners, ratio, split_by
from fastpert._sparse import values_at
from fastpert.latency.calibration import Calibration, read_quantiles, tail_index
from fastpert.latency.curves import Curves
from fastpert.latency.method import Method
from fastpert.latency.releases import Release
from fastpert.latency.replay import Replay
from fastpert.latency.rows import services_of, touching
from fastpert.latency.sensors import Sensors
from fastpert.latency.stalls import with_stalls
from fastpert.latency.summary import sampled_per_api
from fastpert.latency.traffic import Traffic
from fastpert.latency.trees import Trees
from fastpert.latency.variants import Variant
from fastpert.tables.metrics import Metrics

_GRID = special.expit(np.linspace(-11.5, 11.5, 231))  # Levels from 1e-5 to 1 - 1e-5.
_NOTABLE_MOVE = 0.1  # Of an API's mean.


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
    def moving(self) -> Bools:
        """Services by columns: marks the readings that change some API's latency notably."""
        curves, traffic, shape = self.curves, self.traffic, self.sensors.mean.shape
        if curves is None:
            return ~np.isnan(self.sensors.mean)
        at = (owners(curves.first_curve), curves.service * shape[1] + curves.column)
        moves = sparse.csr_array(
            (np.ptp(curves.values, axis=1), at), (len(self.kinds), prod(shape))
        )
        moves = (traffic.path_work @ moves).tocoo()
        notable = moves.data > _NOTABLE_MOVE * traffic.path_work.sum(axis=1)[moves.row]
        return np.isin(np.arange(prod(shape)), moves.col[notable]).reshape(shape)

    def evidence(self, services: Ints, readings: Floats) -> tuple[Floats, Bools]:
        """Return `Sensors.evidence` for the readings that matter."""
        return self.sensors.evidence(services, readings, self.moving)

    @cached_property
    def _views(self) -> dict[bytes, "View"]:
        return {}

    def view(self, apis: Ints | None = None) -> "View":
        """Return the model for some APIs, by default all."""
        apis = np.arange(len(self.apis)) if apis is None else apis.astype(np.int64)
        if 1 < len(apis) < len(self.apis):
            return View(self, apis)
        if apis.tobytes() not in self._views:
            self._views[apis.tobytes()] = View(self, apis)
        return self._views[apis.tobytes()]

    def blocks(self, api: Ints, interval: Ints, draws: bool) -> Iterator[tuple["View", Ints]]:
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


class View:
    """A fitted model for some of its APIs.

    `readings` run over `services`, columns and states, with NaN for the conditions of training.
    `factors` multiply each of `kinds`' own work.
    """

    def __init__(self, fitted: Fitted, apis: Ints) -> None:
        self.fitted, self.apis = fitted, apis
        self.replay = Replay(fitted.traffic, apis, fitted.usual, fitted.method)
        self.kinds = self.replay.kinds
        self.services = fitted.services_seen_by(self.kinds)
        self._sides, self._main = (
            np.where(service < 0, -1, np.searchsorted(self.services, service))
            for service in (fitted.side_service[self.kinds], fitted.main_service[self.kinds])
        )
        totals = fitted.traffic.apis.iloc[apis]
        self.traces = (totals["weight"] ** 2 / totals["square"]).to_numpy()
        self._intervals = totals["intervals"].to_numpy()
        sampled = np.minimum(self.traces, sampled_per_api(len(fitted.apis)))
        self.size = fitted.calibration.effective_size(sampled, self._intervals)

    @cached_property
    def touches(self) -> sparse.csr_array:
        """APIs by services: non-zero where the service's metrics bear on the API."""
        return touching(self.replay.count, self._sides, len(self.services))

    def slowdowns(self, readings: Floats, factors: Floats | None = None) -> Floats:
        """Return kinds by states, for the mean."""
        slowdowns = self.fitted.slowdowns(self.kinds, self.services, readings)
        return slowdowns if factors is None else slowdowns * factors

    def _as_recorded(self, readings: Floats) -> Bools:
        """Return kinds by states: marks those whose main service has no readings.

        They keep the variety of the states that each API met in training. Those that never had
        metrics met no slowdown, so either way is the same for them.
        """
        return np.pad(np.isnan(readings).all(axis=1), ((0, 1), (0, 0)))[self._main]

    def mean(self, readings: Floats, factors: Floats | None = None) -> Floats:
        """Return APIs by states."""
        return self.replay.mean(self.slowdowns(readings, factors), self._as_recorded(readings))

    def parts(self, readings: Floats, factors: Floats | None = None) -> sparse.csr_array:
        """Return APIs by kinds for one state: milliseconds that add up to the mean."""
        slowdown, as_recorded = self.slowdowns(readings, factors), self._as_recorded(readings)
        return self.replay.mean.parts(slowdown[:, 0], as_recorded[:, 0])

    def responses(self, readings: Floats) -> Floats:
        """Return kinds by states, for the replay.

        A missing reading is taken at its median. Its mean slowdown, which rare incidents can
        double, would slow every request down.
        """
        median = self.fitted.sensors.median[self.services, :, None]
        readings = np.where(np.isnan(readings), median, readings)
        return self.fitted.responses(self.kinds, self.services, readings)

    def missing(self, readings: Floats) -> Bools:
        """Return services by states: had metrics in training, and now lacks those that matter."""
        sensors = self.fitted.sensors
        expected = ~np.isnan(sensors.mean[self.services])[:, :, None]
        expected[sensors.borrowed[self.services]] = False
        lacking = expected & np.isnan(readings)
        entirely = expected.any(axis=1) & (lacking == expected).all(axis=1)
        return entirely | lacking[:, sensors.main] if sensors.main >= 0 else entirely

    def distribution(self, readings: Floats, factors: Floats | None = None) -> Floats:
        """Return states by APIs by sorted draws of latency."""
        as_recorded = self._as_recorded(readings)
        latencies = self.replayed(self.responses(readings), factors, as_recorded)
        if self.fitted.calibration.reshapes:
            if factors is None and not as_recorded.any():
                usual = self.usual
            else:
                usual = self.replayed(self._usual_responses, factors, as_recorded)
            latencies = self.fitted.calibration.reshaped(latencies, usual)
        latencies.sort()
        return latencies

    def replayed(
        self, responses: Floats, factors: Floats | None = None, as_recorded: Bools | None = None
    ) -> Floats:
        """Return states by APIs by draws, before any correction."""
        return self.replay.latencies(responses, self._usual_responses, factors, as_recorded)

    @cached_property
    def _usual_responses(self) -> Floats:
        return self.responses(self.fitted.sensors.median[self.services, :, None])

    @cached_property
    def usual(self) -> Floats:
        """The replay, before any correction, with every metric at its median."""
        return self.replayed(self._usual_responses)

    @cached_property
    def _tail(self) -> Floats:
        return tail_index(np.sort(self.usual[0]), self.traces)

    def levels(self, quantiles: Floats) -> Floats:
        """Return APIs by quantiles: where to read a distribution."""
        return self.fitted.calibration.replay_levels(quantiles, self.traces, self._intervals)

    def read_levels(self, distribution: Floats, levels: Floats) -> Floats:
        """Return states by APIs by levels."""
        return read_quantiles(distribution, levels, self.traces, self._tail)

    def exceedance(self, distribution: Floats, state: Ints, api: Ints, limit: Floats) -> Floats:
        """Return the chance that latency is above a limit, for (state, API, limit) triples."""
        curves = self.read_levels(distribution, self.levels(_GRID))
        chance = np.empty(len(limit))
        for part in np.array_split(np.arange(len(limit)), len(limit) // 8192 + 1):
            curve, bound = curves[state[part], api[part]], limit[part]
            within = (curve <= bound[:, None] * (1 + 1e-6)).sum(axis=1)
            above = within.clip(1, len(_GRID) - 1)
            left, right = (curve[np.arange(len(part)), above + step] for step in (-1, 0))
            way = ratio(bound - left, right - left).clip(0, 1)
            level = _GRID[above - 1] + way * (_GRID[above] - _GRID[above - 1])
            chance[part] = np.select([within == 0, within == len(_GRID)], [1, 0], 1 - level)
        return chance
