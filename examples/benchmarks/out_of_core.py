"""Train on 100M spans in Alibaba's format, on a local Dask cluster with 3 GB for each worker.

    python examples/benchmarks/out_of_core.py FOLDER [--files 100]

FOLDER needs about 1 GB. Each file holds a million rows, and every trace is spread over two files.
"""

import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv
from common import parser_for, timed
from distributed import Client

import fastpert as fp
from fastpert.datasets.alibaba import alibaba_calls

REQUESTS = 152_000  # Of a pair of files.


def write_pair(folder: Path, files: int, number: int) -> pd.DataFrame:
    start = pd.Timestamp("2024-01-01") + number * pd.Timedelta("30min")
    spans, metrics = fp.datasets.Simulator(40, 12, 15).simulate(REQUESTS, "30min", start=str(start))
    paths = [folder / f"calls-{n:03}.csv.gz" for n in (number, number + files // 2)]
    if not paths[1].exists():
        calls = alibaba_calls(spans, 2022)
        for half, path in enumerate(paths):
            table, sink = (
                pa.Table.from_pandas(calls[half::2], preserve_index=False),
                pa.BufferOutputStream(),
            )
            pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(quoting_style="none"))
            path.write_bytes(pa.Codec("gzip", 1).compress(sink.getvalue()))
    return metrics


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--files", type=int, default=100)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(2) as pool:
        metrics = pd.concat(
            pool.map(
                partial(write_pair, arguments.folder, arguments.files), range(arguments.files // 2)
            )
        )
    shards = fp.TraceShards(arguments.folder, fp.read_alibaba, metrics)
    with Client(
        n_workers=2,
        threads_per_worker=1,
        memory_limit="3GB",
        host="127.0.0.1",
        dashboard_address=None,
    ) as client:
        before = set(client.scheduler_info()["workers"])
        model, seconds = timed(fp.FastPERTRegressor().fit, shards)
        peaks = client.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
    simulator = fp.datasets.Simulator(40, 12, 15)
    off = (
        model.what_if(simulator.utilization)["mean_ms"].to_numpy()
        / simulator.true_latency()["mean_ms"].to_numpy()
        - 1
    )
    print(
        f"{shards!r}: {shards.report.spans_read:,} spans, {shards.report.traces_kept:,} traces, "
        f"{seconds:.0f} s"
    )
    print(
        f"Workers' peak GB: {[round(peak, 2) for peak in peaks.values()]}; restarted: "
        f"{len(set(peaks) - before)}"
    )
    print(f"The mean is at most {abs(off).max():.1%} from the truth.")
