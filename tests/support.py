"""Inputs written by hand, and views of results, that many tests share."""

from pathlib import Path

import numpy as np
import pandas as pd

import fastpert as fp

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"
T0 = pd.Timestamp("2024-03-01 12:00", tz="UTC")
_RNG = np.random.default_rng(0)
CPU = _RNG.uniform(0.1, 0.6, 200)  # Of each minute, and noise on its delay.
ERRATIC = _RNG.lognormal(-0.18, 0.6, 200)


def span_table(*rows, trace="t"):
    """Rows are (span, parent, service, start ms, end ms), and optionally a dict of columns."""
    return pd.DataFrame(
        {
            "trace_id": trace,
            "span_id": span,
            "parent_id": parent,
            "service": service,
            "operation": "op",
            "start": T0 + pd.Timedelta(milliseconds=start),
            "duration": pd.Timedelta(milliseconds=end - start),
        }
        | (more[0] if more else {})
        for span, parent, service, start, end, *more in rows
    )


def build(*rows, **options):
    return fp.TracePERTGraph(**options).build(span_table(*rows))


def first_graph(traces):
    return traces.graph(traces.frame["trace_id"].iloc[0])


def nodes(traces, *names):
    """The first request's tasks, as tuples of the named attributes."""
    return [tuple(node[n] for n in names) for _, node in first_graph(traces).nodes(data=True)]


def extent(traces, service):
    """When a service's first task starts and its last one ends, in the first request."""
    times = [
        (s, s + d)
        for name, s, d in nodes(traces, "service", "start_ms", "delay_ms")
        if name == service
    ]
    return round(min(times)[0], 6), round(max(end for _, end in times), 6)


def weight_of(traces, service):
    return max(w for name, w in nodes(traces, "service", "weight") if name == service)


def counted(table, words):
    """The spans that a table of the report counts under reasons with these words."""
    return int(table["spans"][table.index.str.contains(words)].sum())


def assert_paths_sum_to_latency(traces):
    tasks = traces.tasks
    assert (tasks.delay >= 0).all()
    for paths in ("all", "entry", "critical"):
        total = tasks.total(tasks.weights(paths) * tasks.delay)
        np.testing.assert_allclose(total, traces.latency, rtol=1e-9, atol=1e-9)


def two_services(cpu, delay, per_interval=40, noise=0.2, seed=0, **more):
    """Tables in which `web` calls `db`, whose `cpu` and mean `delay` are given for each minute."""
    rng = np.random.default_rng(seed)
    minute = np.repeat(np.arange(len(cpu)), per_interval)
    start = T0 + pd.to_timedelta(minute * 60 + rng.uniform(1, 58, len(minute)), unit="s")
    db = np.asarray(delay, float)[minute] * rng.lognormal(-(noise**2) / 2, noise, len(minute))
    ms = pd.Timedelta(1, "ms")
    shared = {"trace_id": np.arange(len(minute)), "operation": "get"}
    web = {
        "span_id": 1,
        "parent_id": None,
        "service": "web",
        "start": start,
        "duration": (db + 2) * ms,
    }
    call = {"span_id": 2, "parent_id": 1, "service": "db", "start": start + ms, "duration": db * ms}
    spans = pd.concat(
        [pd.DataFrame(shared | {"kind": "server"} | s) for s in (web, call)], ignore_index=True
    )
    time = T0 + pd.to_timedelta(np.arange(1, len(cpu) + 1), unit="min")
    metrics = pd.concat(
        [
            pd.DataFrame({"time": time, "service": "db", "cpu": cpu} | more),
            pd.DataFrame({"time": time, "service": "web", "cpu": 0.3}),
        ],
        ignore_index=True,
    )
    return spans, metrics


def as_apis(**tables):
    """Join several results of `two_services` as APIs of those names, with the first's metrics."""
    parts = [
        spans.assign(
            trace_id=spans["trace_id"] + 10**7 * i,
            operation=spans["operation"].mask(spans["service"] == "web", name),
        )
        for i, (name, (spans, _)) in enumerate(tables.items())
    ]
    return pd.concat(parts, ignore_index=True), next(iter(tables.values()))[1]


def fit(spans, metrics=None, **params):
    return fp.FastPERTRegressor(**params).fit(fp.TracePERTGraph().build(spans, metrics))
