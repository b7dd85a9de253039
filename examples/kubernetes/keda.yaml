# The larger of the two triggers wins, so the advice can add replicas early while the CPU trigger
# still catches what the forecast misses. Set its target above the utilisation that plans use.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: cart
  namespace: shop
spec:
  scaleTargetRef:
    name: cart
  minReplicaCount: 2  # KEDA's default is 0.
  maxReplicaCount: 30
  fallback:
    failureThreshold: 3
    replicas: 2
    behavior: currentReplicasIfHigher
  triggers:
    - type: prometheus
      metricType: AverageValue  # With a threshold of 1, the gauge is the replica count.
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        threshold: "1"
        ignoreNullValues: "false"  # Otherwise an empty answer reads as 0 replicas.
        # One series even with two controllers, and none once the advice is five minutes old.
        query: >-
          max(fastpert_desired_replicas{service="cart"}
          and on (instance) (time() - fastpert_advice_timestamp_seconds < 300))
    - type: cpu
      metricType: Utilization
      metadata:
        value: "85"
