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
    span = f"[{max(1, round(duration_of('window', window).total_seconds()))}s]"
    inside = f"namespace={quoted(namespace)}"
    # The series without a container, and the pause container's, would count a pod twice.
    left_out = "|".join(["", "POD", *map(re.escape, sidecars)])
    own = f"{inside},container!~{quoted(left_out)}"

    def owners(metric: str, by: str, kinds: str, label: str) -> str:
        series = f'{metric}{{{inside},owner_kind=~"{kinds}"}}'
        return f'max by ({by}, {label}) (label_replace({series}, "{label}", "$1", "owner_name", "(.*)"))'

    workload = (
        f"max by (pod, service) ({owners('kube_pod_owner', 'pod', 'ReplicaSet', 'replicaset')}"
        f" * on (replicaset) group_left (service) {owners('kube_replicaset_owner', 'replicaset', 'Deployment|Rollout', 'service')}"
        f" or {owners('kube_pod_owner', 'pod', 'StatefulSet|DaemonSet', 'service')})"
    )
    ready = f'kube_pod_status_ready{{{inside},condition="true"}}'
    warm = f"(max by (pod) (min_over_time({ready}{span}) and {ready} and {ready} offset {span[1:-1]}) == 1)"
    live = f'(max by (pod) (kube_pod_status_phase{{{inside},phase=~"Pending|Running"}}) == 1)'

    def by_service(per_pod: str) -> str:
        return f"sum by (service) ({per_pod} * on (pod) group_left (service) {workload})"

    # After a restart, a container's old and new series overlap.
    used = f"sum by (pod) (max by (pod, container) (rate(container_cpu_usage_seconds_total{{{own}}}{span})))"
    asked = f'sum by (pod) (max by (pod, container) (kube_pod_container_resource_requests{{{own},resource="cpu"}}))'
    return {
        "cpu": f"{by_service(f'({used} and on (pod) {warm})')} / {by_service(f'({asked} and on (pod) {warm})')}",
        "rate": by_service(f"sum by (pod) (rate({requests}{{{inside}}}{span}))"),
        "replicas": by_service(warm),
        "pending": by_service(f"({live} unless {warm} or {live} * 0)"),
    }
