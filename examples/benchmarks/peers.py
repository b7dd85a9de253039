"""neuralforecast's LSTM and NHITS, and zero-shot Chronos-2, beside our models."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from chronos import BaseChronosPipeline
from common import show, timed
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MSE
from neuralforecast.models import LSTM, NHITS

import fastpert as fp

HORIZON, INPUT = 3, 48
CHRONOS_CONTEXT, CHRONOS_ORIGINS = 600, 24  # Per machine: it manages few windows a second.


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    """Number each series' rows, as these libraries want a regular clock."""
    return frame.assign(
        unique_id=frame["series"], ds=frame.groupby("series").cumcount(), y=frame["efficiency"]
    )


def as_backtest(forecasts: pd.DataFrame, test: pd.DataFrame) -> pd.DataFrame:
    """Take rows of `unique_id`, `cutoff`, `ds` and `forecast`."""
    values = test.set_index(["unique_id", "ds"])
    at_origin, at_step = (
        values.loc[list(zip(forecasts["unique_id"], forecasts[key], strict=True))]
        for key in ("cutoff", "ds")
    )
    columns = {"series": "unique_id", "forecast": "forecast"}
    table = pd.DataFrame({ours: forecasts[theirs].to_numpy() for ours, theirs in columns.items()})
    step = (forecasts["ds"] - forecasts["cutoff"]).to_numpy()
    return table.assign(
        origin=at_origin["time"].array,
        step=step,
        last=at_origin["y"].array,
        actual=at_step["y"].array,
    )


def neural_peer(kind: type, train: pd.DataFrame, test: pd.DataFrame) -> tuple[pd.DataFrame, float]:
    """Train with the library's defaults, but on squared error and with each window standardised."""
    quiet = {"enable_progress_bar": False, "logger": False, "enable_model_summary": False}
    model = kind(
        HORIZON,
        input_size=INPUT,
        scaler_type="standard",
        loss=MSE(),
        valid_batch_size=2048,
        random_seed=0,
        **quiet,
    )
    columns = ["unique_id", "ds", "y"]
    library = NeuralForecast([model], freq=1)
    seconds = timed(library.fit, train[columns])[1]
    cuts = []
    for name, rows in test.groupby("unique_id"):
        windows = np.lib.stride_tricks.sliding_window_view(rows["y"].to_numpy()[:-HORIZON], INPUT)
        cutoff = np.arange(len(windows)) + INPUT - 1
        history = {
            "unique_id": cutoff.repeat(INPUT),
            "ds": (cutoff[:, None] + np.arange(1 - INPUT, 1)).ravel(),
        }
        forecast = library.predict(pd.DataFrame(history | {"y": windows.ravel()}))
        cuts.append(
            forecast.assign(
                cutoff=forecast["unique_id"], unique_id=name, forecast=forecast[kind.__name__]
            )
        )
    return as_backtest(pd.concat(cuts), test), seconds


def chronos(test: pd.DataFrame) -> pd.DataFrame:
    pipeline = BaseChronosPipeline.from_pretrained("amazon/chronos-2", device_map="cpu")
    rng, keys, contexts = np.random.default_rng(0), [], []
    for name, rows in test.groupby("unique_id"):
        for cutoff in rng.choice(
            np.arange(INPUT, len(rows) - HORIZON), CHRONOS_ORIGINS, replace=False
        ):
            keys += [(name, cutoff, cutoff + step) for step in range(1, HORIZON + 1)]
            contexts.append(rows["y"].to_numpy(np.float32)[: cutoff + 1][-CHRONOS_CONTEXT:])
    means = pipeline.predict_quantiles(contexts, prediction_length=HORIZON, batch_size=64)[1]
    forecasts = pd.DataFrame(keys, columns=["unique_id", "cutoff", "ds"])
    return as_backtest(
        forecasts.assign(forecast=np.concatenate([m.numpy().ravel() for m in means])), test
    )


def compare(train: pd.DataFrame, test: pd.DataFrame, summary: Callable) -> None:
    # The peers take one column, so ours get no more.
    train, test = (numbered(frame.dropna(subset="efficiency")) for frame in (train, test))
    results = {}
    for name in ("lstm", "transformer"):
        model, seconds = timed(fp.SLOForecaster(name, features=[]).fit, train)
        results[f"our {name}"] = model.backtest(test, quantiles=[]), seconds
    results |= {f"neuralforecast {k.__name__}": neural_peer(k, train, test) for k in (NHITS, LSTM)}

    def on_origins_of(other: pd.DataFrame) -> pd.DataFrame:
        keys = other[["series", "origin", "step"]]
        return pd.DataFrame(
            {name: summary(table.merge(keys), s) for name, (table, s) in results.items()}
        ).T

    show("Table V with peers", on_origins_of(results["neuralforecast LSTM"][0]))
    results["Chronos-2, zero-shot"] = chronos(test), np.nan
    show(
        "The same on Chronos-2's sample of origins",
        on_origins_of(results["Chronos-2, zero-shot"][0]),
    )
