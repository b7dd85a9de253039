"""Which metrics go with delay at all."""

import numpy as np
import pandas as pd

from fastpert._arrays import Bools, Floats, Ints, ratio, spaced
from fastpert.latency.credit import by_level, mean_of
from fastpert.latency.rows import Rows
from fastpert.latency.sensors import NEAR_LIMIT, Sensors
from fastpert.latency.stalls import STALL

_SHUFFLES, _RUN = 199, 4
_CLEAR_CHANGE = 0.25  # Of its highest: how far a metric must move to count in very few intervals.
_LEAST_INTERVALS = 10
_TESTED_SERVICES, _TESTED_INTERVALS = 64, 512
_CHANCE, _OTHER_CHANCE = 0.05, 0.02
_ONE_STRETCH = 2  # Runs that it can lie in.


def has_signal(rows: Rows, sensors: Sensors, usual: Floats, unusual: Ints, seed: int) -> Bools:
    """Mark the columns that go with delays more closely than they do when shuffled in time.

    Of many intervals it tests a sample, which has the first of the `unusual` ones.
    """
    if len(rows.times) < _LEAST_INTERVALS:  # Too few for a shuffle to show anything.
        low, high = sensors.knots[:, :, 0], sensors.knots[:, :, -1]
        return np.asarray((high - low > _CLEAR_CHANGE * np.abs(high)).any(axis=0))
    test = _Shuffles(rows, usual, unusual, seed)
    found, slowdown, main = np.zeros(len(sensors.load), bool), test.slowdown, sensors.main
    if main >= 0 and _follows_utilization(test, rows, sensors):
        # The others must explain what utilisation leaves, or they would only share its credit.
        found[main] = True
        slowdown = slowdown - mean_of(by_level(test.service, rows, sensors, test.cells), slowdown)
    for column in np.setdiff1d(range(len(found)), main):
        readings = test.standardised(rows.readings[test.cells, column])
        found[column] = test.by_chance(readings, slowdown, sensors.load[column])[0] <= _OTHER_CHANCE
    return found


class _Shuffles:
    """A sample of services and intervals, and random orders of those intervals.

    `service`, `slowdown` and `sureness` run over the `cells` of the rows that are tested.
    """

    def __init__(self, rows: Rows, usual: Floats, unusual: Ints, seed: int) -> None:
        cells = len(rows.readings)
        spent, expected = (
            np.sum([np.bincount(cell, rows.count * delay, cells) for cell in rows.cell.T], axis=0)
            for delay in (rows.delay, usual[rows.kind])
        )
        measured = ~np.isnan(rows.readings).all(axis=1)
        busiest = np.argsort(-np.bincount(rows.cell_service, spent * measured), kind="stable")
        services = pd.Index(busiest[:_TESTED_SERVICES])
        times = np.union1d(
            spaced(len(rows.times), _TESTED_INTERVALS), unusual[: _TESTED_INTERVALS // 8]
        )
        service = services.get_indexer(rows.cell_service)
        interval = pd.Index(times).get_indexer(rows.cell_interval)
        self.cells = at = np.flatnonzero(
            (service >= 0) & (interval >= 0) & measured & (expected > 0)
        )
        self.service, self._interval = service[at], interval[at]
        self._shape = (len(services), len(times))
        self.slowdown = np.log(np.maximum(spent[at] / expected[at], 0.1))
        self.sureness = np.sqrt(np.minimum(expected[at] / mean_of(self.service, expected[at]), 1))
        # A stall lasts a few intervals, so they are shuffled in runs.
        run = np.arange(len(times)) // min(_RUN, len(times) // _LEAST_INTERVALS)
        rng, self.runs = np.random.default_rng(seed), int(run[-1]) + 1
        self._orders = [np.arange(len(times))] + [
            np.argsort(rng.permutation(self.runs)[run], kind="stable") for _ in range(_SHUFFLES)
        ]

    def standardised(self, values: Floats, kept: float = 0.0) -> Floats:
        """Return intervals by services. Each service keeps its spread to the power `kept`."""
        table = np.full(self._shape, np.nan)
        table[self.service, self._interval] = values
        frame = pd.DataFrame(table.T)
        table = np.nan_to_num((frame - frame.mean()).to_numpy())
        return ratio(table, (table**2).sum(axis=0) ** ((1 - kept) / 2)).astype(np.float32)

    def by_chance(self, readings: Floats, slowdown: Floats, load: bool) -> tuple[float, int]:
        """Return the share of orders that agree as well, and the service that agrees best."""
        response = self.standardised(slowdown * self.sureness)
        agreement = np.array([np.einsum("ts,ts->s", readings[i], response) for i in self._orders])
        # The fourth power lets one clear service outweigh the noise of many.
        strength = ((agreement.clip(0) if load else agreement) ** 4).sum(axis=1)
        return (strength >= strength[0]).mean(), agreement[0].argmax()


def _follows_utilization(test: _Shuffles, rows: Rows, sensors: Sensors) -> bool:
    service, busy = rows.cell_service[test.cells], rows.readings[test.cells, sensors.main]
    # A service counts by how far its queue moved, so that idle ones add little noise.
    queue = sensors.scaled(service, sensors.main, busy)
    chance, best = test.by_chance(test.standardised(queue, 1 / 4), test.slowdown, True)
    if chance <= _CHANCE:
        return True
    # One slow stretch, as at the top of a load test, can't be any rarer in a short recording. So
    # no more is asked of a service that was far slower than usual just when it was near its limit.
    if chance <= _ONE_STRETCH / test.runs and len(mine := np.flatnonzero(test.service == best)):
        slower = test.slowdown[mine] - np.median(test.slowdown[mine])
        slowest = (slower * test.sureness[mine]).argmax()
        near = busy[mine] >= NEAR_LIMIT * sensors.capacity[service[mine]]
        if slower[slowest] > np.log(STALL) and near[slowest]:
            return True
    # Harmless peaks, as of a nightly job, can hide the rest.
    ranks = pd.Series(queue).groupby(test.service).rank().to_numpy()
    return test.by_chance(test.standardised(ranks), test.slowdown, True)[0] <= 1 / _SHUFFLES
