"""`ReplicaPlanner`: the cheapest replica counts that meet every SLO. It does no I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fastpert.autoscale.fleet import Service, Survey, crowding
from fastpert.autoscale.outlook import Load, Outlook, Target
from fastpert.autoscale.plan import SLO, Plan
from fastpert.autoscale.search import Search
from fastpert.errors import InputError, check_range, listed
from fastpert.latency.regressor import FastPERTRegressor
from fastpert.latency.states import State

DEFAULT_MAX_REPLICAS = 100


@dataclass(frozen=True)
class ReplicaPlanner:
    """Plans replicas with a fitted latency model, taking utilisation as load over replicas.

    Args:
        model: Fitted with the `utilization` metric.
        slos: By API.
        utilization: The metric that falls as replicas are added.
        min_replicas: For all services, or by service.
        max_replicas: Likewise. Default: 100, or twice a service's present count if that is more.
        costs: Of one replica, by service; 1 for the others.
        margin: Plan so that each quantile's upper bound, raised by this share, meets its SLO.
            None plans for the quantile itself, with no allowance for the model's uncertainty.
        max_decrease: The largest share of a service's replicas that one plan removes, though one
            replica always may go. None doesn't damp.
    """

    model: FastPERTRegressor
    slos: Mapping[str, SLO]
    utilization: str = "cpu"
    min_replicas: int | Mapping[str, int] = 1
    max_replicas: int | Mapping[str, int] | None = None
    costs: Mapping[str, float] = field(default_factory=dict)
    margin: float | None = 0.0
    max_decrease: float | None = None

    def __post_init__(self) -> None:
        fitted = self.model._fitted()
        if (unknown := [api for api in self.slos if api not in fitted.apis]) or not self.slos:
            raise InputError(
                f"The SLOs name {listed(unknown)}, but the model's APIs are "
                f"{listed(fitted.apis, 20)}."
            )
        if not all(isinstance(slo, SLO) for slo in self.slos.values()):
            raise InputError("Give each SLO as fp.SLO(ms=200, quantile=0.95).")
        if self.utilization not in fitted.method.features:
            raise InputError(
                f"Planning needs a model fitted with the metric {self.utilization!r}; this one has "
                f"{listed(fitted.method.features)}. Refit it, or name another with utilization=."
            )
        check_range("margin", self.margin or 0, 0)
        check_range("max_decrease", self.max_decrease or 0, 0, 1)
        for name, cost in self.costs.items():
            check_range(f"costs[{name!r}]", cost, 1e-12)

    def plan(
        self,
        state: State,
        replicas: Mapping[str, int],
        load: Load = 1.0,
        *,
        baseline: Mapping[str, float] | None = None,
    ) -> Plan:
        """Return the cheapest plan for a load.

        Args:
            state: The present metrics, as for `what_if`.
            replicas: The counts under which those were measured. Other services keep theirs.
            load: Traffic relative to now: one number, or one for each API or service that changes.
            baseline: For services that end up only following the load: the replicas that the
                present load calls for, if not `replicas`. Without it, plans that are applied one
                after another multiply their headroom.
        """
        if not isinstance(replicas, Mapping | pd.Series) or not len(replicas):
            raise InputError("Give replicas= as each service's present count, like {'cart': 3}.")
        counts = dict(replicas)
        outlook = Outlook(self.model._fitted(), state, load, self.utilization, counts)
        survey = Survey(outlook, state, {} if baseline is None else baseline)
        services = [survey.describe(name, n, *self._bounds(name, n)) for name, n in counts.items()]
        targets = self._targets(outlook, services)
        most = np.array([len(s.options) - 1 for s in services])
        fullest = crowding(outlook, services, [s.options[-1:] for s in services])
        causes = {
            target.api: target.why_impossible(fullest, counts)
            for target in targets
            if target.usage(most[None, target.services])[0][0] > 1
        }
        if causes:
            # More replicas can't mend it, so they only follow the load, and serve the other SLOs.
            services = [
                replace(s, options=np.unique([s.scaled, *s.options.clip(s.scaled)]), limited=False)
                for s in services
            ]
            targets = self._targets(outlook, services)
        after = self._cheapest(services, [t for t in targets if t.api not in causes])
        return _plan(outlook, services, after, targets, "; ".join(causes.values()))

    def latency(self, state: State, load: Load = 1.0) -> pd.Series:
        """Return each SLO's quantile at a load, with the replicas as they are."""
        named = dict(load) if isinstance(load, Mapping | pd.Series) else {}
        outlook = Outlook(self.model._fitted(), state, load, self.utilization, named)
        same, nobody = np.ones((len(outlook.readings), 1)), np.zeros(0, np.int64)
        targets = (Target(outlook, api, slo, None, same, nobody) for api, slo in self.slos.items())
        return pd.Series({target.api: target.latency(same)[0] for target in targets})

    def most_replicas(self, name: str, count: float) -> int:
        """Return a service's `max_replicas`, given its present count."""
        return _for_service(self.max_replicas, name, max(DEFAULT_MAX_REPLICAS, 2 * round(count)))

    def _bounds(self, name: str, count: float) -> tuple[int, int]:
        check_range(f"replicas[{name!r}]", count, 0)
        low = _for_service(self.min_replicas, name, 1)
        high = self.most_replicas(name, count)
        check_range(f"min_replicas of {name!r}", low, 1, whole=True)
        check_range(f"max_replicas of {name!r}", high, low, whole=True)
        if self.max_decrease is not None:
            damped = min(math.ceil(count * (1 - self.max_decrease)), math.ceil(count) - 1)
            low = min(max(low, damped), high)
        return low, high

    def _targets(self, outlook: Outlook, services: list[Service]) -> list[Target]:
        options = crowding(outlook, services, [s.options for s in services])
        free = np.array([s.place if len(s.options) > 1 else -1 for s in services])
        return [Target(outlook, *pair, self.margin, options, free) for pair in self.slos.items()]

    def _cheapest(self, services: list[Service], targets: list[Target]) -> list[int]:
        choice = np.zeros(len(services), np.int64)
        if targets := [target for target in targets if len(target.services)]:
            costs = [s.options * self.costs.get(s.name, 1.0) for s in services]
            start = np.array([np.searchsorted(s.options[:-1], s.scaled) for s in services])
            choice = Search(costs, targets).cheapest(start)
        return [int(s.options[i]) for s, i in zip(services, choice, strict=True)]


