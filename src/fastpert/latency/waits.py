"""Delay that a busy service adds whatever a task usually takes.

A task of microseconds that waits half a second on a throttled service is no multiple of itself.
Its curve gets the mean right, but quiet traces that are scaled by it fall far short. The replay
adds the difference, so that quantiles rise as the mean does. Where `bursts` can give the waits'
own shape, it does that instead.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from fastpert._arrays import ratio
from fastpert._sparse import values_at
from fastpert.latency.bursts import find_bursts
from fastpert.latency.summary import own_work
from fastpert.latency.traffic import Traffic, shares_of

_CHANCE = 0.04  # Of a kind's mean: a sample may fall short of it by this much by chance.
_WIDEST = 2  # The factor by which a task's part may differ for its own length.


def with_waits(traffic: Traffic) -> Traffic:
    """Return the traffic with its `bursts` and, for other kinds, the `shortfall`.

    That is shared among each API and kind's shorter tasks.
    """
    tasks, kinds = traffic.tasks, traffic.count.shape[1]
    api, share = (values.repeat(tasks.sizes) for values in shares_of(traffic.drawn))
    own = np.flatnonzero(own_work(tasks))
    relieved = (tasks.delay * (1 - traffic.stalled) / traffic.met)[own]
    share, (pair, pairs) = share[own], pd.factorize(api[own] * kinds + tasks.kind[own])
    at = np.divmod(pairs, kinds)
    mean = ratio(values_at(traffic.work, *at), values_at(traffic.count, *at))
    mean *= 1 - traffic.floor[at[1]]
    wanted = mean * np.bincount(pair, share)
    gap = wanted - np.bincount(pair, share * relieved)
    bursts, bursting = find_bursts(own, pair, at[1], mean, traffic.met[own], relieved, share)
    short = np.flatnonzero((~bursting & (gap > _CHANCE * wanted))[pair] & (relieved < mean[pair]))
    pair, share, relieved = pair[short], share[short], relieved[short]
    typical = ratio(np.bincount(pair, share * relieved), np.bincount(pair, share))[pair]
    part = (mean[pair] - relieved) * ratio(relieved, typical, 1.0).clip(1 / _WIDEST, _WIDEST)
    shortfall = np.zeros_like(traffic.met)
    shortfall[own[short]] = part * ratio(gap, np.bincount(pair, share * part, len(gap)))[pair]
    return replace(traffic, shortfall=shortfall, bursts=bursts)
