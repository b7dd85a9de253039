"""The settings of a fit, checked and resolved against the metrics at hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastpert._estimator import seed_of
from fastpert.errors import InputError, check_choice, check_range, listed
from fastpert.tables.metrics import STANDARD, Join, Metrics

LOAD = ("cpu", "node_cpu", "rate")
SUMMARIES = ("mean", "median", "min", "max")


@dataclass(frozen=True)
class Method:
    """`FastPERTRegressor`'s parameters, with `features` and `load` made explicit."""

    loss: str
    paths: str
    task_weight: float
    features: tuple[str, ...]
    load: tuple[str, ...]
    summaries: tuple[str, ...]
    join: Join
    callee_metrics: bool
    half_life: float | str | None
    failed: str
    n_estimators: int
    learning_rate: float
    num_leaves: int
    validation_fraction: float
    random_state: int

    @property
    def columns(self) -> list[str]:
        """The metric behind each column of a service's readings."""
        return [name for name in self.features for _ in self.summaries]

    @property
    def utilization(self) -> str | None:
        """The metric that measures how near a service is to saturation."""
        return min(self.load, key=lambda name: (name != "cpu", name in LOAD), default=None)

    @property
    def sides(self) -> tuple[str, ...]:
        """The services whose metrics a task sees, as columns of the table of kinds."""
        return ("service", "callee") if self.callee_metrics else ("service",)


def resolve(params: dict[str, Any], metrics: Metrics) -> Method:
    """Check an estimator's parameters, and choose its features among a table's metrics."""
    check_choice("loss", params["loss"], ("deviance", "squared"))
    check_choice("paths", params["paths"], ("critical", "all", "entry", "longest"))
    check_choice("join", params["join"], ("containing", "previous"))
    check_choice("failed", params["failed"], ("exclude", "include"))
    for summary in _names(params["summaries"]) or [None]:
        check_choice("summaries", summary, SUMMARIES)
    for name, low in {"task_weight": 0, "n_estimators": 0, "num_leaves": 2}.items():
        check_range(name, params[name], low)
    check_range("learning_rate", params["learning_rate"], 1e-6, 1)
    check_range("validation_fraction", params["validation_fraction"], 0, 0.9)
    if params["half_life"] not in (None, "auto"):
        check_range("half_life", params["half_life"], 0.01)
    features = _features(params["features"], metrics)
    load = _names(LOAD if params["load"] is None else params["load"])
    if params["load"] is not None and (unknown := set(load) - set(features)):
        raise InputError(f"load= names {listed(unknown)}, but the features are {listed(features)}.")
    resolved: dict[str, Any] = {
        "features": features,
        "load": tuple(name for name in load if name in features),
        "summaries": _names(params["summaries"]),
        "random_state": seed_of(params["random_state"]),
    }
    return Method(**{k: v for k, v in (params | resolved).items() if k != "progress"})


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))


def _features(asked: Sequence[str] | None, metrics: Metrics) -> tuple[str, ...]:
    have = list(metrics.values) if len(metrics.services) else []
    if asked is not None:
        if missing := [name for name in _names(asked) if name not in have]:
            raise InputError(
                f"features= names {listed(missing)}, but the traces' metrics are "
                f"{listed(have, 30)}."
            )
        return _names(asked)
    features = tuple(name for name in STANDARD if name in have)
    if have and not features:
        raise InputError(
            f"The metrics have none of the usual names ({listed(STANDARD)}), but "
            f"{listed(have, 30)}. Rename them with read_metrics(columns=...), or choose with "
            "features=. Leave out response times, which would leak the target."
        )
    return features
