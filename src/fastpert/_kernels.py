"""Loops over flat arrays that run as Python while inputs are tiny, and compiled after that."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, ParamSpec, TypeVar

import numpy as np

from fastpert._arrays import Array, Ints

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

# Compiling takes seconds on first use, and loading the cached result half a second. A kernel
# interprets this many elements in about a twentieth of a second.
INTERPRETED_ELEMENTS = 4_000
_SORTED_AT_ONCE = 2**18
_COMPILING = threading.Lock()


def kernel(loop: Callable[P, R]) -> Callable[P, R]:
    """Compile `loop` with numba once it has been given more than a trivial amount of work."""
    interpreted = 0

    @functools.cache
    def compiled() -> Any:
        import numba

        try:
            return numba.njit(loop, cache=True, nogil=True)
        except RuntimeError:  # No folder is writable, so there is nowhere to cache.
            return numba.njit(loop, nogil=True)

    @functools.wraps(loop)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal interpreted
        interpreted += max(len(arg) for arg in args if isinstance(arg, np.ndarray))
        if interpreted <= INTERPRETED_ELEMENTS:
            with np.errstate(over="ignore"):  # Hashes wrap around on purpose.
                return loop(*args, **kwargs)
        with _COMPILING:
            function = compiled()
        return function(*args, **kwargs)

    return run


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(work: Callable[[T], R], items: Iterable[T], per_core: int = 1) -> Iterator[R]:
    """Map in order on a few threads; for work that releases the interpreter's lock."""
    items = list(items)
    if len(items) < 2:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(min(cores() * per_core, 8)) as pool:
        yield from pool.map(work, items)


def side_by_side(*jobs: Callable[[], Any]) -> list[Any]:
    """Return the results of different jobs, run as `in_threads` runs them."""
    return list(in_threads(lambda job: job(), jobs))


def order_within(offsets: Ints, primary: Array, secondary: Array) -> Ints:
    """Return the stable order that sorts each group by two 64-bit integer keys."""
    order = np.arange(len(primary))
    spare = np.empty_like(order)
    cuts = np.linspace(0, len(offsets) - 1, len(order) // _SORTED_AT_ONCE + 2).astype(int)
    parts = (offsets[begin : end + 1] for begin, end in pairwise(cuts))
    list(in_threads(lambda part: _merge_sort(part, primary, secondary, order, spare), parts))
    return order


@kernel
def _merge_sort(offsets: Ints, primary: Array, secondary: Array, order: Ints, spare: Ints) -> None:
    # Sorting group by group keeps time linear in the number of groups, and the work in cache.
    for group in range(len(offsets) - 1):
        begin, end = offsets[group], offsets[group + 1]
        width = 1
        while width < end - begin:
            for left in range(begin, end - width, 2 * width):
                middle, right = left + width, min(left + 2 * width, end)
                if primary[order[middle - 1]] < primary[order[middle]]:
                    continue
                for i in range(left, middle):
                    spare[i] = order[i]
                i, j = left, middle
                while i < middle:
                    a, b = spare[i], order[min(j, right - 1)]
                    if j < right and (primary[b], secondary[b]) < (primary[a], secondary[a]):
                        order[i + j - middle] = b
                        j += 1
                    else:
                        order[i + j - middle] = a
                        i += 1
            width *= 2


def order_by_group(group: Ints, offsets: Ints) -> Ints:
    """Return the stable order that brings each group's elements to its offsets."""
    order = np.empty(len(group), np.int64)
    _counting_sort(group.astype(np.int64, copy=False), offsets[:-1].copy(), order)
    return order


@kernel
def _counting_sort(group: Ints, cursor: Ints, order: Ints) -> None:
    for i in range(len(group)):
        order[cursor[group[i]]] = i
        cursor[group[i]] += 1
