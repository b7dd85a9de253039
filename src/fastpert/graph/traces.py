"""Requests with their task graphs and metrics: the input of the latency model."""

import html
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fastpert._arrays import Floats, Ints
from fastpert.errors import InputError
from fastpert.graph.report import Report
from fastpert.graph.tasks import STAGES, Tasks
from fastpert.tables.metrics import Metrics
from fastpert.tables.times import nanoseconds

if TYPE_CHECKING:
    import networkx as nx

_SHOWN_APIS = 20


@dataclass(frozen=True, repr=False, eq=False)
class Traces:
    """Requests in order of start, made by `TracePERTGraph.build`.

    Index them by mask, slice or positions; scikit-learn's splitters can too.

    Attributes:
        frame: A row per request: `trace_id`, `api`, `start`, `latency_ms`, `error` and
            `sample_weight`.
        tasks: Every request's task graph, in flat arrays.
        metrics: The checked metric table.
        report: What the build read, repaired and left out.
    """

    frame: pd.DataFrame
    tasks: Tasks
    metrics: Metrics
    report: Report

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def shape(self) -> tuple[int]:
        """The number of requests, as scikit-learn asks for it."""
        return (len(self),)

    @property
    def start(self) -> Ints:
        """Each request's start, in nanoseconds since the epoch."""
        return nanoseconds(self.frame["start"])

    @property
    def latency(self) -> Floats:
        """Each request's latency in milliseconds."""
        return self.frame["latency_ms"].to_numpy()

    def __getitem__(self, key: Any) -> "Traces":
        if isinstance(key, tuple) and len(key) == 2 and key[1] in (Ellipsis, slice(None)):
            key = key[0]
        if isinstance(key, str):
            raise InputError(f"Traces are indexed by mask or position. Use traces.frame[{key!r}].")
        if not isinstance(key, slice):
            key = np.asarray(key) if np.size(key) else slice(0)
        rows = np.atleast_1d(np.arange(len(self))[key])
        frame = self.frame.take(rows).reset_index(drop=True)
        return replace(self, frame=frame, tasks=self.tasks.take(rows))

    def split(self, share: float = 0.75) -> tuple["Traces", "Traces"]:
        """Return the earliest `share` of the requests, and the rest."""
        if not 0 < share < 1:
            raise InputError(f"share={share!r} must lie between 0 and 1.")
        order, count = np.argsort(self.start, kind="stable"), int(share * len(self) + 1e-9)
        return self[order[:count]], self[order[count:]]

    def graph(self, trace_id: Any) -> "nx.DiGraph":
        """Return one request's PERT graph.

        Nodes have `service`, `operation`, `span` (a number), `stage`, `start_ms`, `delay_ms`,
        `weight` (their share of all paths) and `critical`. The graph has `source`, `sink`, `api`
        and `latency_ms`. Edges between a span's calls are inferred from their order
        in time.
        """
        import networkx as nx

        row = self._row(trace_id)
        tasks = self.tasks.take(np.array([row]))
        kinds = tasks.kinds.iloc[tasks.kind]
        graph = nx.DiGraph(
            source=0, sink=len(kinds) - 1, **self.frame.iloc[row][["api", "latency_ms"]]
        )
        columns = {
            "service": kinds["service"].tolist(),
            "operation": kinds["operation"].tolist(),
            "span": tasks.spans().tolist(),
            "stage": [STAGES[stage] for stage in kinds["stage"]],
            "delay_ms": tasks.delay.tolist(),
            "weight": tasks.weights("all").tolist(),
            "critical": (tasks.weights("critical") > 0).tolist(),
        }
        for v, (after, joins) in enumerate(
            zip(tasks.after.tolist(), tasks.joins.tolist(), strict=True)
        ):
            before = graph.nodes[v - after] if after else {"start_ms": 0.0, "delay_ms": 0.0}
            start = before["start_ms"] + before["delay_ms"]
            graph.add_node(
                v, start_ms=start, **{name: column[v] for name, column in columns.items()}
            )
            graph.add_edges_from((v - back, v) for back in (after, joins) if back)
        return graph

    def _row(self, trace_id: Any) -> int:
        ids = self.frame["trace_id"]
        text = str(trace_id)
        # Readers pad and lower-case hex ids, which a tracer's UI may show otherwise.
        spellings = [text, text.lower().zfill(32)] if ids.dtype.kind not in "iuf" else []
        for spelling in (trace_id, *spellings, *([int(text)] if text.isdecimal() else [])):
            found = (ids == spelling).to_numpy(bool, na_value=False)
            if found.any():
                return int(found.argmax())
        raise KeyError(
            f"No request has trace_id {trace_id!r}. traces.report says what was left out."
        )

    def _headline(self) -> str:
        if not len(self):
            return "Traces: no requests; .report says why"
        first, last = self.frame["start"].agg(["min", "max"]).dt.strftime("%Y-%m-%d %H:%M:%S")
        metrics = ", ".join(map(str, self.metrics.values)) or "none"
        return (
            f"Traces: {len(self):,} requests to {self.frame['api'].nunique():,} APIs, "
            f"{first} to {last} UTC; metrics: {metrics}"
        )

    def __repr__(self) -> str:
        return f"<{self._headline()}>"

    def _repr_html_(self) -> str:
        by_api = self.frame.groupby("api", observed=True)
        table = by_api.agg(
            traces=("error", "size"), failed=("error", "sum"), median_ms=("latency_ms", "median")
        )
        table = table.assign(p95_ms=by_api["latency_ms"].quantile(0.95)).round(1)
        table = table.sort_values("traces", ascending=False)
        return f"<p>{html.escape(self._headline())}</p>{table.to_html(max_rows=_SHOWN_APIS)}"
