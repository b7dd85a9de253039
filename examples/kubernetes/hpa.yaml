# Without KEDA, prometheus-adapter serves the gauge as an external metric. Its rule:
#
#   externalRules:
#     - seriesQuery: fastpert_desired_replicas
#       resources: {namespaced: false}
#       metricsQuery: >-
#         max(fastpert_desired_replicas{<<.LabelMatchers>>}
#         and on (instance) (time() - fastpert_advice_timestamp_seconds < 300))
#
# While that metric is missing, the HPA can still scale up on CPU but doesn't scale down.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: cart
  namespace: shop
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: cart}
  minReplicas: 2
  maxReplicas: 30
  metrics:
    - type: External
      external:
        metric:
          name: fastpert_desired_replicas
          selector: {matchLabels: {service: cart}}
        target: {type: AverageValue, averageValue: "1"}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 85}
