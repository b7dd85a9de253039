"""The rows that LightGBM sees: one per kind of task and metric interval."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from fastpert._arrays import Bools, Floats, Ints, positions_in, ratio, scramble, spaced
from fastpert._sparse import entry_rows, summing, values_at
from fastpert.latency.method import Method
from fastpert.latency.summary import LEAST_DELAY, Sample, Summary
from fastpert.tables.metrics import Metrics


@dataclass(frozen=True)
class Rows:
    """Tasks collapsed by kind and interval, in order of interval.

    Attributes:
        times: The intervals.
        interval, kind: Of each row.
        count, delay: Its weighted number of tasks, and their mean delay.
        size: How many tasks of equal weight those are worth.
        cell: For each side that a row sees, its row of `readings`.
        readings: Metrics of (service, interval) cells; the last row is NaN, for no service.
        cell_service, cell_interval: Of each cell, sorted by service.
        side_service: Kinds by sides: the position in `services`, or -1.
        source: For each service, the one whose metrics it reads; see `metric_sources`.
    """

    times: Ints
    interval: Ints
    kind: Ints
    count: Floats
    delay: Floats
    size: Floats
    cell: Ints
    readings: Floats
    cell_service: Ints
    cell_interval: Ints
    side_service: Ints
    services: pd.Index
    source: Ints

    def __len__(self) -> int:
        return len(self.kind)

    @property
    def kinds(self) -> int:
        """The number of kinds."""
        return len(self.side_service)

    @property
    def cell_sensor(self) -> Ints:
        """`cell_service`, safe as an index: the last cell, whose readings are NaN, takes any."""
        return self.cell_service.clip(max=len(self.services) - 1)

    @property
    def features(self) -> Floats:
        """Each row's readings: its own service's columns, then its callee's."""
        return self.readings[self.cell].reshape(len(self), -1)

    def mean_by_kind(self, values: Floats, otherwise: float = 0.0) -> Floats:
        """Average one value per row over each kind's tasks."""
        sums = [np.bincount(self.kind, v, self.kinds) for v in (self.count * values, self.count)]
        return ratio(sums[0], sums[1], otherwise)

    def weighted(self, weight: pd.Series) -> "Rows":
        """Return the rows with each interval's counts multiplied by its weight."""
        return replace(self, count=self.count * weight.loc[self.times].to_numpy()[self.interval])

    def without(self, ignored: Bools) -> "Rows":
        """Return the rows with the readings of some services and columns missing."""
        return replace(self, readings=np.where(ignored[self.cell_sensor], np.nan, self.readings))

    def log_delay(self, usual: Floats) -> Floats:
        """Return log delays. Up to half of a coarse clock's are 0, so they get a floor."""
        return np.log(np.maximum(self.delay, np.maximum(usual / 1000, LEAST_DELAY)[self.kind]))

    def find(self, interval: Ints, sizes: Ints, kind: Ints) -> Ints:
        """Return the row, or -1, of each `kind`, in runs of `sizes` that share an `interval`."""
        keys = np.repeat(positions_in(self.times, interval) * self.kinds, sizes) + kind
        mine = self.interval * self.kinds + self.kind
        if len(self.times) * self.kinds > 16 * len(keys):
            return positions_in(mine, keys)
        table = np.full((len(self.times) + 1) * self.kinds, -1)  # Negative keys land in the spare.
        table[mine] = np.arange(len(self))
        return table[keys]

    def of_entries(self, matrix: sparse.csr_array, interval: Ints) -> Ints:
        """Return the row of each entry of a groups-by-kinds matrix."""
        return self.find(interval, np.diff(matrix.indptr), matrix.indices)

    def spread(self, matrix: sparse.csr_array, interval: Ints) -> sparse.csr_array:
        """Turn a groups-by-kinds matrix into groups by rows, given each group's interval."""
        row = self.of_entries(matrix, interval)
        return sparse.csr_array(
            (matrix.data * (row >= 0), row.clip(0), matrix.indptr), (len(interval), len(self))
        )


