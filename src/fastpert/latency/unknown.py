"""Requests that met conditions which a fitted model can't tell, or has never seen.

A refresh divides out the slowdown that requests met. Where that is a guess, its error would go into
the delays of every state.
"""

import numpy as np

from fastpert._arrays import Bools, Floats
from fastpert._sparse import summing
from fastpert.errors import InputError, listed, warn
from fastpert.latency.fitted import NOTABLE_SWAY, Fitted
from fastpert.latency.rows import services_of, touching
from fastpert.latency.sensors import queueing
from fastpert.latency.summary import Summary
from fastpert.latency.view import View
from fastpert.tables.metrics import Metrics

_READINGS_AT_ONCE = 2**20
_FURTHEST = 1.5  # Times the highest 1 / (1 - u) of training.


def without_unknown(fitted: Fitted, summary: Summary, metrics: Metrics) -> Summary | None:
    """Leave out such requests, other than a new API's only ones, and say how many."""
    if fitted.method.features and not len(metrics.services):
        raise _no_metrics(fitted)
    view, sensors, apis = fitted.view(), fitted.sensors, summary.groups["api"].array
    times = np.unique(summary.groups["interval"].to_numpy())
    parts = np.array_split(times, len(times) * len(view.services) // _READINGS_AT_ONCE + 1)
    missing, beyond = np.concatenate(
        [_unknown(view, fitted.read(metrics, view.services, part)) for part in parts], axis=2
    )
    sides = services_of(summary.kinds, sensors.services, sensors.source, fitted.method)
    count = summing(apis.codes, len(apis.categories)) @ summary.count
    touches = touching(count, sides, len(sensors.services))[:, view.services]
    doubt = beyond + missing * fitted.sway[view.services].sum(axis=1, keepdims=True)
    marked = (touches.astype(bool) @ doubt.astype(np.float32)).T > NOTABLE_SWAY
    met = marked[np.searchsorted(times, summary.groups["interval"]), apis.codes]
    if not met.any():
        return summary
    rest, left_out = summary.without(marked, spared=~apis.categories.isin(fitted.apis))
    names, touched = sensors.services[sensors.source[view.services]], touches.sum(axis=0) > 0
    lacking, busier = (names[touched & marks.any(axis=1)].unique() for marks in (missing, beyond))
    if rest is None and not len(busier):
        raise _no_metrics(fitted, f" for {listed(lacking)}")
    reasons = {
        f"no fresh metrics for {listed(lacking)}": lacking,
        f"more load on {listed(busier)} than training had, which only a new fit learns": busier,
    }
    requests = summary.groups["traces"]
    spared = int(requests[met].sum()) - left_out
    warn(
        f"{requests[met].sum():,.0f} of {requests.sum():,.0f} requests met "
        f"{' or '.join(words for words, found in reasons.items() if len(found))}. The refresh "
        "leaves them out"
        + (
            f", except {spared:,} of new APIs, whose answers rest on a guess."
            if spared > 0
            else "."
        )
    )
    return rest


def _no_metrics(fitted: Fitted, whose: str = "") -> InputError:
    return InputError(
        f"The model reads {listed(fitted.method.features)}, but these traces have no metrics"
        f"{whose}, so their busy times would pass for usual ones. Build them with "
        "build(spans, metrics), from a table that covers their times."
    )


def _unknown(view: View, readings: Floats) -> tuple[Bools, Bools]:
    """Return services by times, twice: lacks readings, and is busier than ever."""
    sensors, missing = view.fitted.sensors, view.missing(readings)
    if sensors.main < 0:
        return missing, np.zeros_like(missing)
    now, highest = (
        queueing(x / sensors.capacity[view.services, None])
        for x in (readings[:, sensors.main], sensors.knots[view.services, sensors.main, -1:])
    )
    return missing, now > _FURTHEST * highest
