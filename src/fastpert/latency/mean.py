"""Mean latency as a function of each kind's slowdown, and its parts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fastpert._arrays import Bools, Floats
from fastpert._sparse import with_data
from fastpert.latency.circuit import Circuit


class Work(NamedTuple):
    """Milliseconds by kind at slowdown 1, and how many more they took as recorded."""

    relieved: sparse.csr_array
    met: sparse.csr_array

    def total(self, slowdowns: Floats, as_recorded: Bools) -> Floats:
        """Return rows by states, from kinds by states."""
        total = self.relieved @ slowdowns
        return total + self.met @ (slowdowns * as_recorded) if as_recorded.any() else total

    def by_kind(self, slowdown: Floats, as_recorded: Bools) -> sparse.csr_array:
        """Return rows by kinds, for one state."""
        relieved, met = (
            with_data(matrix, matrix.data * factor[matrix.indices])
            for matrix, factor in zip(self, (slowdown, slowdown * as_recorded), strict=True)
        )
        return relieved + met


class Paths(NamedTuple):
    """Sampled traces, whose longest paths are averaged."""

    circuit: Circuit
    lengths: Work
    shares: sparse.csr_array  # APIs by segments, stored at the sinks.
    segment_shares: sparse.csr_array  # The same, at every segment of a trace.


@dataclass(frozen=True)
class Mean:
    """Each API's `direct` work, plus the mean of its longest `paths`.

    Kinds that are marked `as_recorded` keep the conditions that the API met in training.
    """

    direct: Work
    paths: Paths | None = None

    @property
    def size(self) -> int:
        """The number of values that a call works on for each state."""
        segments = 0 if self.paths is None else len(self.paths.circuit.left)
        return 4 * self.direct.relieved.shape[1] + segments

    def __call__(self, slowdowns: Floats, as_recorded: Bools) -> Floats:
        """Return APIs by states, from kinds by states."""
        mean = self.direct.total(slowdowns, as_recorded)
        if self.paths is not None:
            circuit, lengths, shares, _ = self.paths
            mean += shares @ circuit.finish(lengths.total(slowdowns, as_recorded))
        return mean

    def parts(self, slowdown: Floats, as_recorded: Bools) -> sparse.csr_array:
        """Return APIs by kinds for one state: milliseconds that add up to the mean."""
        parts = self.direct.by_kind(slowdown, as_recorded)
        if self.paths is not None:
            circuit, lengths, _, shares = self.paths
            by_kind = lengths.by_kind(slowdown, as_recorded)
            on_path = circuit.on_longest_path(circuit.finish(np.asarray(by_kind.sum(axis=1))))
            parts = parts + shares.multiply(on_path).tocsr() @ by_kind
        return parts
