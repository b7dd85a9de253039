"""The services being planned: which can be, and which replica counts are worth trying."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fastpert._arrays import Floats, Ints
from fastpert.autoscale.outlook import Outlook
from fastpert.latency.demand import unloaded_services
from fastpert.latency.states import State
from fastpert.tables.metrics import check_metrics

_MOST_OPTIONS = 48  # Beyond this, counts go up in equal ratios.


@dataclass(frozen=True)
class Service:
    """One service's room for choice.

    Attributes:
        place: Its position among the model's services that have metrics of their own, or -1.
        before: Its present replicas.
        scaled: The count that follows its load.
        options: Rising counts to choose among.
        held: Why it gets `scaled` instead of being planned, if it does.
        limited: Whether the evidence rules out counts below the first option.
    """

    name: str
    place: int
    before: float
    scaled: int
    options: Ints
    held: str = ""
    limited: bool = False


class Survey:
    """Describes services under one outlook."""

    def __init__(self, outlook: Outlook, state: State, baseline: Mapping[str, float]) -> None:
        self.baseline = baseline
        self.outlook, self.sensors, metric = outlook, outlook.fitted.sensors, outlook.utilization
        self._unloaded, self._measured = set(outlook.fitted.unloaded), set()
        if isinstance(state, pd.DataFrame) and metric in state.columns:
            self._measured = set(state["service"][state[metric].notna()])
            if {"rate", "time"} <= set(state.columns) and len(state) > 3 * len(self._measured):
                self._unloaded.update(unloaded_services(check_metrics(state), metric))

    def describe(self, name: str, before: float, low: int, high: int) -> Service:
        """Return a service with its options between two bounds."""
        place, load = self._place(name), self.outlook.load_of(name)
        reading = self.outlook.readings[place, self.outlook.column]
        blind = not before or (name not in self._measured if place < 0 else math.isnan(reading))
        scaled = min(max(math.ceil(self.baseline.get(name, before) * load - 1e-9), low), high)
        if blind:
            scaled, held = max(scaled, math.ceil(before)), "no fresh metrics; never reduced"
        elif place < 0:
            held = "unknown to the model"
        elif name in self._unloaded:
            held = f"its {self.outlook.utilization} doesn't follow its request rate"
        else:
            options = self._options(place, before, low, high)
            return Service(name, place, before, scaled, options, limited=options[0] > low)
        return Service(name, place, before, scaled, np.array([scaled]), held)

    def _place(self, name: str) -> int:
        sensors = self.sensors
        place = sensors.services.get_loc(name) if name in sensors.services else -1
        unmeasured = sensors.borrowed[place] or np.isnan(sensors.mean[place, self.outlook.column])
        return -1 if unmeasured else place

    def _options(self, place: int, before: float, low: int, high: int) -> Ints:
        outlook, column, at = self.outlook, self.outlook.column, np.array([place])
        demand = outlook.readings[place, column] * before
        # No count below the first has evidence, and none above the last is any faster.
        busiest_and_quietest = np.maximum(self.sensors.knots[place, column, [-1, 0]], 1e-9)
        first, last = np.ceil(demand / busiest_and_quietest - 1e-9).clip(low, high).astype(int)
        counts = np.arange(first, last + 1)
        if len(counts) > _MOST_OPTIONS:
            counts = np.unique(np.geomspace(first, last, _MOST_OPTIONS).round().astype(int))
        thin = outlook.fitted.evidence(at, outlook.at(at, before / counts[None]))[1][0, column]
        return counts[~thin | (counts == last)]


def crowding(outlook: Outlook, services: Sequence[Service], counts: Sequence[Ints]) -> Floats:
    """Return the model's services by states: present over planned replicas.

    `counts` has each service's replicas in every state; its last count holds for any further ones.
    """
    result = np.ones((len(outlook.readings), max(map(len, counts))))
    for service, planned in zip(services, counts, strict=True):
        if service.place >= 0 and service.before:
            result[service.place] = service.before / planned.take(
                range(result.shape[1]), mode="clip"
            )
    return result
