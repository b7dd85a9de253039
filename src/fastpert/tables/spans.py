"""The span table's one check, which turns it into flat arrays."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from fastpert._arrays import Array, Bools, Floats, Ints
from fastpert._kernels import kernel, side_by_side
from fastpert.errors import InputError
from fastpert.tables.checks import float_column, name_column, recode, require_columns, time_column

REQUIRED = ("trace_id", "span_id", "parent_id", "service", "operation", "start", "duration")
KINDS = ("internal", "server", "client", "producer", "consumer")
UNSTATED, INTERNAL, SERVER, CLIENT, PRODUCER, CONSUMER = range(6)  # As OTLP numbers them.
_KIND_NUMBERS = (
    {name: i + 1 for i, name in enumerate(KINDS)}
    | {str(i): i for i in range(6)}
    | dict.fromkeys(["", "unspecified", "unset", "null", "none", "nan", "-"], UNSTATED)
)

NO_ID = np.iinfo(np.int64).min
_NO_PARENT_WORDS = ["", "root", "ROOT", "Root", "null", "None", "nan", "-"]
# Some tracers write these for "no parent", yet they can be real ids.
_PLACEHOLDER_IDS = ["0", "-1", "0" * 16, "0" * 32]
_EXACT_IN_FLOAT = 2**53


@dataclass(frozen=True)
class Spans:
    """A checked span table. Names are (codes, texts) pairs, and times are nanoseconds."""

    trace: Ints  # Positions in `trace_ids`; -1 where missing.
    trace_ids: pd.Index
    span: Ints  # The id, or a 64-bit hash of its text.
    parent: Ints
    placeholder_ids: Ints
    start: Ints
    duration: Ints
    kind: Ints
    odd_kind: Bools  # The word for its kind is none that tracers use.
    error: Bools
    detached: Bools
    sample_weight: Floats | None
    service: tuple[Ints, list[str]]
    operation: tuple[Ints, list[str]]
    route: tuple[Ints, list[str]]
    api: tuple[Ints, list[str]]
    instance: Ints


def check_spans(frame: pd.DataFrame) -> Spans:
    """Check a span table's columns and types. Faults of single spans are left to the repair."""
    remedy = "read_span_table(source, columns=...) reads a file with other column names."
    require_columns(frame, "span table", REQUIRED, remedy)
    (trace, trace_ids), (span, parent, placeholders) = side_by_side(
        lambda: _trace_codes(frame["trace_id"]), lambda: _span_keys(frame)
    )
    kind, odd_kind = _kinds(frame)
    return Spans(
        trace=trace,
        trace_ids=trace_ids,
        span=span,
        parent=parent,
        placeholder_ids=placeholders,
        start=time_column(frame, "start"),
        duration=time_column(frame, "duration", durations=True),
        kind=kind,
        odd_kind=odd_kind,
        error=_flags(frame, "error"),
        detached=_flags(frame, "detached"),
        sample_weight=_weights(frame) if "sample_weight" in frame.columns else None,
        service=name_column(frame, "service"),
        operation=name_column(frame, "operation"),
        route=name_column(frame, "route"),
        api=name_column(frame, "api"),
        instance=recode(*name_column(frame, "instance"))[0],
    )


def kind_number(word: str, unknown: int = UNSTATED) -> int:
    """Return the number of a span kind in any tracer's spelling; 0 for none."""
    word = word.strip().lower().removeprefix("span_kind_").removeprefix("spankind.")
    return _KIND_NUMBERS.get(word.removesuffix(".0"), unknown)


def kind_name(word: str) -> str | None:
    """Return a span kind in our spelling. An unknown word stays, for the build to count."""
    return (None, *KINDS, word)[kind_number(word, -1)]


def _kinds(frame: pd.DataFrame) -> tuple[Ints, Bools]:
    codes, words = name_column(frame, "kind")
    numbers = np.array([*(kind_number(word, -1) for word in words), UNSTATED], np.int8)[codes]
    return numbers.clip(UNSTATED), numbers < 0


