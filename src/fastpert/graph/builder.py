"""`TracePERTGraph`: from a span table and a metric table to `Traces`."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from fastpert._arrays import NS_PER_MS, Ints, offsets_of
from fastpert._kernels import in_threads, order_by_group
from fastpert._progress import progress_bar
from fastpert.errors import InputError, listed
from fastpert.graph import faults
from fastpert.graph.batches import Built, Rules, build_batch
from fastpert.graph.coverage import coverage, require_a_match, share_with_metrics
from fastpert.graph.names import Names, matching, without_ids
from fastpert.graph.report import Report, tally, tally_table
from fastpert.graph.tasks import Tasks, join_tasks
from fastpert.graph.traces import Traces
from fastpert.tables.checks import duration_of
from fastpert.tables.frames import categories
from fastpert.tables.metrics import Metrics, check_metrics
from fastpert.tables.notes import notes_of
from fastpert.tables.spans import NO_ID, Spans, check_spans
from fastpert.tables.times import moments
from fastpert.tables.workloads import ServiceNames, renamer

MAX_SPANS_PER_TRACE = 250_000
_BATCH_SPANS = 2**17


@dataclass(frozen=True, kw_only=True)
class TracePERTGraph:
    """Turns spans into one task DAG per request, repairing and counting what is broken.

    Args:
        service_names: Maps pod or workload names to service names, in both tables. A dict, whose
            keys may hold `*`, or a function such as `fp.workload_name`.
        gateways: Services that only pass requests on. The API is named by the span that they call,
            and the latency stays the root's.
        root: Services, operations or API names whose first span in a trace is taken as the
            request, in place of the real root.
        keep_ids: Leave ids in operation names; by default `/user/123` becomes `/user/{id}`.
        max_age: How stale a metric sample may be, as in "2min". Default: three sampling steps.
        max_skew: The largest shift that corrects a clock. None turns the correction off.
        tolerance: A child that ends at most this long, or a tenth of itself, after its parent is
            clipped. One that ends later is taken as not awaited.
        keep_partial: Take a trace's earliest top span as its root when the root is missing, as it
            always is behind a proxy that starts traces but doesn't export them.
        min_coverage: Keep only traces in which this share of the services has metrics.
        min_traces: Keep only APIs with this many traces.
        strict: Refuse the input instead of repairing it or leaving any out.
        progress: Show progress on stderr when building takes long.
    """

    service_names: ServiceNames = None
    gateways: str | Sequence[str] = ()
    root: str | Sequence[str] = ()
    keep_ids: bool = False
    max_age: str | timedelta | None = None
    max_skew: str | timedelta | None = "60s"
    tolerance: str | timedelta = "1ms"
    keep_partial: bool = False
    min_coverage: float = 0.0
    min_traces: int = 1
    strict: bool = False
    progress: bool = True

    def build(self, spans: pd.DataFrame, metrics: pd.DataFrame | None = None) -> Traces:
        """Return the requests of a span table, joined to a metric table if there is one."""
        traces = self.build_part(spans, self.check_metrics(metrics))
        require_a_match(traces.report.coverage, traces.start, traces.metrics)
        return traces

    def check_metrics(self, metrics: pd.DataFrame | None) -> Metrics:
        """Check a metric table once, for several calls of `build_part`."""
        max_age = None if self.max_age is None else duration_of("max_age", self.max_age)
        return check_metrics(metrics, renamer(self.service_names), max_age)

    def build_part(self, spans: pd.DataFrame, metrics: Metrics) -> Traces:
        """Build a share of the traces, which may by itself match no metrics."""
        table = check_spans(spans)
        names = Names.of(table, renamer(self.service_names), str if self.keep_ids else without_ids)
        rules = self._rules(table, names)
        batches = _batches(table)
        work = in_threads(lambda batch: build_batch(*batch, table, names, rules), batches)
        parts: list[Built] = list(progress_bar(work, "Building", self.progress, len(batches)))
        fate = np.full(len(spans), faults.NO_TRACE, np.int8)
        repairs = np.zeros(len(spans), np.int16)
        for part in parts:
            fate[part.rows], repairs[part.rows] = part.fate, part.repairs
        repairs[table.odd_kind] |= faults.ODD_KIND
        roots = np.concatenate([part.roots for part in parts])
        frame = _requests(table, names, roots, np.concatenate([part.namers for part in parts]))
        tasks = join_tasks([part.tasks for part in parts])
        del parts
        verdict = self._filter(frame, tasks, metrics)
        if verdict.any():
            by_trace = np.zeros(len(table.trace_ids) + 1, np.int8)
            by_trace[table.trace[roots]] = verdict
            fate = np.where(fate == faults.KEPT, by_trace[table.trace], fate)
        order = _by_start(frame, table.start[roots], np.flatnonzero(verdict == faults.KEPT))
        frame, tasks = frame.take(order).reset_index(drop=True), tasks.take(order)
        frame["api"] = frame["api"].cat.remove_unused_categories()
        covered = coverage(tasks, table.start[roots[order]], metrics)
        report = _report(table, notes_of(spans), fate, repairs, frame, covered, metrics)
        if self.strict:
            _refuse_faults(report)
        return Traces(frame, tasks, metrics, report)

    def _rules(self, spans: Spans, names: Names) -> Rules:
        roots = names.selects(self.root) if self.root else None
        gateways = matching(list(names.services), self.gateways) if self.gateways else None
        for name, marks in (("root", roots), ("gateways", gateways)):
            if marks is not None and len(spans.trace) and not marks.any():
                seen = sorted(set(names.labels(np.flatnonzero(spans.parent == NO_ID))[1]))
                raise InputError(
                    f"No span matches {name}={getattr(self, name)!r}. The roots seen are "
                    f"{listed(seen)}, and the services {listed(names.services[:-1], 20)}."
                )
        return Rules(
            max_skew=duration_of("max_skew", self.max_skew).value if self.max_skew else -1,
            tolerance=duration_of("tolerance", self.tolerance).value,
            keep_partial=self.keep_partial,
            roots=roots,
            gateways=gateways,
        )

    def _filter(self, frame: pd.DataFrame, tasks: Tasks, metrics: Metrics) -> Ints:
        """Return why each trace is filtered out, if it is: first coverage, then its API's size."""
        verdict = np.zeros(len(frame), np.int8)
        if not 0 <= self.min_coverage <= 1:
            raise InputError(f"min_coverage={self.min_coverage!r} must be a share from 0 to 1.")
        if self.min_coverage:
            verdict[share_with_metrics(tasks, metrics) < self.min_coverage] = faults.LOW_COVERAGE
        api, kept = frame["api"].array.codes, verdict == faults.KEPT
        verdict[kept & (np.bincount(api, kept)[api] < self.min_traces)] = faults.RARE_API
        return verdict


