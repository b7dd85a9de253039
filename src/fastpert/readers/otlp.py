"""OpenTelemetry's JSON, and the wrappers that Tempo and Jaeger's v3 API put around it."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from fastpert._arrays import NO_TIME
from fastpert.readers.documents import Documents, Format, read_documents
from fastpert.readers.rows import Columns, SpanRows, clock
from fastpert.readers.tags import INSTANCE, TRACE_STATE
from fastpert.tables.spans import kind_number


class _Value(msgspec.Struct, gc=False):
    stringValue: Any = None
    intValue: Any = None
    doubleValue: Any = None
    boolValue: Any = None

    def get(self) -> Any:
        values = (self.stringValue, self.intValue, self.doubleValue, self.boolValue)
        return next((value for value in values if value is not None), "")


class _Attribute(msgspec.Struct, gc=False):
    key: str = ""
    value: _Value | None = None


class _Status(msgspec.Struct, gc=False):
    code: int | str | None = None


class _Span(msgspec.Struct, gc=False):
    traceId: str
    spanId: str | None = None
    parentSpanId: str | None = None
    traceState: str | None = None
    name: str | None = None
    kind: int | str | None = None
    startTimeUnixNano: int | None = None
    endTimeUnixNano: int | None = None
    attributes: tuple[_Attribute, ...] | None = None
    status: _Status | None = None


class _Scope(msgspec.Struct, gc=False):
    spans: list[_Span] | None = None


class _Resource(msgspec.Struct, gc=False):
    attributes: tuple[_Attribute, ...] | None = None


class _Batch(msgspec.Struct, gc=False):
    resource: _Resource | None = None
    scopeSpans: list[_Scope] | None = None
    instrumentationLibrarySpans: list[_Scope] | None = None


class _Document(msgspec.Struct, gc=False):
    resourceSpans: list[_Batch] | None = None
    batches: list[_Batch] | None = None  # Tempo
    trace: "_Document | None" = None  # Tempo's v2
    result: "_Document | None" = None  # Jaeger's v3
    status: Any = None
    error: Any = None
    # A Collector can write all three signals to one file.
    resourceMetrics: msgspec.Raw = msgspec.Raw()
    resourceLogs: msgspec.Raw = msgspec.Raw()


def read_otlp(
    source: Documents, *, api_tags: Sequence[str] = (), progress: bool = True
) -> pd.DataFrame:
    """Read OTLP JSON or JSON lines into a span table; Tempo's and Jaeger v3's replies too.

    The arguments are those of `read_jaeger`. A span's links are never its parents.
    """
    return read_documents(source, _FORMAT, api_tags, progress)


def _collect(document: _Document | list[_Document], rows: SpanRows) -> bool:
    if isinstance(document, list):
        return all(_collect(part, rows) for part in document)
    if document.error or document.status == "PARTIAL":
        rows.remarks.append(f"the server reports {document.error or document.status!r}")
    if inner := document.trace or document.result:
        _collect(inner, rows)
        return True
    batches = document.batches if document.resourceSpans is None else document.resourceSpans
    for batch in batches or ():
        attributes = (batch.resource and batch.resource.attributes) or ()
        resource = {a.key: str(a.value.get()) for a in attributes if a.value}
        instance = next((resource[key] for key in INSTANCE if key in resource), None)
        for scope in batch.scopeSpans or batch.instrumentationLibrarySpans or ():
            spans = scope.spans or []
            rows.spans += spans
            rows.origins += [rows.origin(resource.get("service.name"), instance)] * len(spans)
    others = document.error or document.resourceMetrics or document.resourceLogs
    return batches is not None or bool(others)


def _columns(rows: SpanRows) -> Columns:
    spans, wanted = rows.spans, rows.wanted
    rows.tags += [
        (i, attribute.key, attribute.value.get())
        for i, span in enumerate(spans, rows.stored)
        for attribute in span.attributes or ()
        if attribute.key in wanted and attribute.value
    ]
    rows.tags += [
        (i, TRACE_STATE, span.traceState)
        for i, span in enumerate(spans, rows.stored)
        if span.traceState
    ]
    start = clock([span.startTimeUnixNano for span in spans], 1)
    end = clock([span.endTimeUnixNano for span in spans], 1)
    kinds = [span.kind for span in spans]
    numbers = {kind: kind_number(str(kind)) for kind in set(kinds)}
    failures = (2, "2", "STATUS_CODE_ERROR")
    return Columns(
        [s.traceId for s in spans],
        [s.spanId for s in spans],
        [s.parentSpanId for s in spans],
        [span.name for span in spans],
        start,
        np.where((start > 0) & (end > 0), end - start, NO_TIME),
        rows.stored + np.arange(len(spans)),
        np.array([numbers[kind] for kind in kinds], np.int64),
        failed=np.array([s.status is not None and s.status.code in failures for s in spans], bool),
    )


_FORMAT = Format(
    "read_otlp",
    msgspec.json.Decoder(_Document | list[_Document], strict=False),
    _collect,
    _columns,
    requires_service=True,
)
