"""FastPERT's loss as a LightGBM objective: an end-to-end term plus λ times a task term.

Both losses work on grouped data. `paths` takes rows to the mean latency of groups of equal
requests, of which there are `requests`; a row stands for `tasks` tasks with mean delay `delay`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fastpert._arrays import Floats, ratio

_TINY = 1e-9
_LEAST_EXCESS = 0.05
_MOST_VARIANCE = 3  # Of one task's delay, relative to its mean.


@dataclass
class Loss:
    """What the two losses share. `reroute` gives ProjectPERT's paths for new delays."""

    paths: sparse.csr_array
    requests: Floats
    latency: Floats
    tasks: Floats
    delay: Floats
    task_weight: float
    reroute: Callable[[Floats], sparse.csr_array] | None = None

    def _paths(self, predicted: Floats) -> sparse.csr_array:
        return self.paths if self.reroute is None else self.reroute(predicted)

    def group_losses(self, score: Floats) -> Floats:
        """Return each group's end-to-end loss, which is what early stopping watches."""
        raise NotImplementedError

    def derivatives(self, score: Floats) -> tuple[Floats, Floats]:
        """Return the gradient, and a diagonal that bounds the Hessian from above."""
        raise NotImplementedError

    def chance_gain(self, gradient: Floats, curvature: Floats) -> float:
        """Return what a split gains by fitting noise alone."""
        return 0.0


class SquaredLoss(Loss):
    """The paper's equation 11. A score is a delay in milliseconds."""

    def group_losses(self, score: Floats) -> Floats:
        return self.requests * (self._paths(score) @ score - self.latency) ** 2

    def derivatives(self, score: Floats) -> tuple[Floats, Floats]:
        paths, weight = self._paths(score), self.task_weight * self.tasks
        gradient = paths.T @ (self.requests * (paths @ score - self.latency))
        # The true diagonal would let every task of a trace correct the same residual at once,
        # and boosting would diverge. Row sums bound the whole matrix.
        curvature = paths.T @ (self.requests * paths.sum(axis=1))
        return 2 * (gradient + weight * (score - self.delay)), 2 * (curvature + weight)


@dataclass
class DevianceLoss(Loss):
    """Half the Poisson deviance. A score is a log slowdown, and delays are relative to usual.

    Its minimum is at the mean, unlike squared log error's. A group or row that took more than its
    bound times the prediction is a stall, and pulls no harder than one at the bound.
    """

    group_bound: Floats | float = np.inf
    row_bound: Floats | float = np.inf
    row_size: Floats | float = np.inf

    def chance_gain(self, gradient: Floats, curvature: Floats) -> float:
        # Residuals also hold what there is to learn, so sampling alone bounds their noise.
        sampling = _MOST_VARIANCE * (curvature**2 / self.row_size).sum()
        return float(ratio(np.minimum(gradient @ gradient, sampling), curvature.sum()))

    def group_losses(self, score: Floats) -> Floats:
        slowdown = np.exp(score)
        return self.requests * deviance(self.latency, self._paths(slowdown) @ slowdown)

    def derivatives(self, score: Floats) -> tuple[Floats, Floats]:
        slowdown = np.exp(score)
        paths, weight = self._paths(slowdown), self.task_weight * self.tasks
        of_groups = _pull(self.latency / (paths @ slowdown + _TINY), self.group_bound)
        back = paths.T
        gradient, curvature = (
            slowdown * (back @ (self.requests * of_group) + weight * of_row)
            for of_group, of_row in zip(
                of_groups, _pull(self.delay / slowdown, self.row_bound), strict=True
            )
        )
        return gradient, curvature


def deviance(observed: Floats, predicted: Floats) -> Floats:
    """Return half the Poisson deviance of each pair."""
    return observed * np.log((observed + _TINY) / (predicted + _TINY)) - observed + predicted


def _pull(excess: Floats, bound: Floats | float) -> tuple[Floats, Floats]:
    """Return a gradient, and the curvature that makes Newton's step log(excess).

    So a leaf of nothing but stalls, which the metrics then explain, still takes a full step.
    """
    gradient, step = 1 - np.minimum(excess, bound), -np.log(np.maximum(excess, _LEAST_EXCESS))
    curvature = np.minimum(gradient, 1 - _LEAST_EXCESS)
    return gradient, np.divide(curvature, step, out=np.ones(len(step)), where=step != 0)
