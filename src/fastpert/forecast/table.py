"""Forecasts as the table that users get: a row per origin and step."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fastpert._arrays import Floats, Ints
from fastpert._quantiles import quantile_name
from fastpert.forecast.fitted import FittedForecast
from fastpert.forecast.grid import Grid
from fastpert.forecast.status import statuses
from fastpert.tables.times import moments

Limit = float | Mapping[Any, float] | None


def forecast_table(
    fitted: FittedForecast,
    names: pd.Index,
    grid: Grid,
    origins: Ints,
    *,
    now: int | None,
    quantiles: Iterable[float],
    above: Limit,
    below: Limit,
    device: str,
    untrained: bool,
) -> pd.DataFrame:
    """Forecast from the origins. A stale or short series repeats its last value."""
    lengths, series = fitted.lengths, names[grid.series_of(origins)]
    horizon = lengths.horizon
    forecasts = fitted.forecast(grid, origins, device)
    status, reason = statuses(grid, origins, lengths, forecasts.trust, now, untrained)
    stale = status == "stale"
    repeats = stale | (status == "short")
    forecasts.point[repeats] = grid.values[0, origins[repeats], None]
    forecasts.trust[repeats | untrained] = 0
    forecasts.spread[repeats] = _plain_spread(grid, origins[repeats], lengths.lookback, horizon)

    doubts = {quantile_name(q): fitted.quantiles(forecasts, q) for q in quantiles}
    chances = []
    if above is not None:
        chances.append(fitted.chance_above(forecasts, _limits(above, series)))
    if below is not None:
        just_below = np.nextafter(_limits(below, series), -np.inf)
        chances.append(1 - fitted.chance_above(forecasts, just_below))
    if chances:
        doubts["breach_probability"] = np.minimum(sum(chances), 1)
    unknown = (stale | (grid.rows[origins] < 2))[:, None]

    origin = grid.time[origins].repeat(horizon)
    step = np.tile(np.arange(1, horizon + 1), len(origins))
    columns = {
        "series": series.repeat(horizon),
        "origin": moments(origin),
        "step": step,
        "time": moments(origin + step * lengths.step),
        "forecast": forecasts.point.ravel(),
        **{name: np.where(unknown, np.nan, values).ravel() for name, values in doubts.items()},
        "trust": forecasts.trust.repeat(horizon),
        "status": status.repeat(horizon),
        "reason": reason.repeat(horizon),
    }
    return pd.DataFrame(columns, copy=False)


def _plain_spread(grid: Grid, origins: Ints, lookback: int, horizon: int) -> Floats:
    """Return the spread of a random walk with a short history's mean change."""
    own = np.arange(lookback, 0, -1) <= grid.age[origins, None]
    changes = np.where(own, np.abs(np.diff(grid.past(grid.values[0], origins, lookback + 1))), 0)
    mean_change = changes.sum(axis=1) / np.maximum(own.sum(axis=1), 1)
    return mean_change[:, None] * np.sqrt(np.arange(1, horizon + 1))


def _limits(limit: Limit, series: pd.Index) -> Floats:
    if isinstance(limit, Mapping | pd.Series):
        return pd.Series(limit, dtype=float).reindex(series).to_numpy()
    return np.full(len(series), limit, np.float64)
