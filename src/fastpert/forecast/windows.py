"""What a model sees of the history before an origin, centred and scaled on that history alone."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastpert._arrays import Floats, Ints
from fastpert.forecast.grid import DAYS, Grid, Lengths

_SHAPE_STEPS = 12  # Compared with the same steps on earlier days.
_ORDER = 12
_TINY = np.float32(1e-6)


@dataclass(frozen=True)
class Windows:
    """The histories before some slots of a grid. `daily` says whether to look at earlier days."""

    grid: Grid
    slots: Ints
    lengths: Lengths
    daily: bool

    def __len__(self) -> int:
        return len(self.slots)

    @cached_property
    def last(self) -> Floats:
        """The target at each origin."""
        return self.grid.values[0, self.slots]

    @cached_property
    def _count(self) -> Floats:
        """How much of the long context exists, as a column."""
        return np.minimum(self.grid.age[self.slots] + 1, self.lengths.long).astype(np.float32)[
            :, None
        ]

    def _before(self, column: int, length: int) -> Floats:
        """Return a column's history less its last value; before its series starts, its first."""
        grid, values = self.grid, self.grid.values[column]
        past = grid.past(values, self.slots, length)
        young = np.flatnonzero(grid.age[self.slots] < length - 1)
        slots = self.slots[young, None]
        past[young] = values[np.maximum(slots + np.arange(1 - length, 1), slots - grid.age[slots])]
        past -= past[:, -1:].copy()
        return past

    @cached_property
    def _long(self) -> tuple[Floats, Floats, Floats]:
        """Return the scale, and the long context and its changes in that scale."""
        past = self._before(0, self.lengths.long)
        changes = np.diff(past)
        recent = min(self.lengths.lookback, 24)
        squares = [np.einsum("ij,ij->i", x, x) for x in (changes, changes[:, -recent:])]
        scale = np.sqrt(
            (squares[0] / np.maximum(self._count[:, 0] - 1, 1) + squares[1] / recent) / 2
        )
        inverse = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)[:, None]
        return scale, *(
            np.multiply(x, inverse, out=np.empty(x.shape, np.float32), casting="same_kind")
            for x in (past, changes)
        )

    @property
    def scale(self) -> Floats:
        """The typical change in one step; 0 where the series has been flat."""
        return self._long[0]

    def raw(self) -> Floats:
        """Return origins by steps by columns, unscaled."""
        columns = range(len(self.grid.values))
        return np.stack(
            [
                self._before(c, self.lengths.lookback) + self.grid.values[c, self.slots, None]
                for c in columns
            ],
            2,
        )

    @cached_property
    def sequence(self) -> Floats:
        """Origins by steps by columns, each column in its own scale; 0 where it is missing."""
        lookback = self.lengths.lookback
        columns = [self._long[1][:, -lookback:]]
        for column in range(1, len(self.grid.values)):
            past = np.nan_to_num(self._before(column, lookback))
            size = (
                np.sqrt((np.diff(past) ** 2).mean(axis=1, keepdims=True))
                if lookback > 1
                else 0 * past
            )
            columns.append(np.divide(past, size, out=np.zeros_like(past), where=size > 0))
        return np.stack(columns, 2, dtype=np.float32)

    @cached_property
    def summary(self) -> Floats:
        """Origins by features: recent values, levels, volatility, cycles, then other columns."""
        _, past, changes = self._long
        parts = [
            past[:, -min(self.lengths.lookback, 48) : -1],
            *self._levels(past),
            *self._habits(changes),
        ]
        parts += self._cycle(past) if self.lengths.cycle else []
        parts += self._days(past) if self.daily else []
        for other in np.moveaxis(self.sequence, 2, 0)[1:]:
            together = np.diff(other, prepend=other[:, :1]) * np.diff(
                self.sequence[:, :, 0], prepend=0
            )
            padded = np.pad(other, ((0, 0), (2, 0)))
            parts += [padded[:, -3:-1], *(x.mean(axis=1, keepdims=True) for x in (other, together))]
        return np.hstack(parts, dtype=np.float32)

    def _levels(self, past: Floats) -> list[Floats]:
        count, long = self._count, past.shape[1]

        def mean(values: Floats, steps: int) -> Floats:
            absent = (steps - count).clip(0)  # Those slots hold the series' first value.
            return (values[:, -steps:].sum(axis=1, keepdims=True) - absent * values[:, :1]) / (
                steps - absent
            )

        means = [mean(past, steps) for steps in (3, 6, 12, 24, 72, long)]
        spread = np.sqrt((mean(past * past, long) - means[-1] ** 2).clip(0))
        absent = np.arange(long, 0, -1) > count
        ordered = np.sort(np.where(absent, np.inf, past)) if absent.any() else np.sort(past)
        quantiles = np.take_along_axis(
            ordered, ((count - 1) * [0, 0.1, 0.5, 0.9, 1]).astype(int), 1
        )
        return [
            *means,
            spread,
            quantiles,
            *(np.sort(past[:, -k:])[:, k // 2, None] for k in (5, 24)),
        ]

    def _habits(self, changes: Floats) -> list[Floats]:
        """Return how large changes are, and how they go with those some steps earlier."""
        size, energy = np.abs(changes), np.einsum("ij,ij->i", changes, changes)[:, None]
        period = self.lengths.cycle or _ORDER
        lags = (*range(1, _ORDER + 1), period, 2 * period)
        echoes = np.column_stack(
            [np.einsum("ij,ij->i", changes[:, k:], changes[:, :-k]) for k in lags]
        ) / (energy + _TINY)
        own = self._autoregression(changes, echoes[:, :_ORDER])
        scale = self.scale[:, None]
        relative = (
            np.log((scale + 1e-300) / (np.abs(self.last[:, None]) + scale + 1e-300)).clip(-9) / 3
        )
        sizes = [
            size.sum(axis=1, keepdims=True) / self._count,
            size[:, -6:].mean(axis=1, keepdims=True),
        ]
        return [
            *sizes,
            energy / self._count,
            echoes[:, [0, 1, 2, 5, -2, -1]],
            own,
            np.log(self._count / self.lengths.long),
            relative,
        ]

    def _autoregression(self, changes: Floats, echoes: Floats) -> Floats:
        """Forecast with the series' own Yule-Walker fit, which adapts to it as it goes."""
        lag = np.abs(np.arange(_ORDER)[:, None] - np.arange(_ORDER))
        ridge = 1.02 + 10 / self._count  # Few changes tell little.
        coefficients = np.linalg.solve(np.hstack([ridge, echoes])[:, lag], echoes[:, :, None])[
            :, ::-1, 0
        ]
        path = changes[:, -_ORDER:]
        for _ in range(self.lengths.horizon):
            path = np.hstack([path, (path[:, -_ORDER:] * coefficients).sum(axis=1, keepdims=True)])
        return path[:, _ORDER:].cumsum(axis=1)

    def _cycle(self, past: Floats) -> list[Floats]:
        """Return what the coming steps and the present one usually are, within the short cycle."""
        period = self.lengths.cycle
        turns = past.shape[1] // period
        cycles = past[:, -turns * period :].reshape(len(past), turns, period)
        phases = [*np.arange(min(self.lengths.horizon, period - 1)), period - 1]
        whole = np.maximum(self._count // period, 1)
        parts = []
        for most in (turns, min(6, turns)):
            used = (np.arange(most, 0, -1) <= whole).astype(np.float32)
            profile = np.einsum(
                "it,itp->ip", used / used.sum(axis=1, keepdims=True), cycles[:, -most:]
            )
            parts += [
                (profile - profile.mean(axis=1, keepdims=True))[:, phases],
                profile.std(axis=1, keepdims=True),
            ]
        recent = np.sort(np.moveaxis(cycles[:, -7:, phases], 1, 2))
        return [*parts, recent[:, :, recent.shape[2] // 2]]

    def _days(self, past: Floats) -> list[Floats]:
        """Return how the series went on from this time of day, and how alike it has been so far."""
        grid, lengths = self.grid, self.lengths
        back = lengths.day * np.arange(1, DAYS + 1)[:, None]
        known = (grid.age[self.slots] >= back + _SHAPE_STEPS - 1)[:, :, None]
        ahead = lengths.horizon + 2
        then = (
            grid.past(grid.values[0], self.slots - back + ahead, _SHAPE_STEPS + ahead)
            - self.last[:, None]
        )
        then = np.divide(
            then,
            self.scale[:, None],
            out=np.zeros_like(then),
            where=known & (self.scale[:, None] > 0),
        )
        level = then[:, :, :_SHAPE_STEPS].mean(axis=2, keepdims=True)
        then = (then - level).clip(-1e4, 1e4).astype(np.float32)
        usual = then.sum(axis=0) / np.maximum(known.sum(axis=0), 1)
        least = np.where(known, then, then[:1])[:, :, _SHAPE_STEPS:-2].min(axis=0)
        now, before = past[:, -_SHAPE_STEPS:], usual[:, :_SHAPE_STEPS]
        now = now - now.mean(axis=1, keepdims=True)
        sums = [
            np.einsum("ij,ij->i", a, b)[:, None]
            for a, b in ((now, before), (now, now), (before, before))
        ]
        likeness = sums[0] / np.sqrt(sums[1] * sums[2] + _TINY)
        return [
            then[0, :, _SHAPE_STEPS - 2 :],
            usual[:, _SHAPE_STEPS - 1 : -2],
            least,
            level[0].clip(-1e4, 1e4),
            likeness,
            known.mean(axis=0),
        ]
