"""From a series table to a fitted forecast model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from fastpert._arrays import Floats, Ints, spaced
from fastpert.errors import InputError, listed, warn
from fastpert.forecast.columns import useful_columns
from fastpert.forecast.examples import Examples, join_examples, make_examples, smoothed
from fastpert.forecast.fitted import LEVELS, RECORD_STEPS, FittedForecast
from fastpert.forecast.grid import Grid, Lengths, make_grid, usual_step
from fastpert.forecast.models import Session, module_of
from fastpert.forecast.settings import Settings
from fastpert.forecast.windows import Windows
from fastpert.tables.checks import numeric_columns
from fastpert.tables.series import KEYS, Series, check_series, require_series

_LEAST_WINDOWS = 30
_VALIDATED = 30_000
_SMOOTHED_SHARE = 0.25
_LEAST_DAILY_SHARE = 0.2
_CALIBRATED_RUN = 250
_PRIOR_ERRORS = 20  # With this many validation errors, the fallback distribution has half the say.


def fit_frame(
    frame: pd.DataFrame,
    target: str,
    features: Sequence[str] | None,
    window: tuple[int, int],
    settings: Settings,
    session: Session,
) -> FittedForecast:
    """Train on each series' earlier origins; stop early and calibrate on its latest."""
    series, columns = _chosen(frame, target, features, every=settings.scaling == "minmax")
    lengths = Lengths(usual_step(series), *map(int, window))
    grid = make_grid(series, lengths, RECORD_STEPS + lengths.horizon)
    early, late, latest = _origins(grid, lengths, settings.validation_fraction)
    if min(len(early), 5 * len(late)) < _LEAST_WINDOWS and settings.model != "last":
        warn(
            f"The history gives {len(early) + len(late)} windows of {lengths.lookback} steps, too "
            f"few to learn from. The last value stands in until you fit on at least "
            f"{lengths.lookback + 2 * lengths.horizon + 2 * _LEAST_WINDOWS} rows of a series."
        )
        settings = replace(settings, model="last", scaling="window")
    seen = pd.DataFrame(grid.values[:, early].T if len(early) else series.values)
    bounds = np.nan_to_num(np.stack([seen.min(), seen.max()]))
    bounds[0, 0] = min(
        bounds[0, 0],
        grid.values[0, (grid.rows > 0) & (grid.rows < lengths.lookback)].min(initial=np.inf),
    )
    daily = bool(
        lengths.day
        and len(early)
        and (grid.age[early] > lengths.day + 12).mean() > _LEAST_DAILY_SHARE
    )
    windows = Windows(grid, early, lengths, daily)
    valid = make_examples(
        replace(windows, slots=late[spaced(len(late), _VALIDATED)]), settings, bounds
    )
    train = valid if settings.model == "last" else _training_examples(windows, settings, bounds)
    weights = module_of(settings.model).fit(train, valid, settings, session)
    fitted = FittedForecast(
        settings,
        lengths,
        columns,
        bounds,
        daily,
        weights,
        errors=np.zeros(0),
        loss=1.0,
        queries=dict(frame.attrs.get("queries", {})),
    )
    return _calibrated(
        fitted,
        grid,
        latest if settings.model != "last" else np.union1d(early, late),
        session.device,
    )


def _chosen(
    frame: pd.DataFrame, target: str, features: Sequence[str] | None, every: bool
) -> tuple[Series, tuple[str, ...]]:
    features = [features] if isinstance(features, str) else features
    require_series(frame, target, features or ())
    names = [
        n for n in (numeric_columns(frame, KEYS) if features is None else features) if n != target
    ]
    series = check_series(frame, target, names)
    if not len(series.time):
        raise InputError(
            f"No row has a value of {target!r}; the columns are {listed(frame.columns, 30)}."
        )
    if features is None and not every:
        kept = useful_columns(series)
        series, names = (
            replace(series, values=series.values[:, [0, *kept]]),
            [names[i - 1] for i in kept],
        )
    return series, (target, *names)


def _origins(grid: Grid, lengths: Lengths, share: float) -> tuple[Ints, Ints, Ints]:
    """Return origins to train on, later ones whose targets those never reach, and the latest.

    Just after the training origins a model's record flatters it, so the latest ones calibrate.
    """
    origins = np.flatnonzero(grid.rows >= lengths.lookback)
    origins = origins[~np.isnan(grid.future(origins, lengths.horizon)).all(axis=1)]
    series = grid.series_of(origins)
    sizes = np.bincount(series)
    left = sizes.cumsum()[series] - np.arange(len(origins))
    held = np.ceil(share * sizes)[series]
    latest = left <= np.maximum(held - RECORD_STEPS, np.ceil(held / 2))
    return origins[left >= held + lengths.horizon], origins[left <= held], origins[latest]


def _training_examples(windows: Windows, settings: Settings, bounds: Floats) -> Examples:
    rng = np.random.default_rng(settings.random_state)
    copies = _SMOOTHED_SHARE if settings.scaling == "window" else 0

    def examples(grid: Grid, slots: Ints, count: float) -> Examples:
        slots = np.sort(rng.permutation(slots)[: int(count)])
        return make_examples(replace(windows, grid=grid, slots=slots), settings, bounds)

    count = min(len(windows), settings.max_windows / (1 + copies))
    parts = [examples(windows.grid, windows.slots, max(count, 1))]
    if copies:
        grid = smoothed(windows.grid, rng)
        parts.append(
            examples(
                grid,
                windows.slots[grid.age[windows.slots] >= windows.lengths.lookback - 1],
                count * copies,
            )
        )
    return join_examples(parts)


def _calibrated(fitted: FittedForecast, grid: Grid, origins: Ints, device: str) -> FittedForecast:
    """Learn the distribution of scaled errors, from runs of origins that share their records."""
    run = np.arange(len(origins)) // _CALIBRATED_RUN
    origins = origins[np.isin(run, spaced(run.max(initial=0) + 1, _VALIDATED // _CALIBRATED_RUN))]
    horizon = fitted.lengths.horizon
    errors = np.tile(1.1 * stats.t.ppf(LEVELS, 4), (horizon, 1))
    if not len(origins):
        return replace(fitted, errors=errors)
    forecasts, actual = fitted.forecast(grid, origins, device), grid.future(origins, horizon)
    for step, (error, spread) in enumerate(
        zip((actual - forecasts.point).T, forecasts.spread.T, strict=True)
    ):
        known = ~np.isnan(error) & (spread > 0)
        if count := known.sum():
            seen = np.quantile(error[known] / spread[known], LEVELS, method="weibull")
            errors[step] += (seen - errors[step]) / (1 + (_PRIOR_ERRORS / count) ** 2)
    series = grid.series_of(origins)
    squares = [
        np.bincount(series, np.nansum((actual - x) ** 2, axis=1))
        for x in (forecasts.point, grid.values[0, origins, None])
    ]
    moved = (squares[0] > 0) & (squares[1] > 0)
    loss = (
        float(np.sqrt(np.exp(np.log(squares[0][moved] / squares[1][moved]).mean())))
        if moved.any()
        else 1.0
    )
    return replace(fitted, errors=errors, loss=loss)
