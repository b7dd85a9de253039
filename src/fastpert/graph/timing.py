"""The second half of the repair: whatever the clocks say, put each call inside its caller."""

from typing import NamedTuple

import numpy as np

from fastpert._arrays import NS_PER_MS, Bools, Ints
from fastpert._kernels import kernel
from fastpert.graph.faults import (
    CLIPPED,
    CYCLE,
    MESSAGE,
    NAMELESS,
    ORPHAN,
    OUTLIVED,
    ROUNDED,
    SHIFTED,
    WRAPPER,
)
from fastpert.graph.trees import Batch, Trees
from fastpert.tables.spans import CLIENT, CONSUMER, PRODUCER, SERVER

_SAME_TIME = 0.9  # The share of each that a wrapper and its call have in common.
_SMALL_OVERRUN = 10  # An overrun of up to a tenth of the child is a slow clock or a late close.
_IN_A_ROW = 2 * NS_PER_MS  # Calls that were sent together can have starts 1 ms apart.


class Timeline(NamedTuple):
    """Repaired times of a batch's spans."""

    begin: Ints
    end: Ints
    awaited: Bools


@kernel
def align(
    spans: Ints, batch: Batch, trees: Trees, max_skew: int, tolerance: int, timeline: Timeline
) -> None:
    """Shift, clip or detach each of `spans`, which come parents first. A root is never changed.

    parent  |----------|      |----------|      |----------|        |----------|
    child |------|                   |----|            |--------|                 |---|
          shifted               clipped           not awaited       shifted if its server,
                                                                    else not awaited
    """
    start, duration, service, kind = batch.start, batch.duration, batch.service, batch.kind
    parent, repairs, detached = trees.parent, trees.repairs, batch.detached
    begin, end, awaited = timeline
    shift = np.zeros(len(start), np.int64)
    last = np.full(len(start), -1)  # Of each span's awaited calls so far, the one that ends last.
    for i in spans:
        up, length = parent[i], duration[i]
        if up < 0:
            begin[i], end[i], awaited[i] = start[i], start[i] + length, True
            continue
        if service[i] < 0:
            service[i], repairs[i] = service[up], repairs[i] | NAMELESS
        remote = service[i] != service[up]
        linked = not repairs[i] & (ORPHAN | CYCLE)
        pair = linked and kind[up] == CLIENT and kind[i] == SERVER and not detached[i]
        message = detached[i] or (remote and (kind[i] == CONSUMER or kind[up] == PRODUCER))
        message = message or (kind[up] == PRODUCER and kind[i] == CONSUMER)
        room = end[up] - begin[up] - length
        at = start[i] + shift[up]  # A child is on its parent's clock until that can't be.
        # Only skew starts a remote child early, but only a server is known not to end late.
        if (pair and at > begin[up] + room >= begin[up]) or (at < begin[up] and (pair or remote)):
            inside = begin[up] + max(room, 0) // 2 if pair else begin[up]
            if begin[up] <= start[i] <= begin[up] + max(room, 0):
                at = start[i]
            elif linked and abs(inside - start[i]) <= max_skew:
                at, repairs[i] = inside, repairs[i] | SHIFTED
        # Some tracers cut starts to the millisecond but not durations. Calls in a row then seem to
        # overlap, and the time of each would pass for the caller's own work before the next.
        before = last[up]
        if before >= 0 and start[i] % NS_PER_MS == 0 and not message:
            if start[before] == start[i] and repairs[before] & ROUNDED:  # They fan out together.
                at, repairs[i] = begin[before], repairs[i] | ROUNDED
            elif begin[before] + _IN_A_ROW <= at < end[before] < min(at + NS_PER_MS, end[up]):
                at, repairs[i] = end[before], repairs[i] | ROUNDED
        shift[i] = at - start[i]
        overrun = at + length - end[up]
        small = overrun <= max(tolerance, length // _SMALL_OVERRUN)
        # A client whose server runs on gave up waiting, but it did wait.
        waited = overrun <= 0 or (at < end[up] and (small or pair))
        begin[i], awaited[i] = max(at, begin[up]), waited and not message
        end[i] = max(begin[i], min(at + length, end[up]) if awaited[i] else at + length)
        if not awaited[i]:
            repairs[i] |= MESSAGE if message else OUTLIVED
        elif before < 0 or end[i] > end[before]:
            last[up] = i
        if end[i] - begin[i] != length or begin[i] != at:
            repairs[i] |= CLIPPED


@kernel
def release_wrappers(spans: Ints, batch: Batch, trees: Trees, timeline: Timeline) -> None:
    """Stop awaiting local spans that do nothing but time a sibling's remote call.

    Asynchronous middleware loses its context, so its call becomes its sibling and not its child.
    Awaited, it would seem to be work in parallel, which no faster callee could shorten.

    parent   |------------|
    wrapper   |----------|
    call       |---------|
    """
    service, kind, parent = batch.service, batch.kind, trees.parent
    begin, end, awaited = timeline
    leaf, remote = np.ones(len(parent), np.bool_), kind == CLIENT
    for i in spans:
        if parent[i] >= 0:
            leaf[parent[i]] = False
            remote[parent[i]] |= service[i] != service[parent[i]]
    # Each span's latest local leaf so far, and the one before each leaf.
    latest, before = np.full(len(parent), -1), np.full(len(parent), -1)
    for i in range(len(parent)):
        up = parent[i]
        if not awaited[i] or up < 0 or service[i] != service[up] or kind[i] == PRODUCER:
            continue
        if leaf[i] and not remote[i]:
            before[i], latest[up] = latest[up], i
        while remote[i] and latest[up] >= 0:
            j = latest[up]
            shared = min(end[i], end[j]) - max(begin[i], begin[j])
            if shared <= _SAME_TIME * max(end[i] - begin[i], end[j] - begin[j]):
                break
            awaited[j], latest[up] = False, before[j]
            trees.repairs[j] |= WRAPPER
