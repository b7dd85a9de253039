"""Array types, and operations on ragged groups held as one array plus offsets."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[Any]
Bools: TypeAlias = NDArray[Any]

NO_TIME = np.iinfo(np.int64).min  # NaT, seen as an integer
NS_PER_MS = 1_000_000
NS_PER_SECOND = 1_000_000_000
_CACHED = 2**14  # Elements that stay in the processor's cache between passes.


def offsets_of(sizes: Ints) -> Ints:
    """Return where each group starts, and where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def ranges(starts: Ints, sizes: Ints) -> Ints:
    """Return `arange(start, start + size)` for every pair, end to end."""
    offsets = offsets_of(sizes)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], sizes)


def owners(offsets: Ints) -> Ints:
    """Return the group of every element."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def run_starts(*keys: Array) -> Bools:
    """Mark the first element of each run of equal keys."""
    first = np.zeros(len(keys[0]), bool)
    first[:1] = True
    for key in keys:
        first[1:] |= key[1:] != key[:-1]
    return first


def split_by(codes: Ints, groups: int) -> list[Ints]:
    """Return the positions that hold each code from 0 to `groups - 1`."""
    order = np.argsort(codes, kind="stable")
    bounds = np.searchsorted(codes[order], np.arange(groups + 1))
    return [order[bounds[i] : bounds[i + 1]] for i in range(groups)]


def scramble(*keys: Array) -> Array:
    """Hash integer keys together into uniform unsigned 64-bit numbers."""
    keys = tuple(np.broadcast_arrays(*keys))
    hashes = np.zeros(len(keys[0]), np.uint64)
    for begin in range(0, len(hashes), _CACHED):
        state = hashes[begin : begin + _CACHED]
        for key in keys:
            state += key[begin : begin + _CACHED].astype(np.uint64)
            state += np.uint64(0x9E3779B97F4A7C15)
            state ^= state >> np.uint64(31)
            state *= np.uint64(0xBF58476D1CE4E5B9)
        state ^= state >> np.uint64(29)
    return hashes


def ratio(above: Array, below: Array, otherwise: float = 0.0) -> Floats:
    """Divide, giving `otherwise` where the divisor is not positive."""
    result = np.full(np.broadcast(above, below).shape, otherwise, np.float64)
    return np.divide(above, below, out=result, where=below > 0)


def positions_in(sorted_keys: Array, keys: Array) -> Ints:
    """Return where each key stands among sorted ones, or -1."""
    if not len(sorted_keys):
        return np.full(np.shape(keys), -1)
    at = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[at] == keys, at, -1)


def spaced(count: int, most: int) -> Ints:
    """Return at most `most` of the positions below `count`, evenly spread."""
    return (
        np.arange(count) if count <= most else ((np.arange(most) + 0.5) * count / most).astype(int)
    )
