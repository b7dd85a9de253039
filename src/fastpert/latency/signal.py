"""Which metrics go with delay at all, and whose utilisation a call follows."""

import numpy as np
import pandas as pd

from fastpert._arrays import Bools, Floats, Ints, ratio, spaced
from fastpert.latency.method import Method
from fastpert.latency.rows import Rows
from fastpert.latency.sensors import NEAR_LIMIT, Sensors
from fastpert.tables.metrics import STANDARD

_SHUFFLES, _RUN, _LEVELS = 199, 4, 8
_CLEAR_CHANGE = 0.25  # Of its highest: how far a metric must move to count in very few intervals.
_LEAST_INTERVALS = 10
_TESTED_SERVICES, _TESTED_INTERVALS = 64, 512
_BUSIER = 0.1  # The power to which a side's variance of log 1 / (1 - u) counts in its favour.
_CHANCE, _OTHER_CHANCE = 0.05, 0.02
# One slow stretch of a short recording can't be rarer than this, as at the top of a load test. So
# no more is asked of a service that was far slower than usual just when it was near its limit.
_NEAR_LIMIT_CHANCE, _FAR_SLOWER = 0.2, np.log(2.5)
_ECHO = 0.85  # A correlation.
_EXACT = 1e-6  # Variances of log delay below this are all alike.


