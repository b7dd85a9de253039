"""Which reading gets the credit for a delay, where several move together."""

import numpy as np

from fastpert._arrays import Bools, Floats, Ints, ratio
from fastpert.latency.method import Method
from fastpert.latency.rows import Rows
from fastpert.latency.sensors import Sensors
from fastpert.tables.metrics import STANDARD

_LEVELS = 8
_BUSIER = 0.1  # The power to which a side's variance of log 1 / (1 - u) counts in its favour.
_ECHO = 0.85  # A correlation.
_EXACT = 1e-6  # Variances of log delay below this are all alike.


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