def _batches(spans: Spans) -> list[tuple[Ints, Ints]]:
    """Return (rows, offsets) of batches of whole traces, nearly always in their final order."""
    count = len(spans.trace_ids)
    tops = np.flatnonzero(spans.parent == NO_ID)
    start = np.full(count + 1, np.iinfo(np.int64).max)
    np.minimum.at(start, spans.trace[tops], spans.start[tops])
    by_start = _by_start(pd.DataFrame({"trace_id": spans.trace_ids}), start[:-1], np.arange(count))
    rank = np.full(count + 1, count)  # Spans without a trace go last, into no batch.
    rank[by_start] = np.arange(count)
    group = rank[spans.trace]
    sizes = np.bincount(group, minlength=count + 1)
    if sizes[:-1].max(initial=0) > MAX_SPANS_PER_TRACE:
        raise InputError(
            f"Trace {spans.trace_ids[by_start[sizes[:-1].argmax()]]} has {sizes[:-1].max():,} "
            f"spans; the limit is {MAX_SPANS_PER_TRACE:,}. Check that trace_id is the right "
            "column, or drop that trace."
        )
    offsets = offsets_of(sizes)
    rows = order_by_group(group, offsets)
    inner = np.searchsorted(offsets, np.arange(_BATCH_SPANS, offsets[count], _BATCH_SPANS))
    bounds = [0, *np.unique(inner[inner < count]), count]
    return [
        (rows[offsets[a] : offsets[b]], offsets[a : b + 1] - offsets[a])
        for a, b in pairwise(bounds)
    ]


