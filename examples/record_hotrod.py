"""Record traces and metrics from the real HotROD application, through a real Jaeger.

This made `fastpert.datasets.load_hotrod()`. It needs Linux, `ip`, and conda-forge's
`jaeger-all-in-one` and `jaeger-example-hotrod` on PATH. Both programs listen on every interface,
so the script moves itself into a network namespace that has only loopback.

    python examples/record_hotrod.py OUT_FOLDER --minutes 18
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd

import fastpert as fp

SERVICES = ("frontend", "customer", "driver", "route")
CUSTOMERS = (123, 392, 731, 567)
FRONTEND = "http://127.0.0.1:8080"
JAEGER = "http://127.0.0.1:16686"
# Utilisation is relative to an allocation, as Kubernetes' is to a container's requests.
CORES, MEMORY_BYTES = 0.05, 64 * 2**20
SAMPLE_SECONDS = 5


def enter_private_network() -> None:
    """Restart this program in a network namespace of its own, unless it is in one."""
    if os.environ.get("HOTROD_NAMESPACE"):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv]
    os.execvpe("unshare", command, environment | {"HOTROD_NAMESPACE": "1"})


def get(url: str) -> bytes:
    with urllib.request.urlopen(url, timeout=60) as reply:
        return reply.read()


@contextmanager
def running(*command: str) -> Iterator[subprocess.Popen]:
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def hotrod(*options: str) -> Iterator[dict[str, int]]:
    """Run Jaeger and one process per HotROD service; yield each service's process id."""
    with ExitStack() as stack:
        stack.enter_context(running("jaeger-all-in-one"))
        time.sleep(2)
        pids = {
            name: stack.enter_context(running("example-hotrod", name, *options)).pid
            for name in SERVICES
        }
        time.sleep(2)
        yield pids


def usage(pid: int) -> tuple[float, int]:
    """Return a process's CPU seconds so far and its resident bytes."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    cpu = sum(int(path.read_text().split()[0]) for path in threads) / 1e9
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return cpu, pages * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def measuring(pids: dict[str, int]) -> Iterator[list[dict]]:
    """Yield a list that gains a metric row per service every few seconds."""
    rows: list[dict] = []
    stop = threading.Event()

    def sample() -> None:
        before, then = {name: usage(pid)[0] for name, pid in pids.items()}, time.time()
        while not stop.wait(SAMPLE_SECONDS - time.time() % SAMPLE_SECONDS):
            now = time.time()
            for name, pid in pids.items():
                cpu, resident = usage(pid)
                rows.append(
                    {
                        "time": pd.Timestamp(round(now), unit="s", tz="UTC"),
                        "service": name,
                        "cpu": round((cpu - before[name]) / (now - then) / CORES, 4),
                        "memory": round(resident / MEMORY_BYTES, 4),
                    }
                )
                before[name] = cpu
            then = now

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield rows
    finally:
        stop.set()
        thread.join()


def visit(page: str) -> None:
    # Under load HotROD fails a few requests; their traces belong in the recording.
    with suppress(urllib.error.HTTPError):
        get(f"{FRONTEND}/{page}")


def send_load(rates: np.ndarray, seconds_each: float, rng: np.random.Generator) -> None:
    """Send Poisson arrivals at each rate in turn, whether or not earlier ones were answered."""
    with ThreadPoolExecutor(128) as pool:
        replies = []
        for rate in rates:
            begin = time.time()
            for offset in np.sort(rng.uniform(0, seconds_each, rng.poisson(rate * seconds_each))):
                time.sleep(max(0.0, begin + offset - time.time()))
                page = f"dispatch?customer={rng.choice(CUSTOMERS)}"
                replies.append(pool.submit(visit, page))
                if rng.random() < 0.1:
                    replies.append(pool.submit(visit, "config"))
            time.sleep(max(0.0, begin + seconds_each - time.time()))
        for reply in replies:
            reply.result()


def fetch_traces(begin: float) -> dict:
    """Return Jaeger's document of all traces since `begin`, once the last spans have arrived."""
    time.sleep(SAMPLE_SECONDS + 1)
    window = f"start={int(begin * 1e6)}&end={int(time.time() * 1e6)}"
    return json.loads(get(f"{JAEGER}/api/traces?service=frontend&limit=1000000&{window}"))


def save(document: dict, metrics: list[dict], folder: Path) -> None:
    """Write both tables as Parquet, with ids renumbered so that they pack small."""
    spans = fp.read_jaeger(document).sort_values("start", kind="stable")
    spans["trace_id"] = pd.factorize(spans["trace_id"])[0]
    spans = spans.sort_values("trace_id", kind="stable", ignore_index=True)
    number = spans.groupby("trace_id").cumcount().astype("Int32")
    numbers = number.groupby([spans["trace_id"], spans["span_id"]]).first()
    parent = numbers.reindex(pd.MultiIndex.from_frame(spans[["trace_id", "parent_id"]])).array
    parent[parent.isna() & spans["parent_id"].notna().to_numpy()] = 999  # A span that was lost.
    spans = spans.assign(span_id=number, parent_id=parent)
    spans = spans.drop(columns=["instance", "route", "detached", "sample_weight"])
    spans = spans.astype({"start": "datetime64[us, UTC]", "duration": "timedelta64[us]"})
    folder.mkdir(parents=True, exist_ok=True)
    spans.to_parquet(
        folder / "hotrod-spans.parquet",
        compression="brotli",
        use_dictionary=[name for name in spans if name not in ("start", "duration")],
        column_encoding={"start": "DELTA_BINARY_PACKED", "duration": "BYTE_STREAM_SPLIT"},
    )
    pd.DataFrame(metrics).to_parquet(folder / "hotrod-metrics.parquet", compression="brotli")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=18)
    arguments = parser.parse_args()
    enter_private_network()
    rng = np.random.default_rng(0)
    rates = rng.uniform(0.8, 8.5, max(1, round(arguments.minutes * 3)))
    with hotrod("-D", "100ms", "-W", "6") as pids, measuring(pids) as metrics:
        begin = time.time()
        send_load(rates, 20, rng)
        document = fetch_traces(begin)
    save(document, metrics, arguments.folder)


if __name__ == "__main__":
    main()
