"""The latency model: grouped rows, the objective, response curves, replay and the estimator."""
