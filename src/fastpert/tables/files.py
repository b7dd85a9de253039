"""Span and metric tables from CSV and Parquet files with the user's own names and units."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fastpert._arrays import NO_TIME
from fastpert.errors import InputError, check_choice
from fastpert.tables.columns import Columns
from fastpert.tables.frames import join_frames, names_of, strings
from fastpert.tables.metrics import KEYS, STANDARD
from fastpert.tables.numbers import is_text, looks_numeric, read_flags, read_floats, text
from fastpert.tables.sheets import TABLE_SUFFIXES, Sheet, read_sheet
from fastpert.tables.sources import Source, read_files
from fastpert.tables.spans import kind_name
from fastpert.tables.times import Spelling, moments, read_durations, read_moments
from fastpert.tables.workloads import workload_name

_SERVICE = ("service_name", "workload", "deployment", "app")
_INSTANCE = ("pod", "pod_name", "instance_id")
SPAN_ALIASES = {
    "trace_id": ("trace",),
    "span_id": ("span", "id"),
    "parent_id": ("parent_span_id", "parent"),
    "service": _SERVICE,
    "operation": ("operation_name", "span_name", "name"),
    "start": ("start_time", "start_time_unix_nano", "start_time_unix", "timestamp", "time"),
    "duration": ("latency", "elapsed"),
    "end": ("end_time", "end_time_unix_nano", "end_time_unix"),
    "kind": ("span_kind",),
    "instance": _INSTANCE,
    "error": ("is_error", "has_error"),
    "api": (),
    "route": ("http_route",),
    "detached": (),
    "sample_weight": (),
}
METRIC_ALIASES = {
    "time": ("timestamp", "datetime", "date", "ts"),
    "service": _SERVICE,
    "instance": _INSTANCE,
} | dict.fromkeys(STANDARD, ())


def read_span_table(
    source: Source,
    columns: Mapping[str, str] | None = None,
    *,
    units: Mapping[str, str] | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    timezone: str = "UTC",
    progress: bool = True,
) -> pd.DataFrame:
    """Read a span table from CSV or Parquet.

    Common column names are recognised in any letter case. An `end` column can stand in for
    `duration`, and Kubernetes pod names in `instance` for `service`.

    Args:
        source: A path, folder, glob or list of them; plain, `.gz` or `.tar.gz`.
        columns: Your column names and ours, either way round: `{"svc": "service"}`.
        units: The unit ("ns", "us", "ms", "s", "min" or "days") of numeric time columns whose
            name and size don't tell it: `{"duration": "us"}`.
        decimal: "," or ".", for a file whose numbers can be read both ways.
        dayfirst: Whether 01/02/2024 is in February, for a file whose dates don't tell.
        timezone: The zone of times that state none.
        progress: Show progress on stderr when reading takes long.
    """
    names = Columns(SPAN_ALIASES, columns or {}, units or {})
    for pair in names.chosen.items():
        if not SPAN_ALIASES.keys() & pair:
            check_choice(f"columns[{pair[0]!r}]", pair[1], SPAN_ALIASES)
    spelling = Spelling(decimal, dayfirst, timezone)
    sheets = (read_sheet(f, names.expected) for f in read_files(source, TABLE_SUFFIXES, progress))
    frames = [_span_frame(sheet, names, spelling) for sheet in sheets]
    for name in ("trace_id", "span_id", "parent_id"):  # Parquet keeps integers; CSV gives text.
        if len({frame[name].dtype.kind in "iu" for frame in frames}) > 1:
            frames = [frame.astype({name: "string[pyarrow]"}) for frame in frames]
    return join_frames(frames)


def _span_frame(sheet: Sheet, names: Columns, spelling: Spelling) -> pd.DataFrame:
    found = names.match(sheet)
    single = [[name] for name in ("trace_id", "span_id", "parent_id", "operation", "start")]
    names.require(sheet, found, *single, ["service", "instance"], ["duration", "end"])
    start = read_moments(sheet, found["start"], names.time_unit("start", found["start"]), spelling)
    frame = {name: _ids(sheet, found[name]) for name in ("trace_id", "span_id", "parent_id")}
    frame["service"] = _services(sheet, found)
    frame["operation"] = names_of(sheet.table[found["operation"]])
    frame["start"] = moments(start)
    frame["duration"] = _durations(sheet, names, found, start, spelling).view("m8[ns]")
    for ours, theirs in found.items():
        if ours == "kind":
            frame[ours] = names_of(sheet.table[theirs], kind_name)
        elif ours in ("instance", "api", "route"):
            frame[ours] = names_of(sheet.table[theirs])
        elif ours in ("error", "detached"):
            frame[ours] = read_flags(sheet, theirs)
        elif ours == "sample_weight":
            frame[ours] = read_floats(sheet, theirs, spelling.decimal)
    return pd.DataFrame(frame)


def _durations(
    sheet: Sheet, names: Columns, found: Mapping[str, str], start: Any, spelling: Spelling
) -> Any:
    if "duration" in found:
        unit = names.time_unit("duration", found["duration"])
        try:
            return read_durations(sheet, found["duration"], unit, spelling)
        except InputError:
            if "end" not in found or unit is not None:
                raise
    unit = names.time_unit("end", found["end"]) or names.time_unit("start", found["start"])
    end = read_moments(sheet, found["end"], unit, spelling)
    return np.where((start == NO_TIME) | (end == NO_TIME), NO_TIME, end - start)


def _ids(sheet: Sheet, name: str) -> Any:
    column = sheet.table[name]
    if not is_text(column):
        nullable = {pa.int32(): pd.Int32Dtype(), pa.int64(): pd.Int64Dtype()}
        nullable |= {pa.uint64(): pd.UInt64Dtype()}
        return column.to_pandas(types_mapper=nullable.get if column.null_count else None)
    column = text(column)
    rounded = pc.match_substring(column, "E+").fill_null(False).to_numpy()
    sheet.refuse(name, rounded, "is an id rounded by a spreadsheet. Export the column as text.")
    column = pc.if_else(pc.is_in(column, pa.array(["root", "Root", "ROOT"])), None, column)
    # pandas writes integer ids as 7.0 once one of them is missing.
    if pc.all(pc.ends_with(column, ".0")).as_py():
        column = pc.utf8_slice_codeunits(column, 0, -2)
    return strings(column)


def _services(sheet: Sheet, found: Mapping[str, str]) -> pd.Categorical:
    if "service" in found:
        return names_of(sheet.table[found["service"]])
    return names_of(sheet.table[found["instance"]], lambda pod: workload_name(pod.strip()))


def read_metrics(
    source: Source,
    columns: Mapping[str, str] | None = None,
    *,
    units: Mapping[str, str] | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    timezone: str = "UTC",
    progress: bool = True,
) -> pd.DataFrame:
    """Read a metric table from CSV or Parquet, with every numeric column that it has.

    The arguments are those of `read_span_table`. `columns` also names the metrics that models
    use, as in `{"CpuUsageRate(%)": "cpu"}`, and `units={"cpu": "%"}` divides a column by 100.
    """
    names = Columns(METRIC_ALIASES, columns or {}, units or {})
    spelling = Spelling(decimal, dayfirst, timezone)
    sheets = (read_sheet(f, names.expected) for f in read_files(source, TABLE_SUFFIXES, progress))
    return join_frames([_metric_frame(sheet, names, spelling) for sheet in sheets])


def _metric_frame(sheet: Sheet, names: Columns, spelling: Spelling) -> pd.DataFrame:
    found = names.match(sheet)
    names.require(sheet, found, ["time"], ["service", "instance"])
    time = read_moments(sheet, found["time"], names.time_unit("time", found["time"]), spelling)
    frame = {"time": moments(time), "service": _services(sheet, found)}
    if "instance" in found:
        frame["instance"] = names_of(sheet.table[found["instance"]])
    renamed = {theirs: ours for ours, theirs in found.items()}
    for theirs in sheet.table.column_names:
        ours = renamed.get(theirs, theirs)
        spare = theirs.lower().startswith(("unnamed", "__index")) or ours in found
        if ours in KEYS or (
            theirs not in renamed and (spare or not looks_numeric(sheet.table[theirs]))
        ):
            continue
        frame[ours] = read_floats(sheet, theirs, spelling.decimal)
        if (unit := names.unit(ours, theirs)) is not None:
            check_choice(f"units[{ours!r}]", unit, ["%"])
            marked = (
                is_text(sheet.table[theirs])
                and pc.any(pc.ends_with(text(sheet.table[theirs]), "%")).as_py()
            )
            frame[ours] = frame[ours] / (1 if marked else 100)
    return pd.DataFrame(frame)
