"""Overloads whose backlog outlasted them, which say nothing about latency under a utilisation."""

import numpy as np

from fastpert._arrays import Bools, Floats, Ints
from fastpert._sparse import summing
from fastpert.errors import listed, warn
from fastpert.latency.method import Method
from fastpert.latency.sensors import capacity_of
from fastpert.latency.summary import Summary
from fastpert.tables.metrics import STALE_STEPS, Metrics

_SATURATED, _RECOVERED = 0.95, 0.8
_LEAST_WORK = 0.25  # Of a usual interval.
_SLOW = 3  # Times a service's median interval.


def without_backlogs(summary: Summary, metrics: Metrics, method: Method) -> Summary:
    """Leave out the requests that met a backlog, and say how many.

    A service stays slow after an overload until its queue has drained, though its utilisation
    looks normal again. Kept, those requests would be slow in every state, and no plan could help.
    """
    name = method.utilization or ""
    if method.loss == "squared" or name not in metrics.values or not len(metrics.time):
        return summary
    owner, values = metrics.sample_service, metrics.values[name]
    capacity = capacity_of(owner, values, len(metrics.services), name)
    if not len(saturated := np.unique(owner[values >= _SATURATED * capacity[owner]])):
        return summary
    groups, kinds = summary.groups, summary.kinds
    times, interval = np.unique(groups["interval"].to_numpy(), return_inverse=True)
    api = groups["api"].array.codes
    met, services = np.zeros((len(times), api.max() + 1), bool), []
    by_interval, usual = summing(interval, len(times)), summary.usual
    count, delay = ((by_interval @ matrix).tocsc() for matrix in (summary.count, summary.delay))
    by_api = (summing(api, met.shape[1]) @ summary.count).tocsc()
    sides = [metrics.services.get_indexer(kinds[side]) for side in ("service", "callee")]
    stretches = np.cumsum(np.diff(times, prepend=times[0]) > STALE_STEPS * metrics.usual_step)
    for service in saturated:
        mine = np.flatnonzero((sides[0] == service) | (sides[1] == service))
        spent, work = delay[:, mine].sum(axis=1), count[:, mine] @ usual[mine]
        if len(traced := np.flatnonzero(work)):
            reading = metrics.at(np.full(len(traced), service), times[traced], [name], method.join)
            share, stretch = reading[:, 0] / capacity[service], stretches[traced]
            if (behind := _behind(spent[traced], work[traced], share, stretch)).any():
                met[traced[behind]] |= by_api[:, mine].sum(axis=1) > 0
                services.append(metrics.services[service])
    rest, left_out = summary.without(met, spared=True)
    if left_out:
        warn(
            f"{left_out:,} of {groups['traces'].sum():,.0f} requests met the backlog of an "
            f"overload of {listed(services)}, and are left out. The model describes services that "
            "keep up with their load."
        )
    return rest or summary


def _behind(spent: Floats, work: Floats, utilization: Floats, stretch: Ints) -> Bools:
    """Mark runs of slow intervals, from their saturation on, that go on after it has ended."""
    slow = spent / work > _SLOW * np.median(spent / work)
    saturated = utilization >= _SATURATED
    goes_on = np.append(False, (slow | saturated)[:-1] & (np.diff(stretch) == 0)) & slow
    run = np.cumsum(~goes_on)
    since = np.maximum.accumulate(run * saturated) == run
    # A few requests at the edge of an interval show no backlog.
    afterwards = np.bincount(run, work * since * (utilization < _RECOVERED))
    return np.asarray(since & (afterwards > _LEAST_WORK * np.average(work, weights=work))[run])
