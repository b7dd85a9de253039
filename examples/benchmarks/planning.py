"""Replica plans against the truth, and against the best single utilisation target.

python examples/benchmarks/planning.py
"""

import numpy as np
import pandas as pd
from common import parser_for, show, timed

import fastpert as fp

LOADS = (0.7, 1.0, 1.5, 2.5)


def compare(seed: int) -> list[dict]:
    """Each API's SLO is between 1.1 and 1.6 times its p95 at the usual utilisation."""
    simulator = fp.datasets.Simulator(40, 12, random_state=seed)
    model = fp.FastPERTRegressor().fit(
        fp.TracePERTGraph().build(*simulator.simulate(100_000, "8h"))
    )
    limits = simulator.true_latency()["p95_ms"] * np.random.default_rng(seed).uniform(1.1, 1.6, 12)
    planner = fp.ReplicaPlanner(model, {api: fp.SLO(ms) for api, ms in limits.items()})
    rows = []
    for load in LOADS:
        demand = simulator.utilization * simulator.replicas * load

        def worst(replicas: pd.Series, demand: pd.Series = demand) -> float:
            return (simulator.true_latency(demand / replicas)["p95_ms"] / limits).max()

        plan, seconds = timed(
            planner.plan, simulator.utilization, simulator.replicas.to_dict(), load
        )
        low, high = 0.2, 0.95
        for _ in range(8):
            middle = (low + high) / 2
            low, high = (middle, high) if worst(np.ceil(demand / middle)) <= 1 else (low, middle)
        planned = pd.Series(plan.replicas)
        rows.append(
            {
                "seed": seed,
                "load": load,
                "replicas": planned.sum(),
                "over best target's": planned.sum() / np.ceil(demand / low).sum(),
                "worst true p95 over SLO": worst(planned),
                "seconds": seconds,
            }
        )
    return rows


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    table = pd.DataFrame([row for seed in parser.parse_args().seeds for row in compare(seed)])
    show("Plans", table.set_index(["seed", "load"]))
    show("Over all", table.iloc[:, 3:].agg(["mean", "max"]))
