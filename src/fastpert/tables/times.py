"""Moments and durations in any unit or spelling, as integer nanoseconds."""

import re
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from fastpert._arrays import NO_TIME, NS_PER_SECOND, Array, Ints
from fastpert.errors import InputError, listed
from fastpert.tables.numbers import (
    is_text,
    looks_numeric,
    matches,
    number_text,
    parsed_as,
    plain_floats,
    text,
)
from fastpert.tables.sheets import Sheet

UNITS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9, "days": 86_400 * 10**9}
_UNIT_WORDS = {
    "ns": "ns|nsecs?|nanos?|nanoseconds?",
    "us": "us|\u00b5s|\u03bcs|usecs?|micros?|microseconds?",
    "ms": "ms|msecs?|millis?|milliseconds?",
    "s": "s|secs?|seconds?",
    "min": "mins?|minutes?",
    "days": "days?",
}
# The years 2001 to 2099 in one unit overlap with those years in no other.
_EPOCH_SECONDS = (1e9, 4.1e9)
_SPREADSHEET_EPOCH = 25_569  # Days from 1899-12-30, a spreadsheet's day 0, to 1970.
_YEARS = ("1678", "2261")  # Those that nanoseconds can count.
_LIMIT = 2.0**63 - 2**11


@dataclass(frozen=True)
class Spelling:
    """What a user said about a file's ambiguous values."""

    decimal: str | None = None
    dayfirst: bool | None = None
    timezone: str = "UTC"


def unit_named(word: str) -> str | None:
    """Return the time unit that a word stands for."""
    return next((u for u, words in _UNIT_WORDS.items() if re.fullmatch(words, word.lower())), None)


def split_unit(name: str) -> tuple[str, str | None]:
    """Split a column name such as `duration_ms`, `Latency (s)` or `StartUnixNano` at its unit."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name))
    if len(words) > 1 and (unit := unit_named(words[-1])):
        return "".join(words[:-1]), unit
    glued = re.fullmatch(r"(?i)(.*(?:unix|duration|time))(nano|micro|milli|ns|us|ms)", name)
    return (glued[1], unit_named(glued[2])) if glued else (name, None)


def moments(nanoseconds: Ints) -> pd.DatetimeIndex:
    """Return epoch nanoseconds as UTC times."""
    return pd.DatetimeIndex(nanoseconds.view("M8[ns]"), dtype="datetime64[ns, UTC]")


def nanoseconds(values: pd.Series | pd.Index) -> Ints:
    """Return pandas times or durations as integers; `NO_TIME` where missing or out of range."""
    array = values.array
    return scaled(array.view("i8"), UNITS[array.unit])


def scaled(values: Array, factor: int) -> Ints:
    """Multiply into nanoseconds without overflow; what doesn't fit is `NO_TIME`."""
    if factor == 1 and values.dtype == np.int64:
        return values
    limit = int(_LIMIT) // factor
    if len(values) and not -limit < values.min() <= values.max() < limit:
        fits = (values > -limit) & (values < limit)
        return np.where(fits, scaled(np.where(fits, values, 0), factor), NO_TIME)
    whole = values.astype(np.int64)
    if values.dtype.kind == "f" and (whole != values).any():
        return whole * factor + np.rint((values - whole) * factor).astype(np.int64)
    whole *= factor
    return whole


def read_moments(sheet: Sheet, name: str, unit: str | None, spelling: Spelling) -> Ints:
    """Return a column of dates, or of numbers since the epoch, as epoch nanoseconds."""
    column = sheet.table[name]
    if pa.types.is_temporal(column.type):
        return _localised(sheet, name, pd.to_datetime(column.to_pandas()), spelling)
    if not looks_numeric(column):
        return _localised(sheet, name, _dates(sheet, name, text(column), spelling), spelling)
    if is_text(column):
        rounded = matches(column[:1000], r"^\d([.,]\d{1,5})?E\+(09|1\d)$")
        sheet.refuse(name, rounded, "was rounded by a spreadsheet. Export the column as text.")
    return _amounts(sheet, name, unit, spelling, epoch=True)


