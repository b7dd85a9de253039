"""Google's 2011 cluster data: task usage, with the requests in force at the time."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from fastpert.errors import InputError, listed
from fastpert.tables.notes import add_note
from fastpert.tables.numbers import read_floats
from fastpert.tables.sheets import Layout, find_layout, plain, read_text
from fastpert.tables.sources import File, Source, read_files
from fastpert.tables.times import moments, scaled

USAGE = [
    "start time",
    "end time",
    "job ID",
    "task index",
    "machine ID",
    "CPU rate",
    "canonical memory usage",
    "assigned memory usage",
    "unmapped page cache",
    "total page cache",
    "maximum memory usage",
    "disk I/O time",
    "local disk space usage",
    "maximum CPU rate",
    "maximum disk IO time",
    "cycles per instruction",
    "memory accesses per instruction",
    "sample portion",
    "aggregation type",
    "sampled CPU usage",
]
EVENTS = [
    "time",
    "missing info",
    "job ID",
    "task index",
    "machine ID",
    "event type",
    "user",
    "scheduling class",
    "priority",
    "CPU request",
    "memory request",
    "disk request",
    "different machines restriction",
]
_METRICS = USAGE[5:17]  # The twelve that the paper uses.
_USED = {"cpu": "CPU rate", "memory": "canonical memory usage", "disk": "local disk space usage"}
_TASK = ["jobid", "taskindex"]
_RATIOS = [f"{resource}ratiousage" for resource in _USED]
_WINDOW_US = 300_000_000


def read_google(
    usage: Source,
    events: Source | None = None,
    *,
    scheduling_class: int | Collection[int] | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Read Google's 2011 `task_usage` into a usage table for `efficiency`.

    `series` is the job, and `time` the end of the five-minute window, counted from 1970-01-01.

    Args:
        usage: `task_usage` parts, or the forecasting paper's per-job files. Those record usage as
            a share of the request, so their `_allocated` columns are 1.
        events: `task_events` parts, which hold the requests. The paper's files need none.
        scheduling_class: Keep only tasks of these classes; 3 is the most latency-sensitive.
        progress: Show progress on stderr when reading takes long.
    """
    classes = (
        None
        if scheduling_class is None
        else np.atleast_1d(
            np.array(
                scheduling_class if isinstance(scheduling_class, int) else list(scheduling_class)
            )
        )
    )
    requests = None if events is None else _requests(events, progress)
    if classes is not None and requests is None:
        raise InputError("scheduling_class= is recorded in task_events. Pass those as events=.")
    frames = []
    for file in read_files(usage, (".csv",), progress):
        rows = _read(file, USAGE, [*USAGE[:4], *_METRICS], _RATIOS)
        if requests is not None:
            rows = pd.merge_asof(
                rows.sort_values("starttime"),
                requests,
                left_on="starttime",
                right_on="time",
                by=_TASK,
            )
        elif _RATIOS[0] not in rows:
            raise InputError(f"{file.name} doesn't say what its tasks requested. Pass events= too.")
        frames.append(
            _usage(rows if classes is None else rows[rows["schedulingclass"].isin(classes)])
        )
    table = pd.concat(frames, ignore_index=True)
    unknown = table[[f"{resource}_allocated" for resource in _USED]].isna().all(axis=1)
    add_note(
        table,
        "repaired",
        "usage with no earlier request; its allocation is NaN",
        table["series"][unknown],
    )
    return table


def _read(
    file: File, schema: list[str], wanted: Sequence[str], optional: Sequence[str] = ()
) -> pd.DataFrame:
    layout = find_layout(file, schema, headless=schema)
    names = [plain(name) for name in layout.names]
    if (missing := [name for name in wanted if plain(name) not in names]) or len(names) < len(
        schema
    ) - 1:
        raise InputError(
            f"{file.name} is not Google's {'task_usage' if schema is USAGE else 'task_events'}: it "
            f"has {len(names)} columns and lacks {listed(missing)}. Give usage first, then events."
        )
    layout = Layout(layout.separator, names, layout.skipped_lines, layout.skipped_bytes)
    kept = [name for name in (*map(plain, wanted), *optional) if name in names]
    sheet = read_text(file, layout, dict.fromkeys(kept, pa.float64()))
    rows = pd.DataFrame({name: read_floats(sheet, name) for name in kept})
    for name in (kept[0], *_TASK):
        sheet.refuse(name, rows[name].isna().to_numpy(), "is missing. Fill it in or drop the row.")
    return rows.astype(dict.fromkeys(_TASK, np.int64))


def _requests(events: Source, progress: bool) -> pd.DataFrame:
    """Return each task's request and class after each event; a blank changes nothing."""
    wanted = [EVENTS[i] for i in (0, 2, 3, 7, 9, 10, 11)]
    parts = [_read(file, EVENTS, wanted) for file in read_files(events, (".csv",), progress)]
    table = pd.concat(parts, ignore_index=True).sort_values("time", kind="stable")
    filled = table.groupby(_TASK).ffill()
    return filled.assign(**table[_TASK])


def _usage(rows: pd.DataFrame) -> pd.DataFrame:
    # A task's first and last measurements cover only part of a window.
    end = (rows["starttime"].to_numpy() // _WINDOW_US + 1) * _WINDOW_US
    table = {
        "time": moments(scaled(end, 1000)),
        "series": rows["jobid"].to_numpy(),
        "task": rows["taskindex"].to_numpy(),
    }
    for (resource, used), share in zip(_USED.items(), _RATIOS, strict=True):
        ready = share in rows
        table[f"{resource}_used"] = rows[share if ready else plain(used)].to_numpy()
        table[f"{resource}_allocated"] = (
            np.ones(len(rows)) if ready else rows[f"{resource}request"].to_numpy()
        )
    names = {name: name.lower().replace("/", "").replace(" ", "_") for name in _METRICS}
    return pd.DataFrame(
        table | {ours: rows[plain(theirs)].to_numpy() for theirs, ours in names.items()}
    )
