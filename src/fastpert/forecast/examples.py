"""Training examples: windows of history, with what followed them."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.signal import lfilter

from fastpert._arrays import Array, Floats, Ints, ratio
from fastpert._kernels import in_threads
from fastpert.forecast.grid import Grid
from fastpert.forecast.settings import NEURAL, Settings
from fastpert.forecast.windows import Windows

AT_ONCE = 1024  # Origins whose long context fits the processor's cache.
_LARGEST_CHANGE, _LARGEST_WEIGHT = 20, 10
_SMOOTHED_STEPS = 600


@dataclass(frozen=True)
class Batch:
    """A model's inputs. Its outputs, times `scale` and plus `centre`, are forecasts."""

    summary: Floats
    sequence: Floats
    centre: Floats
    scale: Floats

    def __len__(self) -> int:
        return len(self.centre)


@dataclass(frozen=True)
class Examples:
    """Inputs with the outputs wanted, origins by steps, and a weight for each of those."""

    batch: Batch
    target: Floats
    weight: Floats

    def __len__(self) -> int:
        return len(self.target)

    def loss(self, output: Floats) -> float:
        """Return the weighted squared error of some outputs."""
        return float(np.average((output - self.target) ** 2, weights=self.weight + 1e-12))


def encode(windows: Windows, settings: Settings, bounds: Floats) -> Batch:
    """Scale each window on itself or, as the paper does, by the training data's `bounds`."""
    empty = np.zeros((len(windows), 0), np.float32)
    if settings.scaling == "minmax":
        low, size = bounds[0], np.where(bounds[1] > bounds[0], bounds[1] - bounds[0], 1)
        sequence = np.nan_to_num((windows.raw() - low) / size).astype(np.float32)
        return Batch(empty, sequence, np.full(len(windows), low[0]), np.full(len(windows), size[0]))
    return Batch(
        windows.summary,
        windows.sequence if settings.model in NEURAL else empty,
        windows.last,
        windows.scale,
    )


def in_parts(windows: Windows) -> list[Windows]:
    """Split windows into parts that are quick to describe."""
    return [
        replace(windows, slots=windows.slots[i : i + AT_ONCE])
        for i in range(0, max(len(windows), 1), AT_ONCE)
    ]


def make_examples(windows: Windows, settings: Settings, bounds: Floats) -> Examples:
    """Describe windows, weighted so that every series' error counts against its last value's."""
    # Each part is dropped once encoded, and its long context with it.
    parts = list(
        in_threads(lambda part: encode(replace(part), settings, bounds), in_parts(windows))
    )
    batch = Batch(
        *(np.concatenate([getattr(p, name) for p in parts]) for name in Batch.__dataclass_fields__)
    )
    change = windows.grid.future(windows.slots, windows.lengths.horizon) - batch.centre[:, None]
    known, change = ~np.isnan(change), np.nan_to_num(change)
    weight = known.astype(np.float64)
    if settings.scaling == "window":
        series = windows.grid.series_of(windows.slots)
        typical = ratio(
            np.bincount(series, (change**2).sum(axis=1)), np.bincount(series, known.sum(axis=1))
        )
        weight *= ratio(batch.scale**2, typical[series]).clip(max=_LARGEST_WEIGHT)[:, None]
    target = ratio(change, batch.scale[:, None]).clip(-_LARGEST_CHANGE, _LARGEST_CHANGE)
    return Examples(batch, target.astype(np.float32), weight.astype(np.float32))


def join_examples(parts: list[Examples]) -> Examples:
    """Put sets of examples end to end."""

    def joined(items: list[object], name: str) -> Array:
        return np.concatenate([getattr(item, name) for item in items])

    batch = Batch(
        *(joined([part.batch for part in parts], name) for name in Batch.__dataclass_fields__)
    )
    return Examples(batch, joined(list(parts), "target"), joined(list(parts), "weight"))


def _wandering(steps: int, rng: np.random.Generator) -> Floats:
    """Return changes that last: a random walk, and a few shifts of level that take some steps."""
    shifts = rng.normal(0, rng.uniform(0, 15), steps) * (rng.random(steps) < 0.01)
    gradual = lfilter([1], [1, -rng.uniform(0, 0.8)], shifts)
    return np.cumsum(gradual + rng.normal(0, rng.uniform(0, 1), steps))


def smoothed(grid: Grid, rng: np.random.Generator) -> Grid:
    """Return the series as if each stretch were a mean over many tasks, and with no other columns.

    A model that has met only noisy machines expects every change to revert, which on a smooth job
    is worse than repeating the last value. These copies, whose level also wanders, teach it to tell
    the two apart, and to do without a column that a new workload lacks.
    """
    values = np.full_like(grid.values, np.nan)
    bounds: Ints = np.unique(
        np.concatenate(
            [np.arange(a, b, _SMOOTHED_STEPS) for a, b in pairwise(grid.bounds)]
            + [grid.bounds[-1:]]
        )
    )
    age = grid.age.copy()
    for begin, end in pairwise(bounds):
        raw, memory = grid.values[0, begin:end], rng.uniform(0.5, 0.97) * (rng.random() < 0.8)
        smooth = lfilter([1 - memory], [1, -memory], raw - raw[0]) + raw[0]
        smooth += rng.uniform(0, 0.7) * (1 - memory) * (raw - smooth)
        # Scheduled work adds a ripple, of some period.
        ripple = np.resize(rng.normal(size=rng.integers(2, 13)), len(raw)) * rng.uniform(-0.5, 0.5)
        change = np.diff(smooth, prepend=smooth[0]).std()
        values[0, begin:end] = smooth + change * (ripple + _wandering(len(raw), rng) * (memory > 0))
        age[begin:end] = np.arange(end - begin)
    return replace(grid, values=values, age=age, bounds=bounds)
