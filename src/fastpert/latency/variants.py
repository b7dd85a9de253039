"""Kinds of task that are other work in one API than in the rest, and so get a row of their own.

A lookup and a report can both be a database's "query". A wait of 20 ms multiplies the one and
hardly shows in the other, so one slowdown can't serve both.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fastpert._arrays import Bools, Floats, Ints, ratio, scramble
from fastpert._sparse import entry_rows, values_at
from fastpert.latency.method import Method
from fastpert.latency.rows import Rows, make_rows, metric_sources, thinned
from fastpert.latency.sensors import utilizations
from fastpert.latency.summary import Sample, Summary
from fastpert.tables.metrics import Metrics

_ENTRIES, _MOST = 2**18, 256
_LEAST_FACTOR, _SURE = 2, 4
_LEAST_INTERVALS = 10
_BUSIEST, _LEAST_MET, _LEAST_TASKS = 8, 0.75, 20  # Intervals; the share of them; its tasks there.
_LEAST_PART = 0.03  # Of the API's latency.


class Variant(NamedTuple):
    """In one API, tasks of the kind in row `shared` count as that in row `own`."""

    api: str
    shared: int
    own: int


def with_variants(
    summary: Summary, metrics: Metrics, method: Method
) -> tuple[Summary, tuple[Variant, ...]]:
    """Give a kind of its own to each API's tasks that differ clearly from those in other APIs."""
    kinds, names = summary.kinds, summary.groups["api"].cat.categories
    if method.loss == "squared" or method.utilization is None or len(names) < 2:
        return summary, ()
    part = thinned(summary, _ENTRIES)
    rows = make_rows(part, metrics, method, metric_sources(summary, metrics, method))
    api, shared = _differing(part, rows, utilizations(rows, method)[0])
    own = len(kinds) + np.arange(len(api))
    variants = tuple(map(Variant, names[api], shared.tolist(), own.tolist()))
    if not variants:
        return summary, ()
    more = kinds.iloc[shared].set_axis(scramble(kinds.index.to_numpy()[shared], own))
    return specialised(summary.with_kinds(pd.concat([kinds, more])), variants), variants


def specialised(summary: Summary, variants: tuple[Variant, ...]) -> Summary:
    """Move tasks to their variants, whose rows the summary's table of kinds already has."""
    if not variants:
        return summary
    frame, tasks = summary.sample.frame, summary.sample.tasks

    def moved(matrix: sparse.csr_array) -> sparse.csr_array:
        kind = own_kinds(variants, summary.groups["api"], matrix.indptr, matrix.indices)
        return sparse.csr_array((matrix.data.copy(), kind, matrix.indptr), matrix.shape)

    tasks = replace(tasks, kind=own_kinds(variants, frame["api"], tasks.offsets, tasks.kind))
    return Summary(summary.groups, *map(moved, summary.matrices), Sample(frame, tasks))  # type: ignore[call-arg]


def own_kinds(variants: tuple[Variant, ...], apis: pd.Series, offsets: Ints, kind: Ints) -> Ints:
    """Return kinds with the variants put in. Each of `apis` has those between two `offsets`."""
    table, kind = pd.DataFrame(variants, columns=Variant._fields), kind.copy()
    table = table[table["api"].isin(apis.cat.categories)]
    at = np.flatnonzero(np.isin(kind, table["shared"].to_numpy(np.int64), kind="table"))
    api = apis.array.codes[np.searchsorted(offsets, at, "right") - 1]
    pairs = pd.MultiIndex.from_arrays(
        [apis.cat.categories.get_indexer(table["api"]), table["shared"]]
    )
    found = pairs.get_indexer(pd.MultiIndex.from_arrays([api, kind[at]]))
    kind[at[found >= 0]] = table["own"].to_numpy()[found[found >= 0]]
    return kind


def _differing(summary: Summary, rows: Rows, busy: Floats) -> tuple[Ints, Ints]:
    """Return the APIs and kinds whose delay is far from that of the API with most of the kind.

    They are compared within intervals, since one API may have run mostly in busy times.
    """
    groups, count = summary.groups, summary.count
    group, row = entry_rows(count), rows.of_entries(count, groups["interval"].to_numpy())
    mine = values_at(summary.delay, group, count.indices)
    relative = ratio(mine, rows.delay[row] * count.data, 1.0)
    compared = count.data * (1 - count.data / rows.count[row]).round(9)  # 0 if an API is alone.
    api = groups["api"].array.codes[group].astype(np.int64)
    pair, pairs = pd.factorize(api * rows.kinds + count.indices)
    api, kind = np.divmod(pairs, rows.kinds)
    # Both sides of a split learn alone, so both must have met the kind's busiest times.
    met = np.ones(len(pairs), bool)
    for cell in rows.cell.T:
        rank = pd.Series(busy[cell]).groupby(rows.kind).rank(method="first", ascending=False)
        top = rank.to_numpy() <= _BUSIEST
        tasks, size = rows.count * top, ratio(rows.size, rows.count) * top
        all_tasks = np.bincount(rows.kind, tasks, rows.kinds)[kind]
        met &= np.bincount(pair, tasks[row]) >= _LEAST_MET * all_tasks
        met &= (np.bincount(pair, count.data * size[row]) >= _LEAST_TASKS) | (all_tasks == 0)
    spent = np.bincount(pair, mine)
    leader = pd.Series(spent * met).groupby(kind).transform("idxmax").to_numpy()

    def differs(weight: Floats) -> Bools:
        total = np.bincount(pair, weight)
        level = ratio(np.bincount(pair, weight * relative), total, 1.0)
        variance = ratio(np.bincount(pair, (weight * (relative - level[pair])) ** 2), total**2)
        low, high = np.sort([level, level[leader]], axis=0)
        noise = np.sqrt(variance + variance[leader])
        return np.asarray(high > np.maximum(_LEAST_FACTOR * low, low + _SURE * noise))

    part = ratio(spent, np.bincount(groups["api"].array.codes, groups["latency"])[api])
    found = np.flatnonzero(
        (differs(compared) | differs(compared * rows.delay[row]))  # Usually, or in slow times.
        & met
        & (np.bincount(pair, compared > 0) >= _LEAST_INTERVALS)
        & (part >= _LEAST_PART)
    )
    found = found[np.argsort(-part[found], kind="stable")[:_MOST]]
    return api[found], kind[found]
