"""The start score: which metrics carry any signal, and a straight line for each that does."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fastpert._arrays import Bools, Floats, Ints, ratio, spaced
from fastpert._sparse import summing
from fastpert.latency.rows import Rows
from fastpert.latency.sensors import Sensors
from fastpert.latency.summary import LEAST_DELAY

# Priors on log slowdown. Per unit of log 1/(1-u), a simple queue has slope 1; per standard
# deviation of another metric, nothing is expected.
_QUEUE_SLOPE, _QUEUE_DOUBT, _OTHER_DOUBT = 1.0, 0.3, 0.2
_KIND_DOUBT = 0.7  # How far, on those scales, a kind may differ from its service.
_SHUFFLES, _RUN, _LEVELS = 199, 4, 8
_CLEAR_CHANGE = 0.25  # Of its highest: how far a metric must move to count in very few intervals.
_LEAST_INTERVALS = 10
_TESTED_SERVICES, _TESTED_INTERVALS = 64, 512


def scaled_features(rows: Rows, sensors: Sensors) -> Floats:
    """Return rows' features on the slopes' scales, within the range that `sensors` saw."""
    service = rows.cell_service.clip(max=len(sensors.services) - 1)
    readings = rows.readings.clip(sensors.knots[service, :, 0], sensors.knots[service, :, -1])
    for column in range(readings.shape[1]):
        readings[:, column] = sensors.scaled(service, column, readings[:, column])
    return readings[rows.cell].reshape(len(rows), -1)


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
    sureness = np.sqrt(np.minimum(expected[at] / _mean_of(service[at], expected[at]), 1))
    # A stall lasts a few intervals, so they are shuffled in runs.
    rng, runs = (
        np.random.default_rng(seed),
        np.arange(shape[1]) // min(_RUN, shape[1] // _LEAST_INTERVALS),
    )
    orders = [
        np.argsort(rng.permutation(runs[-1] + 1)[runs], kind="stable") for _ in range(_SHUFFLES)
    ]
    orders.insert(0, np.arange(shape[1]))
    found = np.zeros(columns, bool)
    for column in sorted(range(columns), key=lambda column: column != sensors.main):
        response, values = standardised(slowdown * sureness), rows.readings[at, column]
        if column == sensors.main:
            # A service counts by how far its queue moved, so that idle ones add little noise.
            readings = standardised(sensors.scaled(rows.cell_service[at], column, values), 1 / 4)
        else:
            readings = standardised(values)
        agreement = np.array([np.einsum("ts,ts->s", readings[order], response) for order in orders])
        # The fourth power lets one clear service outweigh the noise of many.
        strength = ((agreement.clip(0) if sensors.load[column] else agreement) ** 4).sum(axis=1)
        found[column] = (strength >= strength[0]).mean() <= (
            0.05 if column == sensors.main else 0.02
        )
        if column == sensors.main and found[column]:
            # The others must explain what utilisation leaves, or they would only share its credit.
            slowdown = slowdown - _mean_of(_by_level(service[at], rows, sensors, at), slowdown)
    return found


def _by_level(group: Ints, rows: Rows, sensors: Sensors, cell: Ints) -> Ints:
    """Split groups by the utilisation of some cells, in equal steps of their service's range."""
    service = rows.cell_service.clip(max=len(sensors.services) - 1)
    low, high = (sensors.knots[service, sensors.main, end] for end in (0, -1))
    level = ratio(rows.readings[:, sensors.main] - low, high - low) * _LEVELS
    return group * (_LEVELS + 1) + np.nan_to_num(level, nan=_LEVELS).astype(int)[cell]


def _mean_of(group: Ints, values: Floats) -> Floats:
    return ratio(np.bincount(group, values), np.bincount(group))[group]


