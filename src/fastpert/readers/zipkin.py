"""Zipkin's v2 JSON."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from fastpert.readers.documents import Documents, Format, read_documents
from fastpert.readers.rows import Columns, SpanRows, clock
from fastpert.tables.notes import add_note
from fastpert.tables.spans import kind_number


class _Endpoint(msgspec.Struct, gc=False):
    serviceName: str | None = None
    ipv4: str | None = None
    ipv6: str | None = None


class _Span(msgspec.Struct, gc=False):
    traceId: str
    id: str
    parentId: str | None = None
    name: str | None = None
    kind: str | None = None
    timestamp: int | None = None
    duration: int | None = None
    shared: bool | None = None
    localEndpoint: _Endpoint | None = None
    tags: dict[str, Any] | None = None


def read_zipkin(
    source: Documents, *, api_tags: Sequence[str] = (), progress: bool = True
) -> pd.DataFrame:
    """Read Zipkin v2 JSON, one trace or many, into a span table.

    The arguments are those of `read_jaeger`. Fragments of a span are merged. A client and a server
    that share an id stay two rows, which `TracePERTGraph` nests.
    """
    return _merge_fragments(read_documents(source, _FORMAT, api_tags, progress))


def _collect(document: Any, rows: SpanRows) -> bool:
    if isinstance(document, list):
        return all(_collect(part, rows) for part in document)
    endpoint = document.localEndpoint or _Endpoint()
    rows.spans.append(document)
    rows.origins.append(rows.origin(endpoint.serviceName, endpoint.ipv4 or endpoint.ipv6))
    return True


def _columns(rows: SpanRows) -> Columns:
    spans, wanted = rows.spans, rows.wanted
    rows.tags += [
        (i, key, value)
        for i, span in enumerate(spans, rows.stored)
        for key, value in (span.tags or {}).items()
        if key in wanted
    ]
    kinds = [span.kind or ("SERVER" if span.shared else "") for span in spans]
    numbers = {kind: kind_number(kind) for kind in set(kinds)}
    return Columns(
        [s.traceId for s in spans],
        [s.id for s in spans],
        [s.parentId for s in spans],
        [span.name for span in spans],
        clock([s.timestamp for s in spans], 1000),
        clock([s.duration for s in spans], 1000),
        rows.stored + np.arange(len(spans)),
        np.array([numbers[kind] for kind in kinds], np.int64),
    )


def _merge_fragments(frame: pd.DataFrame) -> pd.DataFrame:
    """Fold rows that lack a time into the span that they are part of."""
    ids = ["trace_id", "span_id"]
    fragment = frame["start"].isna() | frame["duration"].isna()
    if not fragment.any():
        return frame
    affected = frame[frame["span_id"].isin(frame["span_id"][fragment])]
    # The fullest rows come first, so that fragments join them whatever the order in the file.
    affected = affected.sort_values(["duration", "start", "kind", "service", "operation"])
    wholes: dict[tuple[str, str], list[dict[str, Any]]] = {}
    merged = []
    for index, row in zip(affected.index, affected.to_dict("records"), strict=True):
        same_id = wholes.setdefault((row[ids[0]], row[ids[1]]), [])
        whole = next((w for w in same_id if fragment[index] and _same_span(w, row)), None)
        if whole is None:
            same_id.append(row | {"index": index})
        else:
            whole |= {key: value for key, value in row.items() if pd.isna(whole[key])}
            whole["error"] |= row["error"]
            merged.append(row["trace_id"])
    kept = pd.DataFrame([row for rows in wholes.values() for row in rows], dtype=object)
    kept = kept.set_index("index").astype(frame.dtypes.to_dict())
    result = pd.concat([frame.drop(affected.index), kept]).sort_index().reset_index(drop=True)
    add_note(result, "repaired", "fragment merged into its span", merged)
    return result


def _same_span(whole: dict[str, Any], part: dict[str, Any]) -> bool:
    keys = ("service", "instance", "kind", "start")
    return all(pd.isna(whole[k]) or pd.isna(part[k]) or whole[k] == part[k] for k in keys)


_Trace = list[_Span]
_FORMAT = Format(
    "read_zipkin",
    msgspec.json.Decoder(_Span | list[_Span | list[_Span | _Trace]], strict=False),
    _collect,
    _columns,
)