def has_signal(rows: Rows, sensors: Sensors, usual: Floats, unusual: Ints, seed: int) -> Bools:
    """Mark the columns that go with delays more closely than they do when shuffled in time.

    Of many intervals it tests a sample, which has the first of the `unusual` ones.
    """
    columns = rows.readings.shape[1]
    if len(rows.times) < _LEAST_INTERVALS:  # Too few for a shuffle to show anything.
        low, high = sensors.knots[:, :, 0], sensors.knots[:, :, -1]
        return np.asarray((high - low > _CLEAR_CHANGE * np.abs(high)).any(axis=0))
    cells = len(rows.readings)
    spent, expected = (
        np.sum([np.bincount(cell, rows.count * delay, cells) for cell in rows.cell.T], axis=0)
        for delay in (rows.delay, usual[rows.kind])
    )
    measured = ~np.isnan(rows.readings).all(axis=1)
    busiest = np.argsort(-np.bincount(rows.cell_service, spent * measured), kind="stable")[
        :_TESTED_SERVICES
    ]
    service = pd.Index(busiest).get_indexer(rows.cell_service)
    tested = np.union1d(
        spaced(len(rows.times), _TESTED_INTERVALS), unusual[: _TESTED_INTERVALS // 8]
    )
    interval = pd.Index(tested).get_indexer(rows.cell_interval)
    at = np.flatnonzero((service >= 0) & (interval >= 0) & measured & (expected > 0))
    shape = (len(busiest), len(tested))

    def standardised(values: Floats, kept: float = 0.0) -> Floats:
        table = np.full(shape, np.nan)
        table[service[at], interval[at]] = values
        frame = pd.DataFrame(table.T)
        table = np.nan_to_num((frame - frame.mean()).to_numpy())
        return ratio(table, (table**2).sum(axis=0) ** ((1 - kept) / 2)).astype(np.float32)

    slowdown = np.log(np.maximum(spent[at] / expected[at], 0.1))
    sureness = np.sqrt(np.minimum(expected[at] / mean_of(service[at], expected[at]), 1))
    # A stall lasts a few intervals, so they are shuffled in runs.
    rng, runs = (
        np.random.default_rng(seed),
        np.arange(shape[1]) // min(_RUN, shape[1] // _LEAST_INTERVALS),
    )
    orders = [
        np.argsort(rng.permutation(runs[-1] + 1)[runs], kind="stable") for _ in range(_SHUFFLES)
    ]
    orders.insert(0, np.arange(shape[1]))

    def slow_near_limit(tested_service: int) -> bool:
        mine = np.flatnonzero(service[at] == tested_service)
        if not len(mine):
            return False
        slowest = mine[((slowdown[mine] - np.median(slowdown[mine])) * sureness[mine]).argmax()]
        reading = rows.readings[at[slowest], sensors.main]
        return bool(
            slowdown[slowest] - np.median(slowdown[mine]) > _FAR_SLOWER
            and reading >= NEAR_LIMIT * sensors.capacity[busiest[tested_service]]
        )

    def by_chance(readings: Floats, load: bool) -> tuple[float, int]:
        """Return the share of orders that agree as well, and the service that agrees best."""
        response = standardised(slowdown * sureness)
        agreement = np.array([np.einsum("ts,ts->s", readings[order], response) for order in orders])
        # The fourth power lets one clear service outweigh the noise of many.
        strength = ((agreement.clip(0) if load else agreement) ** 4).sum(axis=1)
        return (strength >= strength[0]).mean(), agreement[0].argmax()

    found, main = np.zeros(columns, bool), sensors.main
    if main >= 0:
        # A service counts by how far its queue moved, so that idle ones add little noise.
        queue = sensors.scaled(rows.cell_service[at], main, rows.readings[at, main])
        chance, best = by_chance(standardised(queue, 1 / 4), True)
        found[main] = chance <= (_NEAR_LIMIT_CHANCE if slow_near_limit(best) else _CHANCE)
        if not found[main]:  # Harmless peaks, as of a nightly job, can hide the rest.
            ranks = pd.Series(queue).groupby(service[at]).rank().to_numpy()
            found[main] = by_chance(standardised(ranks), True)[0] <= 1 / _SHUFFLES
        if found[main]:
            # The others must explain what utilisation leaves, or they would only share its credit.
            slowdown = slowdown - mean_of(by_level(service[at], rows, sensors, at), slowdown)
    for column in np.setdiff1d(range(columns), main):
        readings = standardised(rows.readings[at, column])
        found[column] = by_chance(readings, sensors.load[column])[0] <= _OTHER_CHANCE
    return found


def echoes(rows: Rows, method: Method, used: Bools) -> Bools:
    """Return services by columns: marks `used` readings that do little but follow utilisation.

    A cleaner copy, as the request rate often is, would take utilisation's effect. More replicas
    would then seem to bring no relief. A metric that the user brought in is always heard.
    """
    found = np.zeros((len(rows.services), len(method.columns)), bool)
    if method.utilization is None:
        return found
    main = method.columns.index(method.utilization)
    others = np.isin(method.columns, list(set(STANDARD) - {method.utilization}))
    for column in np.flatnonzero(used & others):
        pair = rows.readings[:, [main, int(column)]]
        known = ~np.isnan(pair).any(axis=1)
        service = rows.cell_service[known]
        x, y = (values - mean_of(service, values) for values in pair[known].T)
        xy, xx, yy = (np.bincount(service, v, len(found)) for v in (x * y, x * x, y * y))
        left = y - ratio(xy, xx)[service] * x
        # Far above both its usual and what utilisation implies, it has an incident of its own.
        own = (left > 4 * np.sqrt(mean_of(service, left**2))) & (
            y > 2 * np.sqrt(mean_of(service, y**2))
        )
        follows = ratio(xy**2, xx * yy) > _ECHO**2
        found[:, column] = follows & (np.bincount(service, own, len(found)) < 2)
    return found


def caller_leads(rows: Rows, sensors: Sensors, scaled: Floats, usual: Floats) -> Bools:
    """Mark the kinds that see two services, and follow the caller's utilisation more closely.

    Traffic moves both together, and a share of the effect given to the wrong one would promise
    relief from scaling it. Where the two fit about alike, the one nearer its limit leads.
    `scaled` is centred within each kind, and 0 where missing.
    """
    both = (rows.side_service >= 0).sum(axis=1) == 2
    if sensors.main < 0 or not both.any():
        return np.zeros(rows.kinds, bool)
    delay, merit = rows.log_delay(usual), []
    for cell, busy in zip(rows.cell.T, scaled.T[sensors.main :: len(sensors.load)], strict=True):
        left = delay - mean_of(by_level(rows.kind, rows, sensors, cell), delay)
        merit.append(
            ratio(rows.mean_by_kind(busy**2) ** _BUSIER, rows.mean_by_kind(left**2) + _EXACT)
        )
    return both & (merit[0] > merit[1])


def by_level(group: Ints, rows: Rows, sensors: Sensors, cell: Ints) -> Ints:
    """Split groups by the utilisation of some cells, in equal steps of their service's range."""
    service = rows.cell_sensor
    low, high = (sensors.knots[service, sensors.main, end] for end in (0, -1))
    level = ratio(rows.readings[:, sensors.main] - low, high - low) * _LEVELS
    return group * (_LEVELS + 1) + np.nan_to_num(level, nan=_LEVELS).astype(int)[cell]


def mean_of(group: Ints, values: Floats) -> Floats:
    """Return the mean of each value's group."""
    return ratio(np.bincount(group, values), np.bincount(group))[group]
