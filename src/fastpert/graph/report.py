"""The account of a build: what was read, repaired and left out."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fastpert._arrays import Ints
from fastpert.errors import listed
from fastpert.tables.notes import EXAMPLES

_COLUMNS = ["spans", "traces", "examples"]
_SHOWN_SERVICES = 12


@dataclass(frozen=True, repr=False)
class Report:
    """What a build did with its input. A part of some `Traces` keeps the report of the whole.

    Attributes:
        spans_read: Equals `spans_kept + spans_left_out`.
        traces_read: Equals `traces_kept + traces_left_out`.
        failed: Kept requests whose root records an error.
        left_out: A row per reason: `spans`, the `traces` that they are in, and `examples` of ids.
        repaired: The same for repairs. A span can have several.
        coverage: A row per service: `requests` that it serves, and the `share` of them for which
            it has fresh metrics.
        unmatched: Services in the metric table that no trace has.
        metric_notes: Counts of what the metric table's check did.
    """

    spans_read: int
    spans_kept: int
    traces_read: int
    traces_kept: int
    failed: int
    left_out: pd.DataFrame
    repaired: pd.DataFrame
    coverage: pd.DataFrame
    unmatched: tuple[str, ...]
    metric_notes: Mapping[str, int]

    @property
    def spans_left_out(self) -> int:
        """The number of spans left out, for any reason."""
        return int(self.left_out["spans"].sum())

    @property
    def traces_left_out(self) -> int:
        """The number of traces left out whole."""
        return self.traces_read - self.traces_kept

    def _headlines(self) -> list[str]:
        return [
            f"Spans: {self.spans_read:,} read = {self.spans_kept:,} kept"
            f" + {self.spans_left_out:,} left out",
            f"Traces: {self.traces_read:,} read = {self.traces_kept:,} kept"
            f" ({self.failed:,} failed) + {self.traces_left_out:,} left out",
        ]

    def _remarks(self) -> list[str]:
        lines = [f"{count:,} {reason}" for reason, count in self.metric_notes.items()]
        if len(self.coverage) > _SHOWN_SERVICES:
            lines.insert(0, f"report.coverage has all {len(self.coverage):,} services.")
        if self.unmatched:
            lines.append(f"Metrics without traces: {listed(self.unmatched)}")
        return lines if len(self.coverage) else [*lines, "No metrics were joined."]

    def _tables(self) -> dict[str, pd.DataFrame]:
        least = self.coverage.sort_values("share", kind="stable").head(_SHOWN_SERVICES)
        tables = {
            "Left out": self.left_out,
            "Repaired": self.repaired,
            "Metric coverage": least.assign(share=[f"{share:.0%}" for share in least["share"]]),
        }
        return {title: table for title, table in tables.items() if len(table)}

    def __repr__(self) -> str:
        lines = self._headlines()
        for title, table in self._tables().items():
            lines += ["", title]
            for name, row in zip(table.index, table.to_dict("records"), strict=True):
                if "share" in row:
                    lines.append(f"{row['share']:>9} of {row['requests']:,} requests: {name}")
                else:
                    lines.append(f"{row['spans']:>9,} in {row['traces']:,} traces: {name}")
                    lines += [f"{'':9} such as {listed(row['examples'][:2])}"] * bool(
                        row["examples"]
                    )
        return "\n".join([*lines, "", *self._remarks()]).rstrip()

    def _repr_html_(self) -> str:
        def paragraph(lines: list[str]) -> str:
            return f"<p>{'<br>'.join(map(html.escape, lines))}</p>"

        tables = [f"<h4>{title}</h4>{table.to_html()}" for title, table in self._tables().items()]
        return "".join([paragraph(self._headlines()), *tables, paragraph(self._remarks())])


def tally(reason: str, traces: Ints, trace_ids: pd.Index) -> dict[str, Any]:
    """Count some spans, given the trace of each (-1 for none)."""
    ids = trace_ids[np.flatnonzero(np.bincount(traces + 1)[1:])]
    examples = sorted(map(str, ids.sort_values(key=_comparable)[:EXAMPLES].tolist()))
    return {"reason": reason, "spans": len(traces), "traces": len(ids), "examples": examples}


def _comparable(ids: pd.Index) -> pd.Index:
    return ids.astype(str) if ids.dtype == object else ids


def tally_table(tallies: list[dict[str, Any]]) -> pd.DataFrame:
    """Return the tallies that count something, largest first."""
    table = pd.DataFrame([t for t in tallies if t["spans"]], columns=["reason", *_COLUMNS])
    table = table.astype({"spans": int, "traces": int}).set_index("reason")
    return table.sort_values("spans", ascending=False, kind="stable")


def merge_reports(reports: Sequence[Report]) -> Report:
    """Return the report of several builds of different traces."""

    def tallies(name: str) -> pd.DataFrame:
        rows = pd.concat([getattr(report, name) for report in reports]).groupby(level=0)
        examples = rows["examples"].agg(lambda lists: sorted(set().union(*lists))[:EXAMPLES])
        return (
            rows[["spans", "traces"]]
            .sum()
            .assign(examples=examples)
            .sort_values("spans", ascending=False, kind="stable")
        )

    parts = pd.concat([report.coverage for report in reports])
    sums = parts.assign(share=parts["share"] * parts["requests"]).groupby(level=0).sum()
    names = ("spans_read", "spans_kept", "traces_read", "traces_kept", "failed")
    counts: dict[str, Any] = {name: sum(getattr(r, name) for r in reports) for name in names}
    return replace(
        reports[0],
        **counts,
        left_out=tallies("left_out"),
        repaired=tallies("repaired"),
        coverage=sums.assign(share=sums["share"] / sums["requests"]),
        unmatched=tuple(name for name in reports[0].unmatched if name not in sums.index),
    )