def _by_start(frame: pd.DataFrame, start: Ints, rows: Ints) -> Ints:
    """Order rows by start, and equal starts by trace id."""
    rows = rows[np.argsort(start[rows], kind="stable")]
    equal = np.diff(start[rows]) == 0
    tied = np.flatnonzero(np.append(equal, False) | np.append(False, equal)) if len(rows) else rows
    ids = frame["trace_id"].take(rows[tied])
    rank = pd.factorize(ids.astype(str) if ids.dtype == object else ids, sort=True)[0]
    rows[tied] = rows[tied][np.lexsort((rank, start[rows[tied]]))]
    return rows


def _requests(spans: Spans, names: Names, roots: Ints, namers: Ints) -> pd.DataFrame:
    label, labels = names.labels(namers)
    explicit, apis = spans.api[0][roots].astype(np.int64), spans.api[1]
    explicit[np.array([*(not api for api in apis), True])[explicit]] = -1
    weights = np.ones(len(roots)) if spans.sample_weight is None else spans.sample_weight[roots]
    return pd.DataFrame(
        {
            "trace_id": spans.trace_ids[spans.trace[roots]],
            "api": categories(
                np.where(explicit >= 0, explicit + len(labels), label), labels + apis
            ),
            "start": moments(spans.start[roots]),
            "latency_ms": spans.duration[roots] / NS_PER_MS,
            "error": spans.error[roots],
            "sample_weight": np.nan_to_num(weights, nan=1.0),
        }
    )


def _report(
    spans: Spans,
    notes: list[dict[str, Any]],
    fate: Ints,
    repairs: Ints,
    frame: pd.DataFrame,
    covered: pd.DataFrame,
    metrics: Metrics,
) -> Report:
    def tallies(
        reasons: dict[int, str], codes: Ints, rows: Ints, test: Any
    ) -> list[dict[str, Any]]:
        trace, codes = spans.trace[rows], codes[rows]
        return [
            tally(why, trace[test(codes, code) > 0], spans.trace_ids)
            for code, why in reasons.items()
        ]

    gone, mended = np.flatnonzero(fate), np.flatnonzero((repairs != 0) & (fate == faults.KEPT))
    unread = [note for note in notes if note["action"] == "left out"]
    by_reader = [note for note in notes if note["action"] == "repaired"]
    return Report(
        spans_read=len(fate) + sum(note["spans"] for note in unread),
        spans_kept=len(fate) - len(gone),
        traces_read=len(spans.trace_ids),
        traces_kept=len(frame),
        failed=int(frame["error"].sum()),
        left_out=tally_table(unread + tallies(faults.LEFT_OUT, fate, gone, np.equal)),
        repaired=tally_table(by_reader + tallies(faults.REPAIRED, repairs, mended, np.bitwise_and)),
        coverage=covered,
        unmatched=tuple(metrics.services.difference(covered.index)),
        metric_notes=metrics.notes,
    )


def _refuse_faults(report: Report) -> None:
    accepted = [faults.LEFT_OUT[code] for code in faults.LEFT_OUT_BY_CHOICE]
    accepted += [faults.REPAIRED[code] for code in faults.REPAIRED_BY_DESIGN]
    found = [
        f"{reason.split(';')[0]} ({row.spans:,} spans, in traces such as {listed(row.examples)})"
        for table in (report.left_out, report.repaired)
        for reason, row in table.iterrows()
        if reason not in accepted and "fragment" not in reason
    ]
    if found:
        raise InputError(
            f"strict=True refuses these spans: {'; '.join(found)}. Mend them, or build without "
            "strict to have them repaired and counted."
        )
