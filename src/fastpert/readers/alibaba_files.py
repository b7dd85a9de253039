"""The CSV files of Alibaba's 2021 and 2022 microservice traces."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from fastpert._arrays import Ints
from fastpert.errors import InputError, listed
from fastpert.tables.numbers import read_floats
from fastpert.tables.sheets import CODED_TEXT, Layout, Sheet, find_layout, plain, read_text
from fastpert.tables.sources import File
from fastpert.tables.times import scaled

PLACEHOLDERS = frozenset({"", "(?)", "UNKNOWN", "UNAVAILABLE", "USER", "NAN", "NONE"})


def real_name(text: str) -> str | None:
    """Return a name, or None if it only stands for a lost one or for the outside caller."""
    text = text.strip()
    return None if text.upper() in PLACEHOLDERS else text


def header(file: File, required: Sequence[str], optional: Sequence[str], reader: str) -> Layout:
    """Find the header, whose names come back in their plain spelling."""
    layout = find_layout(file, [*required, *optional])
    names = [name if name.startswith("unnamed ") else plain(name) for name in layout.names]
    if missing := [name for name in required if name not in names]:
        other = "read_alibaba" if "rpcid" in names else "read_alibaba_metrics"
        other = other if {"rpcid", "msname"}.intersection(names) else "read_span_table"
        remedy = "Restore the column." if other == reader else f"Use {other}."
        raise InputError(
            f"{file.name}, line {layout.skipped_lines}: the header has no {listed(missing)}; it "
            f"has {listed(layout.names, 20)}. {remedy}"
        )
    return Layout(layout.separator, names, layout.skipped_lines, layout.skipped_bytes)


def read_columns(
    file: File, layout: Layout, texts: Sequence[str], numbers: Sequence[str], ragged: bool = False
) -> Sheet:
    """Read some of a file's columns, names as dictionaries."""
    types: Mapping[str, Any] = dict.fromkeys(texts, CODED_TEXT) | dict.fromkeys(
        numbers, pa.float64()
    )
    return read_text(file, layout, {k: v for k, v in types.items() if k in layout.names}, ragged)


def milliseconds(sheet: Sheet, name: str) -> Ints:
    """Return a column of milliseconds as nanoseconds."""
    return scaled(read_floats(sheet, name), 10**6)
