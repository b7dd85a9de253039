"""`fastpert train`: query the servers, fit both models and save them."""

from pathlib import Path
from typing import Any

import pandas as pd

from fastpert.autoscale.config import Config
from fastpert.autoscale.jaeger import Jaeger
from fastpert.autoscale.plan import SLO
from fastpert.autoscale.planner import ReplicaPlanner
from fastpert.autoscale.prometheus import Prometheus
from fastpert.errors import InputError
from fastpert.forecast.forecaster import SLOForecaster
from fastpert.graph.builder import TracePERTGraph
from fastpert.graph.report import Report
from fastpert.latency.regressor import FastPERTRegressor
from fastpert.tables.checks import duration_of
from fastpert.tables.metrics import STANDARD
from fastpert.tables.workloads import renamer


def fetch_metrics(config: Config, prometheus: Prometheus, start: Any, end: Any) -> pd.DataFrame:
    """Return the configured queries' table, with services named as the traces name them."""
    table = prometheus.metrics(config.all_queries, start, end, config.step, label=config.label)
    table["service"] = table["service"].map(renamer(config.service_names))
    if table.duplicated(["time", "service"]).any():
        raise InputError(
            "service_names maps several workloads to one service. Sum them in the queries."
        )
    return table


def make_planner(config: Config, model: FastPERTRegressor) -> ReplicaPlanner:
    """Return the configured planner."""
    slos = {api: SLO(slo.ms, slo.quantile) for api, slo in config.slo.items()}
    return ReplicaPlanner(model, slos, **config.planner.given())


def train(config: Config, progress: bool = True) -> Report:
    """Fit and save what `serve` needs, and return the traces' report."""
    if config.jaeger is None:
        raise InputError("Training needs a [jaeger] section with its url.")
    folder, wanted, now = Path(config.folder), config.train, pd.Timestamp.now("UTC")
    first_trace, first_metric = (
        now - duration_of(n, getattr(wanted, n)) for n in ("traces", "metrics")
    )
    with Prometheus(**config.prometheus.arguments(folder), progress=progress) as prometheus:
        metrics = fetch_metrics(config, prometheus, min(first_trace, first_metric), now)
    with Jaeger(**config.jaeger.arguments(folder), progress=progress) as jaeger:
        spans = jaeger.spans(
            first_trace, now, wanted.services, share=wanted.share, api_tags=wanted.api_tags
        )
    traces = TracePERTGraph(gateways=wanted.gateways, progress=progress).build(spans, metrics)
    # A service's total rate doesn't fall when it is scaled, so it would blunt every plan.
    features = [name for name in STANDARD if name in metrics.columns and name != "rate"]
    model = FastPERTRegressor(features=features, progress=progress).fit(traces)
    make_planner(config, model)  # Refuses an SLO for an API that no trace has, before saving.
    forecaster = SLOForecaster(
        wanted.forecaster, target="rate", features=[], horizon=wanted.horizon, progress=progress
    )
    forecaster.fit(metrics.rename(columns={"service": "series"}))
    model.save(folder / config.latency_model)
    forecaster.save(folder / config.forecast_model)
    return traces.report
