"""How true what-if answers are, and how the model copes without signal or with tail sampling.

python examples/benchmarks/what_if.py
"""

import numpy as np
import pandas as pd
from common import load_tables, parser_for, show, timed

import fastpert as fp

SCORES = ("deviance", "p50_pinball_ms", "p95_pinball_ms")


def simulated(seed: int) -> dict[str, float]:
    """Make each of 40 services busy in turn, and compare the effects with the true ones."""
    simulator = fp.datasets.Simulator(40, 12, random_state=seed)
    spans, metrics = simulator.simulate(100_000, "8h")
    model = fp.FastPERTRegressor().fit(fp.TracePERTGraph().build(spans, metrics))
    usual = simulator.utilization.to_dict()
    states = [usual] + [usual | {name: min(0.85, 1.8 * u)} for name, u in usual.items()]
    # With fewer requests, the truth's own p95 would be up to a percent off.
    truth = np.array([simulator.true_latency(state, n_requests=200_000) for state in states])
    ours = model.what_if(states)[["mean_ms", "p95_ms"]].to_numpy().reshape(truth.shape)
    effects, true_effects = ours[1:] - ours[0], truth[1:] - truth[0]
    error = np.abs(effects - true_effects).sum(axis=(0, 1)) / true_effects.sum(axis=(0, 1))
    off = 100 * (ours / truth - 1)
    return {
        "effect on mean, % off": 100 * error[0],
        "effect on p95, % off": 100 * error[1],
        "mean, % bias": off[:, :, 0].mean(),
        "p95, % off": np.abs(off[:, :, 1]).mean(),
        "p95 within 3%, %": 100 * (np.abs(off[:, :, 1]) <= 3).mean(),
        "worst p95, % off": np.abs(off[:, :, 1]).max(),
        "one what_if, ms": 1000 * timed(model.what_if, metrics.tail(40), repeats=20)[1],
    }


def against_shuffled(spans: pd.DataFrame, metrics: pd.DataFrame) -> pd.DataFrame:
    rng, names = np.random.default_rng(0), metrics.select_dtypes("number").columns
    shuffled = metrics.copy()
    for rows in metrics.groupby("service", observed=True).indices.values():
        shuffled.loc[rows, names] = metrics.loc[rng.permutation(rows), names].to_numpy()
    real, blind = (
        fp.evaluate_rolling(fp.FastPERTRegressor(), fp.TracePERTGraph().build(spans, table)).iloc[
            -1
        ]
        for table in (metrics, shuffled)
    )
    ratios = {
        "model / per-API": [real[name] / real[f"baseline_{name}"] for name in SCORES],
        "model / shuffled": [real[name] / blind[name] for name in SCORES],
        "shuffled / per-API": [blind[name] / blind[f"baseline_{name}"] for name in SCORES],
    }
    return pd.DataFrame(ratios, SCORES).T


def tail_sampled(traces: fp.Traces) -> pd.DataFrame:
    """Keep every trace over a second and 5% of the rest, with weights, in five draws."""
    full = fp.FastPERTRegressor().fit(traces).predict_quantiles(traces)
    slow, rows = traces.latency > 1000, []
    for seed in range(5):
        kept = slow | (np.random.default_rng(seed).random(len(traces)) < 0.05)
        model = fp.FastPERTRegressor().fit(traces[kept], sample_weight=np.where(slow, 1, 20)[kept])
        rows.append(100 * np.median(np.abs(model.predict_quantiles(traces) / full - 1), axis=0))
    return pd.DataFrame(rows, columns=["p50", "p95"])


def main() -> None:
    data = parser_for(__doc__).parse_args().data
    seeds = range(101, 106)
    show("Simulated applications, by seed", pd.DataFrame(map(simulated, seeds), seeds))
    for name in ("boutique", "trainticket", "hotrod"):
        show(f"{name}: ratios over rolling splits", against_shuffled(*load_tables(name, data)))
    boutique = fp.TracePERTGraph().build(*load_tables("boutique", data))
    show("boutique, tail-sampled: median % from the whole's quantiles", tail_sampled(boutique))


if __name__ == "__main__":
    main()
