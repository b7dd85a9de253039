"""Task DAGs in flat arrays, and the weights of their paths."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from fastpert._arrays import Array, Bools, Floats, Ints, offsets_of, ranges, scramble
from fastpert._kernels import kernel
from fastpert.errors import check_choice

# A task ends at a call's start, at a call's end, or at the end of its own span.
STAGES = ("before call", "waiting", "last")
BEFORE_CALL, WAITING, LAST = range(3)
# `target` is the call at which the task ends; `callee` is the service that the task waits on, or
# that its client span calls.
KIND_COLUMNS = ("service", "operation", "stage", "target", "callee")
UNAWAITED = 1  # A bit of `Tasks.flags`: no path from this task reaches the sink.
CRITICAL = 2  # It lies on the recorded critical path.


@dataclass(frozen=True)
class Tasks:
    """The task DAGs of many traces, each in topological order from its source to its sink.

    A task has at most two predecessors, stored as distances back, with 0 for none: the task that
    it comes `after` in its own span (or its caller's), and the callee's last task that it `joins`.
    """

    offsets: Ints
    kind: Ints  # Rows of `kinds`.
    delay: Floats  # Milliseconds.
    after: Ints
    joins: Ints
    flags: Ints
    kinds: pd.DataFrame  # KIND_COLUMNS, indexed by a hash of them that is the same in any build.

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Ints:
        """The number of tasks in each trace."""
        return np.diff(self.offsets)

    @property
    def waiting(self) -> Bools:
        """Marks tasks in which a span only waits for a call."""
        return (self.kinds["stage"].to_numpy() == WAITING)[self.kind]

    def spans(self) -> Ints:
        """Number the span of every task, in the order in which spans' first tasks come."""
        back = np.arange(len(self.kind)) - self.after
        # A callee's first task directly follows the task that ends at its call.
        calls = (self.kinds["stage"].to_numpy() == BEFORE_CALL)[self.kind[back]]
        first = (self.after == 0) | ((self.after == 1) & calls)
        back[first] = np.flatnonzero(first)
        while not first[back].all():
            back = back[back]
        return (first.cumsum() - 1)[back]

    def positions(self, traces: Ints) -> Ints | slice:
        """Return where the tasks of some traces lie."""
        if len(traces) and (np.diff(traces) == 1).all():
            return slice(self.offsets[traces[0]], self.offsets[traces[-1] + 1])
        return ranges(self.offsets[traces], self.offsets[traces + 1] - self.offsets[traces])

    def take(self, traces: Ints) -> "Tasks":
        """Return some traces, in the order given."""
        at = self.positions(traces)
        sizes = self.offsets[traces + 1] - self.offsets[traces]
        arrays = (self.kind, self.delay, self.after, self.joins, self.flags)
        return Tasks(offsets_of(sizes), *(array[at] for array in arrays), self.kinds)  # type: ignore[call-arg]

    def with_kinds(self, kinds: pd.DataFrame) -> "Tasks":
        """Return the same tasks numbered by a table that holds all of their kinds."""
        codes = kinds.index.get_indexer(self.kinds.index).astype(np.int32)
        same = np.array_equal(codes, np.arange(len(codes)))
        return replace(self, kind=self.kind if same else codes[self.kind], kinds=kinds)

    def weights(self, paths: str = "all") -> Floats:
        """Return each task's weight, so that a trace's weighted delays sum to its latency.

        "all" is the share of source-to-sink paths through the task, S[src,v] S[v,snk] / S[src,snk].
        "entry" is 1 on the root span's tasks, and "critical" on the path that set the latency.
        """
        check_choice("paths", paths, ("all", "entry", "critical"))
        if paths == "critical":
            return (self.flags & CRITICAL > 0).astype(np.float64)
        weights = np.zeros(len(self.kind))
        if paths == "all":
            _share_paths(self.offsets, self.after, self.joins, weights)
        else:
            trace_back(self.offsets, self.after, weights)
        return weights

    def longest_path(self, delay: Floats) -> Floats:
        """Return 1 for the tasks on each trace's longest path under other delays, else 0."""
        back, weights = np.empty_like(self.after), np.zeros(len(delay))
        _later_predecessor(self.after, self.joins, np.array(delay, np.float64), back)
        trace_back(self.offsets, back, weights)
        return weights

    def total(self, values: Array) -> Array:
        """Sum one value per task over each trace."""
        return np.add.reduceat(values, self.offsets[:-1]) if len(self) else values[:0]

    def by_kind(self, values: Floats) -> sparse.csr_array:
        """Return one value per task as a traces-by-kinds matrix."""
        offsets = self.offsets.astype(np.int32) if self.offsets[-1] < 2**31 else self.offsets
        return sparse.csr_array((values, self.kind, offsets), (len(self), len(self.kinds)))

    def shapes(self) -> Array:
        """Return a hash of each trace's graph, apart from its delays."""
        place = np.arange(len(self.kind)) - np.repeat(self.offsets[:-1], self.sizes)
        edges = (self.after.astype(np.int64) << 32) + self.joins
        names = _hashes(self.kinds)  # A model may list one kind twice, under another index.
        return self.total(scramble(names[self.kind], place, edges))


def kind_table(columns: dict[str, Array]) -> pd.DataFrame:
    """Return kinds of task, indexed by the hash of their names."""
    kinds = pd.DataFrame(
        {name: pd.Series(columns[name], dtype=columns[name].dtype) for name in KIND_COLUMNS}
    )
    return kinds.set_index(_hashes(kinds))


def _hashes(kinds: pd.DataFrame) -> Array:
    return pd.util.hash_pandas_object(kinds, index=False).to_numpy()


def merge_kinds(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Return every kind of several tables once, in an order that depends on no table's."""
    if all(table is tables[0] for table in tables) and tables[0].index.is_monotonic_increasing:
        return tables[0]
    kinds = pd.concat(tables)
    return kinds[~kinds.index.duplicated()].sort_index()


def join_tasks(parts: list[Tasks]) -> Tasks:
    """Put the traces of several sets end to end."""
    kinds = merge_kinds([part.kinds for part in parts])
    parts = [part.with_kinds(kinds) for part in parts]
    names = ("kind", "delay", "after", "joins", "flags")
    arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    return Tasks(offsets_of(np.concatenate([part.sizes for part in parts])), kinds=kinds, **arrays)


@kernel
def _share_paths(offsets: Ints, after: Ints, joins: Ints, weights: Floats) -> None:
    # Counts of paths pass float64 after 1,000 calls in a row, so the forward sweep keeps their
    # logarithms. The backward sweep splits each task's weight in the ratio of its predecessors'.
    log_paths = np.zeros(len(after))
    for trace in range(len(offsets) - 1):
        source, sink = offsets[trace], offsets[trace + 1] - 1
        for v in range(source + 1, sink + 1):
            log_paths[v] = log_paths[v - after[v]]
            if joins[v]:
                log_paths[v] = np.logaddexp(log_paths[v], log_paths[v - joins[v]])
        weights[sink] = 1.0
        for v in range(sink, source, -1):
            if joins[v]:
                odds = np.exp(min(log_paths[v - joins[v]] - log_paths[v - after[v]], 700.0))
                weights[v - joins[v]] += weights[v] * odds / (1 + odds)
                weights[v - after[v]] += weights[v] / (1 + odds)
            else:
                weights[v - after[v]] += weights[v]


@kernel
def trace_back(offsets: Ints, back: Ints, weights: Floats) -> None:
    """Set to 1 the weights on the path from each sink through one predecessor per task."""
    for trace in range(len(offsets) - 1):
        v = offsets[trace + 1] - 1
        weights[v] = 1.0
        while back[v]:
            v -= back[v]
            weights[v] = 1.0


@kernel
def _later_predecessor(after: Ints, joins: Ints, finish: Floats, back: Ints) -> None:
    for v in range(len(after)):
        joined = joins[v] and finish[v - joins[v]] >= finish[v - after[v]]
        back[v] = joins[v] if joined else after[v]
        if back[v]:
            finish[v] += finish[v - back[v]]
