"""From a span table to repaired trees, to tasks and their weights, to `Traces`."""
