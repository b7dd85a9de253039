"""Series on a regular step, with gaps filled from the past only."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastpert._arrays import NS_PER_SECOND, Array, Bools, Floats, Ints, offsets_of, owners, ranges
from fastpert.errors import InputError
from fastpert.tables.series import Series

LONG_STEPS = 288
DAYS = 3
_HOUR, _DAY = 3600 * NS_PER_SECOND, 86_400 * NS_PER_SECOND
_LONGEST_DAY = 2880
_MOST_FILLED = 20_000_000


@dataclass(frozen=True)
class Lengths:
    """The lengths that a forecaster works with. `step` is in nanoseconds, and the rest in steps."""

    step: int
    lookback: int
    horizon: int

    @property
    def long(self) -> int:
        """The context that describes a series' habits."""
        return max(LONG_STEPS, self.lookback)

    @property
    def cycle(self) -> int:
        """A period that fits several times into the long context: an hour, else a day; or 0."""
        periods = (round(length / self.step) for length in (_HOUR, _DAY, 7 * _DAY))
        return next((period for period in periods if 3 <= period <= self.long // 4), 0)

    @property
    def day(self) -> int:
        """A day, or 0 if it is too few or too many steps to be of use."""
        steps = round(_DAY / self.step)
        return steps if self.horizon + 2 < steps <= _LONGEST_DAY else 0

    @property
    def context(self) -> int:
        """The most history that one forecast reads."""
        return max(self.long, DAYS * self.day + 12)


def usual_step(series: Series) -> int:
    """Return the median time between a series' rows."""
    gaps = np.diff(series.time)[np.diff(owners(series.offsets)) == 0]
    if not len(gaps):
        raise InputError("No series has two rows, so their step can't be told. Give more history.")
    return int(np.quantile(gaps, 0.5, method="lower"))


@dataclass(frozen=True)
class Grid:
    """Series end to end, a slot per step, with room before the first and after the last.

    Attributes:
        values: Columns by slots; a slot without a row repeats the one before.
        age: How many slots of its series come before a slot.
        rows: How many of its series' slots up to this one hold a row; 0 in an empty slot.
        time: The time of the slot's row.
        merged: Marks slots in which several rows fell.
        bounds: Offsets: the slots of each series.
    """

    values: Floats
    age: Ints
    rows: Ints
    time: Ints
    merged: Bools
    bounds: Ints

    def series_of(self, slots: Ints) -> Ints:
        """Return the series of each slot."""
        return np.searchsorted(self.bounds, slots, "right") - 1

    def past(self, values: Array, slots: Ints, length: int) -> Array:
        """Return the `length` values up to each slot; they may reach into the series before."""
        return sliding_window_view(values, length)[slots - length + 1]

    def future(self, slots: Ints, horizon: int) -> Floats:
        """Return slots by steps: the targets that followed, NaN where none was recorded."""
        ahead = slots[:, None] + np.arange(1, horizon + 1)
        recorded = (self.rows[ahead] > 0) & (
            self.age[ahead] == self.age[slots, None] + ahead - slots[:, None]
        )
        return np.where(recorded, self.values[0, ahead], np.nan)


def make_grid(series: Series, lengths: Lengths, margin: int) -> Grid:
    """Place rows by the time since the one before, so that a clock that drifts makes no gaps."""
    owner, time = owners(series.offsets), series.time
    first = np.diff(owner, prepend=-1) != 0
    steps = np.rint(np.diff(time, prepend=time[:1]) / lengths.step).astype(np.int64)
    # Rows that come faster than the step are thinned to the last of each step.
    steps = np.where(steps > 0, steps, np.diff(time // lengths.step, prepend=0))
    steps = np.where(first, 1, steps.clip(0, lengths.context + margin))
    room = lengths.context + margin
    slot = room + steps.cumsum() - 1
    size = room + int(steps.sum()) + lengths.horizon
    if size > _MOST_FILLED + 20 * len(time):
        raise InputError(
            f"The rows are too far apart for a step of {lengths.step / NS_PER_SECOND:g} s: filling "
            f"their gaps would pass the limit of {_MOST_FILLED:,} steps. Fit on data of their step."
        )
    kept = np.flatnonzero(np.append(steps[1:] > 0, True)[: len(steps)])
    at = slot[kept]
    bounds = np.append(slot, size - lengths.horizon)[series.offsets]
    values = np.full((series.values.shape[1], size), np.nan)
    age, rows, times = np.zeros((3, size), np.int64)
    merged = np.zeros(size, bool)
    values[:, at], times[at], merged[at] = (
        series.values[kept].T,
        time[kept],
        series.repeated[kept] | (steps[kept] == 0),
    )
    age[room : size - lengths.horizon] = ranges(
        np.zeros(len(bounds) - 1, np.int64), np.diff(bounds)
    )
    counts = np.bincount(owner[kept], minlength=len(bounds) - 1)
    rows[at] = np.arange(1, len(at) + 1) - offsets_of(counts)[owner[kept]]
    for column in values:
        source = np.maximum.accumulate(np.where(np.isnan(column) & (age > 0), 0, np.arange(size)))
        column[:] = column[source]
    return Grid(values, age, rows, times, merged, bounds)
