"""The first half of the repair: whatever the ids say, make each trace one tree."""

from typing import NamedTuple

import numpy as np

from fastpert._arrays import Bools, Ints
from fastpert._kernels import kernel
from fastpert.graph.faults import (
    ADOPTED,
    BAD_ROOT,
    BAD_TIME,
    CYCLE,
    EXTRA_ROOT,
    KEPT,
    NO_MATCH,
    ORPHAN,
    OUTSIDE,
    PARTIAL,
    REUSED_ID,
    SHARED_ID,
)
from fastpert.tables.spans import CLIENT, NO_ID, SERVER

NONE, MISSING = -1, -2  # In place of a parent: none was named, or the one named isn't there.
_CANDIDATES = 16  # Spans of one id that are weighed as a child's parent, on each side in time.
_UNSEEN, _WALKING, _DONE = range(3)


class Batch(NamedTuple):
    """The spans of whole traces, each trace's in order of start."""

    offsets: Ints
    span_id: Ints
    parent_id: Ints
    start: Ints
    duration: Ints  # -1 where either time is unusable.
    service: Ints
    kind: Ints
    detached: Bools


class Trees(NamedTuple):
    """What the repair makes of a batch. Kernels fill these arrays in."""

    parent: Ints
    fate: Ints  # KEPT, or why the span is left out.
    repairs: Ints
    root: Ints  # Per trace; -1 where the trace is left out.
    top_down: Ints  # Kept spans, parents before children; unused places hold -1.


@kernel
def link(by_id: Ints, batch: Batch, placeholder: Bools, trees: Trees) -> None:
    """Find each span's parent. `by_id` orders each trace's spans by id, then start."""
    offsets, span_id, parent_id, start, duration, service, kind, _ = batch
    parent, fate, repairs = trees.parent, trees.fate, trees.repairs
    for trace in range(len(offsets) - 1):
        begin, end = offsets[trace], offsets[trace + 1]
        for place in range(begin, end):
            i = by_id[place]
            if fate[i] != KEPT:
                continue
            twin = span_id[i] != NO_ID and place > begin and span_id[by_id[place - 1]] == span_id[i]
            twins = twin or (place + 1 < end and span_id[by_id[place + 1]] == span_id[i])
            # Zipkin's server half has its client's id, so it looks there first.
            shares = twins and kind[i] == SERVER and span_id[i] != NO_ID
            best = MISSING
            for attempt in range(0 if shares else 1, 2):
                wanted = parent_id[i] if attempt else span_id[i]
                if wanted == NO_ID:
                    break
                low, high = begin, end
                while low < high:
                    middle = (low + high) // 2
                    j = by_id[middle]
                    if span_id[j] < wanted or (span_id[j] == wanted and start[j] <= start[i]):
                        low = middle + 1
                    else:
                        high = middle
                score = (0, 0, 0)
                for step in (-1, 1):
                    for distance in range(_CANDIDATES):
                        near = low + distance if step > 0 else low - 1 - distance
                        if near < begin or near >= end or span_id[by_id[near]] != wanted:
                            break
                        j = by_id[near]
                        if j == i or fate[j] != KEPT or (not attempt and kind[j] != CLIENT):
                            continue
                        late = start[i] + duration[i] - start[j] - duration[j]
                        apart = max(start[j] - start[i], 0) + max(late, 0)
                        # A child of a shared id belongs to the server, unless it ran by the client.
                        beside = kind[j] == CLIENT and (
                            service[j] != service[i] or kind[i] != SERVER
                        )
                        rank = 1 + (service[j] != service[i]) if beside else 0
                        if best == MISSING or (rank, apart, -duration[j]) < score:
                            best, score = j, (rank, apart, -duration[j])
                if best >= 0:
                    repairs[i] |= 0 if attempt else SHARED_ID
                    break
            if best == MISSING and (parent_id[i] == NO_ID or placeholder[i]):
                best = NONE
            parent[i] = i if best == MISSING and parent_id[i] == span_id[i] else best
        holder = -1
        for place in range(begin, end):
            i = by_id[place]
            if fate[i] == KEPT and span_id[i] != NO_ID and not repairs[i] & SHARED_ID:
                if holder >= 0 and span_id[holder] == span_id[i]:
                    repairs[i] |= REUSED_ID
                holder = i


@kernel
def choose_roots(
    wanted: Bools, inner: bool, keep_partial: bool, batch: Batch, trees: Trees
) -> None:
    """Pick each trace's root: the earliest span without a parent, and of those the longest.

    With `inner`, the `wanted` spans are the candidates instead. A span that is its own parent
    stands in for a missing root, as does any top span with `keep_partial`.
    """
    offsets, start, duration = batch.offsets, batch.start, batch.duration
    parent, fate = trees.parent, trees.fate
    for trace in range(len(offsets) - 1):
        root, score = -1, (0, False, 0, 0)
        for i in range(offsets[trace], offsets[trace + 1]):
            if inner:
                rank = 0 if wanted[i] else 3
            elif parent[i] == MISSING:
                rank = 2 if keep_partial else 3
            else:
                rank = 0 if parent[i] == NONE else 1 if parent[i] == i else 3
            mine = (rank, duration[i] < 0, start[i], -duration[i])
            if fate[i] == KEPT and rank < 3 and (root < 0 or mine < score):
                root, score = i, mine
        if root >= 0 and duration[root] >= 0:
            trees.repairs[root] |= CYCLE if score[0] == 1 else ADOPTED if score[0] == 2 else 0
            trees.root[trace], parent[root] = root, NONE
            continue
        for i in range(offsets[trace], offsets[trace + 1]):
            if fate[i] == KEPT:
                fate[i] = BAD_ROOT if root >= 0 else NO_MATCH if inner else PARTIAL


@kernel
def connect(stack: Ints, inner: bool, batch: Batch, trees: Trees) -> None:
    """Join every span to its trace's root or leave it out, and list parents before children.

    A span with unusable times drops out, and its children move up to its parent.
    """
    offsets, duration = batch.offsets, batch.duration
    parent, fate, repairs, roots, top_down = trees
    state = np.zeros(len(parent), np.int8)
    count = 0
    for trace in range(len(offsets) - 1):
        root = roots[trace]
        if root < 0:
            continue
        state[root], top_down[count] = _DONE, root
        count += 1
        for first in range(offsets[trace], offsets[trace + 1]):
            if fate[first] != KEPT:
                continue
            i, depth = first, 0
            while i >= 0 and state[i] == _UNSEEN:
                state[i], stack[depth] = _WALKING, i
                i, depth = parent[i], depth + 1
            if i >= 0 and state[i] == _WALKING:  # Cut the cycle above its earliest span.
                cut, j = i, parent[i]
                while j != i:
                    cut, j = min(cut, j), parent[j]
                parent[cut], repairs[cut] = MISSING, repairs[cut] | CYCLE
                while stack[depth - 1] != cut:
                    depth -= 1
                    state[stack[depth]] = _UNSEEN
            for level in range(depth - 1, -1, -1):
                i = stack[level]
                up, state[i] = parent[i], _DONE
                if up == NONE or (up == MISSING and inner):
                    fate[i] = OUTSIDE if inner else EXTRA_ROOT
                elif up >= 0 and fate[up] != KEPT and fate[up] != BAD_TIME:
                    fate[i] = fate[up]
                else:
                    if up == MISSING and not repairs[i] & CYCLE:
                        repairs[i] |= ORPHAN
                    parent[i] = root if up == MISSING else parent[up] if fate[up] else up
                    if duration[i] < 0:
                        fate[i] = BAD_TIME
                    else:
                        top_down[count] = i
                        count += 1
