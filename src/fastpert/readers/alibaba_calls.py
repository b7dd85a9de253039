"""How the rows of Alibaba's call table relate: the two sides of a call, and its parent."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastpert._arrays import NS_PER_MS, Bools, Ints
from fastpert._kernels import kernel

OTHER, STORE, QUEUE, RPC, HTTP = range(5)
ROOT, LOST = -1, -2  # In place of a parent's rpcid.
_PAIRING_ROWS = 16
_SLACK = 2 * NS_PER_MS  # Times are whole milliseconds, from two clocks.


class Calls(NamedTuple):
    """Rows sorted by trace, rpcid and time. Names are codes, -1 where lost."""

    rpcid: Ints
    style: Ints
    caller: Ints
    callee: Ints
    interface: Ints
    start: Ints
    rt: Ints  # In 2021, negative on the callee's own row.


def ancestry(rpcids: pa.Array) -> tuple[Ints, Ints]:
    """Return each distinct rpcid's nearest ancestor among them (-1 if none), and its depth."""
    depth = pc.count_substring(rpcids, ".").to_numpy()
    ancestor = np.full(len(rpcids), -1)
    open_ids, prefixes = np.arange(len(rpcids)), rpcids
    while len(open_ids):
        deeper = pc.match_substring(prefixes, ".").to_numpy(zero_copy_only=False)
        halves = pc.split_pattern(prefixes.filter(deeper), ".", max_splits=1, reverse=True)
        open_ids, prefixes = open_ids[deeper], pc.list_element(halves, 0)
        found = pc.index_in(prefixes, rpcids).fill_null(-1).to_numpy()
        ancestor[open_ids] = found
        open_ids, prefixes = open_ids[found < 0], prefixes.filter(found < 0)
    return ancestor, depth.astype(np.int64)


@kernel
def pair_sides(first: Bools, calls: Calls, signed: bool, other: Ints, outer: Bools) -> None:
    """Pair the caller's and the callee's row of each rpc or http call; `outer` is the caller's.

    `first` marks where a new trace or rpcid begins. Other rows that repeat an rpcid are separate
    calls. An exact copy takes its original's part, so that it remains a copy.
    """
    _, style, caller, callee, interface, start, rt = calls
    row = np.empty(len(first), np.int64)  # Each row's original.
    for i in range(len(first)):
        j = i - 1
        same = not first[i] and start[i] == start[j] and rt[i] == rt[j] and style[i] == style[j]
        same = same and caller[i] == caller[j] and callee[i] == callee[j]
        row[i] = row[j] if same and interface[i] == interface[j] else i
    for i in range(len(first)):
        if row[i] != i:
            other[i], outer[i] = other[row[i]], outer[row[i]]
        if row[i] != i or other[i] >= 0 or style[i] < RPC:
            continue
        for j in range(i + 1, min(len(first), i + _PAIRING_ROWS)):
            if first[j]:
                break
            if row[j] != j or other[j] >= 0 or style[j] < RPC:
                continue
            if callee[i] != callee[j] and min(callee[i], callee[j]) >= 0:
                continue
            if signed and np.sign(rt[i]) * np.sign(rt[j]) > 0:
                continue
            opposite = np.sign(rt[i]) * np.sign(rt[j]) < 0
            if not opposite and start[j] > start[i] + abs(rt[i]) + _SLACK:
                continue
            other[i], other[j] = j, i
            outer[i if rt[i] >= rt[j] else j] = True
            break


@kernel
def find_parents(
    offsets: Ints, calls: Calls, ancestor: Ints, depth: Ints, parent: Ints, holder: Ints
) -> None:
    """Find each row's nearest ancestor in its own trace, and the row that best holds that rpcid.

    Without an ancestor a row is the root if it has the trace's only such rpcid, a bare one like
    `0`, or the one shallowest and is an http call. Otherwise its parent is `LOST`.
    """
    rpcid, style = calls.rpcid, calls.style
    row_of = np.full(len(ancestor), -1)
    for trace in range(len(offsets) - 1):
        begin, end = offsets[trace], offsets[trace + 1]
        for i in range(begin, end):
            if rpcid[i] >= 0 and (row_of[rpcid[i]] < begin or style[row_of[rpcid[i]]] == STORE):
                row_of[rpcid[i]] = i
        top, tops, ties = -1, 0, 0
        for i in range(begin, end):
            up = ancestor[rpcid[i]] if rpcid[i] >= 0 else -1
            while up >= 0 and row_of[up] < begin:
                up = ancestor[up]
            parent[i], holder[i] = (up, row_of[up]) if up >= 0 else (LOST, -1)
            if up < 0 and rpcid[i] >= 0 and row_of[rpcid[i]] == i:
                tops += 1
                if top < 0 or depth[rpcid[i]] < depth[rpcid[top]]:
                    top, ties = i, 0
                elif depth[rpcid[i]] == depth[rpcid[top]]:
                    ties += 1
        entry = rpcid[top] if tops == 1 or (top >= 0 and not ties and style[top] == HTTP) else -1
        for i in range(begin, end):
            if rpcid[i] >= 0 and (rpcid[i] == entry or depth[rpcid[i]] == 0):
                parent[i] = ROOT
