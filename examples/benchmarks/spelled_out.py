"""The paper's method as it reads: a graph and path matrix per trace, and a row per task."""

from collections import defaultdict

import lightgbm
import numpy as np
import pandas as pd
from scipy.linalg import lapack

LAMBDA, ROUNDS = 4e-4, 100


def pert_graph(spans: list[tuple]) -> tuple[list[tuple], np.ndarray]:
    """Return a trace's tasks (service, operation, stage, delay) in order, and their adjacency."""
    children, tasks, edges = defaultdict(list), [], []
    for span in spans:
        children[span[1]].append(span)

    def visit(span: tuple, earliest: int, latest: int) -> tuple[int, int]:
        key, _, service, operation, begin, end = span
        begin, end = (min(max(time, earliest), latest) for time in (begin, end))
        calls = children[key]
        events = sorted(
            (min(max(call[4 + side], begin), end), side, i)
            for i, call in enumerate(calls)
            for side in (0, 1)
        )
        first, now, before, last_of = len(tasks), begin, [], {}
        for time, side, i in [*events, (end, 2, None)]:
            here = len(tasks)
            tasks.append((service, operation, side, (time - now) / 1e6))
            edges.extend((earlier, here) for earlier in before)
            now, before = time, [here]
            if side == 0:
                entry, last_of[i] = visit(calls[i], begin, end)
                edges.append((here, entry))
            elif side == 1:
                before.append(last_of[i])
        return first, here

    root = children[-1][0]
    visit(root, root[4], root[5])
    adjacency = np.zeros((len(tasks), len(tasks)))
    if edges:
        adjacency[tuple(zip(*edges, strict=True))] = 1
    return tasks, adjacency


def build(spans: pd.DataFrame, metrics: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a row per task, with its weight and metrics, and a row per request."""
    spans = spans.sort_values("trace_id", kind="stable", ignore_index=True)
    begin = spans["start"].dt.as_unit("ns").astype("int64")
    columns = (
        spans["span_id"],
        spans["parent_id"].fillna(-1),
        spans["service"].cat.codes,
        spans["operation"].cat.codes,
    )
    rows = list(
        zip(
            *(
                c.tolist()
                for c in (
                    *columns,
                    begin,
                    begin + spans["duration"].dt.as_unit("ns").astype("int64"),
                )
            ),
            strict=True,
        )
    )
    parts = []
    for number, positions in enumerate(spans.groupby("trace_id").indices.values()):
        tasks, adjacency = pert_graph(rows[positions[0] : positions[-1] + 1])
        paths = lapack.dtrtri(np.eye(len(tasks)) - adjacency)[0]  # I + A + A² + ...
        parts.append(
            np.column_stack(
                [tasks, paths[0] * paths[:, -1] / paths[0, -1], np.full(len(tasks), number)]
            )
        )
    tasks = pd.DataFrame(
        np.vstack(parts), columns=["service", "operation", "stage", "delay", "weight", "trace"]
    )
    requests = spans[spans["parent_id"].isna()].reset_index(drop=True)
    tasks = tasks.astype({"service": int, "trace": int})
    tasks["time"] = requests["start"].dt.as_unit("ns").array[tasks["trace"]]
    known = metrics.assign(
        service=spans["service"].cat.categories.get_indexer(metrics["service"]),
        time=metrics["time"].dt.as_unit("ns"),
    )
    return pd.merge_asof(
        tasks.sort_values("time"), known.sort_values("time"), on="time", by="service"
    ), requests


def features(tasks: pd.DataFrame) -> np.ndarray:
    return tasks.drop(columns=["delay", "weight", "trace", "time"]).to_numpy(np.float32)


def fit(tasks: pd.DataFrame, requests: pd.DataFrame) -> lightgbm.Booster:
    trace, weight, delay = (tasks[name].to_numpy() for name in ("trace", "weight", "delay"))
    latency = (requests["duration"] / pd.Timedelta(1, "ms")).to_numpy()
    curvature = (2 * (weight * np.bincount(trace, weight)[trace] + LAMBDA)).astype(np.float32)

    def objective(score: np.ndarray, _: object) -> tuple[np.ndarray, np.ndarray]:
        error = np.bincount(trace, weight * score, len(latency)) - latency
        return 2 * (weight * error[trace] + LAMBDA * (score - delay)), curvature

    data = lightgbm.Dataset(features(tasks), categorical_feature=[0, 1, 2])
    return lightgbm.train({"objective": objective, "verbosity": -1}, data, ROUNDS)


def predict(booster: lightgbm.Booster, tasks: pd.DataFrame) -> np.ndarray:
    """Predict from each request's own graph, which is more than our `predict` is told."""
    return np.bincount(tasks["trace"], tasks["weight"] * booster.predict(features(tasks)))
