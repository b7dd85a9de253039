"""Latency under any slowdowns: the mean, its parts, and a sample of its distribution."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fastpert._arrays import Bools, Floats, Ints, owners, positions_in, ratio, spaced
from fastpert._sparse import entry_rows, summing, values_at, with_data
from fastpert.graph.tasks import Tasks
from fastpert.latency.circuit import Circuit
from fastpert.latency.mean import Mean, Paths, Work
from fastpert.latency.method import Method
from fastpert.latency.summary import own_work
from fastpert.latency.traffic import Traffic, shares_of, usual_delays

_AVERAGED, _LEAST_AVERAGED, _MOST_AVERAGED = 3072, 16, 256  # Traces in all, and per API.


class _Distribution(NamedTuple):
    """The drawn traces. Each matrix takes a factor per kind to the lengths of their segments."""

    circuit: Circuit
    sinks: Ints
    bursting: Ints  # The groups that have bursts in place of `relieved`.
    bursts: sparse.csr_array  # This one takes their pieces instead.
    relieved: sparse.csr_array  # Ordinary time, with the slowdown that it met divided out.
    ordinary: sparse.csr_array
    stalled: sparse.csr_array
    shortfall: sparse.csr_array


class Replay:
    """Some APIs of the traffic, prepared for evaluation. Slowdowns run over `kinds`."""

    def __init__(self, traffic: Traffic, apis: Ints, usual: Floats, method: Method) -> None:
        self.traffic, self.apis, self.usual, self.method = traffic, apis, usual, method
        per_request = sparse.diags_array(1 / traffic.apis["weight"].to_numpy()[apis])
        count, *sums = (per_request @ matrix[apis] for matrix in traffic.matrices)
        self.kinds = np.unique(count.indices)
        self.count, self.work, self._path_count, self._path_work, self._recorded = (
            sparse.csr_array(matrix[:, self.kinds]) for matrix in (count, *sums)
        )

    def _sample(self, drawn: Ints) -> tuple[Tasks, Ints | slice, Ints, Ints]:
        """Return distinct drawn traces, their tasks' positions and columns, and the draws."""
        traces, place = np.unique(drawn, return_inverse=True)
        tasks = self.traffic.tasks.take(traces)
        column = np.full(len(tasks.kinds), -1, np.int32)
        column[self.kinds] = np.arange(len(self.kinds))
        at = self.traffic.tasks.positions(traces)
        return tasks, at, column[tasks.kind], place.reshape(drawn.shape)

    @cached_property
    def mean(self) -> Mean:
        """The mean under the method's weighting of paths."""
        paths, usual = self.method.paths, self.usual[self.kinds]
        if paths in ("all", "entry"):
            paper = self.method.loss == "squared"
            work = sparse.csr_array(self._path_count.multiply(usual)) if paper else self._path_work
            return Mean(self._with_met(work))
        most = int(np.clip(_AVERAGED // len(self.traffic.apis), _LEAST_AVERAGED, _MOST_AVERAGED))
        drawn = self.traffic.drawn[self.apis]
        tasks, at, column, place = self._sample(drawn[:, spaced(drawn.shape[1], most)])
        (api, share), trace = shares_of(place), owners(tasks.offsets)
        direct = sparse.csr_array(self.work.shape)
        if paths == "longest":
            delay = usual[column] * (column >= 0)
        else:
            met, stalled = self.traffic.met[at], self.traffic.stalled[at]
            delay = usual_delays(tasks, met, stalled) * (column >= 0)
            delay, direct = self._raked(delay, api[trace], column.clip(0), share[trace])
        circuit = Circuit.of(tasks, idle_waits=paths != "longest")
        more = delay * self._met(api[trace], column.clip(0))
        lengths = Work(*(circuit.lengths(column, len(self.kinds), x) for x in (delay, more)))
        shape = (len(self.apis), len(circuit.left))
        owner = np.zeros(shape[1], np.int64)
        owner[circuit.segment] = trace
        at_sinks = sparse.csr_array((share, (api, circuit.sinks)), shape)
        everywhere = summing(api[owner], shape[0], share[owner])
        return Mean(self._with_met(direct), Paths(circuit, lengths, at_sinks, everywhere))

    def _met(self, api: Ints, column: Ints) -> Floats:
        """Return by what share more the recorded delays took. The paper's mean knows no APIs."""
        if self.method.loss == "squared":
            return np.zeros(len(api))
        return (
            ratio(values_at(self._recorded, api, column), values_at(self.work, api, column), 1) - 1
        )

    def _with_met(self, work: sparse.csr_array) -> Work:
        return Work(work, with_data(work, work.data * self._met(entry_rows(work), work.indices)))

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
        traffic = self.traffic
        tasks, at, column, place = self._sample(traffic.drawn[self.apis])
        circuit, stalled = Circuit.of(tasks), traffic.stalled[at]
        recorded = (tasks.delay * own_work(tasks) * (column >= 0)).astype(np.float32)
        ordinary = recorded * (1 - stalled)
        listed = positions_in(traffic.bursts.tasks, np.r_[at])
        mine = (listed >= 0) & (column >= 0)
        bursting, bursts = traffic.bursts.lengths(
            listed[mine], circuit.segment[mine], len(circuit.left)
        )
        delays = (
            ordinary / traffic.met[at] * ~mine,
            ordinary,
            recorded * stalled,
            traffic.shortfall[at],
        )
        lengths = (circuit.lengths(column, len(self.kinds), delay) for delay in delays)
        return _Distribution(circuit, circuit.sinks[place], bursting, bursts, *lengths)

    @property
    def size(self) -> int:
        """The number of values that `latencies` works on for each state."""
        return len(self._distribution.circuit.left)

    def latencies(
        self,
        responses: Floats,
        at_median: Floats,
        factors: Floats | None = None,
        as_recorded: Bools | None = None,
    ) -> Floats:
        """Return states by APIs by draws, from responses to states and to median readings.

        Tasks that are marked `as_recorded` keep whatever conditions they met, and change only by
        as much as a state's response differs from the median's.
        """
        circuit, sinks, bursting, bursts, relieved, ordinary, stalled, shortfall = (
            self._distribution
        )
        factors = np.ones((len(self.kinds), 1)) if factors is None else factors
        kept = 0 if as_recorded is None else factors * as_recorded
        lengths = relieved @ ((factors - kept) * responses.clip(0)).astype(np.float32)
        column = np.searchsorted(self.kinds, self.traffic.bursts.kinds[bursting])
        pieces = self.traffic.bursts.pieces(bursting, responses[column], (factors - kept)[column])
        for matrix, scale in (
            (bursts, pieces),
            (shortfall, factors * (responses - at_median).clip(0)),
            (ordinary, kept * ratio(responses, at_median, 1.0).clip(0)),
            (stalled, factors),
        ):
            if matrix.nnz and scale.any():
                lengths += matrix @ scale.astype(np.float32)
        finish = circuit.finish(lengths[:, 0] if lengths.shape[1] == 1 else lengths)
        return np.ascontiguousarray(np.moveaxis(finish.reshape(lengths.shape)[sinks], 2, 0))
