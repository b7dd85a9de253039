"""What training saw of each service's metrics: ranges, knots and evidence."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fastpert._arrays import Bools, Floats, Ints, owners, ratio, run_starts
from fastpert.latency.method import Method
from fastpert.latency.rows import Rows

KNOTS, _RANK_KNOTS = 16, 6
LEAST_EVIDENCE = 3  # Distinct traced intervals near a reading.
NEAR_LIMIT = 0.65  # A utilisation; the highest reading of an unknown unit is above it.
_BINS = 64
_LEAST_TRACED = 0.1  # Of the tasks of a service's median interval, for a reading to be a knot.
_NEAR, _NEAR_UTILIZATION = 0.1, 0.05  # To each side: of the range seen, and of the capacity.
HIGHEST_SHARE = 3
_UNITS = (
    (1.0, HIGHEST_SHARE),
    (100.0, 150),
)  # A capacity, and the highest reading that surely has it.
_SPIKE, _FEW = 10, 0.005
_KNEE = 0.9
_SPREADS = 3  # Slopes act on readings clipped at this many standard deviations.


def queueing(utilization: Floats) -> Floats:
    """Return 1 / (1 - u), continued as a straight line since measured u reaches and passes 1."""
    return (
        1 / (1 - np.minimum(utilization, _KNEE))
        + np.maximum(utilization - _KNEE, 0) / (1 - _KNEE) ** 2
    )


@dataclass(frozen=True)
class Sensors:
    """Arrays run over services and columns of readings; NaN where a service had none.

    Attributes:
        source: The service whose metrics each one reads: itself, or a caller if it has none.
        knots: Readings that were seen, spread over both the range and the data. The first and
            last are the extremes.
        intervals: The cumulative number of traced intervals over equal bins of the range.
        capacity: The reading at which each service's utilisation is 1.
        main: The column of utilisation, or -1.
    """

    services: pd.Index
    source: Ints
    knots: Floats
    mean: Floats
    median: Floats
    spread: Floats
    intervals: Floats
    capacity: Floats
    load: Bools
    main: int

    @classmethod
    def of(cls, rows: Rows, method: Method, step: int) -> "Sensors":
        """Describe the readings of the intervals in which each service was traced."""
        shape = (len(rows.services), len(method.columns))
        knots, intervals = (
            np.full((*shape, KNOTS), np.nan),
            np.zeros((*shape, _BINS + 1), np.float32),
        )
        mean, median, spread = np.full((3, *shape), np.nan)
        # Services stamped out of phase cut a step into several intervals, which count as one.
        period = rows.times[rows.cell_interval] // step
        distinct = np.append(True, (np.diff(period) != 0) | (np.diff(rows.cell_service) != 0))
        main = method.columns.index(method.utilization) if method.utilization else -1
        capacity = utilizations(rows, method)[1]
        tasks = np.bincount(rows.cell.ravel(), rows.count.repeat(rows.cell.shape[1]))
        for column in range(shape[1]):
            cells = np.flatnonzero(~np.isnan(rows.readings[:, column]))
            if not len(cells):
                continue
            cells = cells[np.lexsort((rows.readings[cells, column], rows.cell_service[cells]))]
            service, values = rows.cell_service[cells], rows.readings[cells, column]
            bounds = np.append(np.flatnonzero(run_starts(service)), len(cells))
            first, sizes, at = bounds[:-1], np.diff(bounds), (service[bounds[:-1]], column)
            bent = np.log(queueing(values / capacity[service])) if column == main else values
            kept = _well_traced(tasks[cells], bounds)
            chosen = _knots(values[kept], bent[kept], np.searchsorted(kept, bounds))
            knots[at], median[at] = values[kept[chosen]], values[first + sizes // 2]
            mean[at] = np.add.reduceat(values, first) / sizes
            spread[at] = np.sqrt(
                np.add.reduceat((values - mean[service, column]) ** 2, first) / sizes
            )
            bins = np.ceil(_within_range(values, bounds) * _BINS).clip(1).astype(int)
            np.add.at(intervals[:, column], (service, bins), distinct[cells])
        intervals = intervals.cumsum(axis=2)
        load = np.isin(method.columns, method.load)
        return cls(
            rows.services, rows.source, knots, mean, median, spread, intervals, capacity, load, main
        )

    def with_services(self, names: pd.Series) -> "Sensors":
        """Return the sensors with any further services after the others, as ones never measured."""
        services = self.services.append(pd.Index(names, object).difference(self.services))

        def padded(array: Floats, value: float = np.nan) -> Floats:
            more = np.full((len(services) - len(array), *array.shape[1:]), value, array.dtype)
            return np.concatenate([array, more])

        return replace(
            self,
            services=services,
            source=np.append(self.source, np.arange(len(self.source), len(services))),
            knots=padded(self.knots),
            mean=padded(self.mean),
            median=padded(self.median),
            spread=padded(self.spread),
            intervals=padded(self.intervals, 0),
            capacity=padded(self.capacity, self.capacity.max()),
        )

    @property
    def borrowed(self) -> Bools:
        """Marks services that read a caller's metrics."""
        return self.source != np.arange(len(self.source))

    def scaled(self, service: Ints, column: int, readings: Floats) -> Floats:
        """Return readings on the scale where log slowdown is taken to be a straight line."""
        if column == self.main:
            return np.log(queueing(readings / self.capacity[service]))
        centred = readings - self.mean[service, column]
        return ratio(centred, self.spread[service, column]).clip(-_SPREADS, _SPREADS) + 0 * readings

    def by_unusualness(self, rows: Rows) -> Ints:
        """Return the rows' intervals, first those with each column's most unusual readings.

        One incident may be all that a long recording shows of a busy service, so samples of
        intervals begin with these.
        """
        service = rows.cell_sensor
        distance = ratio(np.abs(rows.readings - self.mean[service]), self.spread[service])
        if self.main >= 0:  # An idle service's utilisation can double to no effect.
            usual = self.scaled(service, self.main, self.median[service, self.main])
            distance[:, self.main] = (
                self.scaled(service, self.main, rows.readings[:, self.main]) - usual
            )
        farthest = np.zeros((len(rows.times), len(self.load)))
        np.fmax.at(farthest, rows.cell_interval, distance)
        return pd.unique(np.argsort(-farthest, axis=0, kind="stable").ravel())

    def evidence(self, service: Ints, readings: Floats, moving: Bools) -> tuple[Floats, Bools]:
        """Return the share of traced intervals near readings, and whether they are too few.

        `readings` runs over services, columns and states, and so do both results. Only load
        and the services and columns that are marked as `moving` delays are judged.
        """
        low, high = (self.knots[service, :, end, None] for end in (0, -1))
        near = _NEAR * np.maximum(high - low, np.abs(high))
        if self.main >= 0:
            near[:, self.main] = _NEAR_UTILIZATION * self.capacity[service, None]
        counts = self.intervals[service]
        place = [
            np.nan_to_num(ratio(x - low, high - low) + (x > high))
            for x in (readings - near, readings + near)
        ]
        ends = (np.floor(place[0] * _BINS), np.ceil(place[1] * _BINS) + (readings + near >= high))
        below, upto = (
            np.take_along_axis(counts, end.clip(0, _BINS).astype(int), 2) for end in ends
        )
        above = np.where(self.load[:, None], near / 4, near)  # Little more load can do much more.
        beyond = (readings > high + above) | (readings < low - near)
        total, found = counts[:, :, -1:], np.where(beyond, 0, upto - below)
        judged = (self.load | moving[service])[:, :, None] & ~np.isnan(readings) & (total > 0)
        return np.where(judged, ratio(found, total), 1), judged & (found < LEAST_EVIDENCE)


