"""Choosing a replay's corrections, by comparing it with recorded requests."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from fastpert._arrays import Bools, Floats, Ints, ratio, run_starts
from fastpert._sparse import summing
from fastpert.latency.calibration import LEVELS, Calibration, log_ms, scattered
from fastpert.latency.stalls import STALL

_SCORED = np.array([0.5, 0.75, 0.9, 0.95])
_KEPT_SPREADS = (1.0, 0.5, 0.2, 0.0)
_CLEARLY_BETTER = 0.995
_NOISE_WIDTHS = 2  # Standard errors of miscoverage that are put down to chance.
_LARGEST_SHIFT = 1.5  # In log odds. More miscoverage than that is a change, and no bias.
_LEAST_SHOCK, _MOST_SHOCK, _MOST_RARE_SHOCK = 0.1, 0.7, 1.0
# A curve fits the few intervals that taught its top far better than it will fit the next ones.
_FEW_INTERVALS, _NEXT_TIME = 20, 1.1
_BUSY = 0.8  # Of the largest share of an interval's latency that load adds.
_MOST_SAMPLES = 15


@dataclass(frozen=True)
class Observed:
    """Requests to check a replay against.

    `later` marks those that the trees never saw, and `fair` those not chosen for their readings.
    """

    state: Ints
    api: Ints
    latency: Floats
    weight: Floats
    later: Bools
    fair: Bools

    def take(self, rows: Bools) -> "Observed":
        """Return some of the requests."""
        return Observed(*(values[rows] for values in vars(self).values()))

    def by_interval(self, values: Floats) -> Floats:
        """Average one value per request over each interval that has any."""
        total, weight = (np.bincount(self.state, x) for x in (self.weight * values, self.weight))
        return total[weight > 0] / weight[weight > 0]


def calibrate(latencies: Floats, usual: Floats, seen: Observed) -> Calibration:
    """Choose the corrections, given replays of some intervals and of usual conditions.

    Stalls are too rare for the later data alone to show their shape, so all requests choose it.
    Levels are corrected on the later data only, by as much as they are off beyond chance.
    """
    best = _shocked(latencies, usual, seen)
    best = replace(best, kept_spread=_kept_spread(latencies, usual, seen, best.shock))
    seen = seen.take(seen.fair)
    rank = _ranks(np.sort(best.reshaped(latencies, usual)), seen)
    # Ranks are uniform, with a variance of 1/12.
    best = replace(
        best,
        cohesion=min(12 * _shared_variance(rank, seen), 1.0),
        persistence=_persistence(rank, seen),
    )
    weight, rank = seen.weight[seen.later], rank[seen.later]
    if not len(rank):
        return best
    size = best.effective_size(
        weight.sum() ** 2 / (weight**2).sum(), np.array(len(np.unique(seen.state[seen.later])))
    )
    nominal = special.expit(np.linspace(-6, 6, 49))
    within, weight = rank[:, None] <= nominal, weight / weight.sum()
    covered = weight @ within
    # One stalled interval can hold the whole tail, and then shows little about the next period.
    by_interval = summing(seen.state[seen.later], len(latencies), weight) @ (within - covered)
    clustered = (by_interval**2).sum(axis=0) * (1 + best.persistence) / (1 - best.persistence)
    binomial = nominal * (1 - nominal) * (1 / size + 1 / latencies[0].size)
    noise = _NOISE_WIDTHS * np.sqrt(np.maximum(binomial, clustered))
    covered -= (covered - nominal).clip(-noise, noise)
    least, most = (special.expit(special.logit(nominal) + x * _LARGEST_SHIFT) for x in (-1, 1))
    covered = np.maximum.accumulate(covered.clip(least, most))
    return replace(best, levels=np.interp(LEVELS, [0, *covered, 1], [0, *nominal, 1]))


def _shocked(latencies: Floats, usual: Floats, seen: Observed) -> Calibration:
    """Return the shocks, from how far whole intervals lie from their replay.

    Only busy intervals show how added delay varies: the others differ by stalls, which the replay
    already has. All of them together give the guess that is kept where busy ones are few.
    """
    centre, usual_centre = (log_ms(x).mean(axis=2) for x in (latencies, usual))
    error = log_ms(seen.latency) - centre[seen.state, seen.api]
    overall = np.sqrt(_shared_variance(error[seen.fair], seen.take(seen.fair)))
    means, usual_means = latencies.mean(axis=2), usual.mean(axis=2)
    if means.std(axis=0).sum() <= 0.02 * usual_means.sum():
        # Without a response to the metrics, delay is only added beyond the readings seen.
        if overall <= _LEAST_SHOCK:
            return Calibration()
        return Calibration(common=0.0, rare_shock=float(min(2 * overall, _MOST_RARE_SHOCK)))
    share, added = (
        seen.by_interval(values.clip(0)[seen.state, seen.api])
        for values in (-np.expm1(usual_centre - centre), ratio(means - usual_means, usual_means))
    )
    guess = max(overall, _LEAST_SHOCK)
    busy = share >= _BUSY * share.max()
    measured, clarity = _busy_shock(error, seen, share, busy, guess)
    shock = _between(guess, measured, clarity * (busy.sum() / 2 - 1))  # Neighbours are alike.
    if max(shock, overall) <= _LEAST_SHOCK:
        return Calibration()
    # A curve fits one incident whatever it was like, and mild load says little about saturation.
    incidents = np.count_nonzero(busy & run_starts(busy)) - 1
    rare = _between(2 * guess, _NEXT_TIME * measured, clarity * incidents * share.max() ** 2)
    shock = min(shock, _MOST_SHOCK)
    return Calibration(
        shock=float(shock),
        common=float(np.sort(added)[-_FEW_INTERVALS - 1 :][0]),
        rare_shock=float(np.clip(rare, shock, _MOST_RARE_SHOCK)),
        centred=True,
    )


def _busy_shock(
    errors: Floats, seen: Observed, share: Floats, busy: Bools, guess: float
) -> tuple[float, float]:
    """Return the shock that `busy` intervals show, and how clear of noise it is, from 0 to 1.

    Requests have `errors` in log latency, and intervals the `share` of latency that load adds.
    """
    error, counts = seen.by_interval(errors), np.bincount(seen.state)
    sampling = ratio(seen.by_interval(errors**2) - error**2, counts[counts > 0] - 1)
    quiet = share <= np.median(share)
    off, off_quiet = (np.abs(error[x] - np.median(error[x])) for x in (busy, quiet))
    # These factors turn a mean and a median deviation into standard ones.
    spread = 1.25 * off.clip(max=np.log(STALL)).sum() / max(len(off) - 1, 1)
    noise, level = (1.48 * np.median(off_quiet)) ** 2, share[busy].mean()
    noise += max(sampling[busy].mean() - sampling[quiet].mean(), 0)
    measured = max(float(ratio(np.sqrt(max(spread**2 - noise, 0)), level)), _LEAST_SHOCK / 2)
    signal = (max(guess, measured) * level) ** 2
    return measured, float(ratio(signal, signal + noise) ** 2)


def _between(guess: float, measured: float, samples: float) -> float:
    """Return a geometric mean in which the guess counts as one sample."""
    return float(measured * (guess / measured) ** (1 / (1 + np.clip(samples, 0, _MOST_SAMPLES))))


def _kept_spread(latencies: Floats, usual: Floats, seen: Observed, shock: float) -> float:
    """Choose by pinball loss, with a single shock: these requests mostly taught the curves."""
    scale = ratio(seen.weight, usual[0].mean(axis=1)[seen.api])
    place = (_SCORED * latencies.shape[2]).astype(int)

    def loss(kept_spread: float) -> float:
        ordered = np.sort(Calibration(kept_spread, shock, centred=True).reshaped(latencies, usual))
        error = seen.latency[:, None] - ordered[:, :, place][seen.state, seen.api]
        # Divided so, every level's pinball loss is of one size.
        losses = np.maximum(_SCORED * error, (_SCORED - 1) * error) / np.sqrt(
            _SCORED * (1 - _SCORED)
        )
        return float(scale @ losses.sum(axis=1)) * (_CLEARLY_BETTER if kept_spread == 1 else 1)

    return min(_KEPT_SPREADS, key=loss)


def _ranks(ordered: Floats, seen: Observed) -> Floats:
    """Return each request's level in its replay. Ties, as coarse clocks make, are spread evenly."""
    below, upto = np.empty(len(seen.api)), np.empty(len(seen.api))
    for part in np.array_split(np.arange(len(seen.api)), len(seen.api) // 4096 + 1):
        draws, latency = ordered[seen.state[part], seen.api[part]], seen.latency[part, None]
        below[part] = (draws < latency * (1 - 1e-5)).sum(axis=1)
        upto[part] = (draws <= latency * (1 + 1e-5)).sum(axis=1)
    return (below + scattered(len(below)) * (upto - below + 1)) / (ordered.shape[2] + 1)


def _shared_variance(values: Floats, seen: Observed) -> float:
    """Return the covariance between the values of two requests of one interval."""
    error = (values - np.average(values, weights=seen.weight)) * seen.weight
    products = (np.bincount(seen.state, error) ** 2).sum() - (error**2).sum()
    pairs = (np.bincount(seen.state, seen.weight) ** 2).sum() - (seen.weight**2).sum()
    return max(float(products / pairs), 0.0) if pairs > 1e-9 * (seen.weight**2).sum() else 0.0


def _persistence(rank: Floats, seen: Observed) -> float:
    """Return the correlation between the mean ranks of consecutive intervals."""
    error = np.bincount(seen.state, (rank - np.average(rank, weights=seen.weight)) * seen.weight)
    return float(ratio(error[1:] @ error[:-1], error @ error).clip(0, 0.9))
