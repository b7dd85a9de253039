"""Train on a small live application, then scale it through a load surge. About five minutes.

    python examples/live/run.py

It needs the `live` extra, `pip install opentelemetry-sdk opentelemetry-exporter-zipkin-json`, and
`prometheus` and `jaeger-all-in-one` on PATH. Everything listens on loopback. The script plays
KEDA's part: it reads the controller's advice from Prometheus, and sets the workers.
"""

import argparse
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import servers
from prometheus_client import start_http_server
from shop import REGISTRY, WORK_SECONDS, Service, open_shop

import fastpert as fp
from fastpert.cli import main as fastpert

API, SLO_MS = "web GET /web", 300
QUIET, SURGE = 25, 75  # Requests a second.
CONFIG = """
step = "4s"
prometheus.url = "{prometheus}"
jaeger.url = "{jaeger}"
slo."{api}".ms = {slo}
serve = {{ port = {port}, every = "2s" }}
guards = {{ calm = "6s", quantile = 0.5 }}

[train]
metrics = "10min"
traces = "10min"
services = ["web"]
forecaster = "last"
horizon = 1

[queries]
cpu = "rate(shop_busy_seconds_total[4s]) / avg_over_time(shop_workers[4s])"
rate = "rate(shop_requests_total[4s])"
replicas = "avg_over_time(shop_workers[4s])"
"""
rng = np.random.default_rng(0)


def send(
    shop: dict[str, Service], rate: float, seconds: float, each_second: Callable = lambda: None
) -> list[float]:
    """Send Poisson arrivals, and return their latencies in milliseconds."""

    def visit() -> float:
        begin = time.monotonic()
        urllib.request.urlopen(shop["web"].url).close()
        return 1000 * (time.monotonic() - begin)

    with ThreadPoolExecutor(400) as pool:
        replies, chores, begin = [], [], time.monotonic()
        for offset in np.sort(rng.uniform(0, seconds, rng.poisson(rate * seconds))):
            time.sleep(max(0, begin + offset - time.monotonic()))
            replies.append(pool.submit(visit))
            if offset > len(chores):
                chores.append(pool.submit(each_second))
        for chore in chores:
            chore.result()
        return [reply.result() for reply in replies]


def explore(shop: dict[str, Service], seconds: float) -> None:
    """Show the model a range of utilisations, as days of real traffic would."""
    for _ in range(int(seconds / 8)):
        rate = rng.uniform(40, 80)
        for name, service in shop.items():
            service.scale(int(np.ceil(rate * WORK_SECONDS[name] / rng.uniform(0.15, 0.85))))
        send(shop, rate, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pace", type=float, default=1, help="multiplies every phase's length")
    pace = parser.parse_args().pace
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ports = servers.free_ports(3)
        jaeger, zipkin = stack.enter_context(servers.jaeger())
        url = stack.enter_context(servers.prometheus(folder, ports[0], scrape=ports[1:]))
        prometheus = stack.enter_context(fp.Prometheus(url))
        shop = open_shop(zipkin)
        for service in shop.values():
            stack.callback(service.stop)
        start_http_server(ports[1], "127.0.0.1", REGISTRY)
        config = folder / "fastpert.toml"
        config.write_text(
            CONFIG.format(prometheus=url, jaeger=jaeger, api=API, slo=SLO_MS, port=ports[2])
        )
        explore(shop, 160 * pace)
        if fastpert(["train", "--quiet", str(config)]):
            raise SystemExit(1)
        model, rows = fp.load(folder / "latency.fastpert"), {}
        stack.enter_context(fp.Controller(config))

        def follow_advice() -> None:
            now = pd.Timestamp.now("UTC")
            for row in prometheus.query_range(
                "fastpert_desired_replicas", now - pd.Timedelta("1s"), now, "1s"
            ).itertuples():
                shop[row.service].scale(int(row.value))

        def phase(name: str, rate: float, seconds: float, scaling: bool) -> None:
            if scaling:  # Follow the advice until it has settled, then measure under it.
                send(shop, rate, 20 * pace, follow_advice)
            workers = {name: len(service.free_at) for name, service in shop.items()}
            state = {name: rate * WORK_SECONDS[name] / n for name, n in workers.items()}
            answer = model.what_if(state).loc[API]
            measured = np.quantile(send(shop, rate, seconds * pace), 0.95)
            rows[name] = (
                {"rate": rate}
                | workers
                | {"predicted p95": round(answer["p95_ms"]), "measured p95": round(measured)}
            )
            rows[name] |= {"extrapolated": answer["extrapolated"], "SLO holds": measured <= SLO_MS}

        phase("quiet, planned", QUIET, 15, scaling=True)
        phase("surge, not scaled", SURGE, 6, scaling=False)
        phase("surge, scaled up", SURGE, 20, scaling=True)
        phase("quiet, scaled down", QUIET, 30, scaling=True)
    print(f"SLO: p95 of {API!r} within {SLO_MS} ms\n{pd.DataFrame(rows).T.to_string()}")


if __name__ == "__main__":
    main()
