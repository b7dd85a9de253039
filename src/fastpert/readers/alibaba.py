"""The call tables of Alibaba's 2021 and 2022 microservice traces."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fastpert._arrays import Bools, Ints, offsets_of, run_starts, scramble
from fastpert._kernels import in_threads, order_by_group, order_within, side_by_side
from fastpert.readers.alibaba_calls import (
    HTTP,
    LOST,
    OTHER,
    QUEUE,
    RPC,
    STORE,
    Calls,
    ancestry,
    find_parents,
    pair_sides,
)
from fastpert.readers.alibaba_files import header, milliseconds, read_columns, real_name
from fastpert.tables.checks import recode
from fastpert.tables.frames import categories, coded
from fastpert.tables.notes import add_note
from fastpert.tables.sheets import CODED_TEXT, Sheet
from fastpert.tables.sources import File, Source, read_files
from fastpert.tables.spans import CLIENT, CONSUMER, KINDS, SERVER
from fastpert.tables.times import moments

_REQUIRED = ("traceid", "rpcid", "rpctype", "um", "dm", "interface", "timestamp", "rt")
_TEXTS = (*_REQUIRED[:-2], "service", "dminstanceid")
_TIMES = _REQUIRED[-2:]
_ONLY_2022 = {"instance": "dminstanceid", "api": "service"}
_STYLES = {"mc": STORE, "db": STORE, "mq": QUEUE, "rpc": RPC, "http": HTTP}


class CallRows(NamedTuple):
    """A file's rows in one schema, and the traces of rows that had stray commas."""

    table: pa.Table
    mended: list[str]
    set_aside: list[str]


def read_alibaba(source: Source, *, progress: bool = True) -> pd.DataFrame:
    """Read call tables of Alibaba's 2021 or 2022 microservice traces into a span table.

    A row is a span of its callee. The two rows of one rpc or http call become a client and a
    server span. Times count from 1970-01-01, as the files count from the start of collection.

    Args:
        source: A path, folder, glob or list of them; plain, `.gz` or `.tar.gz`.
        progress: Show progress on stderr when reading takes long.
    """
    return link_calls(map(read_call_rows, read_files(source, (".csv",), progress)))


def read_call_rows(file: File) -> CallRows:
    """Read one file's rows, without relating them."""
    layout = header(file, _REQUIRED, _TEXTS, "read_alibaba")
    sheet = read_columns(file, layout, _TEXTS, _TIMES, ragged=True)
    # A stray comma stands in the rpcid, which is then written twice or more.
    at, trace = layout.names.index("rpcid"), layout.names.index("traceid")
    mended, set_aside = list[list[str]](), list[list[str]]()
    for cells in sheet.ragged:
        after = at + len(cells) - len(layout.names) + 1
        row = cells[: at + 1] + cells[after:]
        (mended if len(set(cells[at:after])) == 1 else set_aside).append(row)
    tables = [_in_one_schema(sheet)]
    if mended:
        table = pa.table(dict(zip(layout.names, zip(*mended, strict=True), strict=True)))
        tables.append(_in_one_schema(Sheet(f"{file.name}, among rows with stray commas", table)))
    return CallRows(
        pa.concat_tables(tables), *([r[trace] for r in rs] for rs in (mended, set_aside))
    )


def _in_one_schema(sheet: Sheet) -> pa.Table:
    names, rows = sheet.table.column_names, len(sheet.table)
    columns = {
        name: sheet.table[name].cast(CODED_TEXT) if name in names else pa.nulls(rows, CODED_TEXT)
        for name in _TEXTS
    }
    times = in_threads(partial(milliseconds, sheet), _TIMES)
    return pa.table(columns | dict(zip(_TIMES, times, strict=True)))


