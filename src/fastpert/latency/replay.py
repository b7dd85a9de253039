"""Latency under any slowdowns: the mean, its parts, and a sample of its distribution."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fastpert._arrays import Bools, Floats, Ints, owners, ratio, spaced
from fastpert._sparse import entry_rows, summing, values_at, with_data
from fastpert.graph.tasks import Tasks
from fastpert.latency.circuit import Circuit
from fastpert.latency.method import Method
from fastpert.latency.summary import own_work
from fastpert.latency.traffic import Traffic, usual_delays

_AVERAGED, _LEAST_AVERAGED, _MOST_AVERAGED = 1536, 16, 256  # Traces in all, and per API.


@dataclass(frozen=True)
class Mean:
    """Mean latency as `direct @ s + shares @ (the longest paths of a circuit under s)`."""

    direct: sparse.csr_array
    circuit: Circuit | None = None
    lengths: sparse.csr_array | None = None
    shares: sparse.csr_array | None = None  # APIs by segments, stored at the sinks.
    segment_shares: sparse.csr_array | None = None  # The same, at every segment of a trace.

    @property
    def size(self) -> int:
        """The number of values that a call works on for each state."""
        return 4 * self.direct.shape[1] + (0 if self.circuit is None else len(self.circuit.left))

    def __call__(self, slowdowns: Floats) -> Floats:
        """Return APIs by states, from kinds by states."""
        mean = self.direct @ slowdowns
        if self.circuit is not None:
            mean += self.shares @ self.circuit.finish(self.lengths @ slowdowns)
        return mean

    def parts(self, slowdown: Floats) -> sparse.csr_array:
        """Return APIs by kinds for one state: milliseconds that add up to the mean."""
        parts = self.direct
        if self.circuit is not None and self.segment_shares is not None:
            on_path = self.circuit.on_longest_path(self.circuit.finish(self.lengths @ slowdown))
            parts = parts + self.segment_shares.multiply(on_path).tocsr() @ self.lengths
        return sparse.csr_array(parts.multiply(slowdown))


class _Distribution(NamedTuple):
    """The drawn traces. Each matrix takes a factor per kind to the lengths of their segments."""

    circuit: Circuit
    sinks: Ints
    relieved: sparse.csr_array  # Ordinary time, with the slowdown that it met divided out.
    ordinary: sparse.csr_array
    stalled: sparse.csr_array


class Replay:
    """Some APIs of the traffic, prepared for evaluation. Slowdowns run over `kinds`."""

    def __init__(self, traffic: Traffic, apis: Ints, usual: Floats, method: Method) -> None:
        self.traffic, self.apis, self.usual, self.method = traffic, apis, usual, method
        per_request = sparse.diags_array(1 / traffic.apis["weight"].to_numpy()[apis])
        count, *sums = (per_request @ matrix[apis] for matrix in traffic.matrices)
        self.kinds = np.unique(count.indices)
        self.count, self.work, self._path_count, self._path_work = (
            sparse.csr_array(matrix[:, self.kinds]) for matrix in (count, *sums)
        )

    def _sample(self, drawn: Ints) -> tuple[Tasks, Floats, Floats, Ints, Ints]:
        """Return distinct drawn traces, what their tasks met, their columns, and the draws."""
        traces, place = np.unique(drawn, return_inverse=True)
        tasks = self.traffic.tasks.take(traces)
        column = np.full(len(tasks.kinds), -1, np.int32)
        column[self.kinds] = np.arange(len(self.kinds))
        at = self.traffic.tasks.positions(traces)
        met, stalled = self.traffic.met[at], self.traffic.stalled[at]
        return tasks, met, stalled, column[tasks.kind], place.reshape(drawn.shape)

    @cached_property
    def mean(self) -> Mean:
        """The mean under the method's weighting of paths."""
        paths, usual = self.method.paths, self.usual[self.kinds]
        if paths in ("all", "entry"):
            paper = self.method.loss == "squared"
            return Mean(
                sparse.csr_array(self._path_count.multiply(usual)) if paper else self._path_work
            )
        most = int(np.clip(_AVERAGED // len(self.traffic.apis), _LEAST_AVERAGED, _MOST_AVERAGED))
        drawn = self.traffic.drawn[self.apis]
        tasks, met, stalled, column, place = self._sample(drawn[:, spaced(drawn.shape[1], most)])
        api = np.empty(len(tasks), np.int64)
        api[place] = np.arange(len(self.apis))[:, None]
        share, trace = np.bincount(place.ravel()) / place.shape[1], owners(tasks.offsets)
        direct = sparse.csr_array(self.work.shape)
        if paths == "longest":
            delay = usual[column] * (column >= 0)
        else:
            delay = usual_delays(tasks, met, stalled) * (column >= 0)
            delay, direct = self._raked(delay, api[trace], column.clip(0), share[trace])
        circuit = Circuit.of(tasks, idle_waits=paths != "longest")
        lengths = circuit.lengths(column, len(self.kinds), delay)
        shape = (len(self.apis), lengths.shape[0])
        owner = np.zeros(shape[1], np.int64)
        owner[circuit.segment] = trace
        everywhere = summing(api[owner], shape[0], share[owner])
        return Mean(
            direct,
            circuit,
            lengths,
            sparse.csr_array((share, (api, circuit.sinks)), shape),
            everywhere,
        )

    def _raked(
        self, delay: Floats, api: Ints, column: Ints, share: Floats
    ) -> tuple[Floats, sparse.csr_array]:
        """Scale a small sample so that each kind takes its mean time over all of the traffic.

        Work in sequence is then exact, and the sample only decides which branches overlap. Kinds
        that it lacks are added at their recorded share of the critical path.
        """
        work, on_path = self.work, self._path_work
        if self.method.loss == "squared":
            work, on_path = (
                sparse.csr_array(m.multiply(self.usual[self.kinds]))
                for m in (self.count, self._path_count)
            )
        sampled = sparse.csr_array((delay * share, (api, column)), work.shape)
        lacking = values_at(sampled, entry_rows(on_path), on_path.indices) == 0
        scale = ratio(values_at(work, api, column), values_at(sampled, api, column))
        return delay * scale, with_data(on_path, on_path.data * lacking)

    @cached_property
    def _distribution(self) -> _Distribution:
        tasks, met, stalled, column, place = self._sample(self.traffic.drawn[self.apis])
        circuit = Circuit.of(tasks)
        recorded = (tasks.delay * own_work(tasks) * (column >= 0)).astype(np.float32)
        ordinary = recorded * (1 - stalled)
        delays = (ordinary / met, ordinary, recorded * stalled)
        lengths = (circuit.lengths(column, len(self.kinds), delay) for delay in delays)
        return _Distribution(circuit, circuit.sinks[place], *lengths)

    @property
    def size(self) -> int:
        """The number of values that `latencies` works on for each state."""
        return len(self._distribution.circuit.left)

    def latencies(
        self, slowdowns: Floats, factors: Floats | None = None, as_recorded: Bools | None = None
    ) -> Floats:
        """Return states by APIs by draws, from kinds by states. `slowdowns` include the `factors`.

        Tasks that are marked `as_recorded` keep whatever conditions they met.
        """
        circuit, sinks, relieved, ordinary, stalled = self._distribution
        floor = self.traffic.floor[self.kinds, None]
        factors = np.ones(floor.shape) if factors is None else factors
        response = ((slowdowns - floor * factors) / (1 - floor)).clip(0)
        if as_recorded is not None and as_recorded.any():
            lengths = relieved @ (response * ~as_recorded).astype(np.float32)
            lengths += ordinary @ (factors * as_recorded).astype(np.float32)
        else:
            lengths = relieved @ response.astype(np.float32)
        if stalled.nnz:
            lengths += stalled @ factors.astype(np.float32)
        finish = circuit.finish(lengths[:, 0] if lengths.shape[1] == 1 else lengths)
        return np.ascontiguousarray(np.moveaxis(finish.reshape(lengths.shape)[sinks], 2, 0))