def fit_slopes(
    rows: Rows, scaled: Floats, sensors: Sensors, usual: Floats, secondary: Bools
) -> tuple[Floats, Floats]:
    """Return slopes of log delay (kinds by features), and the variance left for each kind.

    `scaled` is centred within each kind, and 0 where missing. The `secondary` columns are judged
    at equal utilisation. Otherwise one that rises with it takes whatever of a knee a line misses.
    """
    columns = len(secondary)
    own, following = scaled.copy() if secondary.any() else scaled, {}
    for feature in np.flatnonzero(np.tile(secondary, rows.cell.shape[1])):
        side = feature // columns
        shared = _mean_of(_by_level(rows.kind, rows, sensors, rows.cell[:, side]), own[:, feature])
        own[:, feature] -= shared
        main = side * columns + sensors.main
        busy = scaled[:, main]
        following[feature, main] = ratio(
            rows.mean_by_kind(busy * shared), rows.mean_by_kind(busy**2)
        )
    slopes, noise = _shrunken_slopes(rows, own, sensors, usual)
    # Utilisation's slope now includes what acts through the others, and they will add that again.
    for (feature, main), slope in following.items():
        slopes[:, main] = (slopes[:, main] - slope * slopes[:, feature]).clip(0)
    return slopes, noise


def _shrunken_slopes(
    rows: Rows, scaled: Floats, sensors: Sensors, usual: Floats
) -> tuple[Floats, Floats]:
    """Regress log delay on the features, shrinking each kind towards its service."""
    sides = rows.cell.shape[1]
    main = np.tile(np.arange(len(sensors.load)) == sensors.main, sides)
    prior, doubt = np.where(main, _QUEUE_SLOPE, 0), np.where(main, _QUEUE_DOUBT, _OTHER_DOUBT)
    # Up to half of a coarse clock's delays are 0, which has no logarithm.
    target = np.log(np.maximum(rows.delay, np.maximum(usual[rows.kind] / 1000, LEAST_DELAY)))
    target -= rows.mean_by_kind(target)[rows.kind]
    share = rows.count / np.bincount(rows.kind, rows.count, rows.kinds)[rows.kind]
    average = summing(rows.kind, rows.kinds, share)
    gram = np.stack([average @ (scaled * column[:, None]) for column in scaled.T], axis=1)
    moment, variance = average @ (scaled * target[:, None]), average @ target**2
    intervals = ratio(np.ones(1), average @ share, 1.0)
    # Kinds of one service share their intervals, so pooling averages them rather than adds them.
    unit = pd.factorize(rows.side_service @ (len(rows.services) + 1) ** np.arange(sides))[0]
    spent = usual * np.bincount(rows.kind, rows.count, rows.kinds)
    pool = summing(unit, unit.max() + 1, ratio(spent, np.bincount(unit, spent)[unit]))
    pooled = [
        (pool @ x.reshape(rows.kinds, -1)).reshape(-1, *x.shape[1:])
        for x in (gram, moment, variance, intervals)
    ]
    load = np.tile(sensors.load, sides)
    # A caller's utilisation says how busy its database is, but nothing of how near its limit.
    borrowed = np.zeros((unit.max() + 1, 1), bool)
    borrowed[unit, 0] = sensors.borrowed[rows.side_service[:, 0]]
    doubt = doubt * np.where(borrowed & main, 10 / _QUEUE_DOUBT, 1)
    shared, noise = _ridge(pooled, prior * ~borrowed, doubt, load)
    return _ridge(
        (gram, moment, variance, intervals), shared[unit], doubt[unit] * _KIND_DOUBT, load
    )[0], noise[unit]


def _ridge(
    sums: Sequence[Floats],
    prior: Floats,
    doubt: Floats,
    load: Bools,
) -> tuple[Floats, Floats]:
    """Solve one small regression per row of `moment`, estimating the noise along with it."""
    gram, moment, variance, intervals = sums
    noise, intervals = variance, np.maximum(intervals, 1)
    for _ in range(3):
        penalty = ((noise.clip(0) + 0.1 / intervals) / intervals)[:, None] / doubt**2
        system = gram + penalty[:, :, None] * np.eye(len(load))
        slopes = np.linalg.solve(system, (moment + penalty * prior)[..., None])[..., 0]
        slopes = np.where(load, slopes.clip(0), slopes)
        noise = (
            variance
            - 2 * (slopes * moment).sum(axis=1)
            + np.einsum("ki,kij,kj->k", slopes, gram, slopes)
        )
    return slopes, noise
