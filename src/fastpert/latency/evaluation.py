"""Errors on later traces, per API and beside a per-API baseline."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from fastpert._arrays import Floats, ratio, split_by
from fastpert._quantiles import check_quantiles, quantile_name
from fastpert.errors import InputError
from fastpert.graph.traces import Traces
from fastpert.latency.objective import deviance
from fastpert.latency.regressor import FastPERTRegressor
from fastpert.latency.requests import check_traces
from fastpert.latency.summary import counted

ALL_APIS = "(all)"


def evaluate(
    model: FastPERTRegressor, train: Traces, test: Traces, quantiles: Sequence[float] = (0.5, 0.95)
) -> pd.DataFrame:
    """Score a fitted model on `test`, beside each API's mean and quantiles in `train`.

    Returns the table of `latency_errors`, and each error again as `baseline_...`.
    """
    return _beside_baseline([(model, train, test)], quantiles)


def evaluate_rolling(
    model: FastPERTRegressor,
    traces: Traces,
    quantiles: Sequence[float] = (0.5, 0.95),
    shares: Sequence[float] = (0.5, 0.6, 0.7, 0.8, 0.9),
) -> pd.DataFrame:
    """Fit a copy of the model on each of `rolling_splits`, and pool `evaluate`'s errors."""
    fits = (
        (clone(model).fit(train), train, test) for train, test in rolling_splits(traces, shares)
    )
    return _beside_baseline(fits, quantiles)


def rolling_splits(
    traces: Traces, shares: Sequence[float] = (0.5, 0.6, 0.7, 0.8, 0.9)
) -> Iterator[tuple[Traces, Traces]]:
    """Yield the earliest of each share of the requests, with those up to the next share."""
    order = np.argsort(check_traces(traces).start, kind="stable")
    cuts = [int(share * len(traces) + 1e-9) for share in (*shares, 1)]
    if len(cuts) < 2 or (np.diff([0, *cuts]) <= 0).any():
        raise InputError(
            f"shares={shares!r} leave a part of {len(traces):,} requests empty. They must rise "
            "between 0 and 1."
        )
    for cut, end in pairwise(cuts):
        yield traces[order[:cut]], traces[order[cut:end]]


def latency_errors(
    requests: pd.DataFrame, mean: Floats, quantiles: dict[float, Floats] | None = None
) -> pd.DataFrame:
    """Score any predictions for rows of `Traces.frame`, weighted by `sample_weight`.

    Returns a row per API and one for all. `mae_ms`, `mape`, `wape` and the Poisson `deviance`
    score the mean. MAPE leaves out latencies of 0, which `zero_latencies` counts. Each quantile
    has its pinball loss, which at 0.5 is half the MAE, and the share that it covers.
    """
    actual, weight = (requests[name].to_numpy() for name in ("latency_ms", "sample_weight"))
    mean, quantiles = np.asarray(mean), {q: np.asarray(x) for q, x in (quantiles or {}).items()}
    if shapes := {x.shape for x in (mean, *quantiles.values())} - {actual.shape, ()}:
        raise InputError(
            f"Predictions must be one number for each of the {len(actual):,} requests, not an "
            f"array of shape {shapes.pop()}."
        )
    error = np.abs(actual - mean)
    # Each score is a ratio of two weighted sums.
    terms: dict[str, tuple[Any, Any]] = {
        "mae_ms": (error, 1),
        "mape": (ratio(error, actual), actual > 0),
        "wape": (error, actual),
        "deviance": (2 * deviance(actual, np.maximum(mean, 0)), 1),
    }
    for level, predicted in quantiles.items():
        over = actual - predicted
        terms[f"{quantile_name(level)}_pinball_ms"] = (
            np.maximum(level * over, (level - 1) * over),
            1,
        )
        terms[f"{quantile_name(level)}_coverage"] = (over <= 1e-6 * actual, 1)
    api, names = pd.factorize(requests["api"].to_numpy(object), sort=True)

    def total(values: Any) -> Floats:
        sums = np.bincount(api, values * np.ones(len(api)), len(names))
        return np.append(sums, sums.sum())

    table = {"requests": total(1).astype(int), "zero_latencies": total(actual == 0).astype(int)}
    table |= {k: ratio(total(weight * a), total(weight * b), np.nan) for k, (a, b) in terms.items()}
    return pd.DataFrame(table, pd.Index([*names, ALL_APIS], name="api"))


def per_api_baseline(train: pd.DataFrame, apis: pd.Series, levels: Floats) -> Floats:
    """Return each API's weighted mean and quantiles in `train`; for an unseen one, everyone's."""
    api, names = pd.factorize(train["api"].to_numpy(object))
    latency, weight = (train[name].to_numpy() for name in ("latency_ms", "sample_weight"))
    table = [
        [
            np.average(latency[rows], weights=weight[rows]),
            *np.quantile(latency[rows], levels, weights=weight[rows], method="inverted_cdf"),
        ]
        for rows in (*split_by(api, len(names)), slice(None))
    ]
    return np.array(table)[pd.Index(names).get_indexer(apis.to_numpy(object))]


def scored_requests(model: FastPERTRegressor, traces: Traces) -> Traces:
    """Return the requests that count under a model's policy on failures."""
    kept = check_traces(traces)[counted(traces, model._fitted().method) > 0]
    if not len(kept):
        raise InputError(f"None of the {len(traces):,} requests succeeded with a weight above 0.")
    return kept


def _beside_baseline(fits: Any, quantiles: Sequence[float]) -> pd.DataFrame:
    levels = check_quantiles(quantiles)
    frames, ours, theirs = [], [], []
    for model, train, test in fits:
        test = scored_requests(model, test)
        frames.append(test.frame)
        ours.append(
            np.column_stack([model.predict(test), model.predict_quantiles(test, quantiles)])
        )
        theirs.append(
            per_api_baseline(scored_requests(model, train).frame, test.frame["api"], levels)
        )
    model_errors, baseline = (
        latency_errors(pd.concat(frames), table[:, 0], dict(zip(levels, table.T[1:], strict=True)))
        for table in (np.vstack(ours), np.vstack(theirs))
    )
    return model_errors.join(baseline.iloc[:, 2:].add_prefix("baseline_"))
