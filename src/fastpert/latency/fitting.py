"""From a summary of traces to a fitted, calibrated model."""

from dataclasses import replace

import numpy as np

from fastpert._arrays import Ints, positions_in, spaced
from fastpert._kernels import side_by_side
from fastpert._progress import progress_bar
from fastpert.latency.backlog import without_backlogs
from fastpert.latency.boosting import least_rounds
from fastpert.latency.calibrating import Observed, calibrate
from fastpert.latency.calibration import Calibration
from fastpert.latency.demand import unloaded_services
from fastpert.latency.fitted import Fitted
from fastpert.latency.method import Method
from fastpert.latency.releases import up_to_date
from fastpert.latency.summary import Sample, Summary
from fastpert.latency.traffic import MOST_REPLAYED
from fastpert.latency.training import Training
from fastpert.latency.variants import with_variants
from fastpert.tables.metrics import Metrics

_LEAST_INTERVALS = 8  # With fewer, none can be spared for validation.
_CHECKED_APIS, _CHECKED_INTERVALS, _CHECKED_DRAWS = 24, 96, 256
_CHECKED_UNUSUAL = 32


def fit_summary(summary: Summary, metrics: Metrics, method: Method, progress: bool) -> Fitted:
    """Fit on the requests that met no backlog, at the speed of the latest release."""
    summary, releases = up_to_date(without_backlogs(summary, metrics, method), metrics, method)
    summary, variants = with_variants(summary, metrics, method)
    return replace(
        _fit(summary, metrics, method, progress),
        unloaded=unloaded_services(metrics, method.utilization),
        releases=releases,
        variants=variants,
    )


def _fit(summary: Summary, metrics: Metrics, method: Method, progress: bool) -> Fitted:
    """Train on all intervals, beside a trial on the earlier ones that stops and calibrates it."""
    most, cut = int(method.n_estimators), _first_validated(summary, method.validation_fraction)
    with progress_bar(None, "Fitting", progress, 2 * most) as bar:

        def trained(part: Summary, later: Summary | None, rounds: int) -> tuple[Training, int]:
            training = Training(part, later, metrics, method, bar)
            return training, training.grow(rounds)

        def finished(training: Training, rounds: int) -> tuple[Fitted, bool]:
            return training.model(training.grow(max(rounds, least_rounds(method))))

        if cut is None:
            return finished(*trained(summary, None, most))[0]
        earlier = summary.before(cut)
        later = summary.take(np.flatnonzero(summary.groups["interval"] >= cut))
        (trial, rounds), (whole, _) = side_by_side(
            lambda: trained(earlier, later, most),
            lambda: trained(summary, None, least_rounds(method)),
        )
        unusual = whole.learner.unusual
        draws = max(_CHECKED_DRAWS, MOST_REPLAYED // summary.groups["api"].nunique())
        calibration, (fitted, drifted) = side_by_side(
            lambda: _calibrate(
                trial.model(rounds, draws)[0], summary.sample, cut, metrics, unusual
            ),
            lambda: finished(whole, rounds),
        )
    if drifted:
        # Something changed for good, so the trial's errors are partly those of another time.
        recent = summary.sample.take(np.flatnonzero(summary.sample.frame["interval"] >= cut))
        calibration = _calibrate(fitted, recent, fitted.until + 1, metrics, unusual)
    return replace(fitted, calibration=calibration)


def _first_validated(summary: Summary, share: float) -> int | None:
    requests = summary.groups.groupby("interval")["weight"].sum()
    if not share or len(requests) < _LEAST_INTERVALS:
        return None
    earlier = np.searchsorted(requests.cumsum() / requests.sum(), 1 - share) + 1
    return int(requests.index[np.clip(earlier, 2, len(requests) - 1)])


def _calibrate(
    trial: Fitted, sample: Sample, cut: int, metrics: Metrics, unusual: Ints
) -> Calibration:
    """Check a model on sampled traces, of which it never saw those from the `cut` on.

    Evenly spaced intervals would miss a long recording's incidents, so `unusual` ones join them.
    """
    frame = sample.frame
    code, interval = frame["api"].array.codes, frame["interval"].to_numpy()
    sampled = np.bincount(code[interval < cut], minlength=len(trial.apis))
    apis = np.sort(
        np.argsort(-sampled, kind="stable")[: min(_CHECKED_APIS, np.count_nonzero(sampled))]
    )
    if not len(apis):
        return Calibration()
    halves = (np.unique(interval[interval < cut]), np.unique(interval[interval >= cut]))
    times = np.concatenate([half[spaced(len(half), _CHECKED_INTERVALS)] for half in halves])
    fair = np.isin(interval, times)
    times = np.union1d(times, unusual[np.isin(unusual, interval)][:_CHECKED_UNUSUAL])
    state, api = positions_in(times, interval), positions_in(apis, code)
    rows = np.flatnonzero((state >= 0) & (api >= 0))
    view = trial.view(apis)
    readings = trial.read(metrics, view.services, times)
    if trial.sensors.main >= 0:
        # The trial can only guess at a load that came later. The final model has learned it.
        thin = trial.evidence(view.services, readings)[1][:, trial.sensors.main]
        guessed = view.touches @ (thin & (times >= cut)).astype(float) > 0
        rows = rows[~guessed[api[rows], state[rows]]]
    if not fair[rows].any():
        return Calibration()
    latencies = view.replayed(view.responses(readings))
    weight, latency = (frame[name].to_numpy()[rows] for name in ("weight", "latency"))
    seen = Observed(state[rows], api[rows], latency, weight, interval[rows] >= cut, fair[rows])
    return calibrate(latencies, view.usual, seen)
