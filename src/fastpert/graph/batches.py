"""One batch of whole traces, taken from span rows to tasks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from fastpert._arrays import NO_TIME, NS_PER_SECOND, Bools, Ints, owners, run_starts, scramble
from fastpert._kernels import order_within
from fastpert.graph.cutting import cut
from fastpert.graph.faults import COPY, KEPT
from fastpert.graph.names import Names, name_kinds
from fastpert.graph.tasks import Tasks
from fastpert.graph.timing import Timeline, align, release_wrappers
from fastpert.graph.trees import NONE, Batch, Trees, choose_roots, connect, link
from fastpert.tables.spans import Spans

# A wrapped duration that still fits 64 bits is centuries long.
_LONGEST_SPAN = 365 * 86_400 * NS_PER_SECOND


@dataclass(frozen=True)
class Rules:
    """The settings of a build, in the form that batches need."""

    max_skew: int
    tolerance: int
    keep_partial: bool
    roots: Bools | None  # Per span: may stand as the root, in place of the real one.
    gateways: Bools | None  # Per service.


class Built(NamedTuple):
    """A batch's outcome. `rows` are the table's rows, to which `fate` and `repairs` belong."""

    rows: Ints
    fate: Ints
    repairs: Ints
    roots: Ints  # The table's row of each kept trace's root,
    namers: Ints  # and of the span that names its API.
    tasks: Tasks


def build_batch(rows: Ints, offsets: Ints, spans: Spans, names: Names, rules: Rules) -> Built:
    """Repair and cut the traces whose rows of the span table are `rows`."""
    rows, copies = _in_order(rows, offsets, spans, names)
    start, duration = spans.start[rows], spans.duration[rows]
    usable = (start != NO_TIME) & (duration >= 0) & (duration < _LONGEST_SPAN)
    batch = Batch(
        offsets,
        spans.span[rows],
        spans.parent[rows],
        np.where(usable, start, 0),
        np.where(usable, duration, -1),
        names.service[rows],
        spans.kind[rows],
        spans.detached[rows],
    )
    size, inner = len(rows), rules.roots is not None
    fate = np.where(copies, np.int8(COPY), np.int8(KEPT))
    root = np.full(len(offsets) - 1, -1)
    trees = Trees(np.full(size, NONE), fate, np.zeros(size, np.int16), root, np.full(size, -1))
    placeholder = np.isin(batch.parent_id, spans.placeholder_ids, kind="sort")
    by_id = order_within(offsets, batch.span_id, batch.start)
    link(by_id, batch, placeholder, trees)
    wanted = copies if rules.roots is None else rules.roots[rows]
    choose_roots(wanted, inner, rules.keep_partial, batch, trees)
    connect(np.empty(size, np.int64), inner, batch, trees)
    kept = trees.top_down[trees.top_down >= 0]
    timeline = Timeline(np.empty(size, np.int64), np.empty(size, np.int64), np.zeros(size, bool))
    align(kept, batch, trees, rules.max_skew, rules.tolerance, timeline)
    release_wrappers(kept, batch, trees, timeline)
    name, services, operations = names.pairs(batch.service, names.operation[rows])
    first_task, (keys, *arrays) = cut(kept, trees.parent, name, batch, timeline)
    kind, distinct = pd.factorize(keys)
    kinds = name_kinds(distinct, services, operations)
    tasks = Tasks(first_task, kind.astype(np.int32), *arrays, kinds)  # type: ignore[call-arg]
    namers = (
        root
        if rules.gateways is None
        else _below_gateways(kept, batch, trees, timeline, rules.gateways)
    )
    return Built(rows, fate, trees.repairs, rows[root[root >= 0]], rows[namers[root >= 0]], tasks)


def _in_order(rows: Ints, offsets: Ints, spans: Spans, names: Names) -> tuple[Ints, Bools]:
    """Sort each trace's rows by start, ties by content, and mark exact copies."""
    start = spans.start[rows]
    name = (names.service[rows].astype(np.int64) << 32) + names.operation[rows]
    state = spans.kind[rows] + 8 * spans.error[rows] + 16 * spans.detached[rows]
    state += spans.instance[rows].astype(np.int64) << 5
    content = scramble(spans.span[rows], spans.parent[rows], spans.duration[rows], name, state)
    # Names come first in the tie, so that equal traces with other ids give equal graphs.
    by_name = (names.service[rows].astype(np.int64) << 48) + (
        names.operation[rows].astype(np.int64) << 32
    )
    order = order_within(offsets, start, by_name + (content >> np.uint64(32)).view(np.int64))
    return rows[order], ~run_starts(content[order], start[order], owners(offsets))


def _below_gateways(
    kept: Ints, batch: Batch, trees: Trees, timeline: Timeline, gateways: Bools
) -> Ints:
    """Return each trace's longest awaited call out of its gateways, or else its root."""
    in_gateway = gateways[batch.service]
    parent, trace = trees.parent[kept], owners(batch.offsets)
    exits = kept[(parent >= 0) & in_gateway[parent] & ~in_gateway[kept] & timeline.awaited[kept]]
    exits = exits[in_gateway[trees.root[trace[exits]]]]
    exits = exits[np.lexsort((-batch.duration[exits], trace[exits]))]
    exits = exits[run_starts(trace[exits])]
    namers = trees.root.copy()
    namers[trace[exits]] = exits
    return namers
