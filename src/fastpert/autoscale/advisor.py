"""`Advisor`: from recent metrics to desired replicas, with the guards of a controller. No I/O."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd

from fastpert._quantiles import quantile_name
from fastpert.autoscale.plan import Plan
from fastpert.autoscale.planner import ReplicaPlanner
from fastpert.errors import InputError, check_range
from fastpert.forecast.forecaster import SLOForecaster
from fastpert.forecast.status import STALE_STEPS
from fastpert.tables.checks import duration_of, require_columns

COLUMNS = ("time", "service", "rate", "replicas")
_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9, 0.99)
_LEAST_WAIT = pd.Timedelta("5min")  # For a step up to show, before it is taken as not followed.
_MEMORY = 0.9  # Of the running errors, per step.


@dataclass(frozen=True)
class Advice:
    """One round's result.

    Attributes:
        desired: Replicas by service; one whose count was never seen is absent.
        holds: Services that may not be scaled down now, and why.
        plan: The planner's, before any guard; None without fresh metrics.
        forecast: Each service's request rate, as `SLOForecaster.predict` gives it.
        utilization: By service, at the forecast load with the present replicas.
        breach_probability: By API: the chance that the coming load breaks its SLO with the present
            replicas, judged from the forecast's quantiles.
        newest: The time of the newest input.
    """

    desired: dict[str, int]
    holds: dict[str, str]
    plan: Plan | None
    forecast: pd.DataFrame
    utilization: pd.Series
    breach_probability: pd.Series
    newest: pd.Timestamp


@dataclass
class Advisor:
    """Forecasts each service's request rate, plans for it, and guards the plan.

    Demand comes from the request rate, never from utilisation, which scaling itself changes.

    Args:
        planner: Give it `max_decrease` to damp the way down.
        forecaster: Fitted on `rate`, with a series per service. Its horizon should cover the lag
            of the metrics and the start of a replica.
        quantile: Of the forecast, to plan for.
        max_increase: The most that one step multiplies a service's replicas by, though it may
            always add four.
        calm: Scale down only to the most that was wanted within this time.
        max_model_age: With training data older than this, nothing is scaled down.
        tolerance: Nor is it while a measured quantile is this share above the model's.

    Attributes:
        forecast_error: By service: the running error one step ahead, as a share of the rate.
        latency_error: By API: the running ratio of the measured quantile to the model's, less 1.
    """

    planner: ReplicaPlanner
    forecaster: SLOForecaster
    quantile: float = 0.9
    max_increase: float = 2.0
    calm: str | timedelta = "2min"
    max_model_age: str | timedelta = "30D"
    tolerance: float = 0.3
    forecast_error: dict[str, float] = field(default_factory=dict, init=False)
    latency_error: dict[str, float] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.forecaster.target != "rate":
            raise InputError(
                f"The forecaster must have target='rate', not {self.forecaster.target!r}."
            )
        check_range("quantile", self.quantile, 0.01, 0.99)
        check_range("max_increase", self.max_increase, 1)
        self._calm, self._max_age = (
            duration_of(n, getattr(self, n)) for n in ("calm", "max_model_age")
        )
        self._wanted: deque[tuple[pd.Timestamp, pd.Series]] = deque()
        self._counts = self._first_counts = self._desired = self._per_request = pd.Series(
            dtype=float
        )
        self._raised_at: dict[str, pd.Timestamp] = {}
        self._promised: dict[pd.Timestamp, pd.Series] = {}

    def advise(
        self, metrics: pd.DataFrame, now: Any = None, measured_ms: Mapping[str, float] | None = None
    ) -> Advice:
        """Advise from recent history.

        Args:
            metrics: A row per service and step with the utilisation, the total `rate`, the
                `replicas` that both were measured over, and optionally `pending` ones.
            now: The present. Default: the table's newest time.
            measured_ms: Each SLO's quantile as measured now, by API.
        """
        needed = (*COLUMNS, self.planner.utilization)
        require_columns(metrics, "metric table", needed, "kubernetes_queries gives them all.")
        newest = metrics["time"].max()
        now = newest if now is None else pd.Timestamp(pd.Timestamp(now).value, tz="UTC")
        fresh = metrics[metrics["time"] >= now - STALE_STEPS * self.forecaster.step_]
        # Usage and replicas must come from one row, and so from one window.
        present = _newest_rows(fresh.dropna(subset=list(needed)).query("replicas > 0"))
        holds = dict.fromkeys(self._count_replicas(metrics), "rollout")
        holds |= dict.fromkeys(self._counts.index.difference(present.index), "stale input")
        forecast = self.forecaster.predict(
            metrics.rename(columns={"service": "series"}),
            now=now,
            quantiles=sorted({*_LEVELS, self.quantile}),
        )
        if present.empty:
            unknown = pd.Series(dtype=float)
            return Advice(self.hold(), holds, None, forecast, unknown, unknown, newest)
        self._score(forecast, present)
        peaks = forecast.groupby(forecast["series"].astype(str)).max(numeric_only=True)
        peaks = peaks.reindex(present.index)

        def load(level: float) -> dict[str, float]:
            factor = peaks[quantile_name(level)].fillna(peaks["forecast"]) / present["rate"]
            return factor.where(np.isfinite(factor), 1).to_dict()

        state = present.reset_index(drop=True)
        plan = self._plan(present, state, load(self.quantile))
        holds = self._doubts(state, now, measured_ms or {}) | holds
        latency = pd.DataFrame([self.planner.latency(state, load(level)) for level in _LEVELS])
        breach = {
            api: 1 - np.interp(slo.ms, latency[api].cummax(), _LEVELS, 0, 1)
            for api, slo in self.planner.slos.items()
        }
        utilization = present[self.planner.utilization] * pd.Series(load(0.5))
        desired = self._guarded(pd.Series(plan.replicas), holds, now)
        return Advice(desired, holds, plan, forecast, utilization, pd.Series(breach), newest)

    def hold(self) -> dict[str, int]:
        """Return advice for a round without input: the last, but no fewer than there were."""
        return _whole(np.fmax(*self._desired.align(self._counts)))

    def _plan(self, present: pd.DataFrame, state: pd.DataFrame, load: dict[str, float]) -> Plan:
        """Plan. A service that only follows its load keeps the replicas per request that it had."""
        rate = present["rate"].where(present["rate"] > 0)
        per_request = self._per_request.combine_first(present["replicas"] / rate)
        plan = self.planner.plan(
            state,
            present["replicas"].to_dict(),
            load,
            baseline=(per_request * rate).dropna().to_dict(),
        )
        planned = [name for name in plan.replicas if plan.feasible and name not in plan.held]
        self._per_request = per_request.drop(planned)
        return plan

    def _count_replicas(self, metrics: pd.DataFrame) -> pd.Index:
        """Remember each service's newest count, and return the services with pending replicas."""
        rows = _newest_rows(metrics.dropna(subset="replicas"))
        pending = rows["pending"].fillna(0) if "pending" in rows else 0 * rows["replicas"]
        self._counts = np.ceil(rows["replicas"] + pending - 1e-6).combine_first(self._counts)
        self._first_counts = self._first_counts.combine_first(self._counts)
        return pending.index[pending > 0]

    def _guarded(
        self, planned: pd.Series, holds: Mapping[str, str], now: pd.Timestamp
    ) -> dict[str, int]:
        self._wanted.append((now, planned))
        while len(self._wanted) > 1 and self._wanted[0][0] <= now - self._calm:
            self._wanted.popleft()
        counts = self._counts
        planned = planned.reindex(counts.index).fillna(pd.Series(self.hold(), dtype=float))
        lately = (
            pd.concat([wanted for _, wanted in self._wanted], axis=1)
            .max(axis=1)
            .reindex(counts.index)
        )
        floor = np.minimum(lately.fillna(counts), counts).mask(counts.index.isin(holds), counts)
        # Metrics lag. Taking a step up back before they show it would make them show a rollout
        # afterwards, whose hold would repeat the step, without end.
        wait = max(_LEAST_WAIT, (self.forecaster.horizon + 1) * self.forecaster.step_)
        before = self._desired.reindex(counts.index)
        rising = [name for name, at in self._raised_at.items() if now - at < wait]
        floor = np.fmax(floor, before.where(counts.index.isin(rising) & (before > counts)))
        most = np.maximum(np.ceil(counts * self.max_increase), counts + 4)
        # A default maximum goes by the count, so it must not be one that this advice led to.
        ceiling = [
            self.planner.most_replicas(*pair) for pair in self._first_counts[counts.index].items()
        ]
        self._desired = np.minimum(np.maximum(np.minimum(planned, ceiling), floor), most)
        raised = counts.index[self._desired > np.maximum(floor, before.fillna(counts))]
        self._raised_at |= dict.fromkeys(raised, now)
        return _whole(self._desired)

    def _doubts(
        self, state: pd.DataFrame, now: pd.Timestamp, measured: Mapping[str, float]
    ) -> dict[str, str]:
        """Return the services that the model's own condition keeps from being scaled down."""
        fitted, services = self.planner.model._fitted(), self._counts.index
        holds: dict[str, str] = {}
        for api, predicted in self.planner.latency(state).items() if measured else ():
            if not (np.isfinite(measured.get(api, np.nan)) and predicted > 0):
                continue
            _update(self.latency_error, api, measured[api] / predicted - 1)
            breach = measured[api] / max(predicted, self.planner.slos[api].ms) - 1
            if max(self.latency_error[api], breach) > self.tolerance:
                view = fitted.view(np.array([fitted.apis.get_loc(api)]))
                called = services.intersection(fitted.sensors.services[view.services])
                holds |= dict.fromkeys(called, "model disagrees")
        if now.value - fitted.until > self._max_age.value:
            return dict.fromkeys(services, "old model")
        return holds

    def _score(self, forecast: pd.DataFrame, present: pd.DataFrame) -> None:
        time = present["time"].max()
        error = (self._promised.get(time, pd.Series(dtype=float)) / present["rate"] - 1).abs()
        for service, value in error[np.isfinite(error)].items():
            _update(self.forecast_error, service, value)
        following = forecast[(forecast["step"] == 1) & (forecast["origin"] == time)]
        promised = following["forecast"].set_axis(following["series"].astype(str))
        self._promised = {time + self.forecaster.step_: promised}


def _newest_rows(metrics: pd.DataFrame) -> pd.DataFrame:
    rows = metrics.sort_values("time").drop_duplicates("service", keep="last")
    return rows.set_index(rows["service"].astype(str))


def _update(errors: dict[str, float], name: str, value: float) -> None:
    errors[name] = _MEMORY * errors.get(name, value) + (1 - _MEMORY) * value


def _whole(counts: pd.Series) -> dict[str, int]:
    return {name: int(count) for name, count in counts.dropna().items() if count >= 1}
