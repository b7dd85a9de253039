"""All that a fit needs from any number of traces, in bounded size. Summaries merge."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

from fastpert._arrays import Array, Bools, Floats, Ints, ratio, run_starts, scramble
from fastpert._kernels import in_threads
from fastpert._sparse import entry_rows, renumbered, summing, values_at
from fastpert.graph.tasks import UNAWAITED, Tasks, join_tasks, merge_kinds
from fastpert.graph.traces import Traces
from fastpert.latency.method import Method
from fastpert.tables.frames import join_frames
from fastpert.tables.spans import hash_ids, id_array

# Shared among the APIs. What is kept is chosen by hash, so any split of the input keeps the same.
SAMPLE_TRACES, GROUPS = 2**17, 2**19
LEAST_PER_API, MOST_SAMPLED_PER_API = 256, 2**14
LEAST_DELAY = 1e-3  # Milliseconds; the finest clock that tracers use.
_KEYS = ["api", "interval", "shape"]
_SUMS = ["weight", "square", "traces", "latency"]
_CHUNK_TRACES = 2**16


@dataclass(frozen=True)
class Sample:
    """Some whole traces. `frame` has `api`, `interval`, `weight`, `latency` and `lot`."""

    frame: pd.DataFrame
    tasks: Tasks

    def take(self, rows: Ints) -> "Sample":
        """Return some of the traces."""
        return Sample(self.frame.take(rows).reset_index(drop=True), self.tasks.take(rows))


@dataclass(frozen=True)
class Summary:
    """Weighted sums over groups of equal requests, and a sample of whole traces.

    A group is an API in a metric interval and, for the paper's loss, one shape of graph. The
    matrices run over groups and kinds of task.
    """

    groups: pd.DataFrame  # _KEYS, and the sums of weights, squared weights, ones and latencies.
    count: sparse.csr_array
    delay: sparse.csr_array
    path_count: sparse.csr_array  # The same two with each task's path weight.
    path_delay: sparse.csr_array
    sample: Sample

    @property
    def kinds(self) -> pd.DataFrame:
        """The kinds of task that the columns stand for."""
        return self.sample.tasks.kinds

    @property
    def matrices(self) -> tuple[sparse.csr_array, ...]:
        """The four matrices, in the order of the fields."""
        return (self.count, self.delay, self.path_count, self.path_delay)

    @property
    def sizes(self) -> Floats:
        """How many requests of equal weight each group is worth."""
        return (self.groups["weight"] ** 2 / self.groups["square"]).to_numpy()

    @property
    def usual(self) -> Floats:
        """Each kind's mean delay."""
        return np.maximum(ratio(self.delay.sum(axis=0), self.count.sum(axis=0)), LEAST_DELAY)

    def __sizeof__(self) -> int:
        # Dask asks, to know when to spill. An entry takes 12 bytes, and a task 21.
        return 12 * sum(matrix.nnz for matrix in self.matrices) + 21 * len(self.sample.tasks.kind)

    def per_api(self, total: sparse.csr_array, count: sparse.csr_array) -> Floats:
        """Return, for each entry of `count`, `total` over `count` in all of its API's groups."""
        api = self.groups["api"].array
        by_api = summing(api.codes, len(api.categories))
        at = (api.codes[entry_rows(count)], count.indices)
        return ratio(values_at(by_api @ total, *at), values_at(by_api @ count, *at))

    def without_rare_apis(self, least_traces: int) -> "Summary | None":
        """Return the part whose APIs have enough traces, or None if none has."""
        api = self.groups["api"].array.codes
        common = np.bincount(api, self.groups["traces"]) >= least_traces
        return self._keeping(common[api], common[self.sample.frame["api"].array.codes])

    def without(self, marked: Bools, spared: Bools | bool) -> tuple["Summary | None", int]:
        """Return the part that isn't `marked`, if any, and how many traces that leaves out.

        `marked` runs over sorted intervals and APIs. An API that would be left without sampled
        traces stays whole if it is `spared`, and otherwise goes.
        """
        times, frames = np.unique(self.groups["interval"]), (self.groups, self.sample.frame)
        apis = [frame["api"].array.codes for frame in frames]
        groups, traces = (
            ~marked[np.searchsorted(times[:-1], frame["interval"].to_numpy()), api]
            for frame, api in zip(frames, apis, strict=True)
        )
        emptied = np.bincount(apis[1][traces], minlength=marked.shape[1]) == 0
        emptied |= np.bincount(apis[0][groups], minlength=marked.shape[1]) == 0
        groups, traces = (
            np.where(emptied[api], (emptied & spared)[api], kept)
            for api, kept in zip(apis, (groups, traces), strict=True)
        )
        return self._keeping(groups, traces), int(self.groups["traces"][~groups].sum())

    def _keeping(self, groups: Bools, traces: Bools) -> "Summary | None":
        if groups.all() or not groups.any():
            return self if groups.any() else None
        sample = self.sample.take(np.flatnonzero(traces))
        return _merge_groups([self.take(np.flatnonzero(groups))], sample)

    def take(self, groups: Ints) -> "Summary":
        """Return some of the groups, with the whole sample."""
        frame = self.groups.take(groups).reset_index(drop=True)
        return Summary(frame, *(matrix[groups] for matrix in self.matrices), self.sample)  # type: ignore[call-arg]

    def before(self, interval: int) -> "Summary":
        """Return the part that is earlier than an interval."""
        sample = self.sample.take(np.flatnonzero(self.sample.frame["interval"] < interval))
        return replace(self.take(np.flatnonzero(self.groups["interval"] < interval)), sample=sample)

    def with_kinds(self, kinds: pd.DataFrame) -> "Summary":
        """Return the same summary numbered by a table that holds all of its kinds."""
        if kinds is self.kinds:
            return self
        columns = kinds.index.get_indexer(self.kinds.index)
        matrices = (renumbered(matrix, columns, len(kinds)) for matrix in self.matrices)
        return Summary(
            self.groups, *matrices, Sample(self.sample.frame, self.sample.tasks.with_kinds(kinds))
        )  # type: ignore[call-arg]


