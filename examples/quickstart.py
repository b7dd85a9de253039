"""Fit on the bundled HotROD recording, and compare the errors with a per-API baseline."""

import fastpert as fp

spans, metrics = fp.datasets.load_hotrod()
traces = fp.TracePERTGraph().build(spans, metrics)
print(traces.report, end="\n\n")

train, test = traces.split(0.75)
model = fp.FastPERTRegressor().fit(train)

print("Errors on the last quarter, beside each API's own mean and p95 from training")
errors = fp.evaluate(model, train, test)
columns = ["requests", "mae_ms", "baseline_mae_ms", "p95_pinball_ms", "baseline_p95_pinball_ms"]
print(errors[columns].round(2).to_string(), end="\n\n")

load = metrics.groupby("service")["cpu"]
states = {name: load.quantile(q).reset_index() for name, q in {"quiet": 0.1, "busy": 0.9}.items()}
print("Latency when every service is quiet or busy")
print(model.what_if(states)[["mean_ms", "p95_ms", "extrapolated"]].round(1).to_string(), end="\n\n")

print("Milliseconds that each service adds when busy")
print(model.explain(states["busy"]).round(1).to_string())
