"""What the benchmarks share: data sets, timing and tables."""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

import fastpert as fp

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def parser_for(doc: str) -> argparse.ArgumentParser:
    """Return a parser with `--data`, the folder of public data."""
    warnings.filterwarnings("ignore", category=fp.FastPERTWarning)
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of public data")
    return parser


def load_tables(name: str, data: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the span and metric tables of "simulator", "hotrod" or a folder of public data."""
    if name == "simulator":
        return fp.datasets.Simulator(40, 12, random_state=100).simulate(40_000)
    if name == "hotrod":
        return fp.datasets.load_hotrod()
    folder = data / name
    return fp.read_span_table(folder / "spans.parquet"), fp.read_metrics(folder / "metrics.parquet")


def timed(work: Callable[..., Any], *arguments: Any, repeats: int = 1) -> tuple[Any, float]:
    """Return a call's result, and its fewest seconds over some repeats."""
    best = float("inf")
    for _ in range(repeats):
        begin = time.perf_counter()
        result = work(*arguments)
        best = min(best, time.perf_counter() - begin)
    return result, best


def show(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n{table.to_string(float_format='{:.4g}'.format, na_rep='')}", flush=True)
