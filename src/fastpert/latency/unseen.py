"""Stand-ins for APIs and tasks that a model never saw. Each one says so in a warning."""

import numpy as np
import pandas as pd

from fastpert._arrays import Floats, Ints, ratio
from fastpert.errors import listed, warn
from fastpert.graph.tasks import LAST, Tasks
from fastpert.graph.traces import Traces
from fastpert.latency.fitted import Fitted


def estimate_unseen(fitted: Fitted, traces: Traces) -> Floats:
    """Return a mean for requests of unseen APIs, from which spans they have, not their times.

    A span adds what its operation, or else its service, adds to a training request on average.
    A request with no known service gets the mean of all training requests.
    """
    warn(
        f"The model has not seen the API of {len(traces):,} requests: "
        f"{listed(traces.frame['api'].unique())}. They are estimated from the services that they "
        "call, or else from all training requests; refresh or refit the model to learn them."
    )
    return _from_calls(fitted, traces.tasks)


def _from_calls(fitted: Fitted, tasks: Tasks) -> Floats:
    traffic, kinds = fitted.traffic, tasks.kinds
    spans = traffic.count.sum(axis=0) * (fitted.kinds["stage"].to_numpy() == LAST)
    known = fitted.kinds.assign(ms=traffic.path_work.sum(axis=0), spans=spans)
    added = np.full(len(kinds), np.nan)
    for keys in (["service"], ["service", "operation"]):
        sums = kinds[keys].join(known.groupby(keys)[["ms", "spans"]].sum(), on=keys)
        mine = ratio(sums["ms"].to_numpy(), sums["spans"].to_numpy(), np.nan)
        added = np.where(np.isnan(mine), added, mine)
    added *= kinds["stage"].to_numpy() == LAST  # A span has one last task.
    total = tasks.total(np.nan_to_num(added)[tasks.kind])
    return np.where(total > 0, total, traffic.apis["latency"].sum() / traffic.apis["weight"].sum())


def relative_latencies(fitted: Fitted) -> Floats:
    """Return the sorted latencies of sampled training requests, each over its own stand-in."""
    tasks = fitted.traffic.tasks
    latency = tasks.total(tasks.delay * tasks.weights("critical"))
    return np.sort(ratio(latency, _from_calls(fitted, tasks), 1.0)[fitted.traffic.drawn], axis=None)


def typical_delays(fitted: Fitted, traces: Traces, unseen: Ints) -> Floats:
    """Return a delay for each of the traces' kinds: its service's typical one, or anyone's."""
    kinds, seen = traces.tasks.kinds, np.unique(fitted.traffic.count.indices)
    if len(unseen):
        names = kinds.iloc[np.unique(unseen)]
        warn(
            f"The model has not seen {len(unseen):,} tasks, of "
            f"{listed((names['service'] + ' ' + names['operation']).unique())}. They get the "
            "typical delay of their service, or of all services."
        )
    usual = pd.Series(fitted.usual[seen], fitted.kinds["service"].iloc[seen])
    typical = usual.groupby(level=0).median().reindex(kinds["service"])
    return typical.fillna(usual.median()).to_numpy()
