"""Scores of a backtest, and a splitter that cuts every series by time."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import BaseCrossValidator

from fastpert._arrays import Ints
from fastpert.errors import InputError, check_range
from fastpert.tables.checks import require_columns, time_column

_LAGS = 6  # To each side, beyond the horizon.


def forecast_errors(backtest: pd.DataFrame, by_series: bool = False) -> pd.DataFrame:
    """Score a backtest for each step, or for each series and step.

    Returns:
        `rmse`; `rmse_percent`, which is that over the mean actual value; `mae`; `skill`, which is
        1 less RMSE over the last value's; the `coverage` of the interval between the outermost
        quantiles; and `lag`, the shift at which forecasts correlate best with the truth. A
        forecast that only repeats the past lags by its step. Over series, these are means, but
        `skill` is from the geometric mean and `lag` is the median.
    """
    require_columns(
        backtest,
        "backtest",
        ("series", "step", "forecast", "last", "actual"),
        "Pass the result of backtest().",
    )
    if backtest.empty:
        raise InputError("The backtest is empty: no series has more than `lookback` rows.")
    actual = backtest["actual"]
    error = backtest["forecast"] - actual
    terms = {
        "square": error**2,
        "last": (backtest["last"] - actual) ** 2,
        "mae": error.abs(),
        "actual": actual,
    }
    quantiles = sorted(
        (n for n in backtest.columns if re.fullmatch(r"p[\d.]+", str(n))),
        key=lambda n: float(n[1:]),
    )
    if len(quantiles) > 1:
        terms["coverage"] = actual.between(backtest[quantiles[0]], backtest[quantiles[-1]])
    grouped = pd.DataFrame(terms).groupby([backtest["series"], backtest["step"]], observed=True)
    means = grouped.mean()
    table = pd.DataFrame({"rmse": means["square"] ** 0.5})
    table["rmse_percent"] = 100 * table["rmse"] / means["actual"].where(means["actual"] != 0)
    table["mae"] = means["mae"]
    # A series that never moves gives no measure of skill.
    log_ratio = (
        np.log((means["square"] / means["last"].where(means["last"] > 0)).clip(lower=1e-12)) / 2
    )
    table["skill"] = log_ratio
    table = table.join(means.filter(["coverage"]))
    pairs, reach = backtest[["forecast", "actual"]].to_numpy(), _LAGS + int(backtest["step"].max())
    table["lag"] = pd.Series(
        {key: _lag(pairs[rows], reach) for key, rows in grouped.indices.items()}
    )
    if not by_series:
        table = table.groupby("step").agg(dict.fromkeys(table.columns, "mean") | {"lag": "median"})
    return table.assign(skill=1 - np.exp(table["skill"]))


def _lag(pairs: Any, reach: int) -> float:
    forecast, actual = (pairs - pairs.mean(axis=0)).T
    if not (forecast.any() and actual.any()):
        return np.nan
    return float(np.correlate(np.pad(forecast, reach), actual, "valid").argmax() - reach)


class SeriesTimeSplit(BaseCrossValidator):
    """Cuts every series into `n_splits + 1` parts by time; tests on each after the first.

    A test part needs more than `lookback` rows of a series to score it.
    """

    def __init__(self, n_splits: int = 3) -> None:
        self.n_splits = n_splits

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of splits."""
        return self.n_splits

    def split(
        self, X: pd.DataFrame, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[Ints, Ints]]:
        """Yield the positions of the training and test rows of each split."""
        check_range("n_splits", self.n_splits, 1, whole=True)
        require_columns(X, "series table", ("time",), "Add it.")
        series = pd.factorize(X["series"])[0] if "series" in X.columns else np.zeros(len(X))
        by_series = pd.Series(time_column(X, "time")).groupby(series)
        part = (
            (by_series.rank(method="min") - 1) * (self.n_splits + 1) // by_series.transform("size")
        ).to_numpy()
        for test in range(1, self.n_splits + 1):
            yield np.flatnonzero(part < test), np.flatnonzero(part == test)
