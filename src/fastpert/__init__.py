"""Predict microservice latency and SLO breaches from traces and metrics."""

import importlib
from typing import TYPE_CHECKING, Any

from fastpert.errors import FastPERTWarning, InputError, ServerError

if TYPE_CHECKING:
    from fastpert import datasets

__version__ = "0.1.0"

# Each name's module is imported on first use, so that `import fastpert` costs nothing.
_MODULES = {
    "FastPERTRegressor": "latency.regressor",
    "TracePERTGraph": "graph.builder",
    "Traces": "graph.traces",
    "drift_report": "latency.drift",
    "evaluate": "latency.evaluation",
    "evaluate_rolling": "latency.evaluation",
    "latency_errors": "latency.evaluation",
    "rolling_splits": "latency.evaluation",
    "SLOForecaster": "forecast.forecaster",
    "SeriesTimeSplit": "forecast.scores",
    "aggregate_tasks": "forecast.efficiency",
    "efficiency": "forecast.efficiency",
    "forecast_errors": "forecast.scores",
    "read_bitbrains": "readers.bitbrains",
    "read_google": "readers.google",
    "tune": "forecast.tuning",
    "Advisor": "autoscale.advisor",
    "Controller": "autoscale.controller",
    "Jaeger": "autoscale.jaeger",
    "Plan": "autoscale.plan",
    "Prometheus": "autoscale.prometheus",
    "ReplicaPlanner": "autoscale.planner",
    "SLO": "autoscale.plan",
    "kubernetes_queries": "autoscale.kubernetes",
    "load": "loading",
    "read_alibaba": "readers.alibaba",
    "read_alibaba_metrics": "readers.alibaba_metrics",
    "read_jaeger": "readers.jaeger",
    "read_metrics": "tables.files",
    "read_otlp": "readers.otlp",
    "read_span_table": "tables.files",
    "read_zipkin": "readers.zipkin",
    "workload_name": "tables.workloads",
}
__all__ = ["FastPERTWarning", "InputError", "ServerError", "datasets", *_MODULES]


def __getattr__(name: str) -> Any:
    if name == "datasets":
        return importlib.import_module("fastpert.datasets")
    if name not in _MODULES:
        raise AttributeError(f"module 'fastpert' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fastpert.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