def _for_service(given: Any, name: str, default: int) -> int:
    if isinstance(given, Mapping | pd.Series):
        return given.get(name, default)
    return default if given is None else given


def _plan(
    outlook: Outlook, services: list[Service], after: list[int], targets: list[Target], reason: str
) -> Plan:
    replicas = {s.name: count for s, count in zip(services, after, strict=True)}
    both = crowding(outlook, services, [np.array([s.before, replicas[s.name]]) for s in services])
    utilization = outlook.at(np.arange(len(both)), both)[:, outlook.column, 1]
    limited = [s.name for s in services if s.limited and replicas[s.name] == s.options[0]]
    held = {s.name: s.held for s in services if s.held}
    notes = held | dict.fromkeys(limited, "no evidence at a higher utilisation")
    latency = pd.DataFrame(
        [
            (t.slo.ms, t.slo.quantile, *t.latency(both), t.extrapolates(both[:, 1:]))
            for t in targets
        ],
        pd.Index([target.api for target in targets], name="api"),
        ["slo_ms", "quantile", "before_ms", "predicted_ms", "extrapolated"],
    )
    table = pd.DataFrame(
        {
            "before": [s.before for s in services],
            "after": after,
            "utilization": [utilization[s.place] if s.place >= 0 else np.nan for s in services],
            "note": [notes.get(name, "") for name in replicas],
        },
        pd.Index(replicas, name="service"),
    )
    return Plan(replicas, not reason, reason, latency, table, held, limited)
