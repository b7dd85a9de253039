"""Jaeger's JSON: API replies, downloads from its UI, and bare traces."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from fastpert.readers.documents import Documents, Format, read_documents
from fastpert.readers.rows import SpanRows, clock
from fastpert.readers.tags import INSTANCE, Tags
from fastpert.tables.spans import kind_number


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
_PROCESS = msgspec.json.Decoder(_Process)


class _Span(msgspec.Struct, gc=False):
    spanID: str
    traceID: str | None = None
    operationName: str | None = None
    startTime: int | None = None
    duration: int | None = None
    references: tuple[_Reference, ...] | None = None
    parentSpanID: str | None = None
    tags: msgspec.Raw = msgspec.Raw(b"null")  # Once collected, the number of its set.
    processID: str = ""
    process: _Process | None = None


class _Document(msgspec.Struct, gc=False):
    """A trace, or an envelope of traces."""

    data: "list[_Document] | msgspec.UnsetType | None" = msgspec.UNSET
    errors: list[Any] | None = None
    traceID: str | None = None
    spans: list[_Span] | None = None
    processes: dict[str, msgspec.Raw] | None = None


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
        return all(_collect(part, rows) for part in document)
    if document.errors:
        rows.remarks += [f"Jaeger reports {error!r}" for error in document.errors]
    if document.data is not msgspec.UNSET:
        return _collect(document.data or [], rows)
    if not document.spans:
        return document.traceID is not None or bool(document.errors)
    known = {key: _identity_of(bytes(raw)) for key, raw in (document.processes or {}).items()}
    origins, sets = rows.origins, rows.tag_sets
    for span in document.spans:
        origins.append(
            _identity(span.process) if span.process else known.get(span.processID, (None, None))
        )
        # This also lets go of the file's bytes, whose memory the next file then reuses.
        span.tags = sets.setdefault(bytes(span.tags), len(sets))  # type: ignore[assignment]
        if span.traceID is None:
            span.traceID = document.traceID
    rows.spans += document.spans
    return True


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
    trace = (span.traceID or "").lower().lstrip("0")
    own = [
        reference
        for reference in span.references or ()
        if not reference.traceID or reference.traceID.lower().lstrip("0") == trace
    ]
    if span.references and not own:
        return _Reference()
    return min(
        own, key=lambda r: r.refType == "FOLLOWS_FROM", default=_Reference(span.parentSpanID)
    )


def _finish(rows: SpanRows) -> pd.DataFrame:
    spans, wanted = rows.spans, rows.wanted
    parents = [
        refs[0]
        if (refs := span.references) and len(refs) == 1 and refs[0].traceID == span.traceID
        else _parent(span)
        for span in spans
    ]
    triples = [
        (i, tag.key, tag.value)
        for i, raw in enumerate(rows.tag_sets)
        for tag in _TAGS.decode(raw) or ()
        if tag.key in wanted
    ]
    tags = Tags(np.array([span.tags for span in spans], np.int64), triples)
    return rows.table(
        ([s.traceID for s in spans], [s.spanID for s in spans], [p.spanID for p in parents]),
        [s.operationName for s in spans],
        (clock([s.startTime for s in spans], 1000), clock([s.duration for s in spans], 1000)),
        tags.numbers("span.kind", kind_number),
        tags,
        detached=np.array([p.refType == "FOLLOWS_FROM" for p in parents], bool),
    )


_FORMAT = Format(
    "read_jaeger",
    msgspec.json.Decoder(_Document | list[_Document], strict=False),
    _collect,
    _finish,
)
