"""The paper's response to the metrics: one booster that predicts each task's delay."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fastpert._arrays import Floats, Ints
from fastpert._kernels import cores
from fastpert.latency.method import Method
from fastpert.latency.rows import Rows
from fastpert.latency.sensors import Sensors


@dataclass(frozen=True)
class Trees:
    """The paper's response: one booster from a task's names and metrics to its delay."""

    booster: str
    static: Floats
    side_service: Ints
    start: float
    usual: Floats

    @cached_property
    def _booster(self) -> Any:
        import lightgbm

        return lightgbm.Booster(model_str=self.booster)

    def delays(self, features: Floats, threads: int) -> Floats:
        """Return the delays of rows, in milliseconds."""
        scores = (
            self._booster.predict(features, num_threads=threads)
            if self.booster and len(features)
            else np.zeros(len(features))
        )
        return self.start + scores

    def slowdowns(self, sensors: Sensors, kinds: Ints, services: Ints, readings: Floats) -> Floats:
        """Return kinds by states, as `Curves.slowdowns` does."""
        known, states = kinds[kinds < len(self.usual)], readings.shape[2]
        # LightGBM reads NaN as 0 if training had none, which would make a service look idle.
        usual = sensors.mean[services, :, None]
        readings = np.where(np.isnan(readings) | np.isnan(usual), usual, readings)
        readings = np.concatenate([readings, np.full((1, *readings.shape[1:]), np.nan)])
        sides = self.side_service[known]
        seen = readings[np.where(sides < 0, -1, np.searchsorted(services, sides))]
        seen = seen.transpose(0, 3, 1, 2).reshape(
            len(known) * states, sides.shape[1] * readings.shape[1]
        )
        delays = self.delays(
            np.hstack([np.repeat(self.static[known], states, axis=0), seen]), cores()
        )
        result = np.ones((len(kinds), states))
        result[kinds < len(self.usual)] = delays.reshape(-1, states) / self.usual[known, None]
        return result


class TreeLearner:
    """Sets LightGBM up as the paper does."""

    def __init__(
        self, rows: Rows, kinds: pd.DataFrame, sensors: Sensors, usual: Floats, method: Method
    ) -> None:
        self.usual, self.unusual = usual, rows.times[:0]
        self.load = np.tile(sensors.load, rows.cell.shape[1])
        # A custom objective starts from 0 unless told otherwise.
        self.mean = float(np.average(rows.delay, weights=rows.count))
        names = (kinds["service"], kinds["service"] + " " + kinds["operation"], kinds["target"])
        self.static = np.column_stack(
            [*(pd.factorize(name, sort=True)[0] for name in names), kinds["stage"]]
        )

    def start(self, rows: Rows) -> Floats:
        """Return each row's start score."""
        return np.full(len(rows), self.mean)

    def features(self, rows: Rows) -> Floats:
        """Return what the trees see of each row."""
        return np.hstack([self.static[rows.kind], rows.features])

    def settings(self) -> dict[str, Any]:
        """Return LightGBM's parameters for these features."""
        return {
            "categorical_feature": [0, 1, 2, 3],
            "monotone_constraints": [0] * 4 + self.load.astype(int).tolist(),
            "min_data_in_leaf": 1,  # A row stands for many tasks.
            "cat_smooth": 0,
            "cat_l2": 0,
        }

    def compile(self, booster: Any, rounds: int, rows: Rows) -> tuple[Trees, Floats]:
        """Return the trees, and each row's slowdown under them."""
        text = booster.model_to_string(rounds) if booster is not None and rounds else ""
        trees = Trees(text, self.static, rows.side_service, self.mean, self.usual)
        return trees, trees.delays(self.features(rows), 1) / self.usual[rows.kind]
