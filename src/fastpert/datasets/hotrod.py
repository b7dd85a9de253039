"""A recording of Jaeger's demo application, made by `examples/record_hotrod.py`."""

from importlib.resources import files

import pandas as pd


def load_hotrod() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the span and metric tables of 18 minutes of HotROD under a varying load.

    `cpu` is each process's share of 50 millicores and `memory` its share of 64 MiB, every five
    seconds. HotROD plays `mysql` and `redis` inside other services, so they have no metrics.
    """
    tables = []
    for name in ("spans", "metrics"):
        with (files(__package__) / f"hotrod-{name}.parquet").open("rb") as file:
            tables.append(pd.read_parquet(file))
    return tables[0], tables[1]
