"""The rows of the latency tables. Each model's `predict` gives a mean, a median and a p95.

A model with one output gives it as both mean and median, and NaN for the p95.
"""

import lightgbm
import numpy as np
import pandas as pd

import fastpert as fp
from fastpert.latency.evaluation import per_api_baseline

LEVELS = np.array([0.5, 0.95])
MOST_COLUMNS = 2000


def point(values: np.ndarray) -> np.ndarray:
    return np.column_stack([values, values, np.full(len(values), np.nan)])


class PerAPI:
    """Each API's own mean, or its median and p95."""

    def __init__(self, statistic: str) -> None:
        self.statistic = statistic

    def fit(self, train: fp.Traces) -> None:
        self.frame = train.frame

    def predict(self, test: fp.Traces) -> np.ndarray:
        table = per_api_baseline(self.frame, test.frame["api"], LEVELS)
        return point(table[:, 0]) if self.statistic == "mean" else table[:, [1, 1, 2]]


class GBDT:
    """LightGBM on the API and every metric of every service, with early stopping.

    The paper's baseline has squared loss; `quantiles` trains a model per level instead.
    """

    def __init__(self, quantiles: bool) -> None:
        self.objectives = (
            [{"objective": "quantile", "alpha": q} for q in LEVELS] if quantiles else [{}]
        )

    def features(self, traces: fp.Traces) -> np.ndarray:
        metrics = traces.metrics
        interval, times = pd.factorize(metrics.intervals(traces.start, "containing"))
        services = np.tile(metrics.services.get_indexer(self.services), len(times))
        values = metrics.at(services, times.repeat(len(self.services)), self.names, "containing")
        api = self.apis.get_indexer(traces.frame["api"])
        return np.column_stack([api, values.reshape(len(times), -1)[interval]]).astype(np.float32)

    def fit(self, train: fp.Traces) -> None:
        self.apis = pd.Index(train.frame["api"].unique())
        self.names = [n for n in train.metrics.values if not n.endswith(("_rt", "_mcr"))]
        calls = train.tasks.kinds["service"].iloc[train.tasks.kind[::7]].value_counts()
        measured = calls.index[calls.index.isin(train.metrics.services)]
        self.services = measured.append(train.metrics.services.difference(measured))
        self.services = self.services[: MOST_COLUMNS // len(self.names)]
        features, latency, cut = self.features(train), train.latency, int(0.88 * len(train))
        self.boosters = []
        for objective in self.objectives:
            params = objective | {"verbosity": -1, "seed": 0}
            early, late, everything = (
                lightgbm.Dataset(features[part], latency[part], categorical_feature=[0])
                for part in (slice(cut), slice(cut, None), slice(None))
            )
            stop = lightgbm.early_stopping(30, verbose=False)
            rounds = lightgbm.train(params, early, 500, [late], callbacks=[stop]).best_iteration
            # One quiet validation period shouldn't leave the baseline with no trees at all.
            self.boosters.append(lightgbm.train(params, everything, max(rounds, 30)))

    def predict(self, test: fp.Traces) -> np.ndarray:
        features = self.features(test)
        columns = [booster.predict(features) for booster in self.boosters]
        return point(columns[0]) if len(columns) == 1 else np.column_stack([columns[0], *columns])


class FastPERT:
    def __init__(self, model: fp.FastPERTRegressor) -> None:
        self.model = model

    def fit(self, train: fp.Traces) -> None:
        self.model.fit(train)

    def predict(self, test: fp.Traces) -> np.ndarray:
        if self.model.loss == "squared":
            return point(self.model.predict(test))
        return np.column_stack(
            [self.model.predict(test), self.model.predict_quantiles(test, LEVELS)]
        )
