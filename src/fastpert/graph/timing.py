"""The second half of the repair: whatever the clocks say, put each call inside its caller."""

from typing import NamedTuple

import numpy as np

from fastpert._arrays import Bools, Ints
from fastpert._kernels import kernel
from fastpert.graph.faults import CLIPPED, CYCLE, MESSAGE, NAMELESS, ORPHAN, OUTLIVED, SHIFTED
from fastpert.graph.trees import Batch, Trees
from fastpert.tables.spans import CLIENT, CONSUMER, PRODUCER, SERVER

_SMALL_OVERRUN = 10  # An overrun of up to a tenth of the child is a slow clock or a late close.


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
        shift[i] = at - start[i]
        overrun = at + length - end[up]
        small = overrun <= max(tolerance, length // _SMALL_OVERRUN)
        # A client whose server runs on gave up waiting, but it did wait.
        waited = overrun <= 0 or (at < end[up] and (small or pair))
        begin[i], awaited[i] = max(at, begin[up]), waited and not message
        end[i] = max(begin[i], min(at + length, end[up]) if awaited[i] else at + length)
        if not awaited[i]:
            repairs[i] |= MESSAGE if message else OUTLIVED
        if end[i] - begin[i] != length or begin[i] != at:
            repairs[i] |= CLIPPED
