"""A user's description of conditions, as the arrays that a fitted model takes."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from fastpert._arrays import NO_TIME, Floats, Ints, run_starts
from fastpert.errors import InputError, check_range, listed
from fastpert.graph.tasks import WAITING
from fastpert.latency.fitted import Fitted
from fastpert.latency.view import View
from fastpert.tables.checks import float_column, name_column, require_columns, time_column
from fastpert.tables.metrics import summarise
from fastpert.tables.workloads import workload_name

State: TypeAlias = pd.DataFrame | Mapping[str, Any] | pd.Series | None
Slowdown: TypeAlias = Mapping[Any, float] | pd.Series | None


def read_state(fitted: Fitted, state: State) -> Floats:
    """Return services by columns: what each reads, which is a caller's if it had no metrics."""
    return stated_readings(fitted, state)[fitted.sensors.source]


def stated_readings(fitted: Fitted, state: State) -> Floats:
    """Return services by columns: each service's newest fresh rows, summarised over instances."""
    if state is None:
        return np.full((len(fitted.sensors.services), len(fitted.method.columns)), np.nan)
    return _read_table(
        fitted, state if isinstance(state, pd.DataFrame) else _as_table(fitted, state)
    )


def _read_table(fitted: Fitted, state: pd.DataFrame) -> Floats:
    method, services = fitted.method, fitted.sensors.services
    require_columns(state, "state", ("service",), "Give a metric table, or {service: utilisation}.")
    if method.features and not any(name in state.columns for name in method.features):
        raise InputError(
            f"The state has none of the model's metrics, {listed(method.features)}; its columns "
            f"are {listed(state.columns, 30)}. Rename them as for training."
        )
    source, names = name_column(state, "service")
    service = np.append(match_services(fitted, names), -1)[source]
    if method.features and len(state) and (service < 0).all():
        raise InputError(
            f"No service of the state is known. It has {listed(names, 4)}; the model has "
            f"{listed(services, 4)}. Name them as the traces do."
        )
    rows = _newest_rows(state, source, fitted.max_age)
    rows = rows[service[rows] >= 0]
    rows = rows[np.argsort(service[rows], kind="stable")]
    values = np.full((len(rows), len(method.features)), np.nan)
    for i, name in enumerate(method.features):
        if name in state.columns:
            values[:, i] = float_column(state, name)[rows]
    values[np.isinf(values)] = np.nan
    return summarise(service[rows], values, len(services), method.summaries)


def match_services(fitted: Fitted, names: Sequence[str]) -> Ints:
    """Return the model's service for each name, or -1. A new pod goes with its workload's pods."""
    services = fitted.sensors.services
    found = services.get_indexer(
        pd.Index([fitted.aliases.get(name, name) for name in names], object)
    )
    if fitted.aliases and (found < 0).any():
        workloads = {workload_name(pod): service for pod, service in fitted.aliases.items()}
        guessed = services.get_indexer([workloads.get(workload_name(name), "") for name in names])
        found = np.where(found < 0, guessed, found)
    return found


def _as_table(fitted: Fitted, state: Any) -> pd.DataFrame:
    """Expand {service: utilisation} or {service: {metric: value}}."""
    if not isinstance(state, Mapping | pd.Series):
        raise InputError(
            f"A state is a metric table or a dict by service, not {type(state).__name__}."
        )
    main, names = (
        fitted.method.utilization or next(iter(fitted.method.features), None),
        list(state.keys()),
    )
    if main is None and names:
        raise InputError("The model was fitted without metrics. Ask with slowdown= instead.")
    if unknown := [
        name for name, i in zip(names, match_services(fitted, names), strict=True) if i < 0
    ]:
        raise InputError(
            f"The model has no service {listed(unknown)}; it has "
            f"{listed(fitted.sensors.services, 20)}."
        )
    rows = [
        dict(value) if isinstance(value, Mapping) else {main: value} for _, value in state.items()
    ]
    return pd.DataFrame(rows, columns=None if rows else fitted.method.features).assign(
        service=names
    )


def _newest_rows(state: pd.DataFrame, source: Ints, max_age: int) -> Ints:
    if "time" not in state.columns:
        return np.arange(len(state))
    time = time_column(state, "time")
    fresh = np.flatnonzero(
        (time != NO_TIME) & (time >= time.max(initial=NO_TIME + max_age) - max_age)
    )
    instance = name_column(state, "instance")[0]
    rows = fresh[np.lexsort((-time[fresh], instance[fresh], source[fresh]))]
    first = run_starts(source[rows], instance[rows])
    return rows[time[rows] == time[rows[first]][first.cumsum() - 1]]


def read_slowdown(view: View, slowdown: Slowdown) -> Floats | None:
    """Return the factor on each kind's own work, as kinds by one state."""
    if slowdown is None:
        return None
    if not isinstance(slowdown, Mapping | pd.Series):
        raise InputError(f"slowdown={slowdown!r} must be a dict of factors, such as {{'db': 2}}.")
    if not len(slowdown):
        return None
    kinds = view.fitted.kinds
    service, operation = kinds["service"].to_numpy(), kinds["operation"].to_numpy()
    factors = np.ones(len(kinds))
    for key, factor in slowdown.items():
        check_range(f"slowdown[{key!r}]", factor, 0)
        name, *rest = key if isinstance(key, tuple) else (key,)
        mine = (service == name) & (operation == rest[0] if rest else True)
        if not mine.any():
            known = operation[service == name] if name in service else service
            raise InputError(
                f"slowdown= names {key!r}, but the model has {listed(np.unique(known), 20)}."
            )
        factors[mine & (kinds["stage"].to_numpy() != WAITING)] *= factor
    return factors[view.kinds, None]
