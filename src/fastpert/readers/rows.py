"""A batch of decoded spans, and its conversion into a span table."""

import base64
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fastpert._arrays import NO_TIME, Array, Bools, Ints
from fastpert.readers.tags import MEANINGFUL, Tags
from fastpert.tables.frames import categories, names_of, strings
from fastpert.tables.spans import KINDS, kind_number
from fastpert.tables.times import moments, scaled

TRACE_DIGITS, SPAN_DIGITS = 32, 16
_TEXT = pa.string()


class Columns(NamedTuple):
    """Some spans' values. Without `kind`, the tag `span.kind` gives it."""

    trace_id: list[str | None]
    span_id: list[str | None]
    parent_id: list[str | None]
    operation: list[str | None]
    start: Ints
    duration: Ints
    tag_set: Ints
    kind: Ints | None = None
    failed: Bools | None = None
    detached: Bools | None = None


class SpanRows:
    """Spans on their way into a table.

    Attributes:
        spans: In a format's own types, until they are stored as columns.
        origins: The number of each span's service and instance, from `origin`.
        tags: (set, key, value) for the `wanted` keys.
        tag_sets, processes: What Jaeger's repeated bytes have been found to stand for.
    """

    def __init__(self, api_tags: Sequence[str]) -> None:
        self.api_tags = [api_tags] if isinstance(api_tags, str) else api_tags
        self.wanted = MEANINGFUL.union(self.api_tags)
        self.spans: list[Any] = []
        self.origins: list[int] = []
        self.tags: list[tuple[int, str, Any]] = []
        self.tag_sets: dict[bytes, int] = {}
        self.processes: dict[bytes, Any] = {}
        self.remarks: list[str] = []
        self.stored = 0
        self._origins: dict[tuple[str | None, str | None], int] = {}
        self._texts: defaultdict[str, list[pa.Array]] = defaultdict(list)
        self._numbers: defaultdict[str, list[Array]] = defaultdict(list)

    def origin(self, service: str | None, instance: str | None) -> int:
        """Return the number of a service and instance."""
        return self._origins.setdefault((service, instance), len(self._origins))

    def store(self, columns: Columns) -> None:
        """Keep the spans' columns in place of the spans."""
        for name, values in columns._asdict().items():
            if isinstance(values, list):
                self._texts[name].append(pa.array(values, _TEXT, from_pandas=False))
            elif values is not None:
                self._numbers[name].append(values)
        self.stored += len(self.spans)
        self.spans.clear()

    def table(self) -> pd.DataFrame:
        """Return the span table of the stored spans."""
        columns = {name: pa.concat_arrays(chunks) for name, chunks in self._texts.items()}
        numbers = {name: np.concatenate(chunks) for name, chunks in self._numbers.items()}
        tags, origin = Tags(numbers["tag_set"], self.tags), np.array(self.origins, np.int32)
        kinds = numbers["kind"] if "kind" in numbers else tags.numbers("span.kind", kind_number)
        return pd.DataFrame(
            {
                "trace_id": _hex_ids(columns["trace_id"], TRACE_DIGITS),
                "span_id": _hex_ids(columns["span_id"], SPAN_DIGITS),
                "parent_id": _hex_ids(columns["parent_id"], SPAN_DIGITS),
                "service": categories(origin, [service for service, _ in self._origins]),
                "operation": names_of(columns["operation"], str),
                "start": moments(np.where(numbers["start"] == 0, NO_TIME, numbers["start"])),
                "duration": numbers["duration"].view("m8[ns]"),
                "kind": categories(kinds - 1, KINDS),
                "instance": categories(origin, [instance for _, instance in self._origins]),
                "error": tags.failed() | numbers.get("failed", False),
                "route": tags.routes(self.api_tags),
                "detached": numbers.get("detached", False),
                "sample_weight": tags.sample_weights(),
            }
        )


def clock(values: list[Any], nanoseconds_each: int) -> Ints:
    """Return counts of a time unit as nanoseconds. A wrapped unsigned number becomes negative."""
    try:
        return scaled(np.array(values, np.int64), nanoseconds_each)
    except (OverflowError, TypeError):
        signed = [NO_TIME if v is None else (int(v) + 2**63) % 2**64 - 2**63 for v in values]
        return scaled(np.array(signed, np.int64), nanoseconds_each)


def _hex_ids(column: pa.Array, digits: int) -> Any:
    """Return ids as padded lower-case hex; one that is empty or all zeros is missing."""
    # Padded base64 of 8 or 16 bytes ends in "=". Hex never does, though it too is valid base64.
    unpadded = pc.equal(pc.binary_length(column), 22 if digits == TRACE_DIGITS else 11)
    if pc.any(pc.or_(pc.ends_with(column, "="), unpadded)).as_py():
        column = pa.array([text and _from_base64(text) for text in column.to_pylist()], pa.string())
    column = pc.ascii_lpad(pc.ascii_lower(column), digits, "0")
    return strings(pc.if_else(pc.equal(column, "0" * digits), None, column))


def _from_base64(text: str) -> str:
    if re.fullmatch(r"(?![0-9a-fA-F]+$)(?a:[\w+/-]{11}=?|[\w+/-]{22}(==)?)", text):
        return base64.urlsafe_b64decode(text + "==").hex()
    return text
