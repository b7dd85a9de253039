"""The start score: a straight line of log delay on each metric that carries signal."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fastpert._arrays import Bools, Floats, ratio
from fastpert._sparse import summing
from fastpert.latency.credit import by_level, mean_of
from fastpert.latency.rows import Rows
from fastpert.latency.sensors import Sensors

# Priors on log slowdown. Per unit of log 1/(1-u), a simple queue has slope 1; per standard
# deviation of another metric, nothing is expected.
_QUEUE_SLOPE, _QUEUE_DOUBT, _OTHER_DOUBT = 1.0, 0.3, 0.2
_KIND_DOUBT = 0.7  # How far, on those scales, a kind may differ from its service.
_PARTS = (-0.4, 0.5)  # Where a range is cut, in standard deviations.
_LEAST_INTERVALS, _SURE = 10, 2


def scaled_features(rows: Rows, sensors: Sensors) -> Floats:
    """Return rows' features on the slopes' scales, within the range that `sensors` saw."""
    service = rows.cell_sensor
    readings = rows.readings.clip(sensors.knots[service, :, 0], sensors.knots[service, :, -1])
    for column in range(readings.shape[1]):
        readings[:, column] = sensors.scaled(service, column, readings[:, column])
    return readings[rows.cell].reshape(len(rows), -1)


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
        shared = mean_of(by_level(rows.kind, rows, sensors, rows.cell[:, side]), own[:, feature])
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


def flattest(rows: Rows, scaled: Floats, slopes: Floats, usual: Floats, feature: int) -> Floats:
    """Return the share of each kind's slope on a feature that holds in every part of its range.

    Delay that is flat up to a knee fits a line fairly well, but follows it nowhere.
    """
    left, x = rows.log_delay(usual) - (scaled * slopes[rows.kind]).sum(axis=1), scaled[:, feature]
    spread = np.sqrt(rows.mean_by_kind(x**2))[rows.kind]
    part = rows.kind * (len(_PARTS) + 1) + np.searchsorted(_PARTS, ratio(x, spread))
    weight = rows.count * (x != 0)

    def total(values: Floats | float) -> Floats:
        return np.bincount(part, weight * values, rows.kinds * (len(_PARTS) + 1))

    x, left = (values - ratio(total(values), total(1))[part] for values in (x, left))
    change = ratio(total(x * left), total(x**2))
    error = ratio(np.sqrt(total(weight * (x * (left - change[part] * x)) ** 2)), total(x**2))
    enough = np.bincount(part, weight > 0, len(change)) >= _LEAST_INTERVALS
    least = ((change + _SURE * error) * enough).reshape(rows.kinds, -1).min(axis=1)
    return (1 + ratio(least, slopes[:, feature])).clip(0, 1)


def _shrunken_slopes(
    rows: Rows, scaled: Floats, sensors: Sensors, usual: Floats
) -> tuple[Floats, Floats]:
    """Regress log delay on the features, shrinking each kind towards its service."""
    sides = rows.cell.shape[1]
    main = np.tile(np.arange(len(sensors.load)) == sensors.main, sides)
    prior, doubt = np.where(main, _QUEUE_SLOPE, 0), np.where(main, _QUEUE_DOUBT, _OTHER_DOUBT)
    target = rows.log_delay(usual)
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
