"""Tables of answers about conditions that a user proposes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fastpert._arrays import Bools, Floats
from fastpert._quantiles import quantile_name
from fastpert._sparse import entry_rows, summing
from fastpert.errors import InputError, check_choice, check_range, listed
from fastpert.latency.calibration import upper_level
from fastpert.latency.fitted import Fitted
from fastpert.latency.states import Slowdown, State, read_slowdown, read_state, stated_readings
from fastpert.latency.view import View

_VALUES_AT_ONCE = 2**22
_FEW_TRACES = 20
_NO_SHARE = 10  # Utilisation this many times the capacity is most likely a percentage.
_GROUPINGS = {"service": ["service"], "operation": ["service", "operation"]}


def limits_for(apis: pd.Index, limit_ms: Any, known: pd.Index) -> Floats:
    """Return one limit for each of `apis`, from a number or a mapping by API; NaN where none."""
    if not isinstance(limit_ms, Mapping | pd.Series):
        check_range("limit_ms", limit_ms, 0)
        return np.full(len(apis), float(limit_ms))
    limits = pd.Series(limit_ms, dtype=float)
    if len(unknown := limits.index.difference(known.union(apis))):
        raise InputError(
            f"limit_ms= names {listed(unknown)}, but the APIs are {listed(known, 20)}."
        )
    return limits.reindex(apis).to_numpy()


def what_if(
    fitted: Fitted,
    state: State | Sequence[State],
    quantiles: Floats,
    slowdown: Slowdown,
    limit_ms: Any,
) -> pd.DataFrame:
    """Return a row per API, or per state and API."""
    labels, states = _labelled(fitted, state)
    view = fitted.view()
    stated = np.stack([stated_readings(fitted, one) for one in states], axis=2)
    factors = read_slowdown(view, slowdown)
    limit = None if limit_ms is None else limits_for(fitted.apis, limit_ms, fitted.apis)
    given = np.array([one is not None for one in states])
    at_once = max(1, _VALUES_AT_ONCE // view.replay.size) if len(states) > 1 else 1
    parts = [
        _columns(
            view, stated[:, :, i : i + at_once], given[i : i + at_once], quantiles, factors, limit
        )
        for i in range(0, len(states), at_once)
    ]
    index = fitted.apis.rename("api")
    if labels is not None:
        index = pd.MultiIndex.from_product([labels, index], names=["state", "api"])
    return pd.DataFrame(
        {name: np.concatenate([part[name].ravel() for part in parts]) for name in parts[0]}, index
    )


def _labelled(fitted: Fitted, state: Any) -> tuple[list[Any] | None, list[State]]:
    """Tell one state from a list of them, or from a dict of named ones."""

    def is_state(value: Any) -> bool:
        if isinstance(value, Mapping | pd.Series):
            names = list(set(value.keys()) - set(fitted.method.features))
            return bool(fitted.sensors.services.isin(names).any())
        return isinstance(value, pd.DataFrame)

    if isinstance(state, Mapping) and any(map(is_state, state.values())):
        return list(state), list(state.values())
    if not isinstance(state, list | tuple):
        return None, [state]
    if not state:
        raise InputError("The list of states is empty. Pass None for the conditions of training.")
    return list(range(len(state))), list(state)


def _columns(
    view: View,
    stated: Floats,
    given: Bools,
    quantiles: Floats,
    factors: Floats | None,
    limit: Floats | None,
) -> dict[str, Any]:
    """Return each column as states by APIs."""
    readings = stated[view.fitted.sensors.source[view.services]]
    columns: dict[str, Any] = {"mean_ms": view.mean(readings, factors).T}
    share, thin = view.fitted.evidence(view.services, readings)
    least = np.ones((len(view.apis), readings.shape[2]))
    np.minimum.at(
        least, entry_rows(view.touches), share.min(axis=1, initial=1)[view.touches.indices]
    )
    size = np.maximum(view.size * least.T, 1)
    if len(quantiles) or limit is not None:
        distribution = view.distribution(readings, factors)
        levels = view.levels(quantiles)
        for suffix, at in (("ms", levels), ("upper_ms", upper_level(levels, size[:, :, None]))):
            values = view.read_levels(distribution, at)
            columns |= {
                f"{quantile_name(q)}_{suffix}": values[:, :, i] for i, q in enumerate(quantiles)
            }
    if limit is not None:
        state, api = np.indices(size.shape).reshape(2, -1)
        columns["exceedance"] = (
            view.exceedance(distribution, state, api, limit[api]) + 0 * limit[api]
        )
    reasons = _reasons(view, stated[view.services], thin, view.missing(readings) & given)
    return columns | {"effective_n": size, "extrapolated": reasons != "", "reason": reasons}


def _reasons(view: View, stated: Floats, thin: Bools, missing: Bools) -> Any:
    """Say, for each state and API, where the answer has little behind it."""
    reasons = np.full((missing.shape[1], len(view.apis)), "", object)
    few = view.traces < _FEW_TRACES
    reasons[:, few] = [f"only {count:.0f} training traces" for count in view.traces[few]]
    sensors, metrics, touches = view.fitted.sensors, view.fitted.method.columns, view.touches
    names = sensors.services.to_numpy()[view.services]
    sources = sensors.services.to_numpy()[sensors.source[view.services]]
    unmeasured = (sensors.borrowed | np.isnan(sensors.mean).all(axis=1))[view.services]
    marks = {
        "no fresh metrics for {}": missing,
        "training had no metrics for {}, so those given have no effect; use slowdown=": (
            unmeasured[:, None] & ~np.isnan(stated).all(axis=1)
        ),
    }
    if sensors.main >= 0:
        capacity = sensors.capacity[view.services, None]
        marks["training had shares of 1, and {} looks like a percentage"] = (capacity == 1) & (
            stated[:, sensors.main] > _NO_SHARE
        )
    marked = thin.any(axis=1) | np.any(list(marks.values()), axis=0)
    for state, api in zip(*np.nonzero((touches @ marked.astype(float)).T), strict=True):
        mine = touches.indices[touches.indptr[api] : touches.indptr[api + 1]]
        doubtful = dict.fromkeys(
            f"{sources[mine[s]]} {metrics[c]}"
            for s, c in zip(*np.nonzero(thin[mine, :, state]), strict=True)
        )
        parts = [f"little evidence at this {listed(doubtful, 3)}"] * bool(doubtful)
        for words, mark in marks.items():
            if len(found := names[mine[mark[mine, state]]]):
                parts.append(words.format(listed(found, 3)))
        reasons[state, api] = "; ".join(filter(None, [*parts, reasons[state, api]]))
    return reasons


def _grouping(view: View, by: str) -> tuple[Any, pd.Index]:
    """Return each of a view's kinds' service, or service and operation, and their names."""
    check_choice("by", by, _GROUPINGS)
    grouped = view.fitted.kinds.iloc[view.kinds].groupby(_GROUPINGS[by])
    return grouped.ngroup().to_numpy(), grouped.size().index


def explain(fitted: Fitted, state: State, slowdown: Slowdown, by: str) -> pd.DataFrame:
    """Return APIs by services or operations: milliseconds that add up to the mean."""
    view = fitted.view()
    group, names = _grouping(view, by)
    readings = read_state(fitted, state)[view.services, :, None]
    parts = view.parts(readings, read_slowdown(view, slowdown)) @ summing(group, len(names)).T
    return pd.DataFrame(parts.toarray(), fitted.apis.rename("api"), names)


def relief(fitted: Fitted, state: State, factor: float, by: str) -> pd.DataFrame:
    """Return a row per API and service or operation: its milliseconds, and what easing it gains."""
    check_range("factor", factor, 0)
    everything, sensors, tables = read_state(fitted, state), fitted.sensors, {}
    for api, name in enumerate(fitted.apis):
        view = fitted.view(np.array([api]))
        group, names = _grouping(view, by)
        now = view.mean(readings := everything[view.services, :, None])
        eased = np.where(group[:, None] == np.arange(len(names)), factor, 1)
        table = {
            "ms": summing(group, len(names)) @ view.parts(readings).sum(axis=0),
            "gain_ms": (now - view.mean(readings, eased))[0],
        }
        if by == "service":
            quiet = np.repeat(readings, len(names), axis=2)
            mine = (sensors.services[view.services].to_numpy()[:, None] == names.to_numpy())[
                :, None, :
            ]
            quiet = np.where(
                mine & sensors.load[:, None],
                np.fmin(quiet, sensors.knots[view.services, :, :1]),
                quiet,
            )
            table["quiet_gain_ms"] = (now - view.mean(quiet))[0]
        tables[name] = pd.DataFrame(table, names).sort_values("gain_ms", ascending=False)
    return pd.concat(tables, names=["api"])
