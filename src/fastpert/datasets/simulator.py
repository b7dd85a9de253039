"""Simulated traces and metrics, with the true latency under any utilisation."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fastpert._arrays import NS_PER_SECOND, Floats, Ints, split_by
from fastpert.datasets.application import OPERATIONS, Run, Visit, grow_apis
from fastpert.errors import InputError, listed
from fastpert.tables.checks import duration_of
from fastpert.tables.frames import categories
from fastpert.tables.spans import CONSUMER, KINDS, SERVER
from fastpert.tables.times import moments

_SATURATION = 0.98


class Simulator:
    """A random application with sequential, parallel, optional and unawaited calls.

    A service's own work is lognormal, and at utilisation u takes `1 + c u / (1 - u)` times as long
    as when idle, with its own `c`. Utilisation follows the load, with noise for each service.

    Args:
        n_services: Services, the first of which takes every request.
        n_apis: Call trees.
        calls_per_api: Calls in a tree; more where that is needed to reach every service.
        optional_calls: The share of calls that only some requests make.
        random_state: Seeds both the application and its traffic.

    Attributes:
        services, apis: Their names.
        utilization: Each service's at the usual load, with `replicas`.
        replicas: Each service's.
    """

    def __init__(
        self,
        n_services: int = 12,
        n_apis: int = 4,
        calls_per_api: int = 12,
        optional_calls: float = 0.2,
        random_state: int | None = 0,
    ) -> None:
        if min(n_services, n_apis) < 1:
            raise InputError("A simulated application needs at least one service and one API.")
        design, self._traffic, self._truth = np.random.SeedSequence(random_state).spawn(3)
        rng = np.random.default_rng(design)
        self._roots = grow_apis(n_services, n_apis, calls_per_api, optional_calls, rng)
        self._work = rng.lognormal(1.2, 0.8, (n_services, 1)) * rng.uniform(
            0.5, 1.5, (n_services, OPERATIONS)
        )
        self._spread = rng.uniform(0.2, 0.6, n_services)
        self._sensitivity = rng.uniform(0.2, 1.0, n_services)
        self._mix = rng.dirichlet(np.full(n_apis, 6.0))
        self.services = ["frontend", *(f"service-{i:02}" for i in range(1, n_services))]
        self.apis = [f"frontend GET /api{i:02}" for i in range(n_apis)]
        self.utilization = pd.Series(rng.uniform(0.25, 0.55, n_services), self.services)
        self.replicas = pd.Series(rng.integers(3, 13, n_services), self.services)

    def simulate(
        self,
        n_requests: int = 10_000,
        duration: str = "4h",
        step: str = "60s",
        start: str = "2024-01-01",
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return a span table, and a metric table with `cpu` and an irrelevant `memory`."""
        begin, length = pd.Timestamp(start).value, duration_of("step", step).value
        rng = np.random.default_rng([*self._traffic.generate_state(2), abs(begin) // NS_PER_SECOND])
        intervals = max(1, duration_of("duration", duration).value // length)
        shape = (intervals, len(self.services))
        load = 1 + 0.3 * np.sin(np.arange(intervals)[:, None] * 2 * np.pi / 47)
        cpu = (self.utilization.to_numpy() * load * rng.uniform(0.45, 1.55, shape)).clip(max=0.92)
        offset = np.sort(rng.integers(1, intervals * length // 1000, n_requests)) * 1000
        api = rng.choice(len(self.apis), n_requests, p=self._mix)
        stamps = begin + length * np.arange(1, intervals + 1)
        metrics = pd.DataFrame(
            {
                "time": moments(np.repeat(stamps, shape[1])),
                "service": categories(np.tile(np.arange(shape[1]), intervals), self.services),
                "cpu": cpu.ravel(),
                "memory": (rng.uniform(0.2, 0.7, shape[1]) + rng.normal(0, 0.02, shape)).ravel(),
            }
        )
        return self._spans(
            api, begin + offset, (offset - 1) // length, self._slowdown(cpu), rng
        ), metrics

    def true_latency(
        self,
        utilization: Mapping[str, float] | None = None,
        quantiles: Sequence[float] = (0.95,),
        slowdown: Mapping[str, float] | None = None,
        n_requests: int = 20_000,
    ) -> pd.DataFrame:
        """Return each API's `mean_ms` and quantiles, from `n_requests` each on the same draws.

        Services that `utilization` doesn't name are at their usual one. `slowdown` multiplies a
        service's own work.
        """
        factor = self._slowdown(self._by_service(utilization, self.utilization))
        factor *= self._by_service(slowdown, pd.Series(1.0, self.services))
        rng, interval = np.random.default_rng(self._truth), np.zeros(n_requests, np.int64)
        run = Run(self._work, self._spread, factor[None], interval, rng)
        latencies = [run.visits(root)[0].end for root in self._roots]
        return pd.DataFrame(
            [[ms.mean(), *np.quantile(ms, quantiles)] for ms in latencies],
            pd.Index(self.apis, name="api"),
            ["mean_ms", *(f"p{100 * q:g}_ms" for q in quantiles)],
        )

    def _by_service(self, given: Mapping[str, float] | None, usual: pd.Series) -> Floats:
        values = pd.Series(given, dtype=float)
        if len(unknown := values.index.difference(self.services)):
            raise InputError(f"No service is {listed(unknown)}; there are {listed(self.services)}.")
        return values.reindex(self.services).fillna(usual).to_numpy()

    def _slowdown(self, utilization: Floats) -> Floats:
        busy = np.minimum(utilization, _SATURATION)
        return 1 + self._sensitivity * utilization / (1 - busy)

    def _spans(
        self, api: Ints, start: Ints, interval: Ints, slowdown: Floats, rng: np.random.Generator
    ) -> pd.DataFrame:
        visits: list[Visit] = []
        for root, requests in zip(self._roots, split_by(api, len(self.apis)), strict=True):
            run = Run(self._work, self._spread, slowdown, interval[requests], rng)
            visits += [v._replace(requests=requests[v.requests]) for v in run.visits(root)]
        sizes = [len(visit.requests) for visit in visits]
        trace = np.concatenate([visit.requests for visit in visits])
        begin, end = (
            np.rint(np.concatenate([getattr(v, side) for v in visits]) * 1000).astype(np.int64)
            * 1000
            for side in ("begin", "end")
        )
        parent = np.repeat(np.array([v.parent + 1 for v in visits], np.int32), sizes)
        operations = [v.call.operation + (OPERATIONS if v.parent < 0 else 0) for v in visits]
        names = [f"op{i}" for i in range(OPERATIONS)] + [a.split(" ", 1)[1] for a in self.apis]
        kinds = np.array([SERVER if v.call.awaited else CONSUMER for v in visits], np.int8)
        return pd.DataFrame(
            {
                "trace_id": start[0] // NS_PER_SECOND * 2**30 + trace if len(trace) else trace,
                "span_id": np.repeat(np.array([v.number + 1 for v in visits], np.int32), sizes),
                "parent_id": pd.arrays.IntegerArray(parent, parent == 0),
                "service": categories(
                    np.repeat([v.call.service for v in visits], sizes), self.services
                ),
                "operation": categories(np.repeat(operations, sizes), names),
                "start": moments(start[trace] + begin),
                "duration": (end - begin).view("m8[ns]"),
                "kind": categories(np.repeat(kinds - 1, sizes), KINDS),
            },
            copy=False,
        )
