"""From replayed latencies to quantiles that hold on later data."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import special

from fastpert._arrays import Bools, Floats, Ints, ratio
from fastpert._sparse import summing

LEVELS = np.array([0, 0.05, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 1])
CONFIDENCE = 0.95  # Of upper bounds.
_SCORED = np.array([0.5, 0.75, 0.9, 0.95])
_KEPT_SPREADS = (1.0, 0.5, 0.2, 0.0)
_LEAST_SHOCK, _MOST_SHOCK = 0.1, 1.0
# A curve fits the few intervals that taught its top far better than it will fit the next ones.
_FEW_INTERVALS = 20
_CLEARLY_BETTER = 0.995
_NOISE_WIDTHS = 2  # Standard errors of miscoverage that are put down to chance.
_LARGEST_SHIFT = 1.5  # In log odds. More miscoverage than that is a change, and no bias.
_FLOOR = 1e-3  # Milliseconds, for logarithms.
_GOLDEN = (np.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Calibration:
    """How a replay is corrected. Every correction keeps latency rising with the slowdowns.

    Attributes:
        kept_spread: The share of added delay that stays with the request it was replayed on. The
            rest is shared out, as a queue makes every request wait alike.
        shock: The log standard deviation of added delay: equal readings don't stall alike.
        levels: The level to read from the replay for each of `LEVELS`.
        cohesion: How alike the errors of one interval's requests are, from 0 to 1.
        persistence: How alike the errors of one interval and the next are.
        common: The added delay, as a share of usual latency, that all but a few intervals stayed
            below. The part above it takes the shock twice.
    """

    kept_spread: float = 1.0
    shock: float = 0.0
    levels: Floats = field(default_factory=LEVELS.copy)
    cohesion: float = 0.0
    persistence: float = 0.0
    common: float | None = None

    @property
    def reshapes(self) -> bool:
        """Whether `reshaped` changes anything, and so needs the latencies of usual conditions."""
        return self.kept_spread < 1 or self.shock > 0

    def reshaped(self, latencies: Floats, usual: Floats) -> Floats:
        """Redistribute the delay that a state adds to usual conditions."""
        size = usual**0.25  # A longer request makes more calls, and waits at each.
        size = ratio(size, size.mean(axis=-1, keepdims=True), 1.0).astype(np.float32)
        normal = special.ndtri((np.arange(latencies.shape[-1]) + 0.5) * _GOLDEN % 1)
        shocks = np.exp(self.shock * normal).astype(np.float32)

        def shared(delay: Floats) -> Floats:
            mean = delay.mean(axis=-1, keepdims=True)
            return self.kept_spread * delay + (1 - self.kept_spread) * mean * size

        added = shared(np.maximum(latencies - usual, 0))
        if self.common is not None:
            added += (shocks - 1) * np.maximum(added - self.common * shared(usual), 0)
        return np.minimum(latencies, usual) + shocks * added

    def effective_size(self, traces: Floats, intervals: Floats) -> Floats:
        """Return how many independent requests some traces are worth."""
        intervals = np.maximum(intervals * (1 - self.persistence) / (1 + self.persistence), 1)
        return traces / (1 + self.cohesion * (ratio(traces, intervals, 1.0) - 1).clip(0))

    def replay_levels(self, quantiles: Floats, traces: Floats, intervals: Floats) -> Floats:
        """Return APIs by quantiles. A sample of n covers less than it seems to, by about 1 / 2n.

        Where whole intervals stall, the tail is a sample of intervals and not of requests.
        """
        size = np.minimum(traces, intervals) if self.shock else traces
        level = np.interp(quantiles, LEVELS, self.levels)
        tail = np.minimum(level, 1 - level)
        moved = (0.5 - tail) / (size[:, None] + 1)
        return 0.5 + np.sign(level - 0.5) * (0.5 - tail**2 / (tail + moved))


def upper_level(level: Floats, size: Floats) -> Floats:
    """Return the level whose quantile bounds `level`'s from above.

    The share of requests slower than the j-th slowest of n is about Gamma(j) / n. This finds the
    j, perhaps below 1, for which that share is within the tail with the wanted confidence.
    """
    tail, spread = (
        1 - level,
        size / level,
    )  # Dividing by the level makes Poisson's variance binomial.
    rank = special.gdtrib(1, CONFIDENCE, tail * spread)
    return 1 - np.fmax(np.exp(special.digamma(rank)) / spread, tail / 100)


def read_quantiles(ordered: Floats, levels: Floats, traces: Floats, tail: Floats) -> Floats:
    """Read sorted draws (states by APIs by draws) at levels (APIs by levels, or with states).

    Beyond what its `traces` resolve, an API's latency follows a power law of index `tail`.
    """
    draws = ordered.shape[-1]
    resolved = 1 - 0.5 / np.minimum(traces, draws)[:, None]
    level = np.broadcast_to(
        levels.clip(0.5 / draws, resolved), (*ordered.shape[:2], levels.shape[-1])
    )
    # One draw's latency is a noisy guide to how a quantile moves, so its neighbours join in.
    reach = np.minimum(
        2 * np.sqrt(level * (1 - level) * draws), 0.3 * np.minimum(level, 1 - level) * draws
    ).clip(0.5)
    totals = ordered.cumsum(axis=2, dtype=np.float64)

    def total_up_to(place: Floats) -> Floats:
        draw = place.astype(np.int64).clip(max=draws - 1)
        return np.take_along_axis(totals, draw, 2) - (draw + 1 - place) * np.take_along_axis(
            ordered, draw, 2
        )

    mean = (total_up_to(level * draws + reach) - total_up_to(level * draws - reach)) / (2 * reach)
    stretch = np.maximum((1 - resolved) / np.maximum(1 - levels, 1e-12), 1) ** tail[:, None]
    # Rounding to the draws' own precision keeps equal draws' quantiles equal.
    return mean.astype(np.float32).astype(np.float64) * stretch


def tail_index(ordered: Floats, traces: Floats) -> Floats:
    """Return Hill's estimate from each API's slowest twentieth, pulled to 1/4 if traces are few."""
    slowest = np.log(np.maximum(ordered[:, -max(2, ordered.shape[1] // 20) :], _FLOOR))
    index = (slowest - slowest[:, :1]).mean(axis=1, dtype=np.float64).clip(max=0.7)
    doubt = np.exp(-traces / 20)
    return index + doubt * (np.maximum(index, 0.25) - index)


@dataclass(frozen=True)
class Observed:
    """Requests to check a replay against; `later` marks those that the trees never saw."""

    state: Ints
    api: Ints
    latency: Floats
    weight: Floats
    later: Bools


def calibrate(latencies: Floats, usual: Floats, seen: Observed, intervals: int) -> Calibration:
    """Choose the corrections, given replays of some of the `intervals`, and of usual conditions.

    Stalls are too rare for the later data alone to show their shape, so all requests choose it.
    Levels are corrected on the later data only, by as much as they are off beyond chance.
    """
    best = _shocked(latencies, usual, seen, intervals)
    best = replace(best, kept_spread=_kept_spread(latencies, usual, seen, best.shock))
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


def _shocked(latencies: Floats, usual: Floats, seen: Observed, intervals: int) -> Calibration:
    """Return `shock`, from how far whole intervals lie from their replay, and `common`."""
    centre = np.log(np.maximum(latencies, _FLOOR)).mean(axis=2)[seen.state, seen.api]
    shock = np.sqrt(_shared_variance(np.log(np.maximum(seen.latency, _FLOOR)) - centre, seen))
    means, usual_means = latencies.mean(axis=2), usual.mean(axis=2)
    # Without a response to the metrics, no delay is ever added, and the replay is as recorded.
    if shock <= _LEAST_SHOCK or means.std(axis=0).sum() <= 0.02 * usual_means.sum():
        return Calibration()
    added = ratio(means - usual_means, usual_means).clip(0)[seen.state, seen.api]
    added = ratio(
        np.bincount(seen.state, seen.weight * added), np.bincount(seen.state, seen.weight)
    )
    common = float(np.quantile(added, max(1 - _FEW_INTERVALS / intervals, 0)))
    return Calibration(shock=float(min(shock, _MOST_SHOCK)), common=common)


def _kept_spread(latencies: Floats, usual: Floats, seen: Observed, shock: float) -> float:
    """Choose by pinball loss, with a single shock: these requests mostly taught the curves."""
    scale = ratio(seen.weight, usual[0].mean(axis=1)[seen.api])
    place = (_SCORED * latencies.shape[2]).astype(int)

    def loss(kept_spread: float) -> float:
        ordered = np.sort(Calibration(kept_spread, shock).reshaped(latencies, usual))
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
    jitter = (np.arange(len(below)) + 0.5) * _GOLDEN % 1
    return (below + jitter * (upto - below + 1)) / (ordered.shape[2] + 1)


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
