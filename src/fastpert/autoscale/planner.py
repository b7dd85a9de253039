"""`ReplicaPlanner`: the cheapest replica counts that meet every SLO. It does no I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fastpert._arrays import Floats, Ints
from fastpert.autoscale.outlook import Load, Outlook, Target
from fastpert.autoscale.plan import SLO, Plan
from fastpert.autoscale.search import Search
from fastpert.errors import InputError, check_range, listed
from fastpert.latency.demand import unloaded_services
from fastpert.latency.fitted import Fitted
from fastpert.latency.regressor import FastPERTRegressor
from fastpert.latency.states import State
from fastpert.tables.metrics import check_metrics

DEFAULT_MAX_REPLICAS = 100
_MOST_OPTIONS = 48  # Beyond this, counts go up in equal ratios.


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
                f"utilization={self.utilization!r} is not among the model's features, "
                f"{listed(fitted.method.features)}. Fit it with that metric."
            )
        check_range("margin", self.margin or 0, 0)
        check_range("max_decrease", self.max_decrease or 0, 0, 1)
        for name, cost in self.costs.items():
            check_range(f"costs[{name!r}]", cost, 1e-12)

    def plan(self, state: State, replicas: Mapping[str, int], load: Load = 1.0) -> Plan:
        """Return the cheapest plan for a load.

        Args:
            state: The present metrics, as for `what_if`.
            replicas: The counts under which those were measured. Other services keep theirs.
            load: Traffic relative to now: one number, or one for each API or service that changes.
        """
        fitted, services = self.model._fitted(), self._services(replicas)
        outlook = Outlook(fitted, state, load, self.utilization, services.index)
        services["place"] = place = fitted.sensors.services.get_indexer(services.index)
        named = pd.Series(
            load if isinstance(load, Mapping | pd.Series) else {}, dtype=float
        ).reindex(services.index)
        services["load"] = np.where(place >= 0, outlook.load[place], named.fillna(outlook.overall))
        services["held"] = _holds(fitted, outlook, services, state, self.utilization)
        kept = services["held"].str.contains("metrics")
        scaled = np.ceil(services["before"] * np.maximum(services["load"], kept) - 1e-9)
        services["scaled"] = scaled.clip(
            services["low"], services["high"].clip(lower=services["before"] * kept)
        ).astype(int)
        options, limited = _options(outlook, services)
        targets, free = self._targets(outlook, services, options)
        most = np.array([len(options[i]) - 1 for i in free], np.int64)
        impossible = [t for t in targets if t.usage(most[None, t.services])[0][0] > 1]
        reason = self._reason(
            impossible, _crowding(outlook, services, [counts[-1] for counts in options])
        )
        if impossible:
            # More replicas can't mend it, so they only follow the load, and serve the other SLOs.
            options = [
                np.union1d([n], counts[counts > n])
                for counts, n in zip(options, services["scaled"], strict=True)
            ]
            targets, free = self._targets(outlook, services, options)
        wanted = [
            t for t in targets if t.api not in {bad.api for bad in impossible} and len(t.services)
        ]
        after = np.array([counts[0] for counts in options], np.int64)
        if wanted:
            costs = [options[i] * self.costs.get(services.index[i], 1.0) for i in free]
            start = [np.searchsorted(options[i][:-1], services["scaled"].iloc[i]) for i in free]
            after[free] = [
                options[i][n]
                for i, n in zip(free, Search(costs, wanted).cheapest(np.array(start)), strict=True)
            ]
        limited = services.index[
            limited & (after == [counts[0] for counts in options]) & (not impossible)
        ]
        return _plan(outlook, services.assign(after=after), targets, reason, list(limited))

    def latency(self, state: State, load: Load = 1.0) -> pd.Series:
        """Return each SLO's quantile at a load, with the replicas as they are."""
        outlook = Outlook(
            self.model._fitted(),
            state,
            load,
            self.utilization,
            pd.Index(load if isinstance(load, Mapping) else []),
        )
        same, none = np.ones((len(outlook.load), 1)), np.zeros(0, np.int64)
        return pd.Series(
            {
                api: Target(outlook, api, slo, None, same, none).latency(same)[0]
                for api, slo in self.slos.items()
            }
        )

    def _services(self, replicas: Mapping[str, int]) -> pd.DataFrame:
        def bound(given: Any, name: str, default: int) -> int:
            return (
                given.get(name, default)
                if isinstance(given, Mapping)
                else default
                if given is None
                else given
            )

        rows = {}
        for name, count in replicas.items():
            check_range(f"replicas[{name!r}]", count, 0)
            low, high = (
                bound(self.min_replicas, name, 1),
                bound(self.max_replicas, name, max(DEFAULT_MAX_REPLICAS, 2 * round(count))),
            )
            check_range(f"min_replicas of {name!r}", low, 1, whole=True)
            check_range(f"max_replicas of {name!r}", high, low, whole=True)
            damped = (
                0
                if self.max_decrease is None
                else min(np.ceil(count * (1 - self.max_decrease)), np.ceil(count) - 1)
            )
            rows[name] = (count, min(max(low, int(damped)), high), high)
        if not rows:
            raise InputError("replicas= is empty. Give each service's present count: {'cart': 3}.")
        return pd.DataFrame(
            rows.values(), pd.Index(rows, name="service"), ["before", "low", "high"]
        )

    def _targets(
        self, outlook: Outlook, services: pd.DataFrame, options: list[Ints]
    ) -> tuple[list[Target], Ints]:
        free, width = (
            np.flatnonzero([len(counts) > 1 for counts in options]),
            max(map(len, options)),
        )
        crowding = _crowding(
            outlook,
            services,
            [counts[np.arange(width).clip(max=len(counts) - 1)] for counts in options],
        )
        places = services["place"].to_numpy()[free]
        return [
            Target(outlook, api, slo, self.margin, crowding, places)
            for api, slo in self.slos.items()
        ], free

    def _reason(self, impossible: list[Target], crowding: Floats) -> str:
        return "; ".join(
            f"{target.api!r} takes {target.latency(crowding)[0]:.4g} ms with the most replicas "
            "that "
            f"help or are allowed, which with the margin misses its {target.slo.ms:g} ms; the "
            f"largest part is in {target.slowest_service(crowding[:, 0])!r}"
            for target in impossible
        )


