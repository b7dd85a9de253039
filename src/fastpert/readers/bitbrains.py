"""The Bitbrains traces of virtual machines (GWA-T-12)."""

from pathlib import PurePath

import pandas as pd

from fastpert.tables.columns import Columns
from fastpert.tables.numbers import read_floats
from fastpert.tables.sheets import read_sheet
from fastpert.tables.sources import Source, read_files
from fastpert.tables.times import Spelling, moments, read_moments

_COLUMNS = Columns(
    {
        "time": ["Timestamp [ms]"],
        "cpu_allocated": ["CPU capacity provisioned [MHZ]"],
        "cpu_used": ["CPU usage [MHZ]"],
        "memory_allocated": ["Memory capacity provisioned [KB]"],
        "memory_used": ["Memory usage [KB]"],
        "disk_read": ["Disk read throughput [KB/s]"],
        "disk_write": ["Disk write throughput [KB/s]"],
        "net_in": ["Network received throughput [KB/s]"],
        "net_out": ["Network transmitted throughput [KB/s]"],
    },
    {},
    {},
)


def read_bitbrains(source: Source, *, progress: bool = True) -> pd.DataFrame:
    """Read Bitbrains' files into a usage table for `efficiency`.

    Each file is a machine, and `series` is its name without the extension; so one machine's files
    from several months join. The arguments are those of `read_alibaba`.
    """
    frames = []
    for file in read_files(source, (".csv",), progress):
        sheet = read_sheet(file, _COLUMNS.expected)
        found = _COLUMNS.match(sheet)
        _COLUMNS.require(sheet, found, ["time"], ["cpu_used"], ["cpu_allocated"])
        time = moments(read_moments(sheet, found.pop("time"), None, Spelling()))
        keys = {"series": PurePath(file.name.removesuffix(".gz")).stem, "time": time}
        frames.append(
            pd.DataFrame(
                keys | {ours: read_floats(sheet, theirs) for ours, theirs in found.items()}
            )
        )
    return pd.concat(frames, ignore_index=True)
