"""Whether a service's utilisation follows its request rate, as scaling it assumes."""

import numpy as np
import pandas as pd

from fastpert._arrays import owners
from fastpert.tables.metrics import Metrics

_LEAST_SAMPLES = 10
_LEAST_ELASTICITY = 0.3  # Percent more work for one percent more requests.


def unloaded_services(metrics: Metrics, utilization: str | None) -> list[str]:
    """Return the services whose work is shown not to follow their rate.

    Work is utilisation summed over instances, or times a `replicas` column: a service that is
    being scaled has a flat utilisation though its work does follow.
    """
    if utilization is None or len({"rate", utilization} & set(metrics.values)) < 2:
        return []
    service = owners(metrics.first_series)[owners(metrics.first_sample)]
    work = metrics.values[utilization] * metrics.values.get("replicas", 1)
    table = pd.DataFrame({"work": work, "rate": metrics.values["rate"]})
    known = table.notna().all(axis=1).to_numpy()
    table = table[known].groupby([service[known], metrics.time[known] // metrics.usual_step]).sum()
    relative = table / table.groupby(level=0).transform("mean") - 1
    work, rate = relative["work"], relative["rate"]
    sums = (
        pd.DataFrame({"xx": rate**2, "xy": rate * work, "yy": work**2, "n": 1})
        .groupby(level=0)
        .sum()
    )
    sums = sums[(sums["n"] >= _LEAST_SAMPLES) & (sums["xx"] > 0)]
    slope = sums["xy"] / sums["xx"]
    error = np.sqrt((sums["yy"] - slope * sums["xy"]).clip(lower=0) / (sums["n"] - 2) / sums["xx"])
    return list(metrics.services[sums.index[slope + 2 * error < _LEAST_ELASTICITY]])
