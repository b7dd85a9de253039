"""What the metrics, and so latency, would be at another load and with other replicas."""

from collections.abc import Container, Mapping

import numpy as np
import pandas as pd

from fastpert._arrays import Floats, Ints, ratio
from fastpert._sparse import summing
from fastpert.autoscale.plan import SLO
from fastpert.errors import InputError, check_range, listed
from fastpert.graph.tasks import LAST
from fastpert.latency.calibration import upper_level
from fastpert.latency.fitted import Fitted
from fastpert.latency.states import State, read_state

Load = float | Mapping[str, float]
_BAND = np.linspace(0.6, 1.4, 9)  # Of the tail; averaged over, a quantile has a smooth slope.


class Outlook:
    """A state at a new load. Arrays run over the model's services.

    Attributes:
        readings: Services by columns, at that load with the present replicas.
        per_replica: Marks the columns that fall as replicas are added.
    """

    def __init__(
        self, fitted: Fitted, state: State, load: Load, utilization: str, others: Container[str]
    ) -> None:
        self.fitted, self.utilization = fitted, utilization
        self._loads, self._overall = _service_loads(fitted, load, others)
        columns = np.array(fitted.method.columns)
        follows = (columns == utilization) | (columns == "rate")
        # A rate is a service's total unless each instance has a row.
        by_instance = isinstance(state, pd.DataFrame) and "instance" in state.columns
        self.per_replica = follows if by_instance else columns == utilization
        self.column = int(np.argmax(columns == utilization))
        loads = np.array([self._loads[name] for name in fitted.sensors.services])
        self.readings = read_state(fitted, state) * np.where(follows, loads[:, None], 1)

    def load_of(self, service: str) -> float:
        """Return a service's traffic relative to now; for an unknown one, the overall traffic."""
        return self._loads.get(service, self._overall)

    def at(self, services: Ints, crowding: Floats) -> Floats:
        """Return services by columns by states, given present over planned replicas for each.

        A database that reads its caller's metrics keeps them: more callers don't relieve it.
        """
        return self.readings[services, :, None] * np.where(
            self.per_replica[:, None], crowding[:, None], 1
        )


def _service_loads(
    fitted: Fitted, load: Load, others: Container[str]
) -> tuple[dict[str, float], float]:
    services = fitted.sensors.services
    if not isinstance(load, Mapping | pd.Series):
        check_range("load", load, 0)
        return dict.fromkeys(services, float(load)), float(load)
    given = dict(load)
    for name, factor in given.items():
        check_range(f"load[{name!r}]", factor, 0)
    if unknown := [
        n for n in given if not any(n in names for names in (fitted.apis, services, others))
    ]:
        raise InputError(
            f"load= names {listed(unknown)}, but the APIs are {listed(fitted.apis, 20)} and the "
            f"services are {listed(services, 20)}."
        )
    by_api = np.array([given.pop(api, 1.0) for api in fitted.apis], float)
    # A span has one last task, so those count calls.
    service = np.where(fitted.kinds["stage"].to_numpy() == LAST, fitted.side_service[:, 0], -1)
    calls = fitted.traffic.count @ summing(service, len(services)).T
    overall = float(np.average(by_api, weights=fitted.traffic.apis["weight"]))
    loads = ratio(by_api @ calls, calls.sum(axis=0), overall)
    return dict(zip(services, loads, strict=True)) | given, overall


class Target:
    """One API's SLO, as a function of replica counts.

    `crowding` runs over the model's services and their options; `free` has each planned service's
    position among those, or -1 if it has no choice.
    """

    def __init__(
        self,
        outlook: Outlook,
        api: str,
        slo: SLO,
        margin: float | None,
        crowding: Floats,
        free: Ints,
    ) -> None:
        self.outlook, self.api, self.slo = outlook, api, slo
        self.view = view = outlook.fitted.view(np.array([outlook.fitted.apis.get_loc(api)]))
        self.services = np.flatnonzero(np.isin(free, view.services))
        self._rows, self._crowding = (
            np.searchsorted(view.services, free[self.services]),
            crowding[view.services],
        )
        self._level = view.levels(np.array([slo.quantile]))
        safe = self._level if margin is None else upper_level(self._level, view.size[:, None])
        self._levels, self._limit = (
            np.hstack([safe, (1 - (1 - safe) * _BAND).clip(0)]),
            slo.ms / (1 + (margin or 0)),
        )

    def _readings(self, choices: Ints) -> Floats:
        options = np.zeros((len(self._crowding), len(choices)), np.int64)
        options[self._rows] = choices.T
        return self.outlook.at(self.view.services, np.take_along_axis(self._crowding, options, 1))

    def _read(self, readings: Floats, levels: Floats) -> Floats:
        view = self.view
        return view.read_levels(view.distribution(readings), levels)[:, 0]

    def usage(self, choices: Ints) -> tuple[Floats, Floats]:
        """Return, for each row of choices, latency over the limit, and a smoothed copy of that."""
        usage = self._read(self._readings(choices), self._levels) / self._limit
        return usage[:, 0], usage[:, 1:].mean(axis=1)

    def work(self, service: Ints, option: Ints) -> Floats:
        """Return the API's work when each of its services in turn takes an option."""
        choices = np.full((len(service), len(self.services)), self._crowding.shape[1] // 2)
        choices[np.arange(len(service)), service] = option
        return (
            (self.view.replay.work @ self.view.slowdowns(self._readings(choices)))[0]
            if len(service)
            else np.zeros(0)
        )

    def latency(self, crowding: Floats) -> Floats:
        """Return the SLO's quantile, without a margin, for services by states of crowding."""
        return self._read(
            self.outlook.at(self.view.services, crowding[self.view.services]), self._level
        )[:, 0]

    def extrapolates(self, crowding: Floats) -> bool:
        """Say whether a state has little evidence or lacks metrics."""
        view = self.view
        readings = self.outlook.at(view.services, crowding[view.services])
        return bool(
            view.fitted.evidence(view.services, readings)[1].any() | view.missing(readings).any()
        )

    def why_impossible(self, crowding: Floats, planned: Container[str]) -> str:
        """Explain a miss in the least crowded state."""
        view = self.view
        readings = self.outlook.at(view.services, crowding[view.services])
        parts = pd.Series(view.parts(readings).toarray()[0])
        slowest = parts.groupby(view.fitted.kinds["service"].to_numpy()[view.kinds]).sum().idxmax()
        safe = self._read(readings, self._levels)[0, 0] * self.slo.ms / self._limit
        return (
            f"{self.api!r} misses its {self.slo.ms:g} ms with the most replicas that help or are "
            f"allowed: it takes {self.latency(crowding)[0]:.4g} ms, or {safe:.4g} with the "
            f"allowance for uncertainty; the largest part is in {slowest!r}"
            + ("" if slowest in planned else ", which replicas= leaves out")
        )
