"""The controller against the HPA's documented algorithm, on a queueing simulation.

    python examples/benchmarks/closed_loop.py

Load follows the CPU of a real Google job, stretched from five minutes to one by interpolation. The
models train on one day under an HPA with hourly targets, and run for six hours of another.
The HPA gets, with hindsight, its best target for each comparison, to the percent.
"""

from bisect import bisect
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from cluster import Cluster
from common import parser_for, show
from workloads import google

import fastpert as fp
from fastpert.autoscale.config import Planning

TARGETS = np.arange(20, 84) / 100
COST, BREACHES = range(2)


class HPA:
    """Ignores deviations within 10%, at most doubles, and holds its highest for 5 minutes."""

    def __init__(self, target) -> None:
        self.target, self.recent = target, deque(maxlen=5)

    def __call__(self, metrics: pd.DataFrame, replicas: np.ndarray) -> np.ndarray:
        newest = metrics.tail(len(replicas))
        ratio = newest["cpu"].to_numpy() / self.target(len(metrics) // len(replicas))
        wanted = np.where(
            np.abs(ratio - 1) <= 0.1, replicas, np.ceil(newest["replicas"].to_numpy() * ratio)
        )
        self.recent.append(wanted)
        wanted = np.where(
            wanted > replicas, wanted, np.minimum(np.max(self.recent, axis=0), replicas)
        )
        return wanted.clip(1, np.maximum(2 * replicas, replicas + 4)).astype(int)


def loads_of(data: Path, seed: int) -> list[np.ndarray]:
    """Return two days of a job whose CPU varies at least by half, around a mean of 1."""
    cpu = google(data)[0].groupby("series")["cpu_efficiency"]
    varied = (cpu.quantile(0.95) / cpu.quantile(0.05)).between(1.5, 5)
    jobs = (
        pd.Series(varied.index[varied])
        .groupby(lambda i: varied.index[varied][i].split("_")[1])
        .agg(list)
    )
    days = np.random.default_rng(seed).choice(jobs[jobs.str.len() > 1])[:2]
    series = [cpu.get_group(day).to_numpy() for day in days]
    return [np.interp(np.arange(1440) / 5, np.arange(len(x)), x / x.mean()) for x in series]


def compare(data: Path, minutes: int, seed: int) -> dict[str, float]:
    cluster, (yesterday, today) = Cluster(seed), loads_of(data, seed)
    hourly = np.random.default_rng(seed).uniform(0.2, 0.85, (25, len(cluster.names)))
    history = cluster.run(yesterday, HPA(lambda minute: hourly[minute // 60]), seed, trace=True)
    traces = fp.TracePERTGraph(progress=False).build(history["spans"], history["metrics"])
    model = fp.FastPERTRegressor(features=["cpu"], progress=False).fit(traces)
    forecaster = fp.SLOForecaster(target="rate", features=[], horizon=3, progress=False)
    forecaster.fit(history["metrics"].rename(columns={"service": "series"}))
    slos = {api: fp.SLO(ms) for api, ms in zip(cluster.apis, cluster.slo_ms, strict=True)}
    advisor = fp.Advisor(fp.ReplicaPlanner(model, slos, **Planning().given()), forecaster)

    def controller(metrics: pd.DataFrame, _: np.ndarray) -> np.ndarray:
        return pd.Series(advisor.advise(metrics).desired)[cluster.names].to_numpy()

    def score(policy) -> tuple[int, int]:
        result = cluster.run(today[:minutes], policy, seed + 1000)
        return result["replica-minutes"], result["minutes in breach"]

    hpa = cache(lambda target: score(HPA(lambda _: target)))

    def matching(ours: tuple[int, int], same: int) -> float:
        """Return the HPA's other score where one equals ours, between neighbouring targets."""
        sign = 1 if same == BREACHES else -1  # Cost falls as the target rises.
        at = bisect(
            TARGETS, sign * ours[same], 1, len(TARGETS) - 1, key=lambda t: sign * hpa(t)[same]
        )
        both = np.array([hpa(target) for target in TARGETS[at - 1 : at + 1]]).T
        return float(np.interp(sign * ours[same], sign * both[same], both[1 - same]))

    cost, breaches = ours = score(controller)
    as_safe, as_cheap = matching(ours, BREACHES), matching(ours, COST)
    return {
        "replica-minutes": cost,
        "HPA's, for equal breaches": as_safe,
        "% saved": 100 * (1 - cost / as_safe),
        "minutes in breach": breaches,
        "HPA's, at equal cost": as_cheap,
    }


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(401, 407))
    parser.add_argument("--minutes", type=int, default=360)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(2) as pool:
        table = pd.DataFrame(
            pool.map(partial(compare, arguments.data, arguments.minutes), arguments.seeds),
            arguments.seeds,
        )
    show("By seed", pd.concat([table, table.mean().to_frame("mean").T]))
