"""How much of what the traces touch has metrics."""

import numpy as np
import pandas as pd
from scipy import sparse

from fastpert._arrays import Floats, Ints, ratio
from fastpert.errors import InputError, listed
from fastpert.graph.tasks import Tasks
from fastpert.tables.metrics import Metrics
from fastpert.tables.times import moments


def services_touched(tasks: Tasks) -> tuple[sparse.csr_array, pd.Index]:
    """Return a traces-by-services matrix of ones, and the services."""
    service, services = pd.factorize(tasks.kinds["service"].to_numpy(), sort=True)
    ones = np.ones(len(service), bool)
    by_service = sparse.csr_array(
        (ones, (np.arange(len(ones)), service)), (len(ones), len(services))
    )
    touched = tasks.by_kind(np.ones(len(tasks.kind), bool)) @ by_service
    return touched.astype(np.float64), pd.Index(services, dtype=object)


def share_with_metrics(tasks: Tasks, metrics: Metrics) -> Floats:
    """Return the share of each trace's services that have metrics at any time."""
    touched, services = services_touched(tasks)
    return ratio(touched @ services.isin(metrics.services).astype(float), touched.sum(axis=1))


def coverage(tasks: Tasks, start: Ints, metrics: Metrics) -> pd.DataFrame:
    """Return each service's requests, and the share of them that meet a fresh sample."""
    if not len(metrics.services) or not len(tasks):
        return pd.DataFrame({"requests": np.zeros(0, int), "share": np.zeros(0)})
    touched, services = services_touched(tasks)
    interval, times = pd.factorize(metrics.intervals(start, "containing"))
    in_interval = sparse.csr_array((np.ones(len(start)), (interval, np.arange(len(start)))))
    cells = (in_interval @ touched).tocoo()
    measured = metrics.services.get_indexer(services)[cells.col]
    values = metrics.at(measured, times[cells.row], list(metrics.values), "containing")
    requests = np.bincount(cells.col, cells.data, len(services))
    fresh = np.bincount(cells.col, cells.data * ~np.isnan(values).all(axis=1), len(services))
    table = pd.DataFrame({"requests": requests.astype(int), "share": ratio(fresh, requests)})
    return table.set_index(services.rename("service"))[requests > 0]


def require_a_match(table: pd.DataFrame, start: Ints, metrics: Metrics) -> None:
    """Refuse metrics that belong to no traced service, or to no traced time."""
    if not len(table) or table["share"].any():
        return
    if not table.index.isin(metrics.services).any():
        raise InputError(
            f"No metric belongs to a traced service. Traces have {listed(table.index, 4)}; metrics "
            f"have {listed(metrics.services, 4)}. Pass service_names= to map one to the other "
            "(fp.workload_name does it for pod names)."
        )
    traced, measured = (moments(np.array([t.min(), t.max()])) for t in (start, metrics.time))
    raise InputError(
        f"No metric has a value near the time of any trace. Traces run from {traced[0]} to "
        f"{traced[1]}, and metrics from {measured[0]} to {measured[1]}. Check the time zones and "
        "units, or raise max_age=."
    )
