"""A user's CSV or Parquet file as named columns, with the place of every row."""

import csv
import io
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fastpert._arrays import Bools, Ints
from fastpert.errors import InputError, listed
from fastpert.tables.sources import File

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq")
SEPARATORS = ",;\t|"
CODED_TEXT = pa.dictionary(pa.int32(), pa.string())
_HEADER_LINES = 50
_BLOCK_BYTES = 2**22


def plain(name: str) -> str:
    """Reduce a column name to its letters and digits: `Trace ID` and `trace_id` are one name."""
    return re.sub(r"[\W_]", "", name).casefold()


@dataclass
class Sheet:
    """One file's table. Columns of a CSV file are text unless a type was asked for."""

    name: str
    table: pa.Table
    lines: Ints | None = None  # Each row's line in a text file.
    separator: str = ""
    ragged: list[list[str]] = field(default_factory=list)  # Rows of another width, if kept.

    def place(self, row: int) -> str:
        """Name a row for a message."""
        where = f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"
        return f"{self.name}, {where}"

    def refuse(self, column: str, bad: Bools, problem: str) -> None:
        """Raise an error about the first bad value of a column, if there is one."""
        if bad.any():
            row = int(bad.argmax())
            value = str(self.table[column][row].as_py())[:80]
            raise InputError(f"{self.place(row)}, column {column!r}: {value!r} {problem}")


@dataclass(frozen=True)
class Layout:
    """Where a text table starts and how its cells are separated."""

    separator: str
    names: list[str]
    skipped_lines: int
    skipped_bytes: int


def read_sheet(file: File, expected: Collection[str]) -> Sheet:
    """Read Parquet or CSV. The header is the line that holds most of the `expected` names."""
    if file.head.startswith(b"PAR1"):
        return _read_parquet(file)
    return read_text(file, find_layout(file, expected))


def _read_parquet(file: File) -> Sheet:
    from pyarrow import parquet

    try:
        return Sheet(file.name, parquet.read_table(pa.BufferReader(pa.py_buffer(file.data))))
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{file.name} is a cut-off or damaged Parquet file ({error}). Write it again."
        ) from None


def find_layout(file: File, expected: Collection[str], headless: list[str] | None = None) -> Layout:
    """Find the header below any title rows. `headless` names the columns of a file without one."""
    lines = file.head.splitlines(keepends=True)[:_HEADER_LINES]
    _refuse_other_formats(file)
    wanted = {plain(name) for name in expected}
    candidates = [
        (number, separator, _cells(line.decode("utf-8-sig", "replace"), separator))
        for number, line in enumerate(lines)
        for separator in SEPARATORS
    ]
    number, separator, cells = max(
        candidates, key=lambda c: (len(wanted.intersection(map(plain, c[2]))), len(c[2]))
    )
    if headless is not None and not wanted.intersection(map(plain, cells)):
        number, separator, cells = next(c for c in candidates if len(c[2]) == len(cells))
        names = (headless + [""] * len(cells))[: len(cells)]
    else:
        number, names = number + 1, cells
    names = [name or f"unnamed {i + 1}" for i, name in enumerate(names)]
    if twice := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise InputError(
            f"{file.name}, line {number}: two columns are {listed(twice)}. Rename one."
        )
    return Layout(separator, names, number, sum(map(len, lines[:number])))


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _refuse_other_formats(file: File) -> None:
    head = file.head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not head:
        raise InputError(f"{file.name} is empty. A table needs a header line.")
    if re.match(rb'[\[\s]*\{\s*"', head):
        raise InputError(
            f"{file.name} is JSON, not a table. Use read_jaeger, read_otlp or read_zipkin."
        )
    if b"\0" in head:
        raise InputError(f"{file.name} is neither UTF-8 text nor Parquet. Save it as CSV UTF-8.")


