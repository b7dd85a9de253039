"""Adding later traffic to a fitted model."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fastpert._arrays import split_by
from fastpert.latency.backlog import without_backlogs
from fastpert.latency.fitted import Fitted
from fastpert.latency.incidents import learned_part
from fastpert.latency.recency import recency
from fastpert.latency.rows import make_rows, metric_sources
from fastpert.latency.summary import Summary
from fastpert.latency.traffic import Met, blend, describe
from fastpert.latency.units import check_unit
from fastpert.latency.unknown import without_unknown
from fastpert.latency.variants import specialised
from fastpert.latency.waits import with_waits
from fastpert.tables.metrics import Metrics


def refreshed(fitted: Fitted, summary: Summary, metrics: Metrics) -> Fitted:
    """Return the model with later traffic added, and its response to the metrics as it was."""
    method, known = fitted.method, fitted.kinds
    check_unit(fitted, metrics, learning=True)
    usable = without_unknown(fitted, without_backlogs(summary, metrics, method), metrics)
    if usable is None:
        return fitted
    kinds = pd.concat([known, usable.kinds[~usable.kinds.index.isin(known.index)]])
    summary = specialised(usable.with_kinds(kinds), fitted.variants)
    weight = recency(summary, None)
    learned, unfavoured = learned_part(summary, metrics, method)
    rows = make_rows(learned, metrics, method, metric_sources(summary, metrics, method))
    response, old = np.ones(len(rows)), np.flatnonzero(rows.kind < len(known))
    for mine in split_by(rows.interval[old] // 64, len(rows.times) // 64 + 1):
        mine = old[mine]
        (present, kind), (times, time) = (
            np.unique(x[mine], return_inverse=True) for x in (rows.kind, rows.interval)
        )
        if len(mine):
            services = fitted.services_seen_by(present)
            readings = fitted.read(metrics, services, rows.times[times])
            response[mine] = fitted.responses(present, services, readings)[kind, time]
    usual = np.append(fitted.usual, summary.usual[len(known) :])
    met = Met.of(learned, rows, response, usual, weight * unfavoured, method)
    new = describe(summary, weight, met)
    # The memory stays as long as it was: new requests push out their own weight of old ones.
    share = new.apis["weight"].sum() / fitted.traffic.apis["weight"].sum()
    decay = 1.0 if method.half_life is None else float(np.exp(-share))
    traffic = blend(fitted.traffic, new, decay, rows.mean_by_kind(met.slowdown, 1.0))
    return replace(
        fitted,
        sensors=fitted.sensors.with_services(kinds["service"]),
        traffic=with_waits(traffic),
        until=max(fitted.until, int(rows.times[-1])),
        usual=usual,
    )
