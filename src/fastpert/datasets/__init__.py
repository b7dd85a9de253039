"""Data to try the library on: a real recording, and a simulator that knows the truth."""

from fastpert.datasets.simulator import Simulator

__all__ = ["Simulator"]