def read_durations(sheet: Sheet, name: str, unit: str | None, spelling: Spelling) -> Ints:
    """Return a column of durations, such as `12` with a unit, `12 ms` or `0:00:01.5`."""
    column = sheet.table[name]
    if pa.types.is_duration(column.type):
        return nanoseconds(column.to_pandas())
    if looks_numeric(column):
        return _amounts(sheet, name, unit, spelling, epoch=False)
    column = pc.replace_substring_regex(text(column), "[\u00b5\u03bc]", "u")
    has_unit = matches(column, "[[:alpha:]:]", True)
    sheet.refuse(name, ~has_unit, "has no unit, unlike the rest of the column. Add one.")
    words = pc.replace_substring(column, ",", ".").to_pandas()
    parsed = pd.to_timedelta(words, errors="coerce")
    sheet.refuse(name, (parsed.isna() & words.notna()).to_numpy(), "is not a duration. Correct it.")
    return nanoseconds(parsed)


def _amounts(sheet: Sheet, name: str, unit: str | None, spelling: Spelling, epoch: bool) -> Ints:
    column = sheet.table[name]
    fraction = None
    if is_text(column) and not epoch:
        column = plain_floats(column, spelling.decimal) or column
    if is_text(column):
        column, fraction = _whole_and_fraction(sheet, name, column, spelling)
    missing = pc.is_null(column, nan_is_null=True).to_numpy()
    values = column.fill_null(0).to_numpy()
    if missing.all():
        return np.full(len(values), NO_TIME)
    # A size beats a name: Bitbrains' "Timestamp [ms]" holds seconds.
    unit = unit or (_epoch_unit(values[~missing]) if epoch else None) or split_unit(name)[1]
    if unit is None:
        sheet.refuse(
            name,
            ~missing,
            f"has no unit that can be told. Pass units={{{name!r}: ...}} with {listed(UNITS)} "
            "(for spreadsheet dates).",
        )
    serial = epoch and unit == "days"
    result = scaled(values - _SPREADSHEET_EPOCH if serial else values, UNITS[str(unit)])
    if fraction is not None:
        result = result + np.rint(fraction * UNITS[str(unit)]).astype(np.int64)
    if serial:  # A spreadsheet's fraction of a day is good to about a millisecond.
        result = (result + UNITS["ms"] // 2) // UNITS["ms"] * UNITS["ms"]
    return np.where(missing, NO_TIME, result)


def _whole_and_fraction(
    sheet: Sheet, name: str, column: pa.ChunkedArray, spelling: Spelling
) -> tuple[pa.ChunkedArray, Array | None]:
    """Parse numbers in two parts, since a float can't hold an epoch time to the nanosecond."""
    if (whole := parsed_as(column, pa.int64())) is not None:
        return whole, None
    column = number_text(sheet, name, text(column), spelling.decimal)
    if not matches(column, r"^(\d{1,18}|[0-8]\d{18})(\.\d*)?$", True).all():
        return column.cast(pa.float64()), None
    whole = pc.replace_substring_regex(column, r"\..*", "").cast(pa.int64())
    fraction = pc.replace_substring_regex(column, r"^\d+", "0").cast(pa.float64())
    return whole, fraction.fill_null(0).to_numpy()


def _epoch_unit(values: Array) -> str | None:
    seconds = float(np.median(values[:: max(1, len(values) // 1000)])) / NS_PER_SECOND
    low, high = _EPOCH_SECONDS
    return next((u for u in ("s", "ms", "us", "ns") if low <= seconds * UNITS[u] < high), None)


def _dates(sheet: Sheet, name: str, column: pa.ChunkedArray, spelling: Spelling) -> pd.Series:
    # Some releases of Arrow wrap a far-off year around.
    near = all(
        _YEARS[0] <= (end or "")[:4] <= _YEARS[1] for end in pc.min_max(column).as_py().values()
    )
    for zone in ("UTC", None) if near else ():
        if (iso := parsed_as(column, pa.timestamp("ns", zone))) is not None:
            return iso.to_pandas()
    # Go prints a zone name and a monotonic clock after the offset; Kibana an "@" before the time.
    column = pc.replace_substring_regex(column, r"(\d{4}) [A-Z]{3,5}( m=[+-][\d.]+)?$", r"\1")
    column = pc.replace_substring_regex(column, r"(:\d\d),(\d)", r"\1.\2")
    column = pc.replace_substring(column, " @ ", " ")
    zoned = matches(column, r"(?i):\d\d(\.\d+)? ?([ap]m )?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)$")
    words = column.to_pandas()
    given = words.notna().to_numpy()
    if zoned.any():
        sheet.refuse(name, given & ~zoned, "has no time zone, unlike other rows. Add it.")
    no_date = given & ~matches(column, r"\d{4}|\d\d?[/.-]\d\d?[/.-]\d\d|\d\d?[ -][[:alpha:]]{3}")
    sheet.refuse(name, no_date, "has no date. Write times as 2024-01-31 12:00:00.")
    orders = [False]
    if matches(column, r"^\d\d?[/.-]\d\d?[/.-]\d").any():
        dotted = matches(column, r"^\d\d?\.").any()  # Nobody writes 01.31.2024.
        said = True if dotted and spelling.dayfirst is None else spelling.dayfirst
        orders = [True, False] if said is None else [said]
    readings = [_parse_dates(words, dayfirst, bool(zoned.any())) for dayfirst in orders]
    best = min(readings, key=lambda dates: dates.isna().sum())
    bad = given & best.isna().to_numpy()
    sheet.refuse(name, bad, "is not a date like the others. Write it as 2024-01-31 12:00:00.")
    for other in readings:
        if other.isna().equals(best.isna()):
            problem = "could have the day or the month first. Pass dayfirst=True or False."
            sheet.refuse(name, given & (other != best).to_numpy(), problem)
    return best


def _parse_dates(words: pd.Series, dayfirst: bool, zoned: bool) -> pd.Series:
    """Parse with one order of day and month throughout; pandas alone would swap them per row."""
    dates = _as_dates(words, "ISO8601", zoned)
    left = words[dates.isna() & words.notna()]
    numeric = r"^(\d\d?)[/.-](\d\d?)[/.-](\d{4}|\d\d)\b,?"
    left = left.str.replace(numeric, r"\3-\2-\1" if dayfirst else r"\3-\1-\2", regex=True)
    left = left.str.replace(r"^(\d\d-\d\d?-\d)", r"20\1", regex=True)
    while len(left):
        with warnings.catch_warnings(action="ignore"):
            pattern = guess_datetime_format(left.iloc[0])
        if pattern is not None and pattern.startswith(("%Y-%d", "%Y/%d")):
            break
        parsed = _as_dates(left, pattern or "mixed", zoned)
        dates = dates.fillna(parsed)
        if pd.isna(parsed.iloc[0]):
            break
        left = left[parsed.isna()]
    return dates


def _as_dates(words: pd.Series, pattern: str, zoned: bool) -> pd.Series:
    """Return NaT for what doesn't fit the pattern, or `_YEARS`."""
    dates = pd.to_datetime(words, format=pattern, errors="coerce", utc=zoned)
    return dates.where(dates.dt.year.between(*map(int, _YEARS))).dt.as_unit("ns")


def _localised(sheet: Sheet, name: str, dates: pd.Series, spelling: Spelling) -> Ints:
    if dates.dt.tz is not None:
        return nanoseconds(dates)
    try:
        local = dates.dt.tz_localize(spelling.timezone, ambiguous="NaT", nonexistent="NaT")
    except KeyError:
        raise InputError(f"timezone={spelling.timezone!r} is not like 'Europe/Paris'.") from None
    doubtful = (local.isna() & dates.notna()).to_numpy()
    sheet.refuse(name, doubtful, "falls in a change of daylight saving time. Give it an offset.")
    return nanoseconds(local)
