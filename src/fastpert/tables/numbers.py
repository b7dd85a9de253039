"""Numbers and yes-or-no values, as programs and people write them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastpert._arrays import Bools, Floats
from fastpert.tables.sheets import Sheet

MISSING = ["", "-", "--", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "nil", "\\n"]
_TRUE = ["true", "t", "yes", "y", "1", "1.0", "error", "failed", "status_code_error"]
_FALSE = ["false", "f", "no", "n", "0", "0.0", "ok", "unset", "status_code_ok", "status_code_unset"]
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_EVIDENCE_ROWS, _TRIED_ROWS = 20_000, 16


def is_text(column: pa.ChunkedArray) -> bool:
    """Say whether a column holds strings."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return trimmed strings, null where a cell is blank or says that it is missing."""
    trimmed = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    if not pc.any(pc.less_equal(pc.binary_length(trimmed), 4)).as_py():
        return trimmed
    return pc.if_else(pc.is_in(pc.ascii_lower(trimmed), pa.array(MISSING)), None, trimmed)


def matches(column: pa.ChunkedArray, pattern: str, missing: bool = False) -> Bools:
    """Mark the strings in which a regular expression matches."""
    return pc.match_substring_regex(column, pattern).fill_null(missing).to_numpy()


def parsed_as(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | None:
    """Return strings as another type, if all are spelled as programs spell it."""
    try:
        column[:_TRIED_ROWS].cast(kind)  # Each value that fails takes long.
        return column.cast(kind)
    except pa.ArrowInvalid:
        return None


def plain_floats(column: pa.ChunkedArray, decimal: str | None) -> pa.ChunkedArray | None:
    """Return strings as floats, if all have no other mark than a decimal point."""
    column = pc.ascii_trim_whitespace(column.cast(pa.large_string()))
    head = column[:_EVIDENCE_ROWS]
    doubtful = matches(head, r"^[1-9]\d{0,2}\.\d{3}$").any() and not (
        decimal or _decimal_mark(head)
    )
    return None if decimal == "," or doubtful else parsed_as(column, pa.float64())


def read_floats(sheet: Sheet, name: str, decimal: str | None = None) -> Floats:
    """Return a column as floats, NaN where missing. `26%` is 0.26."""
    column = sheet.table[name]
    if not is_text(column):
        return column.cast(pa.float64(), safe=False).to_numpy()
    if (plain := plain_floats(column, decimal)) is not None:
        return plain.to_numpy()
    column = text(column)
    percent = pc.ends_with(column, "%").fill_null(False).to_numpy()
    digits = number_text(sheet, name, pc.utf8_rtrim(column, "%"), decimal)
    return digits.cast(pa.float64()).to_numpy() / np.where(percent, 100, 1)


def number_text(
    sheet: Sheet, name: str, column: pa.ChunkedArray, decimal: str | None
) -> pa.ChunkedArray:
    """Respell a column's numbers with a decimal point and without thousands separators."""
    column = pc.replace_substring_regex(column, "[\\s'\u2019\u00a0\u202f]|^\\+", "")
    column = pc.replace_substring(column, "\u2212", "-")
    mark = decimal or _decimal_mark(column) or _decimal_mark_of_file(sheet, name, column)
    thousands = "," if mark == "." else "."
    grouped = matches(column, rf"^-?[1-9]\d{{0,2}}(\{thousands}\d{{3}})+(\{mark}\d*)?$")
    stray = matches(column, rf"\{thousands}") & ~grouped
    sheet.refuse(name, stray, f"is not a number with {mark!r} as decimal mark. Correct it.")
    column = pc.replace_substring(pc.replace_substring(column, thousands, ""), ",", ".")
    sheet.refuse(name, ~matches(column, _NUMBER, True), "is not a number. Correct or empty it.")
    return column


def _decimal_mark(column: pa.ChunkedArray) -> str | None:
    """Return the decimal mark if some value can be read only one way."""
    for mark, other in (".,", ",."):
        fraction = rf"^-?((\d{{1,3}}\{other})+\d{{3}}|0|\d{{4,}})?\{mark}\d+%?$"
        not_three_digits = rf"^-?\d+\{mark}(\d{{1,2}}|\d{{4,}}|\d+[eE][+-]?\d+)%?$"
        two_groups = rf"^-?[1-9]\d{{0,2}}(\{other}\d{{3}}){{2,}}$"
        if matches(column, f"{fraction}|{not_three_digits}|{two_groups}").any():
            return mark
    return None


def _decimal_mark_of_file(sheet: Sheet, name: str, column: pa.ChunkedArray) -> str:
    """Settle `1,234` and `1.234` by the file's other numbers."""
    if not matches(column, "[.,]").any():
        return "."
    head = sheet.table[:_EVIDENCE_ROWS]
    marks = {_decimal_mark(text(other)) for other in head.columns if is_text(other)} - {None}
    if len(marks) == 1:
        return str(marks.pop())
    # Semicolons are how spreadsheets save where the comma is the decimal mark.
    doubtful = matches(column, "[.,]" if sheet.separator == ";" else ",")
    sheet.refuse(
        name, doubtful, 'could be a fraction or thousands. Pass decimal="," or decimal=".".'
    )
    return "."


def looks_numeric(column: pa.ChunkedArray) -> bool:
    """Say whether most of a column's values are numbers in some spelling."""
    if not is_text(column):
        return pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    values = text(column[:_EVIDENCE_ROWS]).drop_null()
    spelling = "(?i)^[+\u2212-]?[\\d\\s.,'\u2019\u00a0\u202f]*\\d\\.?(e[+-]?\\d+)?\\s*%?$"
    dotted = r"^\d{1,2}\.\d{1,2}\.\d|^\d+(\.\d+){2}\.\d{1,2}$"  # Dates, versions, addresses.
    return not len(values) or (matches(values, spelling) & ~matches(values, dotted)).mean() > 0.5


def read_flags(sheet: Sheet, name: str) -> Bools:
    """Return a column of yes-or-no values; a missing one is no."""
    words = pc.ascii_lower(text(sheet.table[name]))
    known = pc.is_in(words, pa.array([*_TRUE, *_FALSE, None])).to_numpy()
    sheet.refuse(name, ~known, "is neither true nor false. Use true, false, 1 or 0.")
    return pc.is_in(words, pa.array(_TRUE)).to_numpy()
