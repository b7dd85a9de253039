"""From a summary of traces to a fitted model."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fastpert._arrays import Floats, positions_in, ratio, spaced, split_by
from fastpert._progress import progress_bar
from fastpert.latency.boosting import Problem, boost
from fastpert.latency.calibration import Calibration, Observed, calibrate
from fastpert.latency.curve_learner import CurveLearner
from fastpert.latency.curves import Curves
from fastpert.latency.demand import unloaded_services
from fastpert.latency.fitted import Fitted
from fastpert.latency.losses import make_loss
from fastpert.latency.method import Method
from fastpert.latency.recency import best_half_life, recency
from fastpert.latency.rows import LEAST_DELAY, make_rows, metric_sources, thinned
from fastpert.latency.sensors import Sensors
from fastpert.latency.stalls import find_stalls
from fastpert.latency.summary import Summary
from fastpert.latency.traffic import Met, blend, describe
from fastpert.latency.trees import TreeLearner, Trees
from fastpert.tables.metrics import STALE_STEPS, Metrics

# Entries of (group, kind) that slopes are fitted on, and that trees are grown on.
_SLOPE_ENTRIES, _TREE_ENTRIES = 2**21, 2**17
_LEAST_INTERVALS = 8  # With fewer, none can be spared for validation.
_CHECKED_APIS, _CHECKED_INTERVALS, _CHECKED_DRAWS = 24, 96, 256


def fit_summary(summary: Summary, metrics: Metrics, method: Method, progress: bool) -> Fitted:
    """Fit on the earlier intervals to choose the rounds and calibrate, then on all of them."""
    requests = summary.groups.groupby("interval")["weight"].sum()
    earlier = (
        np.searchsorted(requests.cumsum() / requests.sum(), 1 - method.validation_fraction) + 1
    )
    rounds, calibration = int(method.n_estimators), Calibration()
    with progress_bar(None, "Fitting", progress, 2 * rounds) as bar:
        if method.validation_fraction and len(requests) >= _LEAST_INTERVALS:
            cut = requests.index[np.clip(earlier, 2, len(requests) - 1)]
            later = summary.take(np.flatnonzero(summary.groups["interval"] >= cut))
            trial = _fit(summary.before(cut), later, metrics, method, rounds, bar)
            rounds, calibration = trial.rounds, _calibrate(trial, summary, cut, metrics)
        return replace(_fit(summary, None, metrics, method, rounds, bar), calibration=calibration)


def _fit(
    summary: Summary, later: Summary | None, metrics: Metrics, method: Method, rounds: int, bar: Any
) -> Fitted:
    learned = thinned(summary, _SLOPE_ENTRIES)
    sources = metric_sources(summary, metrics, method)
    rows = make_rows(learned, metrics, method, sources)
    usual = _usual(summary)
    sensors = Sensors.of(rows, method, metrics.usual_step)
    kind = CurveLearner if method.loss == "deviance" else TreeLearner
    learner = kind(rows, summary.kinds, sensors, usual, method)

    def problem(part: Summary) -> Problem:
        part = thinned(part, _TREE_ENTRIES)
        its = rows if part is learned else make_rows(part, metrics, method, sources)
        loss = make_loss(part, its, usual, method)
        return Problem(learner.features(its), learner.start(its), loss)

    booster = None
    if (settings := learner.settings()) is not None:
        valid = None if later is None else _known(later, summary)
        valid_problem = problem(valid) if valid is not None else None
        booster, kept = boost(problem(learned), valid_problem, rounds, settings, method, bar)
        rounds = kept if booster is not None else rounds
    compiled, response = learner.compile(booster, rounds)
    floor, stalled = np.zeros(rows.kinds), np.zeros(len(rows))
    if isinstance(compiled, Curves):
        floor, stalled = find_stalls(rows, response, usual)
    met = Met(learned, rows, response, stalled, floor)
    half_life = (
        best_half_life(learned, rows, met.slowdown)
        if isinstance(method.half_life, str)
        else method.half_life
    )
    draws = {} if later is None else {"most_draws": _CHECKED_DRAWS}
    return Fitted(
        method=method,
        sensors=sensors,
        curves=compiled if isinstance(compiled, Curves) else None,
        trees=compiled if isinstance(compiled, Trees) else None,
        usual=usual,
        traffic=describe(summary, recency(summary, half_life), met, **draws),
        calibration=Calibration(),
        rounds=rounds,
        max_age=int(np.median(metrics.max_age))
        if len(metrics.max_age)
        else STALE_STEPS * metrics.usual_step,
        aliases=dict(metrics.aliases),
        until=int(summary.groups["interval"].max()),
        unloaded=[] if later is not None else unloaded_services(metrics, method.utilization),
        queries=dict(metrics.queries),
    )


def _usual(summary: Summary) -> Floats:
    return np.maximum(ratio(summary.delay.sum(axis=0), summary.count.sum(axis=0)), LEAST_DELAY)


def _known(later: Summary, earlier: Summary) -> Summary | None:
    """Return, in order of time, the later groups whose APIs the earlier ones have."""
    known = np.flatnonzero(later.groups["api"].isin(earlier.groups["api"].unique()))
    order = np.argsort(later.groups["interval"].to_numpy()[known], kind="stable")
    return later.take(known[order]) if len(known) else None


def _calibrate(trial: Fitted, summary: Summary, cut: int, metrics: Metrics) -> Calibration:
    frame = summary.sample.frame
    code, interval = frame["api"].array.codes, frame["interval"].to_numpy()
    sampled = np.bincount(code[interval < cut], minlength=len(trial.apis))
    apis = np.sort(
        np.argsort(-sampled, kind="stable")[: min(_CHECKED_APIS, np.count_nonzero(sampled))]
    )
    if not len(apis):
        return Calibration()
    halves = (np.unique(interval[interval < cut]), np.unique(interval[interval >= cut]))
    times = np.concatenate([half[spaced(len(half), _CHECKED_INTERVALS)] for half in halves])
    state, api = positions_in(times, interval), positions_in(apis, code)
    rows = np.flatnonzero((state >= 0) & (api >= 0))
    if not len(rows):
        return Calibration()
    view = trial.view(apis)
    latencies = view.replay.latencies(view.slowdowns(trial.read(metrics, view.services, times)))
    weight, latency = (frame[name].to_numpy()[rows] for name in ("weight", "latency"))
    return calibrate(
        latencies,
        view.usual,
        Observed(state[rows], api[rows], latency, weight, interval[rows] >= cut),
    )


def refreshed(fitted: Fitted, summary: Summary, metrics: Metrics) -> Fitted:
    """Return the model with later traffic added, and its response to the metrics as it was."""
    method, known = fitted.method, fitted.kinds
    summary = summary.with_kinds(
        pd.concat([known, summary.kinds[~summary.kinds.index.isin(known.index)]])
    )
    weight = recency(summary, None)
    learned = thinned(summary, _SLOPE_ENTRIES)
    rows = make_rows(learned, metrics, method, metric_sources(summary, metrics, method))
    response, old = np.ones(len(rows)), np.flatnonzero(rows.kind < len(known))
    for mine in split_by(rows.interval[old] // 64, len(rows.times) // 64 + 1):
        mine = old[mine]
        (kinds, kind), (times, time) = (
            np.unique(x[mine], return_inverse=True) for x in (rows.kind, rows.interval)
        )
        if len(mine):
            services = fitted.services_seen_by(kinds)
            readings = fitted.read(metrics, services, rows.times[times])
            response[mine] = fitted.responses(kinds, services, readings)[kind, time]
    usual = np.append(fitted.usual, _usual(summary)[len(known) :])
    floor = np.pad(fitted.traffic.floor, (0, len(usual) - len(known)))
    stalled = find_stalls(rows, response, usual)[1] if fitted.curves else np.zeros(len(rows))
    new = describe(summary, weight, Met(learned, rows, response, stalled, floor))
    # The memory stays as long as it was: new requests push out their own weight of old ones.
    share = new.apis["weight"].sum() / fitted.traffic.apis["weight"].sum()
    traffic = blend(fitted.traffic, new, 1.0 if method.half_life is None else float(np.exp(-share)))
    return replace(
        fitted,
        traffic=traffic,
        until=max(fitted.until, int(rows.times[-1])),
        usual=usual,
    )
