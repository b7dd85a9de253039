"""Advice as Prometheus gauges. A value that isn't known is left out, never NaN or 0."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fastpert._extras import require
from fastpert.autoscale.advisor import Advice, Advisor
from fastpert.autoscale.config import Serving

POLARIS = "polaris_composed_metrics_polaris_slo_cloud_github_io_v1_efficiency"
HELP = {
    "fastpert_desired_replicas": "Replicas that meet the SLOs at the forecast load.",
    "fastpert_scale_down_held": "1 while a service may not be scaled down, with the reason.",
    "fastpert_plan_feasible": "1 if replicas can meet every SLO.",
    "fastpert_forecast_rate": "Forecast requests a second, horizon seconds after the newest input.",
    "fastpert_predicted_latency_seconds": "An SLO's quantile at the forecast load.",
    "fastpert_breach_probability": "Chance that an SLO breaks with the present replicas.",
    "fastpert_forecast_error_ratio": "Running error of the forecast one step ahead.",
    "fastpert_latency_error_ratio": "Running measured over predicted latency, less 1.",
    "fastpert_advice_timestamp_seconds": "When advice was last made from fresh input.",
    "fastpert_input_timestamp_seconds": "The time of the newest input.",
    "fastpert_model_timestamp_seconds": "The end of the latency model's training data.",
    "fastpert_healthy": "1 if the last use of this part succeeded.",
    POLARIS: "Forecast CPU efficiency, in percent.",
}


class Gauge(NamedTuple):
    """One sample."""

    name: str
    value: float
    labels: Mapping[str, Any] = {}


class Collector:
    """Gives a scrape the samples of one whole round."""

    def __init__(self) -> None:
        self.gauges: list[Gauge] = []

    def collect(self) -> Iterator[Any]:
        """Yield the metric families, as prometheus-client asks."""
        family, families = require("prometheus_client.core", "live").GaugeMetricFamily, {}
        for name, value, labels in self.gauges:
            if math.isfinite(value):
                if name not in families:
                    families[name] = family(name, HELP[name], labels=list(labels))
                families[name].add_metric(list(map(str, labels.values())), float(value))
        yield from families.values()


def replica_gauges(desired: Mapping[str, int], holds: Mapping[str, str]) -> list[Gauge]:
    """Return the gauges that an autoscaler acts on."""
    gauges = [
        Gauge("fastpert_desired_replicas", n, {"service": name}) for name, n in desired.items()
    ]
    return gauges + [
        Gauge("fastpert_scale_down_held", 1, {"service": s, "reason": why})
        for s, why in holds.items()
    ]


def advice_gauges(advice: Advice, advisor: Advisor, serving: Serving) -> Iterator[Gauge]:
    """Yield the gauges that explain a round's advice."""
    yield Gauge("fastpert_input_timestamp_seconds", advice.newest.timestamp())
    if advice.plan is None:
        return
    yield Gauge("fastpert_plan_feasible", advice.plan.feasible)
    step = advisor.forecaster.step_.total_seconds()
    for row in advice.forecast[advice.forecast["status"] != "stale"].itertuples():
        yield Gauge(
            "fastpert_forecast_rate",
            row.forecast,
            {"service": row.series, "horizon": f"{row.step * step:g}"},
        )
    for api, row in advice.plan.latency.iterrows():
        yield Gauge("fastpert_breach_probability", advice.breach_probability[api], {"api": api})
        for replicas, column in (("present", "before_ms"), ("planned", "predicted_ms")):
            labels = {"api": api, "quantile": f"{row['quantile']:g}", "replicas": replicas}
            yield Gauge("fastpert_predicted_latency_seconds", row[column] / 1000, labels)
    for service, error in advisor.forecast_error.items():
        yield Gauge("fastpert_forecast_error_ratio", error, {"service": service})
    for api, error in advisor.latency_error.items():
        yield Gauge("fastpert_latency_error_ratio", error, {"api": api})
    for service, share in advice.utilization.items() if serving.polaris_namespace else ():
        target = {
            "target_gvk": serving.polaris_gvk,
            "target_namespace": serving.polaris_namespace,
            "target_name": service,
        }
        yield Gauge(POLARIS, 100 * share, target | {"metric_prop_key": "efficiency"})
