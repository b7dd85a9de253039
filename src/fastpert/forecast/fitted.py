"""A fitted forecast model, and its running comparison with each series' last value."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fastpert._arrays import Array, Floats, Ints, ratio
from fastpert._kernels import in_threads
from fastpert.forecast.examples import encode, in_parts
from fastpert.forecast.grid import Grid, Lengths
from fastpert.forecast.models import Predictor, module_of
from fastpert.forecast.settings import NEURAL, Settings
from fastpert.forecast.windows import Windows

_RECORD, _RECORD_STRIDE = 16, 3  # Earlier origins on which a model meets the last value.
RECORD_STEPS = _RECORD * _RECORD_STRIDE
LEVELS = special.expit(np.linspace(-7, 7, 141))
_PRIOR_RECORD = 4  # In squared typical changes: a model starts out trusted.
_FULL_TRUST = 0.5  # A model beats the last value if at least half of its change comes true.
_LARGEST_CHANGE = 20


class Forecasts(NamedTuple):
    """Origins by steps. An error divided by `spread` has the same distribution in any series."""

    point: Floats
    spread: Floats
    trust: Floats


@dataclass(frozen=True)
class FittedForecast:
    """Everything that a fit learns, and so everything in the model file.

    Attributes:
        columns: The target, then the features.
        bounds: Their least and greatest values in training.
        daily: Whether training had earlier days to look at.
        errors: Steps by `LEVELS`: quantiles of validation errors over their spread.
        loss: The validation loss over the last value's.
        queries: Those that made the series table, if a client did.
    """

    settings: Settings
    lengths: Lengths
    columns: tuple[str, ...]
    bounds: Floats
    daily: bool
    weights: dict[str, Array]
    errors: Floats
    loss: float
    queries: dict[str, str] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def _predictors(self) -> dict[str, Predictor]:
        return {}

    def predictor(self, device: str) -> Predictor:
        """Return the model, ready to run."""
        if device not in self._predictors:
            self._predictors[device] = module_of(self.settings.model).load(
                self.weights, self.settings, device
            )
        return self._predictors[device]

    def forecast(self, grid: Grid, origins: Ints, device: str) -> Forecasts:
        """Forecast from sorted slots that hold a row, using nothing that came after each."""
        lengths = self.lengths
        # An origin's record is that of some earlier ones, all of whose steps have come due.
        back = lengths.horizon + _RECORD_STRIDE * np.arange(_RECORD)
        wanted = np.zeros(len(grid.age), bool)
        for distance in (0, *back):
            wanted[origins - distance] = True
        slots = np.flatnonzero(wanted & (grid.rows >= lengths.lookback))
        place = np.full(len(grid.age), len(slots), np.int32)  # The row after the last is empty.
        place[slots] = np.arange(len(slots))
        change, scale = self._changes(grid, slots, device)
        came = grid.future(slots, lengths.horizon) - grid.values[0, slots, None]
        scored, came = ~np.isnan(came), np.nan_to_num(came)
        said, happened = (ratio(x, scale[:, None]) for x in (change, came))
        # A spike that the model didn't foresee says little about the changes that it did.
        largest = np.maximum(np.abs(said), _LARGEST_CHANGE)
        happened = happened.clip(-largest, largest)
        terms = (said * happened, said**2, np.abs(came - change), np.abs(came), 1)
        sums = np.pad([(term * scored).sum(axis=1) for term in terms], ((0, 0), (0, 1)))
        record = np.zeros((len(terms), len(origins)))
        for distance in back:
            record += sums[:, place[origins - distance]] * (distance <= grid.age[origins])
        agreement, boldness, model_error, last_error, count = record
        trust = ((agreement + _PRIOR_RECORD) / (boldness + _PRIOR_RECORD) / _FULL_TRUST).clip(0, 1)
        # Squared, so that a model isn't followed for what it got right by chance.
        trust = trust**2 if self.settings.trust else np.ones(len(origins))
        change, scale = (
            np.pad(change, ((0, 1), (0, 0)))[place[origins]],
            np.append(scale, 0)[place[origins]],
        )
        spread = (trust * model_error + (1 - trust) * last_error + _PRIOR_RECORD * scale) / (
            count + _PRIOR_RECORD
        )
        last = grid.values[0, origins, None]
        point = self.floored(last + trust[:, None] * change, last)
        return Forecasts(point, np.repeat(spread[:, None], lengths.horizon, axis=1), trust)

    def floored(self, values: Floats, last: Floats) -> Floats:
        """Keep a quantity that has never been negative from going so."""
        return (
            np.where(last >= 0, np.maximum(values, 0), values) if self.bounds[0, 0] >= 0 else values
        )

    def _changes(self, grid: Grid, slots: Ints, device: str) -> tuple[Floats, Floats]:
        """Return the model's changes from the last value, and each window's typical change."""
        if not len(slots):
            return np.zeros((0, self.lengths.horizon)), np.zeros(0)
        predict = self.predictor(device)

        def run(part: Windows) -> tuple[Floats, Floats]:
            windows = replace(part)  # A copy, so that its long context is freed on return.
            batch = encode(windows, self.settings, self.bounds)
            return predict(batch) * batch.scale[:, None] + (batch.centre - windows.last)[
                :, None
            ], windows.scale

        spread_out: Any = map if self.settings.model in NEURAL else in_threads  # Torch has threads.
        changes, scales = zip(
            *spread_out(run, in_parts(Windows(grid, slots, self.lengths, self.daily))), strict=True
        )
        return np.concatenate(changes), np.concatenate(scales)

    def quantiles(self, forecasts: Forecasts, level: float) -> Floats:
        """Return one quantile of each forecast."""
        errors = np.array([np.interp(level, LEVELS, row) for row in self.errors])
        return self.floored(forecasts.point + forecasts.spread * errors, forecasts.point)

    def chance_above(self, forecasts: Forecasts, limit: Floats) -> Floats:
        """Return each forecast's chance of being above its origin's limit."""
        room = limit[:, None] - forecasts.point
        needed = np.where(
            forecasts.spread > 0, ratio(room, forecasts.spread), np.where(room < 0, -np.inf, np.inf)
        )
        chances = [
            1 - np.interp(x, row, LEVELS, 0, 1)
            for x, row in zip(needed.T, self.errors, strict=True)
        ]
        return np.column_stack(chances) + 0 * limit[:, None]