def _flags(frame: pd.DataFrame, name: str) -> Bools:
    if name not in frame.columns:
        return np.zeros(len(frame), bool)
    try:
        return frame[name].astype("boolean").to_numpy(bool, na_value=False)
    except (TypeError, ValueError):
        raise InputError(f"Column {name!r} must hold True or False. Convert it.") from None


def _weights(frame: pd.DataFrame) -> Floats:
    weights = float_column(frame, "sample_weight")
    if (bad := np.isinf(weights) | (weights < 0)).any():
        row = int(bad.argmax())
        raise InputError(
            f"Trace {frame['trace_id'].iloc[row]} has sample_weight {weights[row]}. Give the "
            "number of requests that it stands for, which is 1 over the sampling rate."
        )
    return weights


def _trace_codes(column: pd.Series) -> tuple[Ints, pd.Index]:
    _check_exact(column)
    codes, ids = pd.factorize(column)
    return codes, pd.Index(ids.astype(ids.categories.dtype) if hasattr(ids, "categories") else ids)


def _check_exact(column: pd.Series) -> None:
    if column.dtype.kind == "f" and column.abs().max() > _EXACT_IN_FLOAT:
        raise InputError(
            f"Column {column.name!r} holds floats too large to be exact ids, as happens when "
            "pandas meets a missing value among integers. Load it as text or as 'Int64'."
        )


def _span_keys(frame: pd.DataFrame) -> tuple[Ints, Ints, Ints]:
    """Return span and parent ids as comparable integers, and the ids that may mean "none"."""
    span, parent = id_array(frame["span_id"]), id_array(frame["parent_id"])
    if all(pa.types.is_integer(ids.type) or ids.null_count == len(ids) for ids in (span, parent)):
        span, parent = (ids.cast(pa.int64(), safe=False).fill_null(NO_ID) for ids in (span, parent))
        return span.to_numpy(), parent.to_numpy(), np.array([0, -1])
    parent = hash_ids(parent)
    parent[np.isin(parent, hash_ids(pa.chunked_array([_NO_PARENT_WORDS])), kind="sort")] = NO_ID
    return hash_ids(span), parent, hash_ids(pa.chunked_array([_PLACEHOLDER_IDS]))


def id_array(column: pd.Series) -> pa.ChunkedArray:
    _check_exact(column)
    try:
        ids = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Integers and text mixed, or beyond 64 bits.
        ids = pa.array(column.astype("string"))
    ids = ids if isinstance(ids, pa.ChunkedArray) else pa.chunked_array([ids])
    if pa.types.is_floating(ids.type) and (column.dropna() % 1 == 0).all():
        return ids.cast(pa.int64())
    if pa.types.is_dictionary(ids.type) and pa.types.is_integer(ids.type.value_type):
        return ids.cast(ids.type.value_type)
    return ids


def hash_ids(ids: pa.ChunkedArray) -> Ints:
    """Return a 64-bit hash of each id's text, and `NO_ID` where it is missing."""
    parts = [np.zeros(0, np.int64)]
    for chunk in ids.chunks:
        if pa.types.is_dictionary(chunk.type):
            known = np.append(hash_ids(pa.chunked_array([chunk.dictionary])), NO_ID)
            parts.append(known[chunk.indices.cast(pa.int64()).fill_null(-1).to_numpy()])
        elif len(chunk):
            binary = pa.types.is_binary(chunk.type) or pa.types.is_fixed_size_binary(chunk.type)
            chunk = chunk.cast(pa.large_binary() if binary else pa.large_string())
            _, bounds, data = chunk.buffers()
            hashes = np.empty(len(chunk), np.uint64)
            offsets = np.frombuffer(bounds, np.int64)[chunk.offset :]
            _hash_strings(np.frombuffer(data or b"", np.uint8), offsets, hashes)
            missing = chunk.is_null().to_numpy(zero_copy_only=False)
            parts.append(np.where(missing, NO_ID, hashes.view(np.int64)))
    return np.concatenate(parts)


@kernel
def _hash_strings(data: Array, offsets: Ints, hashes: Array) -> None:
    for i in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)  # FNV-1a
        for byte in data[offsets[i] : offsets[i + 1]]:
            state = (state ^ np.uint64(byte)) * np.uint64(0x100000001B3)
        hashes[i] = state
