"""The forecasting benchmarks' data, each as (training, test) series tables."""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd

import fastpert as fp

STEP = pd.Timedelta("5min")


def bitbrains(data: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The first 6,000 steps of every second machine, and the last 1,600 of the others."""
    usage = pd.read_parquet(data / "bitbrains/usage.parquet")
    frame = fp.efficiency(usage)
    trains = frame["series"].isin(usage["series"].unique()[::2])
    return frame[trains].groupby("series").head(6000), frame[~trains].groupby("series").tail(1600)


def google(data: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The days of every second job, and those of the other jobs."""
    days = []
    with tarfile.open(data / "google/job-days.tar.gz") as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            cpu, memory = np.loadtxt(tar.extractfile(member)).T
            time = pd.date_range("2011-05-01", periods=len(cpu), freq=STEP, tz="UTC")
            days.append(
                pd.DataFrame(
                    {
                        "series": Path(member.name).name,
                        "time": time,
                        "cpu_used": cpu,
                        "memory_used": memory,
                    }
                )
            )
    frame = fp.efficiency(pd.concat(days).assign(cpu_allocated=100, memory_allocated=100))
    trains = pd.factorize(frame["series"].str.split("_").str[1])[0] % 2 == 0
    return frame[trains], frame[~trains]


def papers_job(data: Path) -> pd.DataFrame:
    """The paper's own test series."""
    values = pd.read_csv(data / "google/job-3418339-test-series.csv")["efficiency"]
    time = pd.date_range("2011-05-25", periods=len(values), freq=STEP, tz="UTC")
    return pd.DataFrame({"series": "3418339", "time": time, "efficiency": values})
