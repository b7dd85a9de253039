# Prometheus rules for watching the controller before anything acts on its advice.
groups:
  - name: fastpert-shadow
    rules:
      - record: fastpert:advised_over_running_replicas
        expr: |
          max by (service) (fastpert_desired_replicas)
          / max by (service) (label_replace(
              kube_deployment_status_replicas_ready{namespace="shop"},
              "service", "$1", "deployment", "(.*)"))
      - alert: FastpertAdviceIsStale
        expr: time() - max(fastpert_advice_timestamp_seconds) > 300 or absent(fastpert_advice_timestamp_seconds)
        for: 5m
      - alert: FastpertModelDisagrees
        expr: abs(fastpert_latency_error_ratio) > 0.3
        for: 30m
      - alert: FastpertPlanIsNotFeasible
        expr: fastpert_plan_feasible == 0
        for: 10m