def counted(traces: Traces, method: Method, weights: Floats | None = None) -> Floats:
    """Return how much each request counts: its weight, or 0 if it failed and those are excluded."""
    weight = traces.frame["sample_weight"].to_numpy() * (1 if weights is None else weights)
    return weight * ~traces.frame["error"].to_numpy() if method.failed == "exclude" else weight


def summarise(
    traces: Traces, method: Method, weight: Floats, latency: Floats | None = None
) -> Summary:
    """Reduce the requests that have weight. Another `latency` stretches their delays to match."""
    frame = pd.DataFrame(
        {
            "api": traces.frame["api"],
            "interval": traces.metrics.intervals(traces.start, method.join),
            "weight": weight,
            "latency": traces.latency if latency is None else latency,
            "lot": scramble(_id_hashes(traces.frame["trace_id"]), np.array(method.random_state)),
        }
    )
    everything = Sample(frame, traces.tasks if latency is None else _stretched(traces, latency))
    chunks = np.array_split(np.arange(len(frame)), max(2, len(frame) // _CHUNK_TRACES))
    rows = np.flatnonzero(weight > 0)
    sample = everything.take(rows[_drawn(frame.take(rows))])
    parts = in_threads(lambda chunk: _grouped(everything.take(chunk), method, sample), chunks)
    return _merge_groups(list(parts), sample)


def merge(parts: list[Summary]) -> Summary:
    """Return the summary of several summaries' traces together."""
    kinds = merge_kinds([part.kinds for part in parts])
    parts = [part.with_kinds(kinds) for part in parts]
    frame = join_frames([part.sample.frame for part in parts])
    sample = Sample(frame, join_tasks([part.sample.tasks for part in parts]))
    return _merge_groups(parts, sample.take(_drawn(frame)))


def own_work(tasks: Tasks) -> Array:
    """Mark tasks that can hold a request up: those that neither wait nor go unawaited."""
    return ~tasks.waiting & (tasks.flags & UNAWAITED == 0)


def _id_hashes(ids: pd.Series) -> Array:
    if ids.dtype.kind in "iu":
        return ids.to_numpy()
    return hash_ids(id_array(ids))


def _stretched(traces: Traces, latency: Floats) -> Tasks:
    tasks = traces.tasks
    delay = tasks.delay * np.repeat(ratio(latency, traces.latency), tasks.sizes)
    instant = traces.latency == 0  # Such a trace has no proportions to keep.
    delay[tasks.offsets[1:][instant] - 1] = latency[instant]
    return replace(tasks, delay=delay)


def _grouped(part: Sample, method: Method, sample: Sample) -> Summary:
    tasks, weight = part.tasks, part.frame["weight"].to_numpy()
    rows = part.frame.assign(
        shape=tasks.shapes() if method.loss == "squared" else np.uint64(0),
        square=weight**2,
        traces=1.0,
        latency=weight * part.frame["latency"],
    )
    groups, group = _sum_rows(rows[weight > 0])
    everyone = np.full(len(rows), -1)
    everyone[weight > 0] = group
    total = summing(everyone, len(groups), weight)
    # ProjectPERT's paths change as it learns; the recorded ones start it off.
    path = tasks.weights("critical" if method.paths == "longest" else method.paths)
    plays = own_work(tasks) if method.paths == "critical" else np.ones(len(path), bool)
    values = (plays.astype(np.float64), tasks.delay * plays, path, path * tasks.delay)
    return Summary(groups, *(total @ tasks.by_kind(value) for value in values), sample)  # type: ignore[call-arg]


def _sum_rows(rows: pd.DataFrame) -> tuple[pd.DataFrame, Ints]:
    grouped = rows.groupby(_KEYS, observed=True)
    return grouped[_SUMS].sum().reset_index(), grouped.ngroup().to_numpy()


def _merge_groups(parts: list[Summary], sample: Sample) -> Summary:
    groups, group = _sum_rows(join_frames([part.groups for part in parts]))
    # Every API keeps the same intervals first, so that their tasks still share rows.
    lot = scramble(groups["interval"].to_numpy())
    kept = _lowest(groups["api"].array.codes, lot, partial(_share, GROUPS))
    place = np.full(len(groups), -1)
    place[kept] = np.arange(len(kept))
    total = summing(place[group], len(kept))
    stacks = zip(*(part.matrices for part in parts), strict=True)
    matrices = (total @ sparse.vstack(stack, format="csr") for stack in stacks)
    groups = groups.take(kept).reset_index(drop=True)
    groups["api"] = groups["api"].cat.remove_unused_categories()
    frame = sample.frame.assign(
        api=sample.frame["api"].cat.set_categories(groups["api"].cat.categories)
    )
    return Summary(groups, *matrices, Sample(frame, sample.tasks))  # type: ignore[call-arg]


def sampled_per_api(apis: int) -> int:
    """Return the most whole traces that a summary keeps of each of so many APIs."""
    return min(_share(SAMPLE_TRACES, apis), MOST_SAMPLED_PER_API)


def _share(budget: int, apis: int) -> int:
    return max(budget // max(apis, 1), LEAST_PER_API)


def _drawn(frame: pd.DataFrame) -> Ints:
    return _lowest(frame["api"].array.codes, frame["lot"].to_numpy(), sampled_per_api)


def _lowest(api: Ints, lot: Array, share_of: Callable[[int], int]) -> Ints:
    """Return the rows with each API's lowest lots. More APIs never let one keep more."""
    sizes = np.bincount(api)
    share = share_of(int(np.count_nonzero(sizes)))
    if sizes.max(initial=0) <= share:
        return np.arange(len(api))
    order = np.argsort(lot, kind="stable")
    order = order[np.argsort(api[order], kind="stable")]
    starts = np.flatnonzero(run_starts(api[order]))
    rank = np.arange(len(api)) - np.repeat(starts, sizes[sizes > 0])
    return np.sort(order[rank < share])
