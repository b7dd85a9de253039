"""The resource, call-rate and node tables of Alibaba's 2021 and 2022 microservice traces."""

import pandas as pd

from fastpert.errors import InputError, listed
from fastpert.readers.alibaba_files import header, milliseconds, read_columns, real_name
from fastpert.tables.frames import join_frames, names_of
from fastpert.tables.numbers import read_floats
from fastpert.tables.sheets import plain
from fastpert.tables.sources import File, Source, read_files
from fastpert.tables.times import moments

_NAMES = {"msname": "service", "msinstanceid": "instance", "nodeid": "node", "metric": "metric"}
_VALUES = {
    "instancecpuusage": "cpu",
    "cpuutilization": "cpu",
    "nodecpuusage": "cpu",
    "instancememoryusage": "memory",
    "memoryutilization": "memory",
    "nodememoryusage": "memory",
    "value": "value",
}
_INCOMING = ("providerrpc_mcr", "http_mcr", "consumermq_mcr")
_KEYS = ["service", "instance"]
_COARSEST_STEP = pd.Timedelta(seconds=60)


def read_alibaba_metrics(source: Source, *, progress: bool = True) -> pd.DataFrame:
    """Read Alibaba's resource, call-rate and node tables, in any mixture, into a metric table.

    `rate` is the sum of an instance's incoming rpc, http and queue rates; the single rates and
    response times keep their own names. 2022's values are scaled between 0 and 1 and have no unit,
    so they support no claim about cores or replicas: `attrs["unitless"]` says so.
    The arguments are those of `read_alibaba`.
    """
    tables: dict[str, list[pd.DataFrame]] = {"resources": [], "rates": [], "nodes": []}
    scaled = []
    for file in read_files(source, (".csv",), progress):
        frame = _read(file)
        scaled.append(frame.attrs.pop("unitless"))
        kind = "nodes" if "service" not in frame else "rates" if "rate" in frame else "resources"
        tables[kind].append(frame)
    found = {kind: join_frames(frames) for kind, frames in tables.items() if frames}
    if "resources" not in found and "rates" not in found:
        raise InputError(f"{file.name} describes nodes. Read it with the services' resource files.")
    metrics = found.get("resources", found.get("rates"))
    assert metrics is not None
    if "resources" in found and "rates" in found:
        metrics = _with_rates(metrics, found["rates"].drop(columns="node", errors="ignore"))
    if "nodes" in found and "node" in metrics:
        nodes = found["nodes"].rename(columns={"cpu": "node_cpu", "memory": "node_memory"})
        metrics = _latest(metrics, nodes, ["node"])
    metrics = metrics.drop(columns="node", errors="ignore")
    metrics.attrs["unitless"] = any(scaled)
    return metrics


def _read(file: File) -> pd.DataFrame:
    layout = header(file, ["timestamp"], [*_NAMES, *_VALUES], "read_alibaba_metrics")
    values = {n: _VALUES.get(n) or _call_metric(n) for n in layout.names}
    values = {theirs: ours for theirs, ours in values.items() if ours}
    if not values or not {"msname", "nodeid"}.intersection(layout.names):
        raise InputError(
            f"{file.name} has none of Alibaba's metrics, but {listed(layout.names, 20)}. Use "
            f"{'read_alibaba' if 'rpcid' in layout.names else 'read_metrics'}."
        )
    sheet = read_columns(file, layout, list(_NAMES), ["timestamp", *values])
    frame = pd.DataFrame(
        {"time": moments(milliseconds(sheet, "timestamp"))}
        | {o: names_of(sheet.table[t], real_name) for t, o in _NAMES.items() if t in layout.names}
        | {ours: read_floats(sheet, theirs) for theirs, ours in values.items()}
    )
    if "metric" in frame:  # 2021 has a row per rate.
        rows = frame.groupby(["time", *_KEYS, "metric"], observed=True, dropna=False)["value"]
        frame = rows.mean().unstack().rename(columns=lambda n: _call_metric(plain(str(n))) or n)
        frame = frame.set_axis(list(frame.columns), axis=1).reset_index()
    if any(str(name).endswith(("_mcr", "_rt")) for name in frame.columns):
        frame["rate"] = frame.reindex(columns=_INCOMING).sum(axis=1, min_count=1)
    frame.attrs["unitless"] = any(name.endswith(("utilization", "mcr")) for name in values)
    return frame


def _call_metric(name: str) -> str | None:
    return next((f"{name[: -len(end)]}_{end}" for end in ("mcr", "rt") if name.endswith(end)), None)


def _with_rates(resources: pd.DataFrame, rates: pd.DataFrame) -> pd.DataFrame:
    """Give every row of either table the other's latest values; 2021's steps differ."""
    keys = ["time", *_KEYS]
    rows = join_frames([resources[keys], rates[keys]]).drop_duplicates()
    return _latest(_latest(rows, resources, _KEYS), rates, _KEYS)


def _latest(left: pd.DataFrame, right: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    right = right.dropna(subset="time").astype(dict.fromkeys(by, object))
    joined = pd.merge_asof(
        left.dropna(subset="time").astype(dict.fromkeys(by, object)).sort_values("time"),
        right.sort_values("time"),
        on="time",
        by=by,
        tolerance=_COARSEST_STEP - pd.Timedelta(1, "ms"),
    )
    untimed = left[left["time"].isna()]
    return pd.concat([joined, untimed], ignore_index=True).astype(dict.fromkeys(by, "category"))