def thinned(summary: Summary, most_entries: int, favoured: Ints | None = None) -> Summary:
    """Where rows don't collapse, keep a sample of the intervals, of which a part are `favoured`."""
    interval = summary.groups["interval"].to_numpy()
    if summary.count.nnz <= most_entries:
        return summary
    times, interval = np.unique(interval, return_inverse=True)
    entries = np.bincount(interval, np.diff(summary.count.indptr))

    def first(order: Ints, most: int) -> Ints:
        return order[: np.searchsorted(entries[order].cumsum(), most) + 1]

    order = np.argsort(scramble(times), kind="stable")
    if favoured is not None:
        favoured = positions_in(times, favoured)
        order = pd.unique(np.append(first(favoured[favoured >= 0], most_entries // 3), order))
    return summary.take(np.flatnonzero(np.isin(interval, first(order, most_entries))))


def metric_sources(summary: Summary, metrics: Metrics, method: Method) -> pd.Series:
    """Return, for each service in order of name, the position of the one whose metrics it reads.

    Databases and caches seldom have metrics, yet their load follows their callers'. A service
    without any borrows those of the service that calls it most.
    """
    kinds = summary.kinds
    services = pd.Index(kinds["service"].unique(), dtype=object).sort_values()
    source, measured = np.arange(len(services)), services.isin(metrics.services)
    if method.callee_metrics and not measured.all():
        calls = kinds.assign(n=np.bincount(summary.sample.tasks.kind, minlength=len(kinds)))
        calls = calls[
            calls["callee"].isin(services[~measured]) & calls["service"].isin(services[measured])
        ]
        calls = calls.groupby(["callee", "service"], as_index=False)["n"].sum()
        calls = calls.sort_values("n", kind="stable").drop_duplicates("callee", keep="last")
        source[services.get_indexer(calls["callee"])] = services.get_indexer(calls["service"])
    return pd.Series(source, services)


def make_rows(summary: Summary, metrics: Metrics, method: Method, sources: pd.Series) -> Rows:
    """Collapse a summary's groups by interval, and join the metrics."""
    interval, times = pd.factorize(summary.groups["interval"].to_numpy(), sort=True)
    by_interval = summing(interval, len(times))
    count = (by_interval @ summary.count).sorted_indices()
    interval, kind = entry_rows(count), count.indices.astype(np.int64)
    weight, square = (by_interval @ summary.groups[["weight", "square"]].to_numpy()).T
    services, source = sources.index, sources.to_numpy()
    side_service = services_of(summary.kinds, services, source, method)
    keys = np.where(side_service < 0, len(services), side_service)[kind] * len(times)
    keys = np.minimum(keys + interval[:, None], len(services) * len(times))
    cell, cells = pd.factorize(np.append(keys, len(services) * len(times)), sort=True)
    cell_service, cell_interval = np.divmod(cells, len(times))
    measured = np.append(metrics.services.get_indexer(services[source]), -1)[cell_service]
    return Rows(
        times=times,
        interval=interval,
        kind=kind,
        count=count.data,
        delay=values_at(by_interval @ summary.delay, interval, kind) / count.data,
        size=count.data * (weight / square)[interval],
        cell=cell[:-1].reshape(keys.shape),
        readings=metrics.at(
            measured, times[cell_interval], method.features, method.join, method.summaries
        ),
        cell_service=cell_service,
        cell_interval=cell_interval,
        side_service=side_service,
        services=services,
        source=source,
    )


def services_of(kinds: pd.DataFrame, services: pd.Index, source: Ints, method: Method) -> Ints:
    """Return, for each kind and side, the position of that service, or -1."""
    sides = np.stack([services.get_indexer(kinds[side]) for side in method.sides], axis=1)
    sides[:, 1:][source[sides[:, 1:]] != sides[:, 1:]] = -1  # A callee that borrows adds nothing.
    return sides


def touching(count: sparse.csr_array, sides: Ints, services: int) -> sparse.csr_array:
    """Turn rows by kinds into rows by services, given the services that each kind sees."""
    seen = sparse.csr_array(sum(summing(side, services) for side in sides.T))
    return sparse.csr_array(count @ seen.T).sorted_indices()


def spaced_sample(sample: Sample, times: Ints, most_tasks: int = 2**21) -> Sample:
    """Return the sampled traces of some intervals, thinned evenly if they have too many tasks."""
    rows = np.flatnonzero(positions_in(times, sample.frame["interval"].to_numpy()) >= 0)
    most = int(most_tasks / sample.tasks.sizes.mean()) + 1 if len(rows) else 0
    return sample.take(rows[spaced(len(rows), most)])
