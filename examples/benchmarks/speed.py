"""Time and peak memory of every public feature, beside a baseline in the same run. Linux only.

    python examples/benchmarks/speed.py [readers boutique small scale hostile forecast process]

Each case runs once on a little data first, so that compilation isn't counted; `process` counts it.
"""

import copy
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import pyarrow.csv
import spelled_out
from common import load_tables, parser_for, show, timed
from workloads import bitbrains

import fastpert as fp

GRAPH = fp.TracePERTGraph(progress=False)
rows: dict[str, dict[str, float]] = {}


def megabytes(field: str) -> float:
    return (
        next(
            int(line.split()[1])
            for line in Path("/proc/self/status").read_text().splitlines()
            if line.startswith(field)
        )
        / 1024
    )


def case(name: str, ours: Callable, baseline: Callable | None = None, repeats: int = 3) -> Any:
    """Time a call and its baseline. Memory is the whole process' peak during our call."""
    Path("/proc/self/clear_refs").write_text("5")
    result, seconds = timed(ours, repeats=repeats)
    rows[name] = {"seconds": seconds, "peak MB": megabytes("VmHWM")}
    if baseline is None:
        return result
    theirs, rows[name]["baseline s"] = timed(baseline, repeats=repeats)
    rows[name]["times as fast"] = rows[name]["baseline s"] / seconds
    return result, theirs


def fit(traces: fp.Traces) -> fp.FastPERTRegressor:
    return fp.FastPERTRegressor(progress=False).fit(traces)


def readers(data: Path, folder: Path) -> None:
    """Baselines: `json.loads`, pyarrow's `read_csv` and pandas' readers, which only parse."""

    def parse(*paths: Path) -> Callable:
        return lambda: [len(json.loads(path.read_bytes())) for path in paths]

    for name in ("hotel", "hotrod"):
        with tarfile.open(data / f"jaeger/{name}.tar.gz") as tar:
            tar.extractall(folder / name, filter="data")
        case(
            f"read_jaeger, {name}",
            partial(fp.read_jaeger, folder / name),
            parse(*(folder / name).rglob("*.json")),
        )
        case(
            f"read_jaeger and build, {name}",
            lambda name=name: GRAPH.build(fp.read_jaeger(folder / name)),
            parse(*(folder / name).rglob("*.json")),
        )
    formats = {
        "jaeger": fp.read_jaeger,
        "otlp": fp.read_otlp,
        "zipkin": fp.read_zipkin,
        "csv": fp.read_span_table,
    }
    for requests in (200, 20_000):
        spans, metrics = fp.datasets.Simulator(40, 12).simulate(requests)
        for form, reader in formats.items():
            fp.datasets.write_spans(spans, path := folder / form, form)
            baseline = (
                partial(pd.read_csv, path, parse_dates=["start"]) if form == "csv" else parse(path)
            )
            case(f"{reader.__name__}, {len(spans):,} spans", partial(reader, path), baseline)
    spans, metrics = fp.datasets.Simulator(400, 60).simulate(100_000, "24h")
    for form in ("alibaba2021", "alibaba2022"):
        fp.datasets.write_spans(spans, path := folder / "calls.csv", form)
        case(
            f"read_alibaba, {form[-4:]}, {len(spans):,} calls",
            partial(fp.read_alibaba, path),
            partial(pyarrow.csv.read_csv, path),
        )
    for form, reader in (("alibaba2022", fp.read_alibaba_metrics), ("csv", fp.read_metrics)):
        fp.datasets.write_metrics(metrics, path := folder / "metrics.csv", form)
        dates = ["time"] if form == "csv" else None
        case(
            f"{reader.__name__}, {len(metrics):,} rows",
            partial(reader, path),
            partial(pd.read_csv, path, parse_dates=dates),
        )
    path = data / "bitbrains/raw-vm1.csv.gz"
    case("read_bitbrains", partial(fp.read_bitbrains, path), partial(pd.read_csv, path, sep=";"))
    path = data / "google/task-usage_job-ID-6435157515_total.csv"
    case("read_google", partial(fp.read_google, path), partial(pd.read_csv, path))


def beside_the_paper(name: str, spans: pd.DataFrame, metrics: pd.DataFrame) -> None:
    traces, (tasks, requests) = case(
        f"{name}: build",
        partial(GRAPH.build, spans, metrics),
        partial(spelled_out.build, spans, metrics),
        1,
    )
    model, booster = case(
        f"{name}: fit", partial(fit, traces), partial(spelled_out.fit, tasks, requests), 1
    )
    case(
        f"{name}: predict",
        partial(model.predict, traces),
        partial(spelled_out.predict, booster, tasks),
        1,
    )


def boutique(data: Path, folder: Path) -> None:
    spans, metrics = load_tables("boutique", data)
    case("boutique: build and fit", lambda: fit(GRAPH.build(spans, metrics)).apis_)
    ids = {
        name: spans[name].astype("string").str.zfill(16)
        for name in ("trace_id", "span_id", "parent_id")
    }
    case(
        "boutique: build with text ids, beside integer ids",
        partial(GRAPH.build, spans.assign(**ids), metrics),
        partial(GRAPH.build, spans, metrics),
    )
    beside_the_paper("boutique", spans, metrics)


def small(data: Path, folder: Path) -> None:
    beside_the_paper("1,000 traces", *fp.datasets.Simulator(40, 12).simulate(1000))


