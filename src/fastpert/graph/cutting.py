"""From repaired span trees to task DAGs: cut each span at its calls' starts and ends."""

from typing import NamedTuple

import numpy as np

from fastpert._arrays import NS_PER_MS, Floats, Ints, offsets_of
from fastpert._kernels import kernel, order_within
from fastpert.graph.tasks import BEFORE_CALL, CRITICAL, LAST, UNAWAITED, WAITING
from fastpert.graph.timing import Timeline
from fastpert.graph.trees import Batch
from fastpert.tables.spans import CLIENT, UNSTATED

NAME_BITS = 30
_SPAN_BITS = 40
# At equal times: ends, then calls that take no time, each start before its end, then starts.
_END, _INSTANT, _START = (rank << _SPAN_BITS for rank in range(3))


class Cut(NamedTuple):
    """Tasks whose kind is still a key: span name, target's name + 1, stage, has a callee."""

    key: Ints
    delay: Floats
    after: Ints
    joins: Ints
    flags: Ints


def cut(
    spans: Ints, parent: Ints, name: Ints, batch: Batch, timeline: Timeline
) -> tuple[Ints, Cut]:
    """Return the offsets and tasks of the kept `spans`, which come by trace and parents first."""
    events, size = np.zeros(len(parent), np.int64), np.ones(len(parent), np.int64)
    _count(spans, parent, timeline.awaited, events, size)
    first_event = offsets_of(events)
    time, code = np.empty(first_event[-1], np.int64), np.empty(first_event[-1], np.int64)
    _list_events(spans, parent, timeline, first_event[:-1].copy(), time, code)
    order = order_within(first_event, time, code)
    roots = spans[parent[spans] < 0]
    offsets = offsets_of(size[roots])
    place = np.empty(len(parent), np.int64)
    place[roots] = offsets[:-1]
    types = (np.int64, np.float64, np.int32, np.int32, np.int8)
    tasks = Cut(*(np.zeros(offsets[-1], dtype) for dtype in types))
    _lay_out(
        spans, (first_event, time[order], code[order]), size, place, name, batch, timeline, tasks
    )
    _mark_critical(offsets, tasks.after, tasks.joins, tasks.flags)
    return offsets, tasks


@kernel
def _count(spans: Ints, parent: Ints, awaited: Ints, events: Ints, size: Ints) -> None:
    """Count each span's cuts, and the tasks in its subtree."""
    for i in spans[::-1]:
        if parent[i] >= 0:
            cuts = 2 if awaited[i] else 1
            events[parent[i]] += cuts
            size[parent[i]] += cuts + size[i]


@kernel
def _list_events(
    spans: Ints, parent: Ints, timeline: Timeline, cursor: Ints, time: Ints, code: Ints
) -> None:
    begin, end, awaited = timeline
    for i in spans:
        up = parent[i]
        if up < 0:
            continue
        at, instant = cursor[up], begin[i] == end[i]
        time[at], code[at] = min(begin[i], end[up]), (_INSTANT if instant else _START) + 2 * i
        if awaited[i]:
            at += 1
            time[at], code[at] = end[i], (_INSTANT if instant else _END) + 2 * i + 1
        cursor[up] = at + 1


@kernel
def _lay_out(
    spans: Ints,
    events: tuple[Ints, Ints, Ints],
    size: Ints,
    place: Ints,
    name: Ints,
    batch: Batch,
    timeline: Timeline,
    tasks: Cut,
) -> None:
    """Write each span's chain of tasks, leaving room for a callee's after the call's start."""
    first_event, time, code = events
    begin, end, awaited = timeline
    key, delay, after, joins, flags = tasks
    service, kind = batch.service, batch.kind
    for i in spans:
        v, now, own = place[i], begin[i], np.int64(name[i]) << (NAME_BITS + 3)
        cuts = first_event[i + 1] - first_event[i]
        sole = np.int64(0)  # If this is a client span, its server's part of a key.
        for event in range(first_event[i], first_event[i + 1]):
            call, ends = (code[event] & (_INSTANT - 1)) >> 1, code[event] & 1
            remote, target = service[call] != service[i], (np.int64(name[call]) + 1) << 3
            if cuts == 2 and awaited[call] and remote and kind[i] in (CLIENT, UNSTATED):
                sole = target + 1
            callee = 1 if sole or (ends and remote) else 0
            key[v] = own + target + 2 * (WAITING if ends else BEFORE_CALL) + callee
            delay[v], now = (time[event] - now) / NS_PER_MS, time[event]
            following = v + 1 if ends else v + 1 + size[call]
            after[following], flags[following] = following - v, flags[v]
            if ends:
                joins[following] = following - (place[call] + size[call] - 1)
            else:
                place[call], after[v + 1] = v + 1, 1
                flags[v + 1] = flags[v] if awaited[call] else UNAWAITED
            v = following
        key[v], delay[v] = own + sole + 2 * LAST, (end[i] - now) / NS_PER_MS


@kernel
def _mark_critical(offsets: Ints, after: Ints, joins: Ints, flags: Ints) -> None:
    """A task that follows a call's end started when that call ended, so the path goes that way."""
    for trace in range(len(offsets) - 1):
        v = offsets[trace + 1] - 1
        flags[v] |= CRITICAL
        while after[v]:
            v -= joins[v] if joins[v] else after[v]
            flags[v] |= CRITICAL
