"""A batch of decoded spans, and its conversion into a span table."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fastpert._arrays import NO_TIME, Bools, Ints
from fastpert.readers.tags import MEANINGFUL, Tags
from fastpert.tables.frames import categories, strings
from fastpert.tables.spans import KINDS
from fastpert.tables.times import moments, scaled

TRACE_DIGITS, SPAN_DIGITS = 32, 16


@dataclass
class SpanRows:
    """Spans in a format's own types, with the service and instance of each.

    A format whose spans often share their tags can number the distinct `tag_sets`.
    """

    api_tags: Sequence[str]
    spans: list[Any] = field(default_factory=list)
    origins: list[tuple[str | None, str | None]] = field(default_factory=list)
    tag_sets: dict[bytes, int] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.api_tags = [self.api_tags] if isinstance(self.api_tags, str) else self.api_tags
        self.wanted = MEANINGFUL.union(self.api_tags)

    def table(
        self,
        ids: tuple[list[Any], list[Any], list[Any]],
        operations: list[str | None],
        times: tuple[Ints, Ints],
        kinds: Ints,
        tags: Tags,
        failed: Bools | bool = False,
        detached: Bools | bool = False,
    ) -> pd.DataFrame:
        """Return the span table. `ids` are trace, span and parent; `times` start and duration."""
        origin, origins = _numbered(self.origins)
        return pd.DataFrame(
            {
                "trace_id": hex_ids(ids[0], TRACE_DIGITS),
                "span_id": hex_ids(ids[1], SPAN_DIGITS),
                "parent_id": hex_ids(ids[2], SPAN_DIGITS),
                "service": categories(origin, [service for service, _ in origins]),
                "operation": categories(*_numbered(operations)),
                "start": moments(np.where(times[0] == 0, NO_TIME, times[0])),
                "duration": times[1].view("m8[ns]"),
                "kind": categories(np.asarray(kinds, np.int64) - 1, KINDS),
                "instance": categories(origin, [instance for _, instance in origins]),
                "error": tags.failed() | failed,
                "route": tags.routes(self.api_tags),
                "detached": detached,
                "sample_weight": tags.sample_weights(),
            }
        )


def _numbered(values: list[Any]) -> tuple[Ints, list[Any]]:
    numbers = {value: i for i, value in enumerate(set(values))}
    return np.fromiter(map(numbers.__getitem__, values), np.int32, len(values)), list(numbers)


def clock(values: list[Any], nanoseconds_each: int) -> Ints:
    """Return counts of a time unit as nanoseconds. A wrapped unsigned number becomes negative."""
    try:
        return scaled(np.array(values, np.int64), nanoseconds_each)
    except (OverflowError, TypeError):
        signed = [NO_TIME if v is None else (int(v) + 2**63) % 2**64 - 2**63 for v in values]
        return scaled(np.array(signed, np.int64), nanoseconds_each)


def hex_ids(ids: list[str | None], digits: int) -> Any:
    """Return ids as padded lower-case hex; one that is empty or all zeros is missing."""
    column = pa.array(ids, pa.string())
    # Padded base64 of 8 or 16 bytes ends in "=". Hex never does, though it too is valid base64.
    unpadded = pc.equal(pc.binary_length(column), 22 if digits == TRACE_DIGITS else 11)
    if pc.any(pc.or_(pc.ends_with(column, "="), unpadded)).as_py():
        column = pa.array([text and _from_base64(text) for text in ids], pa.string())
    column = pc.ascii_lpad(pc.ascii_lower(column), digits, "0")
    return strings(pc.if_else(pc.equal(column, "0" * digits), None, column))


def _from_base64(text: str) -> str:
    if re.fullmatch(r"(?![0-9a-fA-F]+$)(?a:[\w+/-]{11}=?|[\w+/-]{22}(==)?)", text):
        return base64.urlsafe_b64decode(text + "==").hex()
    return text