def scale(data: Path, folder: Path) -> None:
    simulator = fp.datasets.Simulator(40, 12, calls_per_api=16)
    for requests, hours in ((150_000, 2.4), (1_500_000, 24)):
        spans, metrics = simulator.simulate(requests, f"{hours}h")
        name = f"{requests:,} traces, {len(spans) / 1e6:.1f}M spans"
        traces = case(f"{name}: build", partial(GRAPH.build, spans, metrics), repeats=1)
        del spans
        model = case(f"{name}: fit", partial(fit, traces), repeats=1)
        case(f"{name}: predict", partial(model.predict, traces), repeats=1)
        case(f"{name}: predict_quantiles", partial(model.predict_quantiles, traces), repeats=1)
    state = metrics.tail(40)
    case("what_if, 12 APIs over 40 services", partial(model.what_if, state), repeats=20)
    case("what_if, 100 states", partial(model.what_if, [state] * 100))
    case("explain", partial(model.explain, state))
    slos = {api: fp.SLO(1.2 * ms) for api, ms in model.what_if(state)["p95_ms"].items()}
    case("plan", partial(fp.ReplicaPlanner(model, slos).plan, state, simulator.replicas, 1.5))
    later = traces[-100_000:]
    case("refresh, 100,000 traces", lambda: copy.copy(model).refresh(later), partial(fit, later), 1)
    case("save", partial(model.save, folder / "model"))
    case("load", partial(fp.load, folder / "model"))


def hostile(data: Path, folder: Path) -> None:
    """Inputs that defeat grouping."""
    Simulator = fp.datasets.Simulator
    beside_the_paper(
        "all shapes differ", *Simulator(60, 4, 40, optional_calls=0.7).simulate(40_000)
    )
    beside_the_paper("1,000 APIs", *Simulator(200, 1000).simulate(60_000))
    beside_the_paper("5,000 services", *Simulator(5000, 400).simulate(60_000, "2h"))
    beside_the_paper("metrics every 10 s", *Simulator(40, 12).simulate(60_000, "24h", "10s"))


def forecast(data: Path, folder: Path) -> None:
    """The baseline is plain LightGBM on centred windows, a booster per step."""
    train, test = bitbrains(data)

    def plain() -> list[lightgbm.Booster]:
        series = (rows.to_numpy() for _, rows in train.dropna().groupby("series")["efficiency"])
        windows = np.vstack([np.lib.stride_tricks.sliding_window_view(x, 27) for x in series])
        windows = windows - windows[:, 23:24]
        return [
            lightgbm.train({"verbosity": -1}, lightgbm.Dataset(windows[:, :24], y), 200)
            for y in windows.T[24:]
        ]

    model = case(
        "forecast fit, 300,000 rows", partial(fp.SLOForecaster(progress=False).fit, train), plain, 1
    )[0]
    many = pd.concat(
        test.groupby("series").tail(500).assign(series=lambda t, i=i: t["series"] + f"-{i}")
        for i in range(20)
    )
    case("forecast, 1,000 series", partial(model.predict, many))
    case("forecast, one series", partial(model.predict, many[:500]), repeats=20)
    case("backtest, 80,000 origins", partial(model.backtest, test), repeats=1)
    usage = pd.read_parquet(data / "bitbrains/usage.parquet")
    case(f"efficiency, {len(usage):,} rows", partial(fp.efficiency, usage))


def process(data: Path, folder: Path) -> None:
    """New processes. The baseline only imports pandas, scikit-learn and LightGBM."""
    fit(GRAPH.build(*fp.datasets.Simulator(40, 12).simulate(50_000))).save(folder / "model")

    def python(code: str, cold: bool = False) -> Callable:
        cache = {"NUMBA_CACHE_DIR": str(folder / "empty")} if cold else {}
        return partial(
            subprocess.run, [sys.executable, "-c", code], env=os.environ | cache, check=True
        )

    libraries = python("import pandas, sklearn, lightgbm")
    case("import fastpert", python("import fastpert"), libraries)
    case(
        "first what_if, nothing compiled",
        python(f"import fastpert as fp; fp.load({str(folder / 'model')!r}).what_if()", True),
        libraries,
    )
    traces = "fp.TracePERTGraph(progress=False).build(*fp.datasets.load_hotrod())"
    first_fit = f"import fastpert as fp; fp.FastPERTRegressor().fit({traces})"
    case("first build and fit, nothing compiled", python(first_fit, True), repeats=1)
    case("first build and fit, compiled before", python(first_fit, True))


if __name__ == "__main__":
    groups = {f.__name__: f for f in (readers, boutique, small, scale, hostile, forecast, process)}
    parser = parser_for(__doc__)
    parser.add_argument("groups", nargs="*", default=list(groups))
    arguments = parser.parse_args()
    if len(arguments.groups) > 1:  # A process each, so that peaks of memory don't carry over.
        for group in arguments.groups:
            subprocess.run([sys.executable, __file__, group, "--data", arguments.data], check=True)
    else:
        warm = fp.datasets.Simulator().simulate(2000)
        fit(GRAPH.build(warm[0].astype({"span_id": "string"}), warm[1]))
        with tempfile.TemporaryDirectory() as scratch:
            groups[arguments.groups[0]](arguments.data, Path(scratch))
        show(arguments.groups[0], pd.DataFrame(rows).T)
