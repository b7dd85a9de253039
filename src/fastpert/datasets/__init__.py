"""Data to try the library on: a real recording, and a simulator that knows the truth."""

from fastpert.datasets.hotrod import load_hotrod
from fastpert.datasets.simulator import Simulator
from fastpert.datasets.writers import write_metrics, write_spans

__all__ = ["Simulator", "load_hotrod", "write_metrics", "write_spans"]