def link_calls(files: Iterable[CallRows]) -> pd.DataFrame:
    """Turn the rows of whole traces into a span table."""
    parts = list(files)
    rows = _Rows(pa.concat_tables([part.table for part in parts]))
    calls, size = rows.calls, len(rows.trace)
    other, outer = np.full(size, -1), np.zeros(size, bool)
    signed = not len(rows.texts["service"])
    parent, holder = np.empty(size, np.int32), np.empty(size, np.int64)
    ancestor, depth = ancestry(rows.rpcids)
    levels = np.append(depth, 0).astype(np.int32)
    side_by_side(
        lambda: pair_sides(rows.first, calls, signed, other, outer),
        lambda: find_parents(rows.offsets, calls, ancestor, depth, parent, holder),
    )
    ids, (service, recovered), bridged, trace_id, operation, kind, named = side_by_side(
        lambda: _ids(rows, other, outer, parent),
        lambda: _services(rows, other, holder, outer & signed),
        lambda: (parent >= 0) & (levels[calls.rpcid] - levels.take(parent, mode="clip") > 1),
        rows.trace_ids,
        rows.operations,
        lambda: _kinds(calls, outer),
        lambda: {ours: rows.names(theirs) for ours, theirs in _ONLY_2022.items() if not signed},
    )
    columns = {
        "trace_id": trace_id,
        "span_id": ids[0],
        "parent_id": ids[1],
        "service": service,
        "operation": operation,
        "start": moments(calls.start),
        "duration": np.abs(calls.rt).view("m8[ns]"),
        "kind": kind,
    }
    frame = pd.DataFrame(columns | named, copy=False)
    for reason, where in (
        ("hole in the rpcid chain, bridged to the nearest ancestor", bridged),
        ("lost service name, recovered from other rows", recovered),
    ):
        add_note(frame, "repaired", reason, frame["trace_id"].array[where])
    mended, set_aside = ([t for part in parts for t in part[i]] for i in (1, 2))
    add_note(frame, "repaired", "rpcid written twice, with a stray comma", mended)
    add_note(frame, "left out", "row with stray commas between different values", set_aside)
    return frame


class _Rows:
    """Call rows as codes, in an order that doesn't depend on the files'."""

    def __init__(self, table: pa.Table) -> None:
        columns = dict(
            zip(_TEXTS, in_threads(lambda name: coded(table[name]), _TEXTS), strict=True)
        )
        self.texts = {name: pc.utf8_trim_whitespace(texts) for name, (_, texts) in columns.items()}
        self.codes = {name: codes for name, (codes, _) in columns.items()}
        self.texts["rpcid"] = _as_typed(self.texts["rpcid"])
        callers, callees = (self.texts[side].to_pylist() for side in ("um", "dm"))
        names, self.services = recode(
            np.arange(len(callers) + len(callees)), [real_name(name) for name in callers + callees]
        )
        styles = [_STYLES.get(text.lower(), OTHER) for text in self.texts["rpctype"].to_pylist()]
        interfaces = [real_name(text) for text in self.texts["interface"].to_pylist()]
        (trace, self._trace_ids), (rpcid, self.rpcids), (interface, self._interfaces), *coded_as = (
            side_by_side(
                lambda: self._distinct("traceid"),
                lambda: self._distinct("rpcid"),
                lambda: recode(self.codes["interface"], interfaces),
                lambda: np.array([*styles, OTHER], np.int8)[self.codes["rpctype"]],
                lambda: self._decoded("um", names[: len(callers)]),
                lambda: self._decoded("dm", names[len(callers) :]),
            )
        )
        style, caller, callee = coded_as
        start, rt = (table[name].to_numpy() for name in _TIMES)
        calls = Calls(rpcid, style, caller, callee, interface, start, rt)
        self.offsets = offsets_of(np.bincount(trace + 1))
        # Rows of one rpcid go by time, and the rest of the row keeps copies together.
        order, moment, rest = side_by_side(
            lambda: order_by_group(trace + 1, self.offsets),
            lambda: calls.start // 10**6 << 16,
            lambda: scramble(calls.rt, calls.callee * np.int64(2**31) + calls.caller, interface),
        )
        keys = (rpcid, moment + (rest >> np.uint64(48)).view(np.int64))
        grouped = in_threads(lambda key: key[order].astype(np.int64, copy=False), keys)
        self.order = order[order_within(self.offsets, *grouped)]
        self.calls = Calls(*in_threads(lambda column: column[self.order], calls))
        self.trace = np.arange(-1, len(self.offsets) - 2, dtype=np.int32).repeat(
            np.diff(self.offsets)
        )
        self.first = run_starts(self.trace, self.calls.rpcid)
        self.call = self.first.cumsum()  # Rows of one trace and rpcid share a number.

    def _distinct(self, name: str) -> tuple[Ints, pa.Array]:
        """Return codes for which texts that differed only in spaces are one."""
        merged = self.texts[name].dictionary_encode()
        return self._decoded(name, merged.indices.to_numpy()), merged.dictionary

    def _decoded(self, name: str, numbers: Ints) -> Ints:
        """Return a column's rows as the numbers of their texts, and -1 where they have none."""
        return np.append(numbers, np.int32(-1))[self.codes[name]]

    def trace_ids(self) -> pd.Categorical:
        return _categorical(self.trace, self._trace_ids)

    def names(self, column: str) -> pd.Categorical:
        texts = [real_name(text) for text in self.texts[column].to_pylist()]
        return categories(self.codes[column][self.order], texts)

    def operations(self) -> pd.Categorical:
        """Return the interface or, where there is none, the type of call."""
        styles = self.texts["rpctype"].to_pylist()
        interface = self.calls.interface
        codes = np.where(interface >= 0, interface + len(styles), self.codes["rpctype"][self.order])
        return categories(codes, styles + self._interfaces)


