"""Many traces' longest paths as one function of the slowdowns, evaluated without a compiler."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from fastpert._arrays import Bools, Floats, Ints, offsets_of
from fastpert.graph.tasks import UNAWAITED, Tasks


@dataclass(frozen=True)
class Circuit:
    """Task graphs with every run of tasks between a fork and a join merged into one segment.

    A segment finishes its own length after the later of its two predecessors. Segments are sorted
    by depth, so one array operation serves a whole level of all traces. Segment 0 is the start.
    """

    segment: Ints  # Of each task; 0 for one that plays no part.
    left: Ints
    right: Ints
    levels: Ints  # Offsets of the segments at each depth from 1.
    sinks: Ints

    @classmethod
    def of(cls, tasks: Tasks, idle_waits: bool = True) -> "Circuit":
        """Merge the tasks of some traces. With `idle_waits`, waiting takes no time of its own."""
        here = np.arange(len(tasks.kind))
        left, right = here - tasks.after, here - tasks.joins
        joined = tasks.joins > 0
        idle = tasks.waiting & ~joined & idle_waits
        # A call whose caller did nothing but wait for it is in sequence with that caller.
        alone = joined & idle[left] & (right == left - 1)
        left = np.where(alone, right, left[left] * idle[left] + left * ~idle[left])
        joined &= ~alone
        kept = np.flatnonzero(~idle & (tasks.flags & UNAWAITED == 0))
        left, right, joined, source = left[kept], right[kept], joined[kept], tasks.after[kept] == 0
        successors = np.bincount(np.append(left[~source], right[joined]), minlength=len(here))
        head = source | joined | (left != np.roll(kept, 1)) | (successors[left] > 1)
        segment = np.zeros(len(here), np.int64)
        segment[kept] = head.cumsum()
        first = np.append(0, np.where(source, 0, segment[left])[head])
        second = np.where(np.append(False, joined[head]), np.append(0, segment[right[head]]), first)
        depth = _depths(first, second)
        order = np.argsort(depth, kind="stable")
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order))
        segment = rank[segment]
        levels = offsets_of(np.bincount(depth))[1:]
        return cls(
            segment, rank[first[order]], rank[second[order]], levels, segment[tasks.offsets[1:] - 1]
        )

    def lengths(self, column: Ints, columns: int, delay: Floats) -> sparse.csr_array:
        """Return the matrix that takes one factor per column to every segment's length."""
        used = (self.segment > 0) & (delay != 0)
        places = (self.segment[used].astype(np.int32), column[used].astype(np.int32))
        return sparse.csr_array((delay[used], places), (len(self.left), columns))

    def finish(self, lengths: Floats) -> Floats:
        """Turn segments' lengths (one column per state) into their finishing times, in place."""
        for begin, end in pairwise(self.levels[1:].tolist()):
            before = lengths.take(self.left[begin:end], axis=0)
            np.maximum(before, lengths.take(self.right[begin:end], axis=0), out=before)
            lengths[begin:end] += before
        return lengths

    def on_longest_path(self, finish: Floats) -> Bools:
        """Mark the segments on each trace's longest path, given one state's finishing times."""
        later = np.where(finish[self.right] >= finish[self.left], self.right, self.left)
        marked, at = np.zeros(len(finish), bool), self.sinks
        while len(at):
            marked[at] = True
            at = later[at]
            at = at[at > 0]
        return marked


def _depths(first: Ints, second: Ints) -> Ints:
    depth = np.full(len(first), -1)
    depth[0] = 0
    pending, level = np.arange(1, len(first)), 0
    while len(pending):
        level += 1
        ready = (depth[first[pending]] >= 0) & (depth[second[pending]] >= 0)
        depth[pending[ready]] = level
        pending = pending[~ready]
    return depth
