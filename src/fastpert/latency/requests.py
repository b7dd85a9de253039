"""Answers for each request of some `Traces`, worked out once per API and metric interval."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fastpert._arrays import Floats, Ints, ratio, split_by
from fastpert._kernels import in_threads
from fastpert.errors import InputError, listed, warn
from fastpert.graph.traces import Traces
from fastpert.latency.fitted import Fitted
from fastpert.latency.summary import own_work
from fastpert.latency.units import check_unit
from fastpert.latency.unseen import estimate_unseen, relative_latencies, typical_delays
from fastpert.latency.variants import own_kinds
from fastpert.latency.view import View

_VALUES_AT_ONCE = 2**21  # Keeps a chunk's work in the processor's cache.
_NOTABLE_SHARE = 0.05  # Of the requests, when metrics are missing.


@dataclass(frozen=True)
class Chunk:
    """Some requests, and the readings of their intervals. `api` and `state` place each request."""

    view: View
    readings: Floats
    requests: Ints
    api: Ints
    state: Ints

    def distribution(self) -> Floats:
        """Return states by APIs by sorted draws of latency."""
        return self.view.distribution(self.readings)


def check_traces(traces: object) -> Traces:
    """Refuse anything but `Traces`."""
    if not isinstance(traces, Traces):
        raise InputError(
            f"Expected Traces, not {type(traces).__name__}. Make them from a span table with "
            "fp.TracePERTGraph().build(spans, metrics)."
        )
    return traces


def _apis(fitted: Fitted, traces: Traces) -> Ints:
    """Check traces, and return the model's API for each, or -1."""
    names = check_traces(traces).frame["api"].array
    check_unit(fitted, traces.metrics)
    return fitted.apis.get_indexer(names.categories)[names.codes]


def answer(
    fitted: Fitted, traces: Traces, work: Callable[[Chunk], Floats], width: int, draws: bool
) -> tuple[Floats, Ints]:
    """Return `work`'s values for every request, and the requests of APIs that the model lacks."""
    api = _apis(fitted, traces)
    interval = traces.metrics.intervals(traces.start, fitted.method.join)
    result, lacking = np.empty((len(traces), width)), []
    jobs = []
    for view, requests in fitted.blocks(api, interval, draws):
        state, times = pd.factorize(interval[requests], sort=True)
        at_once = max(8, _VALUES_AT_ONCE // (view.replay.size if draws else view.replay.mean.size))
        for i, mine in enumerate(split_by(state // at_once, -(-len(times) // at_once))):
            jobs.append(
                (
                    view,
                    times[i * at_once : (i + 1) * at_once],
                    requests[mine],
                    state[mine] % at_once,
                )
            )

    def run(job: tuple[View, Ints, Ints, Ints]) -> None:
        view, times, requests, state = job
        readings = fitted.read(traces.metrics, view.services, times)
        chunk = Chunk(view, readings, requests, np.searchsorted(view.apis, api[requests]), state)
        result[requests] = work(chunk)
        if (missing := view.missing(readings)).any():
            affected = (view.touches @ missing.astype(float) > 0)[chunk.api, state]
            lacking.append((affected.sum(), view.services[missing.any(axis=1)]))

    list(in_threads(run, jobs))
    if (count := sum(n for n, _ in lacking)) > _NOTABLE_SHARE * len(traces):
        services = fitted.sensors.services[np.unique(np.concatenate([s for _, s in lacking]))]
        warn(
            f"{count:,} of {len(traces):,} requests have no fresh metrics for {listed(services)}. "
            "Those services are taken to be as in training."
        )
    return result, np.flatnonzero(api < 0)


def means(fitted: Fitted, traces: Traces) -> Floats:
    """Return each request's expected latency, from its API and the metrics."""

    def work(chunk: Chunk) -> Floats:
        return chunk.view.mean(chunk.readings)[chunk.api, chunk.state, None]

    result, unseen = answer(fitted, traces, work, 1, draws=False)
    if len(unseen):
        result[unseen, 0] = estimate_unseen(fitted, traces[unseen])
    return result[:, 0]


def quantiles(fitted: Fitted, traces: Traces, levels: Floats) -> Floats:
    """Return requests by levels."""

    def work(chunk: Chunk) -> Floats:
        view = chunk.view
        return view.read_levels(chunk.distribution(), view.levels(levels))[chunk.state, chunk.api]

    result, unseen = answer(fitted, traces, work, len(levels), draws=True)
    if len(unseen):
        spread = np.quantile(relative_latencies(fitted), levels)
        result[unseen] = estimate_unseen(fitted, traces[unseen])[:, None] * spread
    return result


def exceedances(fitted: Fitted, traces: Traces, limit: Floats) -> Floats:
    """Return each request's chance of taking longer than its limit."""

    def work(chunk: Chunk) -> Floats:
        return chunk.view.exceedance(
            chunk.distribution(), chunk.state, chunk.api, limit[chunk.requests]
        )[:, None]

    result, unseen = answer(fitted, traces, work, 1, draws=True)
    if len(unseen):
        spread = relative_latencies(fitted)
        room = ratio(limit[unseen], estimate_unseen(fitted, traces[unseen]), np.inf)
        result[unseen, 0] = 1 - np.searchsorted(spread, room, "right") / len(spread)
    return result[:, 0]


def own_graph_means(fitted: Fitted, traces: Traces) -> Floats:
    """Return each request's expected latency given its own graph, whose delays are not used."""
    api, tasks, method = _apis(fitted, traces), traces.tasks, fitted.method
    kind = fitted.kinds.index.get_indexer(tasks.kinds.index)[tasks.kind]
    kind = own_kinds(fitted.variants, traces.frame["api"], tasks.offsets, kind)
    plays = own_work(tasks) if method.paths == "critical" else np.ones(len(kind), bool)
    delay = typical_delays(fitted, traces, tasks.kind[(kind < 0) & plays])[tasks.kind]
    state, times = pd.factorize(traces.metrics.intervals(traces.start, method.join), sort=True)
    api, state = api.repeat(tasks.sizes), state.repeat(tasks.sizes)
    known = np.flatnonzero((kind >= 0) & plays)
    at_once = max(1, _VALUES_AT_ONCE // len(fitted.kinds))
    for i, mine in enumerate(split_by(state[known] // at_once, -(-len(times) // at_once))):
        mine = known[mine]
        place, kinds = pd.factorize(kind[mine])
        services = fitted.services_seen_by(kinds)
        readings = fitted.read(traces.metrics, services, times[i * at_once : (i + 1) * at_once])
        slowdowns = fitted.slowdowns(kinds, services, readings)
        delay[mine] = fitted.delays(api[mine], kind[mine]) * slowdowns[place, state[mine] % at_once]
    delay *= plays
    weights = (
        tasks.weights(method.paths)
        if method.paths in ("all", "entry")
        else tasks.longest_path(delay)
    )
    return tasks.total(weights * delay)
