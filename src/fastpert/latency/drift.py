"""How far recent traces have moved from what a model knows."""

import numpy as np
import pandas as pd
from scipy import special

from fastpert._arrays import ratio
from fastpert._quantiles import check_quantiles, quantile_name
from fastpert.graph.traces import Traces
from fastpert.latency.evaluation import ALL_APIS, latency_errors
from fastpert.latency.regressor import FastPERTRegressor
from fastpert.latency.requests import check_traces
from fastpert.latency.summary import counted

_SURE = 0.999
_NOTABLE_MISS, _NOTABLE_BIAS, _NOTABLE_CALLS = 0.02, 1.2, 0.05
_NOTABLE_FAILURES = 0.25


def drift_report(model: FastPERTRegressor, traces: Traces, quantile: float = 0.95) -> pd.DataFrame:
    """Compare recent traces with a model, by API.

    Returns:
        `requests`; the shares with a graph not among the sampled training traces (`new_shapes`)
        and with a task never seen (`new_calls`); `mae_ms` and `wape`; `bias`, measured over
        predicted latency; the quantile's coverage; the share that `failed`, which by default the
        other columns leave out; and a `status`: "failing" if that is over a quarter, "new API",
        "new calls", "slower", "faster" or "ok". `refresh` takes in all changes but the first.
    """
    everything = check_traces(traces).frame
    everything = everything[everything["sample_weight"] > 0]
    by_api, weight = everything["api"].astype(object), everything["sample_weight"]
    failed = (weight * everything["error"]).groupby(by_api).sum() / weight.groupby(by_api).sum()
    scored = traces[counted(traces, model._fitted().method) > 0]
    table = _compared(model, scored, quantile).reindex(failed.index)
    table.insert(len(table.columns) - 1, "failed", failed)
    return table.assign(
        requests=table["requests"].fillna(0).astype(int),
        status=table["status"].mask(failed > _NOTABLE_FAILURES, "failing"),
    ).rename_axis("api")


def _compared(model: FastPERTRegressor, traces: Traces, quantile: float) -> pd.DataFrame:
    fitted = model._fitted()
    tasks, frame = traces.tasks, traces.frame
    level, covers = float(check_quantiles(quantile)[0]), f"{quantile_name(quantile)}_coverage"
    known = frame["api"].isin(fitted.apis).to_numpy()
    mean, upper = np.full((2, len(traces)), np.nan)
    mean[known], upper[known] = (
        model.predict(traces[known]),
        model.predict_quantiles(traces[known], level)[:, 0],
    )
    errors = latency_errors(frame[known], mean[known], {level: upper[known]}).drop(ALL_APIS)
    values = pd.DataFrame(
        {
            "new_shapes": ~np.isin(tasks.shapes(), fitted.traffic.shapes, kind="sort"),
            "new_calls": tasks.total(
                (~tasks.kinds.index.isin(fitted.kinds.index))[tasks.kind].astype(int)
            )
            > 0,
            "measured": traces.latency,
            "predicted": mean,
            "well_within": traces.latency < upper / _NOTABLE_BIAS,
        }
    )
    api, weight = frame["api"].astype(object), frame["sample_weight"]
    total = weight.groupby(api).sum()
    means = values.mul(weight, axis=0).groupby(api).sum().div(total, axis=0)
    table = means[["new_shapes", "new_calls"]].join(errors[["mae_ms", "wape", covers]])
    table.insert(0, "requests", api.value_counts())
    table.insert(
        5, "bias", ratio(means["measured"].to_numpy(), means["predicted"].to_numpy(), np.nan)
    )
    intervals = (
        pd.Series(traces.metrics.intervals(traces.start, fitted.method.join)).groupby(api).nunique()
    )
    size = fitted.calibration.effective_size(
        (total**2 / (weight**2).groupby(api).sum()).to_numpy(), intervals.to_numpy()
    )
    noise = special.ndtri(_SURE) / np.sqrt(size)
    miss = np.maximum(noise * np.sqrt(level * (1 - level)), _NOTABLE_MISS)
    off = np.maximum(1 + noise * table["wape"] * 1.5, _NOTABLE_BIAS)
    table["status"] = np.select(
        [
            ~table.index.isin(fitted.apis),
            table["new_calls"] > _NOTABLE_CALLS,
            (table[covers] < level - miss) | (table["bias"] > off),
            (means["well_within"] > level + miss) | (table["bias"] < 1 / off),
        ],
        ["new API", "new calls", "slower", "faster"],
        "ok",
    )
    return table
