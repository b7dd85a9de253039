"""Span and metric tables written in each format that the readers take."""

import gzip
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from fastpert.datasets.alibaba import alibaba_calls, alibaba_resources
from fastpert.errors import check_choice
from fastpert.tables.spans import check_spans, kind_number
from fastpert.tables.times import nanoseconds

_TABLES = ("csv", "parquet", "alibaba2021", "alibaba2022")


def write_spans(spans: pd.DataFrame, path: str | os.PathLike[str], format: str) -> None:
    """Write a span table; a path that ends in `.gz` is compressed.

    `format` is "jaeger", "otlp", "zipkin", "csv", "parquet", "alibaba2021" or "alibaba2022".
    Jaeger and Zipkin keep microseconds, and Alibaba's formats milliseconds.
    """
    check_choice("format", format, (*_DOCUMENTS, *_TABLES))
    check_spans(spans)
    if format in _DOCUMENTS:
        data = msgspec.json.encode(_DOCUMENTS[format](_records(spans)))
        Path(path).write_bytes(gzip.compress(data, 3) if str(path).endswith(".gz") else data)
    elif format.startswith("alibaba"):
        _write_table(alibaba_calls(spans, int(format[-4:])), path, format)
    elif format == "csv":
        microseconds = spans["duration"] / pd.Timedelta(1, "us")
        table = spans.assign(duration=microseconds).rename(columns={"duration": "duration_us"})
        _write_table(table, path, format)
    else:
        _write_table(spans, path, format)


def write_metrics(metrics: pd.DataFrame, path: str | os.PathLike[str], format: str) -> None:
    """Write a metric table as "csv", "parquet", "alibaba2021" or "alibaba2022"."""
    check_choice("format", format, _TABLES)
    alibaba = format.startswith("alibaba")
    _write_table(alibaba_resources(metrics, int(format[-4:])) if alibaba else metrics, path, format)


def _write_table(table: pd.DataFrame, path: str | os.PathLike[str], format: str) -> None:
    if format == "parquet":
        table.to_parquet(path, index=False)
    else:
        table.to_csv(path, index=format == "alibaba2021")


def _records(spans: pd.DataFrame) -> list[Any]:
    def hexadecimal(name: str, digits: int) -> list[str]:
        # An id of all zeros means "none" in these formats, so integers move up by one.
        ids = spans[name].astype(object).where(spans[name].notna(), "")
        return [i if isinstance(i, str) else f"{(int(i) + 1) % 16**digits:0{digits}x}" for i in ids]

    def optional(name: str, absent: Any) -> Any:
        return (
            spans[name].astype(object).where(spans[name].notna(), absent)
            if name in spans
            else absent
        )

    start = nanoseconds(spans["start"])
    table = {
        "trace": hexadecimal("trace_id", 32),
        "span": hexadecimal("span_id", 16),
        "parent": hexadecimal("parent_id", 16),
        "service": optional("service", ""),
        "operation": optional("operation", ""),
        "start": start,
        "end": start + nanoseconds(spans["duration"]),
        "kind": optional("kind", ""),
        "error": optional("error", False),
    }
    return list(pd.DataFrame(table, spans.index).itertuples(index=False))


def _grouped(records: list[Any], key: str) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for record in records:
        groups.setdefault(getattr(record, key), []).append(record)
    return groups


def _jaeger(records: list[Any]) -> Any:
    def span(r: Any) -> dict[str, Any]:
        tags = [{"key": "span.kind", "type": "string", "value": r.kind}] * bool(r.kind)
        tags += [{"key": "error", "type": "bool", "value": True}] * bool(r.error)
        parent = {"refType": "CHILD_OF", "traceID": r.trace, "spanID": r.parent}
        return {
            "traceID": r.trace,
            "spanID": r.span,
            "operationName": r.operation,
            "references": [parent] if r.parent else [],
            "startTime": r.start // 1000,
            "duration": r.end // 1000 - r.start // 1000,
            "tags": tags,
            "logs": [],
            "processID": r.service,
        }

    return {
        "data": [
            {
                "traceID": trace,
                "spans": list(map(span, rows)),
                "processes": {r.service: {"serviceName": r.service, "tags": []} for r in rows},
            }
            for trace, rows in _grouped(records, "trace").items()
        ]
    }


def _otlp(records: list[Any]) -> Any:
    def span(r: Any) -> dict[str, Any]:
        return {
            "traceId": r.trace,
            "spanId": r.span,
            "parentSpanId": r.parent,
            "name": r.operation,
            "kind": kind_number(r.kind),
            "startTimeUnixNano": str(r.start),
            "endTimeUnixNano": str(r.end),
            "status": {"code": 2} if r.error else {},
        }

    return {
        "resourceSpans": [
            {
                "resource": {
                    "attributes": [{"key": "service.name", "value": {"stringValue": name}}]
                },
                "scopeSpans": [{"spans": list(map(span, rows))}],
            }
            for name, rows in _grouped(records, "service").items()
        ]
    }


def _zipkin(records: list[Any]) -> Any:
    def span(r: Any) -> dict[str, Any]:
        optional = {
            "parentId": r.parent,
            "kind": r.kind.upper() if r.kind != "internal" else "",
            "tags": {"error": "true"} if r.error else None,
        }
        return {
            "traceId": r.trace,
            "id": r.span,
            "name": r.operation,
            "timestamp": r.start // 1000,
            "duration": r.end // 1000 - r.start // 1000,
            "localEndpoint": {"serviceName": r.service},
        } | {key: value for key, value in optional.items() if value}

    return [list(map(span, rows)) for rows in _grouped(records, "trace").values()]


_DOCUMENTS: dict[str, Callable[[list[Any]], Any]] = {
    "jaeger": _jaeger,
    "otlp": _otlp,
    "zipkin": _zipkin,
}
