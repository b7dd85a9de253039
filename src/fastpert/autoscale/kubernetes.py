"""Ready-made PromQL for Kubernetes workloads, from cAdvisor and kube-state-metrics."""

import json
import re
from collections.abc import Sequence

from fastpert.errors import InputError
from fastpert.tables.checks import duration_of

SIDECARS = (
    "istio-proxy",
    "linkerd-proxy",
    "envoy",
    "envoy-sidecar",
    "otc-container",
    "jaeger-agent",
)


def quoted(text: str) -> str:
    """Return text as a PromQL string."""
    return json.dumps(text, ensure_ascii=False)


def kubernetes_queries(
    namespace: str,
    *,
    requests: str = "http_server_request_duration_seconds_count",
    window: str = "2min",
    sidecars: Sequence[str] = SIDECARS,
) -> dict[str, str]:
    """Return queries by workload, under the label `service`, for `Prometheus.metrics`.

    `cpu` is usage over requests, and `replicas` counts the same pods: those that have been ready
    for the whole window. `rate` is requests a second, and `pending` the other live pods, which a
    rollout or a scale-up makes.

    Args:
        namespace: The one to look at.
        requests: A counter of requests served, with `namespace` and `pod` labels.
        window: That of the rates; at least four scrapes.
        sidecars: Containers to leave out.
    """
    if not re.fullmatch(r"[a-zA-Z_:][\w:]*", requests, re.ASCII):
        raise InputError(
            f"requests={requests!r} is not a metric's name. For more, write the query yourself."
        )
    span = f"{max(1, round(duration_of('window', window).total_seconds()))}s"
    inside = f"namespace={quoted(namespace)}"
    # The series without a container, and the pause container's, would count a pod twice.
    left_out = "|".join(["", "POD", *map(re.escape, sidecars)])
    own = f"{inside},container!~{quoted(left_out)}"
    ready = f'kube_pod_status_ready{{{inside},condition="true"}}'
    throughout = f"min_over_time({ready}[{span}]) and {ready} and {ready} offset {span}"
    warm = f"(max by (pod) ({throughout}) == 1)"
    live = f'(max by (pod) (kube_pod_status_phase{{{inside},phase=~"Pending|Running"}}) == 1)'

    def by_service(per_pod: str) -> str:
        return f"sum by (service) ({per_pod} * on (pod) group_left (service) {_workloads(inside)})"

    def of_warm_pods(per_container: str) -> str:
        # After a restart, a container's old and new series overlap.
        per_pod = f"sum by (pod) (max by (pod, container) ({per_container}))"
        return by_service(f"({per_pod} and on (pod) {warm})")

    used = of_warm_pods(f"rate(container_cpu_usage_seconds_total{{{own}}}[{span}])")
    asked = of_warm_pods(f'kube_pod_container_resource_requests{{{own},resource="cpu"}}')
    return {
        "cpu": f"{used} / {asked}",
        "rate": by_service(f"sum by (pod) (rate({requests}{{{inside}}}[{span}]))"),
        "replicas": by_service(warm),
        "pending": by_service(f"({live} unless {warm} or {live} * 0)"),
    }


def _workloads(inside: str) -> str:
    """Return a series of 1 for each pod, with its workload as `service`."""

    def owners(of: str, kinds: str, label: str) -> str:
        series = f'kube_{of}_owner{{{inside},owner_kind=~"{kinds}"}}'
        named = f'label_replace({series}, "{label}", "$1", "owner_name", "(.*)")'
        return f"max by ({of}, {label}) ({named})"  # Owner series can be there twice.

    in_sets = owners("pod", "ReplicaSet", "replicaset")
    sets = owners("replicaset", "Deployment|Rollout", "service")
    direct = owners("pod", "StatefulSet|DaemonSet", "service")
    deployed = f"{in_sets} * on (replicaset) group_left (service) {sets}"
    return f"max by (pod, service) ({deployed} or {direct})"
