"""Releases that changed a task's speed for good, and earlier requests brought up to date.

Left in, such a step would be put down to whichever reading moved at about that time. Forgetting
the earlier requests instead would lose their incidents.
"""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fastpert._arrays import ratio, split_by
from fastpert._sparse import entry_rows, summing, with_data
from fastpert.latency.bursts import spreads_out
from fastpert.latency.method import Method
from fastpert.latency.rows import Rows, make_rows, metric_sources, thinned
from fastpert.latency.sensors import utilizations
from fastpert.latency.steps import LEAST_INTERVALS, LONGEST, clear_step, likeliest_step
from fastpert.latency.summary import LEAST_DELAY, Sample, Summary
from fastpert.tables.metrics import Metrics

_ENTRIES, _MOST_KINDS, _MOST_RELEASES = 2**18, 256, 3
_LEAST_PART = 0.03  # Of some API's latency, for a kind to be searched for a release.


class Release(NamedTuple):
    """From the `interval` on, one kind of task took `factor` times as long."""

    service: str
    operation: str
    interval: int
    factor: float


def up_to_date(
    summary: Summary, metrics: Metrics, method: Method
) -> tuple[Summary, tuple[Release, ...]]:
    """Scale the tasks that came before each release to the speed since, and list the releases."""
    found: list[Release] = []
    default = (method.half_life, method.loss, method.paths) == ("auto", "deviance", "critical")
    if default and summary.groups["interval"].nunique() >= 2 * LEAST_INTERVALS:
        for _ in range(_MOST_RELEASES):
            if not len(releases := _find(summary, metrics, method)):
                break
            summary = _scaled(summary, releases)
            for kind, interval, factor in releases.itertuples():
                service, operation = summary.kinds.iloc[kind][["service", "operation"]]
                found.append(Release(service, operation, interval, factor))
    return summary, tuple(found)


def _find(summary: Summary, metrics: Metrics, method: Method) -> pd.DataFrame:
    """Return, by kind, the first interval after its clearest release, and its factor."""
    part, found = thinned(summary, _ENTRIES), {}
    api, count = part.groups["api"].array, part.count
    spent = summing(api.codes, len(api.categories)) @ part.path_delay
    share = spent.multiply(ratio(np.ones(1), spent.sum(axis=1))[:, None]).max(axis=0).toarray()
    kinds = np.argsort(-spent.sum(axis=0), kind="stable")[:_MOST_KINDS]
    rows = make_rows(part, metrics, method, metric_sources(summary, metrics, method))
    busy, capacity = utilizations(rows, method)
    busy = np.nan_to_num(busy / capacity[rows.cell_sensor])
    # A kind can be slower in one API than in another, and a new mix of those is no release.
    usual = part.per_api(part.delay, count)
    row = rows.of_entries(count, part.groups["interval"].to_numpy())
    expected = np.bincount(row, count.data * usual, len(rows)) / rows.count
    delay = rows.log_delay(summary.usual) - np.log(np.maximum(expected, LEAST_DELAY))
    by_kind, when = split_by(rows.kind, rows.kinds), rows.times[rows.interval]
    series = {kind: (delay[by_kind[kind]], busy[rows.cell[by_kind[kind]]]) for kind in kinds}
    for kind in kinds[share[kinds] >= _LEAST_PART]:
        if (first := likeliest_step(*series[kind])) and (
            step := clear_step(*series[kind], first, True)
        ):
            found[kind] = (when[by_kind[kind][first]], np.exp(step))
    # Once its time is known, a release shows in kinds that are too noisy to give it away.
    times = pd.Series([time for time, _ in found.values()]).value_counts().index[:_MOST_RELEASES]
    for time, kind in product(times, kinds):
        first = int(np.searchsorted(when[by_kind[kind]], time))
        if kind not in found and (step := clear_step(*series[kind], first, False)):
            found[kind] = (time, np.exp(step))
    releases = pd.DataFrame(found.values(), list(found), ["interval", "factor"])
    return releases[_keep_shape(releases, summary.sample, rows)] if found else releases


def _keep_shape(releases: pd.DataFrame, sample: Sample, rows: Rows) -> list[bool]:
    """Mark releases that only scaled delays. Others, as of a cache, are left to `recency`."""
    tasks = sample.tasks
    row = rows.find(sample.frame["interval"].to_numpy(), tasks.sizes, tasks.kind)
    by_release = split_by(
        np.where(row < 0, -1, releases.index.get_indexer(tasks.kind)), len(releases)
    )
    kept = []
    for at, time in zip(by_release, releases["interval"], strict=True):
        relative = ratio(tasks.delay[at], rows.delay[row[at]])
        after = rows.times[rows.interval[row[at]]] >= time
        old, new = relative[~after], relative[after]
        kept.append(
            not (len(old) and len(new) and (spreads_out(old, new) or spreads_out(new, old)))
        )
    return kept


def _scaled(summary: Summary, releases: pd.DataFrame) -> Summary:
    times, interval = np.unique(summary.groups["interval"].to_numpy(), return_inverse=True)
    kinds, by_interval = releases.index.to_numpy(), summing(interval, len(times))
    delay, count = ((by_interval @ m[:, kinds]).toarray() for m in (summary.delay, summary.count))
    earlier = times[:, None] < releases["interval"].to_numpy()
    mean = ratio(delay, count, np.nan)
    ordinary = np.fmin(
        ratio(LONGEST * np.nanmedian(np.where(earlier, mean, np.nan), 0), mean, 1.0), 1
    )
    change = np.pad(earlier * ordinary * (releases["factor"].to_numpy() - 1), ((0, 0), (0, 1)))
    column = releases.index.get_indexer(np.arange(len(summary.kinds)))

    def scaled(matrix: sparse.csr_array) -> sparse.csr_array:
        at = (interval[entry_rows(matrix)], column[matrix.indices])
        return with_data(matrix, matrix.data * (1 + change[at]))

    path_delay = scaled(summary.path_delay)
    groups = summary.groups.assign(
        latency=summary.groups["latency"] + (path_delay - summary.path_delay).sum(axis=1)
    )
    frame, tasks = summary.sample.frame, summary.sample.tasks
    when = np.searchsorted(times[:-1], frame["interval"].to_numpy()).repeat(tasks.sizes)
    added = tasks.delay * change[when, column[tasks.kind]]
    frame = frame.assign(latency=frame["latency"] + tasks.total(added * tasks.weights("critical")))
    sample = Sample(frame, replace(tasks, delay=tasks.delay + added))
    return replace(
        summary, groups=groups, delay=scaled(summary.delay), path_delay=path_delay, sample=sample
    )
