"""What the checks of all tables share."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import numpy as np
import pandas as pd

from fastpert._arrays import Floats, Ints
from fastpert.errors import InputError, listed
from fastpert.tables.times import nanoseconds


def require_columns(frame: object, table: str, names: tuple[str, ...], remedy: str) -> None:
    """Refuse anything but a DataFrame with these columns, each once."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"The {table} must be a DataFrame, not {type(frame).__name__}. {remedy}")
    if missing := [name for name in names if name not in frame.columns]:
        raise InputError(
            f"The {table} has no column {listed(missing)}; it has {listed(frame.columns, 30)}. "
            + remedy
        )
    if not frame.columns.is_unique:
        twice = frame.columns[frame.columns.duplicated()]
        raise InputError(f"The {table} has two columns named {listed(twice)}. Drop one.")


def time_column(frame: pd.DataFrame, name: str, durations: bool = False) -> Ints:
    """Return a column of times or durations as nanoseconds. Times without a zone are UTC."""
    column = frame[name]
    if isinstance(column.dtype, pd.ArrowDtype):
        column = column.array.__arrow_array__().to_pandas()
    elif column.dtype == object:
        column = column.infer_objects()
    if column.dtype.kind == ("m" if durations else "M"):
        return nanoseconds(column)
    if not len(column):
        return np.zeros(0, np.int64)
    convert = "pd.to_timedelta(..., unit='ms')" if durations else "pd.to_datetime(..., utc=True)"
    raise InputError(
        f"Column {name!r} holds {column.dtype} values such as {str(column.iloc[0])!r}, not "
        f"{'durations' if durations else 'times'}. Convert it, with its true unit: {convert}."
    )


def float_column(frame: pd.DataFrame, name: str) -> Floats:
    """Return a numeric column as floats, NaN where missing."""
    try:
        return frame[name].to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"Column {name!r} is not numeric ({error}). Convert it.") from None


def numeric_columns(frame: pd.DataFrame, besides: tuple[str, ...]) -> list[str]:
    """Return the names of a table's numeric columns."""
    kinds = frame.dtypes.items()
    return [name for name, dtype in kinds if dtype.kind in "iuf" and name not in besides]


def name_column(frame: pd.DataFrame, name: str) -> tuple[Ints, list[str]]:
    """Return a column of names as codes and their texts; the code is -1 where there is none."""
    if name not in frame.columns:
        return np.full(len(frame), -1, np.int8), []
    column = frame[name]
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, names = column.array.codes, column.array.categories
    else:
        codes, names = pd.factorize(column)
    return codes, [str(text) for text in names.tolist()]


def recode(codes: Ints, names: Sequence[str | None]) -> tuple[Ints, list[str]]:
    """Renumber codes so that the names in use are distinct and sorted; None becomes -1."""
    used = np.zeros(len(names) + 1, bool)
    used[codes] = True
    distinct = sorted({name for name, use in zip(names, used, strict=False) if use and name})
    position = {name: i for i, name in enumerate(distinct)}
    return np.array([position.get(name or "", -1) for name in [*names, None]], np.int32)[
        codes
    ], distinct


def duration_of(name: str, value: object) -> pd.Timedelta:
    """Return a parameter such as "30s" as a duration. A bare number has no unit, and is refused."""
    with suppress(ValueError):
        if isinstance(value, timedelta) or value == 0 or re.search("[a-zA-Z:]", str(value)):
            duration = pd.Timedelta(value)
            if duration >= pd.Timedelta(0):
                return duration
    raise InputError(f"{name}={value!r} is not a duration. Give one with its unit, such as '30s'.")
