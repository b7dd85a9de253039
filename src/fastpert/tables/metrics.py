"""The metric table's one check, and the join of its samples to moments in time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from fastpert._arrays import (
    NO_TIME,
    NS_PER_SECOND,
    Floats,
    Ints,
    offsets_of,
    owners,
    ranges,
    run_starts,
)
from fastpert.errors import InputError, listed
from fastpert.tables.checks import (
    float_column,
    name_column,
    numeric_columns,
    recode,
    require_columns,
    time_column,
)

Join: TypeAlias = Literal["containing", "previous"]
KEYS = ("time", "service", "instance")
STANDARD = ("cpu", "memory", "node_cpu", "node_memory", "rate")

DEFAULT_STEP = 60 * NS_PER_SECOND  # Where no series has two samples to measure it from.
STALE_STEPS = 3
_COVERED_STEPS = 1.5  # A sample describes one step before its stamp; scrapes run a little late.
_INTERVALS_PER_STEP, _STEADY_GAPS = 8, 10


@dataclass(frozen=True)
class Metrics:
    """A checked metric table, sorted by service, instance and time."""

    services: pd.Index
    first_series: Ints  # Offsets: the series, one per instance, of each service.
    first_sample: Ints  # Offsets: the samples of each series.
    time: Ints
    values: Mapping[str, Floats]
    step: Ints  # Each series' usual time between samples.
    max_age: Ints
    notes: Mapping[str, int]
    queries: Mapping[str, str]  # What a client asked its server for.
    aliases: Mapping[str, str]  # Names that were mapped to another.

    @cached_property
    def _index(self) -> tuple[Ints, Ints]:
        """Return the distinct stamps, and a sorted key that orders samples by series and stamp."""
        rank, stamps = pd.factorize(self.time, sort=True)
        base = np.arange(len(self.step)) * (len(stamps) + 1)
        return stamps, np.repeat(base, np.diff(self.first_sample)) + rank

    @property
    def sample_service(self) -> Ints:
        """The position in `services` of each sample."""
        return owners(self.first_sample[self.first_series])

    @property
    def usual_step(self) -> int:
        """The time between samples, in nanoseconds, of a typical series."""
        return int(np.median(self.step)) if len(self.step) else DEFAULT_STEP

    def intervals(self, times: Ints, join: Join) -> Ints:
        """Return for each moment one that stands for all moments which see the same samples.

        Services stamped within an eighth of a step of each other share a boundary. The result
        depends on the metrics alone, so it is the same for any share of the traces.
        """
        longest = self._extents[2]
        if join == "containing":
            return -_latest_edge(-self._edges(first=True)[::-1], -times, longest)
        return _latest_edge(self._edges(first=False), times, longest)

    @cached_property
    def _extents(self) -> tuple[Ints, Ints, int]:
        """Return how far each sample reaches back and stays fresh, and the longest of either.

        A steady run of longer gaps, as where a store thins out old data, has its own step.
        """
        sizes, gap = np.diff(self.first_sample), np.diff(self.time, prepend=0)
        step, age = self.step.repeat(sizes), self.max_age.repeat(sizes)
        gap[self.first_sample[:-1]] = 0
        run = np.cumsum(np.abs(np.diff(gap, prepend=0)) > gap // 4)
        own = np.where(
            (gap > _COVERED_STEPS * step) & (np.bincount(run)[run] >= _STEADY_GAPS), gap, step
        )
        age = np.where(age == STALE_STEPS * step, STALE_STEPS * own, age)
        covered = (own * _COVERED_STEPS).astype(np.int64)
        return np.minimum(covered, age), age, int(np.maximum(covered, age).max(initial=0))

    def _edges(self, first: bool) -> Ints:
        gap = np.diff(self.time, prepend=0, append=0)
        gap[self.first_sample] = np.iinfo(np.int64).max
        reach, age, _ = self._extents
        opens, closes = gap[:-1] > reach, gap[1:] > age
        ends = np.union1d(
            self.time[opens] - reach[opens], self.time[closes] + age[closes] + (not first)
        )
        width = max(1, self.usual_step // _INTERVALS_PER_STEP)
        stamps = self._index[0]
        keep = run_starts(stamps // width)
        stamps = stamps[keep if first else np.roll(keep, -1)]
        return np.union1d(stamps, ends[run_starts(ends // width)])

    def at(
        self,
        service: Ints,
        times: Ints,
        names: Sequence[str],
        join: Join,
        summaries: Sequence[str] = ("mean",),
    ) -> Floats:
        """Return each (service, moment)'s metrics, summarised over its fresh instances.

        `service` indexes `services`, and may be -1. Columns run by name, then by summary. A value
        is NaN where no sample is near enough.
        """
        counts = np.append(np.diff(self.first_series), 0)[service]
        series = ranges(self.first_series[service], counts)
        asker = np.repeat(np.arange(len(service)), counts)
        sample = self._samples(series, times[asker], join)
        asker, sample = asker[sample >= 0], sample[sample >= 0]
        found = np.full((len(sample), len(names)), np.nan)
        for i, name in enumerate(names):
            if name in self.values:
                found[:, i] = self.values[name][sample]
        return summarise(asker, found, len(service), summaries)

    def _samples(self, series: Ints, times: Ints, join: Join) -> Ints:
        if not len(series):
            return series
        (stamps, keys), (reach, age, _) = self._index, self._extents
        rank = np.searchsorted(stamps, times, "left" if join == "containing" else "right")
        later = np.searchsorted(keys, series * (len(stamps) + 1) + rank)
        fresh = later > self.first_sample[series]
        fresh &= times - self.time[later - 1] <= age[later - 1]
        sample = np.where(fresh, later - 1, -1)
        if join == "previous":
            return sample
        covered = later < self.first_sample[series + 1]
        covered &= self.time.take(later, mode="clip") - times < reach.take(later, mode="clip")
        return np.where(covered, later, sample)


def _latest_edge(edges: Ints, times: Ints, longest: int) -> Ints:
    """Round times down to an edge or, far from any sample, to the minute."""
    minute = times // DEFAULT_STEP * DEFAULT_STEP
    edge = np.append(np.iinfo(np.int64).min // 2, edges)[np.searchsorted(edges, times, "right")]
    return np.where(edge < times - longest, np.maximum(edge, minute), edge)


def summarise(group: Ints, values: Floats, groups: int, summaries: Sequence[str]) -> Floats:
    """Summarise rows by group, skipping NaN; columns run by column of `values`, then by summary."""
    result = np.full((groups, values.shape[1], len(summaries)), np.nan)
    if (np.diff(group) > 0).all():
        result[group] = values[:, :, None]
    elif values.size:
        grouped = pd.DataFrame(values).groupby(group, sort=False)
        for i, summary in enumerate(summaries):
            table = grouped.agg(summary)
            result[table.index.to_numpy(), :, i] = table.to_numpy()
    return result.reshape(groups, values.shape[1] * len(summaries))


def check_metrics(
    frame: pd.DataFrame | None,
    rename: Callable[[str], str] = str,
    max_age: pd.Timedelta | None = None,
) -> Metrics:
    """Check a metric table. Names that `rename` maps to one service become its instances."""
    if frame is None:
        frame = pd.DataFrame(columns=["time", "service"])
    remedy = "read_metrics(source, columns=...) reads a file with other column names."
    require_columns(frame, "metric table", ("time", "service"), remedy)
    values = metric_values(frame)
    time = time_column(frame, "time")
    source, sources = recode(*name_column(frame, "service"))
    service, services = recode(source, [rename(name) for name in sources])
    instance, instances = recode(*name_column(frame, "instance"))
    series = (service * np.int64(len(sources)) + source) * (len(instances) + 1) + instance + 1
    rows = np.flatnonzero((time != NO_TIME) & (service >= 0))
    rows = rows[np.argsort(time[rows], kind="stable")]
    rows = rows[np.argsort(_narrow(pd.factorize(series[rows], sort=True)[0]), kind="stable")]
    first = run_starts(series[rows], time[rows])
    table = np.array([column[rows] for column in values.values()]).reshape(len(values), len(rows)).T
    infinite = np.isinf(table)
    table[infinite] = np.nan
    notes = {
        "metric rows left out for lack of a time or service": len(frame) - len(rows),
        "metric rows averaged with another of the same time": int((~first).sum()),
        "infinite metric values taken as missing": int(infinite.sum()),
    }
    if not first.all():
        table, rows = summarise(first.cumsum() - 1, table, int(first.sum()), ["mean"]), rows[first]
    starts = np.flatnonzero(run_starts(series[rows]))
    first_sample = np.append(starts, len(rows))
    step = _steps(time[rows], first_sample)
    return Metrics(
        services=pd.Index(services, dtype=object),
        first_series=offsets_of(np.bincount(service[rows[starts]], minlength=len(services))),
        first_sample=first_sample,
        time=time[rows],
        values={name: np.ascontiguousarray(table[:, i]) for i, name in enumerate(values)},
        step=step,
        max_age=STALE_STEPS * step if max_age is None else np.full_like(step, max_age.value),
        notes={reason: count for reason, count in notes.items() if count},
        queries=frame.attrs.get("queries", {}),
        aliases={name: rename(name) for name in sources if rename(name) != name},
    )


def metric_values(frame: pd.DataFrame) -> dict[str, Floats]:
    """Return the numeric columns of a metric table."""
    numeric = numeric_columns(frame, KEYS)
    names = [name for name in frame.columns if name in numeric or name in STANDARD]
    if len(frame) and not names:
        raise InputError(
            f"The metric table has no numeric column among {listed(frame.columns, 30)}. "
            "Add one, such as 'cpu'."
        )
    return {name: float_column(frame, name) for name in names}


def _narrow(codes: Ints) -> Ints:
    """Return codes in the smallest type; numpy sorts 16-bit integers in linear time."""
    return codes.astype(np.min_scalar_type(codes.max(initial=0)))


def _steps(time: Ints, first_sample: Ints) -> Ints:
    """Return each series' median gap; one with too few samples to tell takes the others'."""
    sizes = np.diff(first_sample)
    gaps = np.diff(time, append=0)
    probes = np.linspace(0, 1, 15)  # A median of 15 gaps spread over the series is plenty.
    where = first_sample[:-1, None] + (probes * np.maximum(sizes - 2, 0)[:, None]).astype(np.int64)
    step = np.sort(gaps[where], axis=1)[:, len(probes) // 2]
    for least in (4, 2):
        if (known := sizes >= least).any():
            return np.where(known, step, int(np.median(step[known])))
    return np.full(len(sizes), DEFAULT_STEP)
