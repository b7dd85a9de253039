"""Jaeger's JSON: API replies, downloads from its UI, and bare traces."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice, repeat
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from fastpert.readers.documents import Documents, Format, read_documents
from fastpert.readers.rows import Columns, SpanRows, clock
from fastpert.readers.tags import INSTANCE


class _Tag(msgspec.Struct, gc=False):
    key: str = ""
    value: Any = None


class _Process(msgspec.Struct, gc=False):
    serviceName: str | None = None
    tags: tuple[_Tag, ...] | None = None


class _Reference(msgspec.Struct, gc=False):
    spanID: str | None = None
    traceID: str | None = None
    refType: str = "CHILD_OF"


# Most spans' tags, and most traces' processes, repeat others' byte for byte. They stay undecoded
# until they turn out to be new.
_TAGS = msgspec.json.Decoder(tuple[_Tag, ...] | None)
_PROCESSES = msgspec.json.Decoder(dict[str, msgspec.Raw] | None)
_PROCESS = msgspec.json.Decoder(_Process)


class _Span(msgspec.Struct, gc=False):
    spanID: str
    traceID: str | None = None
    operationName: str | None = None
    startTime: int | None = None
    duration: int | None = None
    references: tuple[_Reference, ...] | None = None
    parentSpanID: str | None = None
    tags: msgspec.Raw = msgspec.Raw(b"null")
    processID: str = ""
    process: _Process | None = None


class _Document(msgspec.Struct, gc=False):
    """A trace, or an envelope of traces."""

    data: "list[_Document] | msgspec.UnsetType | None" = msgspec.UNSET
    errors: list[Any] | None = None
    traceID: str | None = None
    spans: list[_Span] | None = None
    processes: msgspec.Raw = msgspec.Raw(b"null")


def read_jaeger(
    source: Documents, *, api_tags: Sequence[str] = (), progress: bool = True
) -> pd.DataFrame:
    """Read Jaeger's JSON into a span table. For replies of its v3 API, use `read_otlp`.

    Args:
        source: A path, folder, glob or list of them (plain, `.gz` or `.tar.gz`), or documents
            that are already in memory.
        api_tags: Tags whose values name a request, instead of its HTTP method and route.
        progress: Show progress on stderr when reading takes long.
    """
    return read_documents(source, _FORMAT, api_tags, progress)


def _collect(document: _Document | list[_Document], rows: SpanRows) -> bool:
    if isinstance(document, list):
        return all(map(_collect, document, repeat(rows)))
    if document.errors:
        rows.remarks += [f"Jaeger reports {error!r}" for error in document.errors]
    if document.data is not msgspec.UNSET:
        return _collect(document.data or [], rows)
    if not document.spans:
        return document.traceID is not None or bool(document.errors)
    known = _origins(bytes(document.processes), rows)
    rows.origins += [
        rows.origin(*_identity(span.process)) if span.process else known[span.processID]
        for span in document.spans
    ]
    for span in document.spans:
        if span.traceID is None:
            span.traceID = document.traceID
    rows.spans += document.spans
    return True


def _origins(processes: bytes, rows: SpanRows) -> dict[str, int]:
    if (known := rows.processes.get(processes)) is None:
        nameless = rows.origin(None, None)
        known = rows.processes[processes] = defaultdict(lambda: nameless)
        for key, raw in (_PROCESSES.decode(processes) or {}).items():
            known[key] = rows.origin(*_identity_of(bytes(raw)))
    return known


@lru_cache(4096)
def _identity_of(process: bytes) -> tuple[str | None, str | None]:
    return _identity(_PROCESS.decode(process))


def _identity(process: _Process) -> tuple[str | None, str | None]:
    tags = {tag.key: tag.value for tag in process.tags or ()}
    for key in INSTANCE:
        if key in tags:
            return process.serviceName, str(tags[key])
    return process.serviceName, None


def _parent(span: _Span) -> _Reference:
    """Return the first CHILD_OF reference within the span's own trace, else a FOLLOWS_FROM."""
    if not span.references:
        return _Reference(span.parentSpanID)
    trace = (span.traceID or "").lower().lstrip("0")
    own = [
        reference
        for reference in span.references
        if not reference.traceID or reference.traceID.lower().lstrip("0") == trace
    ]
    return min(own, key=lambda r: r.refType == "FOLLOWS_FROM", default=_Reference())


def _columns(rows: SpanRows) -> Columns:
    spans, wanted, sets = rows.spans, rows.wanted, rows.tag_sets
    parents = [
        refs[0]
        if (refs := span.references) and len(refs) == 1 and refs[0].traceID == span.traceID
        else _parent(span)
        for span in spans
    ]
    known = len(sets)
    tag_set = [sets.setdefault(bytes(span.tags), len(sets)) for span in spans]
    rows.tags += [
        (i, tag.key, tag.value)
        for raw, i in islice(reversed(sets.items()), len(sets) - known)
        for tag in _TAGS.decode(raw) or ()
        if tag.key in wanted
    ]
    return Columns(
        [span.traceID for span in spans],
        [span.spanID for span in spans],
        [parent.spanID for parent in parents],
        [span.operationName for span in spans],
        clock([span.startTime for span in spans], 1000),
        clock([span.duration for span in spans], 1000),
        np.array(tag_set, np.int64),
        detached=np.array([parent.refType == "FOLLOWS_FROM" for parent in parents], bool),
    )


_FORMAT = Format(
    "read_jaeger",
    msgspec.json.Decoder(_Document | list[_Document], strict=False),
    _collect,
    _columns,
)
