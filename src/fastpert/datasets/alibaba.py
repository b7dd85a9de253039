"""Span and metric tables in the layouts of Alibaba's files."""

import numpy as np
import pandas as pd

from fastpert._arrays import NS_PER_MS
from fastpert.errors import InputError
from fastpert.tables.times import nanoseconds


def alibaba_calls(spans: pd.DataFrame, year: int) -> pd.DataFrame:
    """Return a row per span or, for 2021, both sides of every rpc call."""
    spans = spans.reset_index(drop=True)
    trace = spans["trace_id"]
    ids = pd.MultiIndex.from_arrays([trace, spans["span_id"]])
    parent = ids.get_indexer(pd.MultiIndex.from_arrays([trace, spans["parent_id"]]))
    begin = nanoseconds(spans["start"])
    timestamp, end = begin // NS_PER_MS, (begin + nanoseconds(spans["duration"])) // NS_PER_MS
    service, root = spans["service"].astype(str).to_numpy(object), parent < 0
    queued = (
        (spans["kind"] == "consumer").to_numpy(bool, na_value=False) if "kind" in spans else False
    )
    calls = pd.DataFrame(
        {
            "timestamp": timestamp,
            "traceid": "T_" + trace.astype(str),
            "service": spans["operation"][root].set_axis(trace[root]).reindex(trace).array,
            "rpc_id": _rpcids(parent),
            "rpctype": np.where(root, "http", np.where(queued, "mq", "rpc")),
            "um": np.where(root, "USER" if year == 2022 else "(?)", service[parent]),
            "uminstanceid": np.where(root, "USER", service[parent] + "_POD_0"),
            "interface": spans["operation"],
            "dm": service,
            "dminstanceid": service + "_POD_0",
            "rt": (end - timestamp).astype(float),
        }
    )
    if year == 2022:
        return calls
    calls = calls.rename(columns={"rpc_id": "rpcid"}).astype({"rt": int})
    calls = calls[["traceid", "timestamp", "rpcid", "um", "rpctype", "dm", "interface", "rt"]]
    callers = calls[(calls["rpctype"] == "rpc") & (calls["rt"] > 0)]
    return pd.concat([calls.assign(rt=-calls["rt"]), callers], ignore_index=True)


def _rpcids(parent: np.ndarray) -> np.ndarray:
    rpcid = np.where(parent < 0, "0", "").astype(object)
    suffix = "." + (pd.Series(parent).groupby(parent).cumcount() + 1).astype(str).to_numpy(object)
    pending = np.flatnonzero(parent >= 0)
    while len(pending):
        ready = rpcid[parent[pending]] != ""
        if not ready.any():
            raise InputError("Spans whose parents form a cycle have no rpcid. Mend them first.")
        rpcid[pending[ready]] = rpcid[parent[pending[ready]]] + suffix[pending[ready]]
        pending = pending[~ready]
    return rpcid


def alibaba_resources(metrics: pd.DataFrame, year: int) -> pd.DataFrame:
    """Return the rows of a resource table."""
    service = metrics["service"].astype(str)
    names = {
        "msname": service,
        "msinstanceid": metrics.get("instance", service + "_POD_0"),
        "nodeid": "NODE_0",
    }
    time = {"timestamp": nanoseconds(metrics["time"]) // NS_PER_MS}
    cpu, memory = metrics.get("cpu"), metrics.get("memory")
    if year == 2022:
        return pd.DataFrame(time | names | {"cpu_utilization": cpu, "memory_utilization": memory})
    return pd.DataFrame(names | {"instance_cpu_usage": cpu, "instance_memory_usage": memory} | time)