def _holds(
    fitted: Fitted, outlook: Outlook, services: pd.DataFrame, state: State, utilization: str
) -> list[str]:
    """Say why each service can't be planned, or nothing if it can."""
    unloaded = set(fitted.unloaded)
    if (
        isinstance(state, pd.DataFrame)
        and {"rate", "time"} <= set(state.columns)
        and len(state) > 3 * len(services)
    ):
        unloaded.update(unloaded_services(check_metrics(state), utilization))
    sensors, place = fitted.sensors, services["place"].to_numpy()
    measured = (
        set(state["service"][state[utilization].notna()])
        if isinstance(state, pd.DataFrame) and utilization in state
        else set()
    )
    unknown = (place < 0) | sensors.borrowed[place] | np.isnan(sensors.mean[place, outlook.column])
    lacking = np.where(
        unknown, ~services.index.isin(measured), np.isnan(outlook.readings[place, outlook.column])
    )
    reasons = {
        "no fresh metrics; never reduced": (lacking & (place >= 0)) | (services["before"] == 0),
        "unknown to the model, and without metrics; never reduced": lacking,
        "unknown to the model": unknown,
        f"its {utilization} doesn't follow its request rate": services.index.isin(unloaded),
    }
    return np.select(list(reasons.values()), list(reasons), "").tolist()


def _options(outlook: Outlook, services: pd.DataFrame) -> tuple[list[Ints], Any]:
    """Return each service's counts worth trying, and whether the evidence cut off lower ones."""
    sensors, column = outlook.fitted.sensors, outlook.column
    options, limited = list[Ints](), list[bool]()
    for service in services.itertuples():
        if service.held:
            options, limited = [*options, np.array([service.scaled])], [*limited, False]
            continue
        demand = outlook.readings[service.place, column] * service.before
        quietest, busiest = sensors.knots[service.place, column, [0, -1]]
        # No count below the first has evidence, and none above the last is any faster.
        ends = np.ceil(demand / np.maximum([busiest, quietest], 1e-9) - 1e-9).clip(
            service.low, service.high
        )
        counts = (
            np.arange(ends[0], ends[1] + 1)
            if ends[1] - ends[0] < _MOST_OPTIONS
            else np.geomspace(ends[0], ends[1], _MOST_OPTIONS)
        )
        counts, place = np.unique(counts.round().astype(np.int64)), np.array([service.place])
        thin = sensors.evidence(place, outlook.at(place, service.before / counts[None]))[1][
            0, column
        ]
        thin[-1] = False
        options.append(counts[~thin])
        limited.append(options[-1][0] > service.low)
    return options, np.array(limited)


def _crowding(outlook: Outlook, services: pd.DataFrame, counts: Any) -> Floats:
    """Return the model's services by states: present over planned replicas."""
    counts = np.reshape(counts, (len(services), -1))
    crowding, place = np.ones((len(outlook.load), counts.shape[1])), services["place"].to_numpy()
    known = (
        (place >= 0) & (services["before"] > 0).to_numpy() & ~outlook.fitted.sensors.borrowed[place]
    )
    crowding[place[known]] = services["before"].to_numpy()[known, None] / counts[known]
    return crowding


def _plan(
    outlook: Outlook, services: pd.DataFrame, targets: list[Target], reason: str, limited: list[str]
) -> Plan:
    crowding = _crowding(
        outlook, services, services[["before", "after"]].clip(lower=1e-9).to_numpy()
    )
    everyone, place = np.arange(len(crowding)), services["place"].to_numpy()
    readings = outlook.at(everyone, crowding[:, 1:])
    thin = outlook.fitted.sensors.evidence(everyone, readings)[1]
    latency = pd.DataFrame(
        [
            (
                t.slo.ms,
                t.slo.quantile,
                *t.latency(crowding),
                thin[t.view.services].any() or t.view.missing(readings[t.view.services]).any(),
            )
            for t in targets
        ],
        pd.Index([t.api for t in targets], name="api"),
        ["slo_ms", "quantile", "before_ms", "predicted_ms", "extrapolated"],
    )
    own = (place >= 0) & ~outlook.fitted.sensors.borrowed[place]
    table = services[["before", "after"]].assign(
        utilization=np.where(own, readings[place, outlook.column, 0], np.nan),
        note=services["held"].mask(
            services.index.isin(limited), "no evidence at a higher utilisation"
        ),
    )
    held = services["held"][services["held"] != ""].to_dict()
    return Plan(
        {name: int(n) for name, n in services["after"].items()},
        not reason,
        reason,
        latency,
        table,
        held,
        limited,
    )
