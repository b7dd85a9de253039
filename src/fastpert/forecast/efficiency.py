"""The paper's efficiency (equations 1 and 2), and statistics over a changing number of tasks."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fastpert._arrays import NO_TIME, Floats, Ints, offsets_of, ratio
from fastpert.errors import InputError, check_range, listed, warn
from fastpert.tables.checks import float_column, numeric_columns, require_columns, time_column
from fastpert.tables.times import moments

_QUANTILES = {"min": 0, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95, "max": 1}
_KEYS = ("time", "series", "task")


def efficiency(usage: pd.DataFrame, weights: Mapping[str, float] | None = None) -> pd.DataFrame:
    """Return the series table of a usage table: used over allocated, averaged over tasks.

    A resource whose allocation is zero or missing, or whose use is missing, is left out of that
    task's average, with a warning; where none is left, efficiency is NaN.

    Args:
        usage: `time`, pairs of `<resource>_used` and `<resource>_allocated`, and optionally
            `series`, `task` and other metrics. Rows of one series and time are its tasks.
        weights: Each resource's weight. One that isn't named doesn't count. Default: equal.

    Returns:
        `series`, `time`, `efficiency`, each `<resource>_efficiency`, and the other metrics. Where
        a series has several tasks, these come as `aggregate_tasks` gives them.
    """
    require_columns(usage, "usage table", ("time",), "Add it.")
    used = [str(name)[: -len("_used")] for name in usage.columns if str(name).endswith("_used")]
    resources = [name for name in used if f"{name}_allocated" in usage.columns]
    if not resources:
        raise InputError(
            "The usage table has no pair such as cpu_used and cpu_allocated; its columns are "
            f"{listed(usage.columns, 30)}. Rename them."
        )
    weight = _weights(resources, weights)
    shares = np.column_stack(
        [
            ratio(float_column(usage, f"{n}_used"), float_column(usage, f"{n}_allocated"), np.nan)
            for n in resources
        ]
    )
    known = np.isfinite(shares)
    if lacking := {
        n: c for n, c, w in zip(resources, (~known).sum(axis=0), weight, strict=True) if c and w
    }:
        counts = ", ".join(f"{name} in {count:,}" for name, count in lacking.items())
        warn(
            f"Of {len(usage):,} rows, some lack an allocation or a use, and leave that resource "
            f"out: {counts}."
        )
    paired = [f"{name}_{part}" for name in resources for part in ("used", "allocated")]
    tasks = usage.drop(columns=[*paired, "efficiency"], errors="ignore")
    columns = {"efficiency": ratio(np.where(known, shares, 0) @ weight, known @ weight, np.nan)}
    columns |= {f"{name}_efficiency": shares[:, i] for i, name in enumerate(resources)}
    tasks = tasks.assign(**columns)
    return aggregate_tasks(tasks[[*columns, *tasks.columns.difference(columns, sort=False)]])


def _weights(resources: list[str], weights: Mapping[str, float] | None) -> Floats:
    if weights is None:
        return np.ones(len(resources))
    for name, weight in weights.items():
        check_range(f"weights[{name!r}]", weight, 0)
    if set(weights) - set(resources) or not any(weights.values()):
        raise InputError(
            f"weights= must give weight to some of {listed(resources)}, and name no other."
        )
    return np.array([weights.get(name, 0) for name in resources], float)


def aggregate_tasks(tasks: pd.DataFrame) -> pd.DataFrame:
    """Return a row per series and time, whatever the number of its tasks.

    Each numeric column keeps its name for the mean. If any series has several tasks at once, it
    also gets `_min`, `_p25`, `_median`, `_p75`, `_p95` and `_max`, and `tasks` counts them.
    Several rows of one `task` and time count as one, by their mean.
    """
    require_columns(tasks, "usage table", ("time",), "Add it.")
    names, keys = (
        numeric_columns(tasks, _KEYS),
        [key for key in ("series", "time") if key in tasks.columns],
    )
    time = time_column(tasks, "time")
    if untimed := np.count_nonzero(time == NO_TIME):
        warn(f"{untimed:,} rows have no time, and are left out.")
    tasks = tasks.assign(time=moments(time))[time != NO_TIME]
    if "task" in tasks.columns:
        tasks = (
            tasks.groupby([*keys, "task"], observed=True, dropna=False)[names].mean().reset_index()
        )
    grouped = tasks.groupby(keys, observed=True, dropna=False)
    table = grouped[names].mean()
    if len(table) < len(tasks):
        group = grouped.ngroup().to_numpy()
        columns = {"tasks": grouped.size().to_numpy()}
        for name in names:
            columns |= _quantiles(name, float_column(tasks, name), group, len(table))
        table = pd.concat([table, pd.DataFrame(columns, table.index)], axis=1)
    return table.reset_index()


def _quantiles(name: str, values: Floats, group: Ints, groups: int) -> dict[str, Floats]:
    """Sort once for all of a column's statistics; pandas would sort for each."""
    known = ~np.isnan(values)
    values, group = values[known], group[known]
    order = np.argsort(values)
    ordered = np.append(values[order[np.argsort(group[order], kind="stable")]], np.nan)
    sizes = np.bincount(group, minlength=groups)
    first, columns = np.where(sizes > 0, offsets_of(sizes)[:-1], -1), {}
    for suffix, level in _QUANTILES.items():
        place = level * (sizes - 1).clip(0)
        low, high = (ordered[first + step(place).astype(int)] for step in (np.floor, np.ceil))
        columns[f"{name}_{suffix}"] = low + place % 1 * (high - low)
    return columns
