"""From replayed latencies to quantiles, with the corrections that `calibrating` chose."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

from fastpert._arrays import Floats, ratio

LEVELS = np.array([0, 0.05, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 1])
CONFIDENCE = 0.95  # Of upper bounds.
_FLOOR = 1e-3  # Milliseconds.
_GOLDEN = (np.sqrt(5) - 1) / 2


def log_ms(latency: Floats) -> Floats:
    """Return the logarithm of latencies, some of which may be 0."""
    return np.log(np.maximum(latency, _FLOOR))


def scattered(count: int) -> Floats:
    """Return numbers between 0 and 1, of which any run is spread evenly."""
    return (np.arange(count) + 0.5) * _GOLDEN % 1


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
            below.
        rare_shock: Like `shock`, for the part above `common`. Format version 3 has None, for twice
            the shock.
        centred: Whether the shock keeps the mean of added delay. Before format version 5, it kept
            the median.
    """

    kept_spread: float = 1.0
    shock: float = 0.0
    levels: Floats = field(default_factory=LEVELS.copy)
    cohesion: float = 0.0
    persistence: float = 0.0
    common: float | None = None
    rare_shock: float | None = None
    centred: bool = False

    @property
    def reshapes(self) -> bool:
        """Whether `reshaped` changes anything, and so needs the latencies of usual conditions."""
        return self.kept_spread < 1 or self.shock > 0 or self.common is not None

    def reshaped(self, latencies: Floats, usual: Floats) -> Floats:
        """Redistribute the delay that a state adds to usual conditions."""
        size = usual**0.25  # A longer request makes more calls, and waits at each.
        size = ratio(size, size.mean(axis=-1, keepdims=True), 1.0).astype(np.float32)
        normal = special.ndtri(scattered(latencies.shape[-1])).astype(np.float32)

        def shared(delay: Floats) -> Floats:
            mean = delay.mean(axis=-1, keepdims=True)
            return self.kept_spread * delay + (1 - self.kept_spread) * mean * size

        added = shared(np.maximum(latencies - usual, 0))
        if self.common is not None:
            more = self.shock if self.rare_shock is None else self.rare_shock - self.shock
            added += np.expm1(more * normal) * np.maximum(added - self.common * shared(usual), 0)
        shocks = np.exp(self.shock * (normal - self.centred * self.shock / 2))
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
    slowest = log_ms(ordered[:, -max(2, ordered.shape[1] // 20) :])
    index = (slowest - slowest[:, :1]).mean(axis=1, dtype=np.float64).clip(max=0.7)
    doubt = np.exp(-traces / 20)
    return index + doubt * (np.maximum(index, 0.25) - index)
