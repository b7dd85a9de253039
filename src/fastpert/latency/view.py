"""A fitted model's answers for some of its APIs, as arrays."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse, special

from fastpert._arrays import Bools, Floats, Ints, ratio
from fastpert.latency.calibration import read_quantiles, tail_index
from fastpert.latency.replay import Replay
from fastpert.latency.rows import touching
from fastpert.latency.summary import sampled_per_api

if TYPE_CHECKING:
    from fastpert.latency.fitted import Fitted

_GRID = special.expit(np.linspace(-11.5, 11.5, 231))  # Levels from 1e-5 to 1 - 1e-5.


class View:
    """A fitted model for some of its APIs.

    `readings` run over `services`, columns and states, with NaN for the conditions of training.
    `factors` multiply each of `kinds`' own work.
    """

    def __init__(self, fitted: "Fitted", apis: Ints) -> None:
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
