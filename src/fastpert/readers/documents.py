"""JSON trace documents, from files or memory, decoded into a format's own types."""

import codecs
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgspec
import pandas as pd

from fastpert.errors import InputError
from fastpert.readers.rows import Columns, SpanRows
from fastpert.tables.frames import join_frames
from fastpert.tables.notes import add_note
from fastpert.tables.sources import File, Source, read_files

Documents: TypeAlias = Source | Mapping[str, Any] | Sequence[Any] | bytes

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".json.txt")
# Spans become columns while they are still in the processor's cache, and then a part of the table.
_CHUNK_SPANS, _BATCH_SPANS = 250, 100_000
_SIGNS = {
    "read_otlp": rb'"(resource_?[sS]pans|batches)"\s*:',
    "read_jaeger": rb'"(operationName|processes|spanID)"\s*:',
    "read_zipkin": rb'"(localEndpoint|traceId)"\s*:',
    "read_alibaba": rb"(?im)^[^{\[]*\brpc_?id\b",
    "read_span_table": rb"(?i)\APAR1|\A[^{\[]*span[ _]?id",
}


@dataclass(frozen=True)
class Format:
    """How to read one tracer's JSON."""

    reader: str
    decoder: msgspec.json.Decoder[Any]
    # Adds some documents' spans to the rows, and says whether they were of this format.
    collect: Callable[[Any, SpanRows], bool]
    columns: Callable[[SpanRows], Columns]
    requires_service: bool = False


def read_documents(
    source: Documents, form: Format, api_tags: Sequence[str], progress: bool
) -> pd.DataFrame:
    """Read every document of a source into one span table."""
    frames, remarks, rows = [], [], SpanRows(api_tags)
    file = File("the document", b"")
    try:
        for file in _files(source, progress):
            documents = _decode(file, form)
            if not form.collect(documents, rows):
                raise _wrong_format(file, form, "it holds no traces")
            if rows.remarks or not documents:
                remarks += [f"{file.name}: {remark}" for remark in rows.remarks or ["it is empty"]]
                rows.remarks.clear()
            if len(rows.spans) >= _CHUNK_SPANS:
                rows.store(form.columns(rows))
                if rows.stored >= _BATCH_SPANS:
                    frames.append(rows.table())
                    rows = SpanRows(api_tags)
        rows.store(form.columns(rows))
        frame = join_frames([*frames, rows.table()])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:  # In a part that was decoded late.
        problem = f"its tags or processes, or those of a file just before it, are wrong ({error})"
        raise _wrong_format(file, form, problem) from None
    if remarks and frame.empty:
        raise InputError(f"{remarks[0]}. The export holds no traces; make it again.")
    if form.requires_service and len(frame) and frame["service"].isna().all():
        raise InputError(
            f"{file.name}: no span names its service. Set service.name in the tracer's resource."
        )
    if api_tags and len(frame) and frame["route"].isna().all():
        raise InputError(f"{file.name}: no span has any of api_tags={api_tags!r}. Check the names.")
    add_note(frame, "repaired", "export that is empty or calls itself incomplete", remarks)
    return frame


def _files(source: Any, progress: bool) -> Iterator[File]:
    if isinstance(source, str) and source.lstrip().startswith(("{", "[{", "[[", "[\n", "[]")):
        source = source.encode()
    if isinstance(source, bytes):
        yield File("the document", source)
        return
    entries: list[Any] = (
        [source] if isinstance(source, str | os.PathLike | Mapping) else list(source)
    )
    if entries and all(isinstance(entry, str | os.PathLike) for entry in entries):
        yield from read_files(entries, JSON_SUFFIXES, progress)
        return
    try:
        data = msgspec.json.encode(source if isinstance(source, dict) else entries)
    except (TypeError, RecursionError) as error:
        raise InputError(f"Give paths or parsed JSON documents, not a mixture ({error}).") from None
    yield File("the document", data)


def _decode(file: File, form: Format) -> list[Any]:
    """Decode one JSON value, or several in a row as JSON lines and streamed replies have them."""
    body = file.data[3:] if bytes(file.data[:3]) == codecs.BOM_UTF8 else file.data
    try:
        return form.decoder.decode_lines(body)
    except msgspec.ValidationError as error:
        raise _wrong_format(file, form, str(error)) from None
    except RecursionError:
        raise InputError(
            f"{file.name} nests JSON about 1,000 levels deep, which is the limit. No tracer "
            "writes that; export the traces again."
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        data = bytes(body)
        if b"\0" in data[:100] and not data.startswith(b"PAR1"):
            raise InputError(f"{file.name} is not UTF-8 JSON. Save it as that.") from None
        byte = re.search(r"byte (\d+)\)", str(error))
        position = int(byte[1]) if byte else len(data)
        line, column = data.count(b"\n", 0, position) + 1, position - data.rfind(b"\n", 0, position)
        raise _wrong_format(file, form, f"line {line}, column {column}: {error}") from None


def _wrong_format(file: File, form: Format, problem: str) -> InputError:
    head = file.head
    reader = next((name for name, sign in _SIGNS.items() if re.search(sign, head)), form.reader)
    if reader != form.reader:
        return InputError(f"{file.name} is in another format than {form.reader}'s. Use {reader}.")
    return InputError(
        f"{file.name} can't be read by {form.reader}: {problem}. Mend it, export it again or "
        "leave it out."
    )
