"""One request's PERT graph on a time axis."""

from typing import Any, Self

import pandas as pd

from fastpert.graph.traces import Traces
from fastpert.plotting.display import (
    ALERT,
    MAIN,
    MUTED,
    Display,
    chosen,
    label,
    label_rows,
    legend_below,
)

_WIDE_ENOUGH = 0.05  # Of the latency, for a task to carry its weight as text.


class GraphDisplay(Display):
    """A row per span, and a bar per task with its weight. `graph` is from `Traces.graph`."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self._tasks = pd.DataFrame(dict(graph.nodes(data=True)).values())
        self._spans = self._tasks.drop_duplicates("span")

    @classmethod
    def from_traces(cls, traces: Traces, trace_id: Any = None, *, ax: Any = None) -> Self:
        """Draw one request; by default, the one of median latency."""
        if trace_id is None:
            by_latency = traces.frame["trace_id"].to_numpy()[traces.latency.argsort()]
            trace_id = chosen("request", None, by_latency[len(traces) // 2 :])
        return cls(traces.graph(trace_id)).plot(ax)

    def _rows(self) -> int:
        return min(len(self._spans), 120)

    def _draw(self, ax: Any) -> None:
        tasks = self._tasks.assign(end=lambda t: t["start_ms"] + t["delay_ms"])
        edges = [(u, v) for u, v in self.graph.edges if tasks["span"][u] != tasks["span"][v]]
        before, after = (tasks.iloc[[edge[side] for edge in edges]] for side in (0, 1))
        ax.vlines(
            after["start_ms"], before["span"], after["span"], color=MUTED, linewidth=0.5, zorder=0
        )
        style = pd.Series("off the critical path", tasks.index).mask(
            tasks["stage"] == "waiting", "waiting"
        )
        style = style.mask(tasks["weight"] == 0, "not awaited").mask(
            tasks["critical"], "critical path"
        )
        for name, colour in {
            "critical path": ALERT,
            "off the critical path": MAIN,
            "waiting": "#d9dde3",
            "not awaited": MUTED,
        }.items():
            if len(mine := tasks[style == name]):
                ax.barh(
                    mine["span"],
                    mine["delay_ms"],
                    0.7,
                    mine["start_ms"],
                    color=colour,
                    label=name,
                    edgecolor=colour,
                    linewidth=0.4,
                )
        for i, task in tasks[tasks["delay_ms"] > _WIDE_ENOUGH * tasks["end"].max()].iterrows():
            colour = "black" if style[i] == "waiting" else "white"
            ax.text(
                task["end"] - task["delay_ms"] / 2,
                task["span"],
                f"w={task['weight']:.2g}",
                ha="center",
                va="center",
                color=colour,
                fontsize=7,
            )
        label_rows(ax, (self._spans["service"] + ": " + self._spans["operation"]).tolist())
        ax.set_xlabel("ms since the request began; w is the path weight")
        ax.set_title(
            f"{label(self.graph.graph['api'], 50)}: {self.graph.graph['latency_ms']:.4g} ms"
        )
        legend_below(ax)
