"""The intervals of a long recording that a sample must not miss.

One incident in weeks may be all that shows what a busy service does.
"""

import numpy as np
import pandas as pd

from fastpert._arrays import Ints, positions_in
from fastpert.latency.method import Method
from fastpert.latency.rows import thinned
from fastpert.latency.sensors import capacity_of, queueing
from fastpert.latency.summary import Summary
from fastpert.tables.metrics import Metrics

SLOPE_ENTRIES = 2**21  # Of (group, kind), that slopes and stalls are fitted on.
_MOST, _MOST_PER_SERVICE = 128, 12
_SPREADS = 2  # Standard deviations above its service's mean, for a reading to be unusual.


def learned_part(summary: Summary, metrics: Metrics, method: Method) -> tuple[Summary, pd.Series]:
    """Return a sample of the intervals, and weights for all that undo its favour for incidents."""
    times = np.unique(summary.groups["interval"])
    weight = pd.Series(1.0, times)
    if summary.count.nnz <= SLOPE_ENTRIES:
        return summary, weight
    favoured = _incidents(metrics, method, times, summary.kinds["service"])
    learned = thinned(summary, SLOPE_ENTRIES, favoured)
    others = [np.setdiff1d(x, favoured) for x in (learned.groups["interval"], times)]
    weight.loc[favoured] = max(len(others[0]), 1) / max(len(others[1]), 1)
    return learned, weight


def _incidents(metrics: Metrics, method: Method, times: Ints, traced: pd.Series) -> Ints:
    """Return those of the sorted intervals in which a traced service was far busier than usual."""
    if method.utilization is None or method.utilization not in metrics.values:
        return times[:0]
    service, values = metrics.sample_service, metrics.values[method.utilization]
    summed = pd.Series(values).groupby(service).agg(["mean", "std"])
    mean, spread = summed[metrics.services.isin(traced)].reindex(summed.index).to_numpy().T
    at = np.flatnonzero(values > (mean + _SPREADS * spread)[service])
    capacity = capacity_of(service, values, len(mean), method.utilization)[service[at]]
    rise = queueing(values[at] / capacity) / queueing(mean[service[at]] / capacity)
    at = at[np.argsort(-rise, kind="stable")]
    interval = metrics.intervals(metrics.time[at], method.join)
    found = pd.DataFrame({"service": service[at], "interval": interval})
    found = found[positions_in(times, interval) >= 0].drop_duplicates()
    return np.asarray(found.groupby("service").head(_MOST_PER_SERVICE)["interval"].unique()[:_MOST])
