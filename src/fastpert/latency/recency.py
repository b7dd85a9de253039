"""How much more recent requests count, which depends on whether anything drifts."""

import numpy as np
import pandas as pd

from fastpert._arrays import Floats, ratio
from fastpert._sparse import summing, with_data
from fastpert.latency.objective import deviance
from fastpert.latency.rows import Rows
from fastpert.latency.stalls import stall_bound
from fastpert.latency.summary import Summary

# Shares of the training requests, and the deviance that each must save per unit of latency.
_HALF_LIVES = {0.2: 0.001, 0.07: 0.01, 0.025: 0.03}
_LEAST_BLOCKS, _MOST_BLOCKS = 16, 64
_BLOCK_INTERVALS = 8
_CLEARLY_BETTER = 0.75


def recency(summary: Summary, half_life: float | None) -> pd.Series:
    """Return each interval's weight, which halves with every `half_life` of the later requests."""
    return 0.5 ** (_later_share(summary) / (half_life or np.inf))


def _later_share(summary: Summary) -> pd.Series:
    requests = summary.groups.groupby("interval")["weight"].sum()
    return 1 - (requests.cumsum() - requests / 2) / requests.sum()


def best_half_life(summary: Summary, rows: Rows, slowdown: Floats) -> float | None:
    """Return a half-life if forgetting would clearly have helped to predict the training data.

    A release, or a new mix of graphs, changes latency for good, and old requests then mislead.
    Stalls only come and go, and forgetting them makes the tail noisy. So each block of time is
    predicted, given the metrics, from those that lie over a sixteenth of the data before it.
    """
    if len(rows.times) < _LEAST_BLOCKS:
        return None
    blocks = int(np.clip(len(rows.times) // _BLOCK_INTERVALS, _LEAST_BLOCKS, _MOST_BLOCKS))
    groups = summary.groups
    api, apis = groups["api"].array.codes, len(groups["api"].cat.categories)
    interval, size = groups["interval"].to_numpy(), groups["weight"].to_numpy()
    by_api, count = summing(api, apis), summary.count
    # The mean slowdown of a group's tasks, each weighted by what its kind adds to the API.
    share = count.data * summary.per_api(summary.path_delay, count)
    met = slowdown[rows.of_entries(count, interval)]
    expected = size * ratio(
        with_data(count, share * met).sum(axis=1), with_data(count, share).sum(axis=1), 1.0
    )
    spent = (
        groups["latency"].to_numpy()
        * ratio(by_api @ size, by_api @ groups["latency"].to_numpy())[api]
    )
    spent = np.minimum(spent, expected * stall_bound(summary.sizes))
    block = ((1 - _later_share(summary).loc[interval].to_numpy()) * blocks).astype(int)
    spent, expected = (
        np.bincount(block * apis + api, x, blocks * apis).reshape(blocks, apis)
        for x in (spent, expected)
    )
    first = blocks // 4
    age = (np.arange(first, blocks)[:, None] - np.arange(blocks)) / blocks

    def losses(half_life: float) -> Floats:
        memory = np.where(age > 1 / _LEAST_BLOCKS, 0.5 ** (np.abs(age) / half_life), 0)
        level = ratio(memory @ spent, memory @ expected, np.nan)
        return np.nansum(deviance(spent[first:], level * expected[first:]), axis=1)

    best = None
    least = unweighted = losses(np.inf)
    for half_life, least_gain in _HALF_LIVES.items():
        loss = losses(half_life)
        gain = least - loss
        noise = 2 * gain.std() * len(gain) ** 0.5
        clear = half_life * blocks > 1 and loss.sum() < _CLEARLY_BETTER * unweighted.sum()
        if clear and gain.sum() > max(noise, least_gain * spent[first:].sum()):
            best, least = half_life, loss
    return best
