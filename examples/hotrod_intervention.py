"""Fit on HotROD at one database delay, predict another with `slowdown=`, then run that one.

It needs what `record_hotrod.py` needs, and takes about two minutes.

    python examples/hotrod_intervention.py
"""

import time

import numpy as np
from record_hotrod import enter_private_network, fetch_traces, hotrod, send_load

import fastpert as fp

API = "frontend HTTP GET /dispatch"
BEFORE_MS, AFTER_MS = 300, 100


def record(delay_ms: int) -> fp.Traces:
    # Without the database's lock and with spare workers, no queue changes along with the delay.
    with hotrod("-D", f"{delay_ms}ms", "-M", "-W", "100"):
        begin = time.time()
        send_load(np.array([12.0]), 50, np.random.default_rng(delay_ms))
        traces = fp.TracePERTGraph().build(fp.read_jaeger(fetch_traces(begin)))
    return traces[(traces.frame["api"] == API) & ~traces.frame["error"]]


enter_private_network()
model = fp.FastPERTRegressor().fit(record(BEFORE_MS))
predicted = model.what_if(quantiles=[0.5, 0.95], slowdown={"mysql": AFTER_MS / BEFORE_MS}).loc[API]
latency = record(AFTER_MS).latency
measured = {
    "mean_ms": latency.mean(),
    "p50_ms": np.median(latency),
    "p95_ms": np.quantile(latency, 0.95),
}
print(f"With a {BEFORE_MS} ms database the mean was {model.what_if().loc[API, 'mean_ms']:.0f} ms.")
for name, value in measured.items():
    print(
        f"{name}: predicted {predicted[name]:.0f}, measured {value:.0f} "
        f"({predicted[name] / value - 1:+.1%})"
    )