def read_text(
    file: File, layout: Layout, types: Mapping[str, Any] | None = None, keep_ragged: bool = False
) -> Sheet:
    """Read the rows below the header, without empty rows and repeats of the header.

    `types` selects columns and proposes their types; where a value doesn't fit, all come as text.
    Rows with too many cells are an error unless `keep_ragged` collects them.
    """
    body = memoryview(file.data)[layout.skipped_bytes :]
    ragged: list[list[str]] = []

    def collect(row: Any) -> str:
        ragged.append(_cells(row.text, layout.separator))
        return "skip" if keep_ragged and row.actual_columns > row.expected_columns else "error"

    as_text = dict.fromkeys(layout.names if types is None else types, pa.string())
    try:
        # Arrow prints a traceback of its own when it can't decode a row for `collect`.
        ends = pa.py_buffer(np.array([0, len(body)], np.int64))
        pa.LargeStringArray.from_buffers(1, ends, pa.py_buffer(body)).validate(full=True)
        table = _parse(body, layout, types or as_text, collect)
    except pa.ArrowInvalid:
        ragged.clear()
        table = _parse(_squared(file, layout, ragged if keep_ragged else None), layout, as_text)
    lines = np.arange(len(table)) + layout.skipped_lines + 1
    filler = _filler_rows(table)
    if filler.any():
        table, lines = table.filter(pa.array(~filler)), lines[~filler]
    return Sheet(file.name, table, lines, layout.separator, ragged)


def _parse(
    body: Any, layout: Layout, types: Mapping[str, Any], on_ragged: Callable | None = None
) -> pa.Table:
    if not len(body):
        return pa.schema(types).empty_table()
    return pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(body)),
        pyarrow.csv.ReadOptions(column_names=layout.names, block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=on_ragged is None,
            ignore_empty_lines=False,  # So that a row's position gives its line.
            invalid_row_handler=on_ragged,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            null_values=[""] if set(types.values()) == {pa.string()} else ["", "None", "NaN"],
            strings_can_be_null=True,
        ),
    )


def _squared(file: File, layout: Layout, ragged: list[list[str]] | None) -> bytes:
    """Rewrite the rows to the header's width: the slow way, for files typed by hand."""
    try:
        text = str(file.data[layout.skipped_bytes :], "utf-8-sig")
    except UnicodeDecodeError as error:
        line = bytes(file.data[: layout.skipped_bytes + error.start]).count(b"\n") + 1
        raise InputError(f"{file.name}, line {line} is not UTF-8. Save it as CSV UTF-8.") from None
    width, squared = len(layout.names), io.StringIO()
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=layout.separator)
    unfinished = 0 if text.endswith(("\n", "\r")) else text.count("\n") + 1
    writer = csv.writer(squared, delimiter=layout.separator)
    try:
        for row in rows:
            if any(cell.strip() for cell in row[width:]):
                if ragged is None:
                    raise csv.Error(f"{len(row)} cells stand under a header of {width}")
                ragged.append(row)
                row = []
            elif len(row) < width and any(row) and rows.line_num == unfinished:
                raise csv.Error("the file ends in the middle of a row")
            writer.writerow((row + [""] * width)[:width])
    except csv.Error as error:
        raise InputError(
            f"{file.name}, line {layout.skipped_lines + rows.line_num}: {error}. Mend the row, "
            f"and quote values that contain {layout.separator!r}."
        ) from None
    return squared.getvalue().encode()


def _filler_rows(table: pa.Table) -> Bools:
    """Mark rows that hold no data: empty ones, and headers of files that were joined."""
    rows = np.arange(len(table))
    for name in table.column_names:
        if name.startswith("unnamed ") or not len(rows):
            continue
        column = table[name] if len(rows) == len(table) else table[name].take(rows)
        blank = pc.is_null(column)
        if pa.types.is_string(column.type):
            spare = pc.or_(pc.utf8_is_space(column), pc.ends_with(column, name))
            blank = pc.or_kleene(blank, spare)
        rows = rows[blank.to_numpy()]
    filler = np.zeros(len(table), bool)
    filler[rows] = True
    return filler
