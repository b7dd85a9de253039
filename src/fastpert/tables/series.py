"""The series table's one check."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fastpert._arrays import NO_TIME, Floats, Ints, offsets_of, run_starts
from fastpert.errors import InputError, warn
from fastpert.tables.checks import float_column, numeric_columns, require_columns, time_column
from fastpert.tables.metrics import summarise

KEYS = ("time", "series")
ONLY_SERIES = "all"  # The name of the one series of a table without that column.


@dataclass(frozen=True)
class Series:
    """A checked series table, sorted by series and time, with a known target in every row.

    Attributes:
        names: Every series, even one that has no such row.
        values: Rows by columns: the target, then the features; NaN where a feature is missing.
        repeated: Marks rows that average several of the same time.
    """

    names: pd.Index
    offsets: Ints
    time: Ints
    values: Floats
    repeated: Ints


def require_series(frame: pd.DataFrame, target: str, features: Sequence[str] = ()) -> None:
    """Refuse a table that lacks a column."""
    table = "series table"
    require_columns(frame, table, ("time",), "Give it a column 'time'; an index isn't read.")
    require_columns(frame, table, (target, *features), "Check target= and features=.")


def _refuse_unnamed_series(frame: pd.DataFrame) -> None:
    for name in frame.columns.difference(["time", *numeric_columns(frame, ())], sort=False):
        text = frame[name].astype(str)
        at_once = text.groupby(frame["time"].to_numpy()).nunique().max()
        if at_once > 1 or (name == "service" and text.nunique() > 1):
            raise InputError(
                f"The series table has no column 'series', but {name!r} tells its rows apart. "
                "Rename that to 'series', or drop it to forecast their mean."
            )


def check_series(frame: pd.DataFrame, target: str, features: Sequence[str]) -> Series:
    """Check a series table. Features that it lacks come back as NaN."""
    require_series(frame, target)
    time = time_column(frame, "time")
    columns = [
        float_column(frame, n) if n in frame.columns else np.full(len(frame), np.nan)
        for n in (target, *features)
    ]
    if "series" in frame.columns:
        code, names = pd.factorize(frame["series"], sort=True)
        names = pd.Index(np.asarray(names))
    else:
        _refuse_unnamed_series(frame)
        code, names = np.zeros(len(frame), np.int64), pd.Index([ONLY_SERIES] * min(len(frame), 1))
    if unplaced := np.count_nonzero((time == NO_TIME) | (code < 0)):
        warn(f"{unplaced:,} rows have no time or no series, and are left out.")
    rows = np.flatnonzero((time != NO_TIME) & (code >= 0) & np.isfinite(columns[0]))
    rows = rows[np.argsort(code[rows].astype(np.min_scalar_type(len(names))), kind="stable")]
    if ((np.diff(time[rows]) < 0) & (np.diff(code[rows]) == 0)).any():
        rows = rows[np.lexsort((time[rows], code[rows]))]
    code, time, values = (
        code[rows],
        time[rows],
        np.column_stack([column[rows] for column in columns]),
    )
    values[np.isinf(values)] = np.nan
    first = run_starts(code, time)
    repeated = np.zeros(len(first), bool)
    if not first.all():
        group = first.cumsum() - 1
        values, repeated = summarise(group, values, group[-1] + 1, ["mean"]), np.bincount(group) > 1
        code, time = code[first], time[first]
    return Series(
        names, offsets_of(np.bincount(code, minlength=len(names))), time, values, repeated
    )
