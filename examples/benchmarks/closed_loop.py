"""The controller against the HPA's documented algorithm, on a queueing simulation.

    python examples/benchmarks/closed_loop.py

Load follows the CPU of a real Google job, stretched from five minutes to one by interpolation. The
models train on one day under an HPA with hourly targets, and run for six hours of another.
The HPA gets, with hindsight, its best target for each comparison.
"""

from collections import deque
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from cluster import Cluster
from common import parser_for, show
from workloads import google

import fastpert as fp
from fastpert.autoscale.config import Planning

TARGETS = np.arange(0.2, 0.75, 0.05)
SCORES = ["replica-minutes", "minutes in breach"]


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
    forecaster = fp.SLOForecaster("linear", target="rate", features=[], horizon=3, progress=False)
    forecaster.fit(history["metrics"].rename(columns={"service": "series"}))
    slos = {api: fp.SLO(ms) for api, ms in zip(cluster.apis, cluster.slo_ms, strict=True)}
    advisor = fp.Advisor(fp.ReplicaPlanner(model, slos, **Planning().given()), forecaster)

    def controller(metrics: pd.DataFrame, _: np.ndarray) -> np.ndarray:
        return pd.Series(advisor.advise(metrics).desired)[cluster.names].to_numpy()

    def score(policy) -> pd.Series:
        result = cluster.run(today[:minutes], policy, seed + 1000)
        return pd.Series({name: result[name] for name in SCORES})

    (cost, breaches), hpa = (
        score(controller),
        pd.DataFrame(score(HPA(lambda _, t=t: t)) for t in TARGETS),
    )
    # Interpolating between targets lets the HPA match our breaches, or our cost, exactly.
    as_safe = np.interp(breaches + 1e-9, hpa[SCORES[1]].cummax(), hpa[SCORES[0]])
    as_cheap = np.interp(cost, hpa[SCORES[0]][::-1], hpa[SCORES[1]][::-1])
    return {
        "replica-minutes": cost,
        "HPA's, for equal breaches": as_safe,
        "% saved": 100 * (1 - cost / as_safe),
        "minutes in breach": breaches,
        "HPA's, at equal cost": as_cheap,
    }


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[201, 202, 203, 204])
    parser.add_argument("--minutes", type=int, default=360)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(2) as pool:
        table = pd.DataFrame(
            pool.map(partial(compare, arguments.data, arguments.minutes), arguments.seeds),
            arguments.seeds,
        )
    show("By seed", pd.concat([table, table.mean().to_frame("mean").T]))