def _within_range(values: Floats, bounds: Ints) -> Floats:
    """Scale each group of sorted values to run from 0 to 1."""
    low, high = (values[ends].repeat(np.diff(bounds)) for ends in (bounds[:-1], bounds[1:] - 1))
    return ratio(values - low, high - low)


def _well_traced(tasks: Floats, bounds: Ints) -> Ints:
    """Return each group's ends, and its intervals that have a fair number of tasks.

    A few requests at the edge of a recording may be slow for any reason. As a knot, their reading
    would tilt the whole line that leads to it.
    """
    usual = pd.Series(tasks).groupby(owners(bounds)).transform("median").to_numpy()
    kept = tasks >= _LEAST_TRACED * usual
    kept[bounds[:-1]] = kept[bounds[1:] - 1] = True
    return np.flatnonzero(kept)


def _knots(values: Floats, bent: Floats, bounds: Ints) -> Ints:
    """Choose in each sorted group: evenly by rank and in `bent`, and around its widest hole."""
    first, last, group = bounds[:-1, None], bounds[1:, None] - 1, owners(bounds)
    by_rank = first + np.rint((last - first) * np.linspace(0, 1, _RANK_KNOTS)).astype(int)
    keys = 2 * group + _within_range(bent, bounds)
    levels = 2 * group[first] + np.linspace(0, 1, KNOTS - _RANK_KNOTS)[1:-1]
    above = np.searchsorted(keys, levels).clip(first, last)
    nearest = above - (levels - keys[above - 1] < keys[above] - levels) * (above > first)
    gaps = np.diff(values, append=0)
    gaps[last] = -1
    widest = np.lexsort((-gaps, group))[first]
    return np.sort(np.hstack([by_rank, nearest, widest, np.minimum(widest + 1, last)]))


def utilizations(rows: Rows, method: Method) -> tuple[Floats, Floats]:
    """Return each cell's utilisation as read, or 0 if none is used, and each service's capacity."""
    name = method.utilization
    busy = rows.readings[:, method.columns.index(name)] if name else np.zeros(len(rows.readings))
    return busy, capacity_of(rows.cell_service, busy, len(rows.services), name)


def capacity_of(service: Ints, readings: Floats, services: int, name: str | None) -> Floats:
    """Tell shares from percentages; for any other unit, take saturation to be not far off."""
    highest = np.zeros(services + 1)
    np.fmax.at(highest, service, readings)
    top = highest.max()
    for full, surely in () if name == "rate" else _UNITS:
        # A few spikes, as at a start, don't change the unit.
        if top <= surely or (top <= _SPIKE * full and (readings > 1.2 * full).mean() <= _FEW):
            return np.full(services, full)
    return np.where(highest > 0, highest / 0.7, 1.0)[:-1]
