"""`SLOForecaster`: forecast models behind scikit-learn's interface."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from fastpert._arrays import NO_TIME, Ints
from fastpert._estimator import Estimator
from fastpert._progress import progress_bar
from fastpert._quantiles import check_quantiles
from fastpert.errors import InputError, check_choice, listed, warn
from fastpert.forecast.fitted import RECORD_STEPS, FittedForecast
from fastpert.forecast.fitting import fit_frame
from fastpert.forecast.grid import Grid, make_grid
from fastpert.forecast.models import Session
from fastpert.forecast.scores import forecast_errors
from fastpert.forecast.settings import NEURAL, resolve
from fastpert.forecast.table import Limit, forecast_table
from fastpert.tables.checks import time_column
from fastpert.tables.series import check_series

_PAPER: dict[str, Any] = {
    "scaling": "minmax",
    "loss": "mae",
    "trust": False,
    "validation_fraction": 0.25,
}
_TABLES: dict[str, dict[str, Any]] = {
    "lstm": {
        "units": 50,
        "layers": 1,
        "learning_rate": 0.001,
        "decay": 1.0,
        "epochs": 100,
        "batch_size": 72,
    },
    "transformer": {
        "units": 8,
        "layers": 8,
        "decoder_layers": 1,
        "heads": 10,
        "head_size": 3,
        "learning_rate": 0.01,
        "decay": 0.99,
        "epochs": 30,
        "batch_size": 4,
    },
}


class SLOForecaster(Estimator):
    """Forecasts one column of any number of series, including series that it never saw.

    A parameter that is None takes the chosen model's default.

    Args:
        model: "lstm" or "transformer", which need the `neural` extra; "boosting", "linear" or
            "last"; or "auto", which blends boosting with a small perceptron.
        target: The column to forecast.
        lookback: The steps in a window, and the rows that a series needs. Up to three days of
            further history is used where there is any.
        horizon: The steps to forecast.
        features: Other columns to use. Default: up to four whose changes go with the target's.
        quantiles: Those that `predict` and `backtest` give, unless asked for others.
        units: A network's width, or a tree's leaves.
        layers: The LSTM's, or the Transformer's encoder's.
        decoder_layers: The Transformer's.
        heads: The Transformer's.
        head_size: Each head's queries, keys and values. Default: `units / heads`.
        filters: Those of a convolution before the LSTM; 0 for none.
        bidirectional: Run the LSTM both ways.
        dropout: A network's.
        learning_rate: The highest, for a network.
        decay: Multiplies a network's learning rate after each epoch, and all epochs run. Default:
            one rise and fall, with early stopping.
        epochs: The most epochs, or boosting rounds.
        batch_size: A network's.
        loss: A network's: "mse" or "mae".
        scaling: "window" predicts the change, scaled on each window's own history. "minmax" is the
            paper's: it predicts the level, scaled on the training data's range.
        trust: Move towards the last value in a series where that has lately done better.
        max_windows: The most windows to train on.
        validation_fraction: The latest share of each series, on which to stop and calibrate.
        device: PyTorch's, such as "cuda"; "auto" takes a GPU if there is one.
        random_state: Seeds training.
        progress: Show progress on stderr when fitting takes long.

    Attributes:
        step_: The time between steps.
        features_: The other columns chosen.
        validation_error_: RMSE over the last value's, on the validation data.
    """

    _state = FittedForecast

    def __init__(
        self,
        model: str = "auto",
        *,
        target: str = "efficiency",
        lookback: int = 24,
        horizon: int = 3,
        features: Sequence[str] | None = None,
        quantiles: Sequence[float] = (0.05, 0.95),
        units: int | None = None,
        layers: int | None = None,
        decoder_layers: int = 1,
        heads: int = 2,
        head_size: int | None = None,
        filters: int = 0,
        bidirectional: bool = False,
        dropout: float = 0.0,
        learning_rate: float | None = None,
        decay: float | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        loss: str = "mse",
        scaling: str = "window",
        trust: bool = True,
        max_windows: int = 400_000,
        validation_fraction: float = 0.1,
        device: str = "cpu",
        random_state: int | None = 0,
        progress: bool = True,
    ) -> None:
        self.model = model
        self.target = target
        self.lookback = lookback
        self.horizon = horizon
        self.features = features
        self.quantiles = quantiles
        self.units = units
        self.layers = layers
        self.decoder_layers = decoder_layers
        self.heads = heads
        self.head_size = head_size
        self.filters = filters
        self.bidirectional = bidirectional
        self.dropout = dropout
        self.learning_rate = learning_rate
        self.decay = decay
        self.epochs = epochs
        self.batch_size = batch_size
        self.loss = loss
        self.scaling = scaling
        self.trust = trust
        self.max_windows = max_windows
        self.validation_fraction = validation_fraction
        self.device = device
        self.random_state = random_state
        self.progress = progress

    @classmethod
    def from_paper(cls, model: str = "lstm", **changes: Any) -> Self:
        """Return the paper's "lstm" (table II) or "transformer" (table III)."""
        check_choice("model", model, NEURAL)
        return cls(model, **(_PAPER | _TABLES[model] | changes))

    @property
    def step_(self) -> pd.Timedelta:
        return pd.Timedelta(self._fitted().lengths.step)

    @property
    def features_(self) -> list[str]:
        return list(self._fitted().columns[1:])

    @property
    def validation_error_(self) -> float:
        return self._fitted().loss

    def fit(
        self,
        X: pd.DataFrame,
        y: None = None,
        *,
        report: Callable[[float, float], None] | None = None,
    ) -> Self:
        """Fit on a series table.

        Args:
            X: `time`, the target, and optionally `series` and more numeric columns.
            y: Unused: the target is a column of `X`.
            report: Called with the share of training done and the validation loss.
        """
        settings = resolve(self.get_params())
        check_quantiles(self.quantiles)
        with progress_bar(None, "Fitting", self.progress, 100) as bar:

            def reported(done: float, loss: float) -> None:
                bar.update(round(100 * done) - bar.n)
                if report is not None:
                    report(done, loss)

            session = Session(self.device, reported)
            self.fitted_ = fit_frame(
                X, self.target, self.features, (self.lookback, self.horizon), settings, session
            )
        return self

    def predict(
        self,
        X: pd.DataFrame,
        *,
        now: Any = None,
        quantiles: Sequence[float] | None = None,
        above: Limit = None,
        below: Limit = None,
    ) -> pd.DataFrame:
        """Forecast from each series' newest row.

        Args:
            X: The history, as for `fit`.
            now: The present; later rows are ignored. Default: the table's newest time.
            quantiles: Instead of the forecaster's own.
            above: An SLO's upper limit, or one per series, for `breach_probability`.
            below: Its lower limit.

        Returns:
            A row per series and step: `series`, `origin`, `step`, `time`, `forecast`, quantiles
            such as `p95`, `trust` in the model from 0 to 1, and a `status` with its `reason`. A
            series more than three steps behind `now` is "stale": it repeats its last value, and
            has no quantiles or probability.
        """
        if now is not None and isinstance(X, pd.DataFrame) and "time" in X.columns:
            now = pd.Timestamp(now).value
            later = time_column(X, "time") > now
            if later.any() and self.target in X:
                X = X.assign(**{self.target: X[self.target].mask(later)})
        names, grid = self._grid(X)
        now = int(time_column(X, "time").max(initial=NO_TIME)) if now is None else now
        has_rows = np.diff(grid.bounds) > 0
        table = self._table(
            names, grid, grid.bounds[1:][has_rows] - 1, now, quantiles, above, below
        )
        if has_rows.all():
            return table
        absent = pd.MultiIndex.from_product(
            [names[~has_rows], range(1, self.horizon + 1)], names=["series", "step"]
        )
        empty = absent.to_frame(index=False).assign(
            status="empty", reason=f"no row has a value of {self.target!r}"
        )
        return pd.concat([table, empty]).sort_values(["series", "step"], ignore_index=True)

    def backtest(
        self,
        X: pd.DataFrame,
        *,
        quantiles: Sequence[float] | None = None,
        above: Limit = None,
        below: Limit = None,
    ) -> pd.DataFrame:
        """Forecast, without refitting, from every origin that has `lookback` rows.

        Returns what `predict` would have on the history cut at each origin, with the `last` value
        and the `actual` one, for the steps that have one. `fp.forecast_errors` scores it.
        """
        names, grid = self._grid(X)
        lengths = self._fitted().lengths
        origins = np.flatnonzero(grid.rows >= lengths.lookback)
        table = self._table(names, grid, origins, None, quantiles, above, below)
        table["last"] = grid.values[0, origins].repeat(lengths.horizon)
        table["actual"] = grid.future(origins, lengths.horizon).ravel()
        return table[table["actual"].notna()].reset_index(drop=True)

    def score(self, X: pd.DataFrame, y: None = None) -> float:
        """Return the skill of a backtest: 1 less RMSE over the last value's, over all steps."""
        skill = forecast_errors(self.backtest(X, quantiles=()))["skill"]
        return float(1 - np.exp(np.log(1 - skill).mean()))

    def _grid(self, frame: pd.DataFrame) -> tuple[pd.Index, Grid]:
        fitted = self._fitted()
        target, *features = fitted.columns
        series = check_series(frame, target, features)
        if absent := [name for name in features if name not in frame.columns]:
            if fitted.settings.scaling == "minmax":
                raise InputError(f"The series table lacks the features {listed(absent)}. Add them.")
            warn(f"The series table lacks {listed(absent)}, so the forecast does without.")
        return series.names, make_grid(
            series, fitted.lengths, RECORD_STEPS + fitted.lengths.horizon
        )

    def _table(
        self,
        names: pd.Index,
        grid: Grid,
        origins: Ints,
        now: int | None,
        quantiles: Sequence[float] | None,
        above: Limit,
        below: Limit,
    ) -> pd.DataFrame:
        return forecast_table(
            self._fitted(),
            names,
            grid,
            origins,
            now=now,
            quantiles=check_quantiles(self.quantiles if quantiles is None else quantiles),
            above=above,
            below=below,
            device=self.device,
            untrained=self._fitted().settings.model == "last" != self.model,
        )
