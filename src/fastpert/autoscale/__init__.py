"""Replica plans, the clients of Prometheus and Jaeger, and the controller."""