def _as_typed(rpcids: pa.Array) -> pa.Array:
    """Undo what a spreadsheet does to ids that look like numbers: `0,1`, and a root's `0.0`."""
    rpcids = pc.replace_substring(rpcids, ",", ".")
    if pc.any(pc.or_(pc.equal(rpcids, "0"), pc.starts_with(rpcids, "0.0."))).as_py():
        return rpcids
    return pc.if_else(pc.equal(rpcids, "0.0"), "0", rpcids)


def _kinds(calls: Calls, outer: Bools) -> pd.Categorical:
    kind = np.full(len(outer), SERVER - 1, np.int8)
    kind[(calls.style == QUEUE) & (calls.rt < 0)] = CONSUMER - 1
    kind[outer] = CLIENT - 1
    return categories(kind, KINDS)


def _services(
    rows: _Rows, other: Ints, holder: Ints, of_caller: Bools
) -> tuple[pd.Categorical, Bools]:
    """Name each row's service. A lost callee is the other side's, or its children's caller."""
    calls, call = rows.calls, rows.call
    callee, lost = calls.callee.copy(), np.flatnonzero(calls.callee < 0)
    named_by_children = np.full(len(call) + 1, -1, np.int32)
    children = np.flatnonzero((holder >= 0) & (calls.callee[holder] < 0))
    np.maximum.at(named_by_children, call[holder[children]], calls.caller[children])
    twin = np.where(other[lost] >= 0, calls.callee[other[lost]], -1)
    callee[lost] = np.where(twin >= 0, twin, named_by_children[call[lost]])
    above = np.where(holder >= 0, callee[holder], -1)
    caller = np.where(calls.caller >= 0, calls.caller, above)
    # Time spent on a callee that stays unknown is the caller's.
    service = np.where((of_caller & (caller >= 0)) | (callee < 0), caller, callee)
    recovered = np.where(of_caller, calls.caller < 0, calls.callee < 0) & (service >= 0)
    return categories(service, rows.services), recovered


def _ids(rows: _Rows, other: Ints, outer: Bools, parent: Ints) -> tuple[Any, Any]:
    """Return span and parent ids: rpcids, with a suffix on rows that children don't belong to."""
    rpcid, store = rows.calls.rpcid, rows.calls.style == STORE
    call, count = rows.call, len(rows.rpcids)
    has_call = np.zeros(len(call) + 1, bool)
    has_call[call[~store]] = True
    suffix = outer + np.int32(2) * (store & has_call[call])
    span = np.where(rpcid < 0, -1, rpcid + count * suffix)
    parent = np.where(parent == LOST, 3 * count, parent)  # ROOT is the code of a missing value.
    parent = np.where((other >= 0) & ~outer & (rpcid >= 0), rpcid + count, parent)
    texts = [pc.binary_join_element_wise(rows.rpcids, end, "") for end in ("", ":client", ":store")]
    ids = pa.concat_arrays([*texts, pa.array(["(not recorded)"])])
    span_id = _categorical(span, ids)
    return span_id, pd.Categorical.from_codes(parent, dtype=span_id.dtype, validate=False)


def _categorical(codes: Ints, texts: pa.Array) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, pd.Index(texts.to_pandas()), validate=False)
