"""LightGBM with FastPERT's objective, and the choice of when to stop."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fastpert._arrays import Floats, spaced
from fastpert.latency.method import Method
from fastpert.latency.objective import Loss

_LEAST_ROUNDS = 20
_PATIENCE = {"deviance": 6, "squared": 30}
_BLOCKS = 12  # Stretches of the validation time that count as independent.


@dataclass(frozen=True)
class Problem:
    """Rows' features, the score that they start from, and their loss."""

    features: Floats
    start: Floats
    loss: Loss

    @property
    def can_split(self) -> bool:
        """Whether any feature varies."""
        highest = np.nanmax(self.features, axis=0, initial=-np.inf)
        return bool((highest > np.nanmin(self.features, axis=0, initial=np.inf)).any())


class Boosting:
    """Trees on top of a start score, grown in stages. A `valid` problem stops them early."""

    def __init__(
        self,
        train: Problem,
        valid: Problem | None,
        settings: dict[str, Any],
        method: Method,
        bar: Any,
    ) -> None:
        import lightgbm

        self.train, self.valid, self.method, self.bar = train, valid, method, bar
        # With curvature summing to 1, penalties are shares of the data, whatever its weights.
        gradient, curvature = train.loss.derivatives(train.start)
        self._scale = len(train.start) / max(curvature.sum(), np.finfo(float).tiny)
        chance = self._scale * train.loss.chance_gain(gradient, curvature)
        params: dict[str, Any] = settings | {
            "objective": "none",
            "metric": "none",
            "learning_rate": method.learning_rate,
            "num_leaves": int(method.num_leaves),
            "lambda_l2": settings.get("lambda_l2", 0) * len(train.start),
            "min_gain_to_split": settings.get("min_gain_to_split", 0) * chance,
            "min_data_in_bin": 1,
            "min_data_per_group": 1,
            "feature_pre_filter": False,
            # OpenMP's threads spin as they wait: on a busy machine, 300 times as long.
            # The number is one for the whole process, so nothing else in a fit may raise it.
            "num_threads": 1,
            "seed": method.random_state,
            "deterministic": True,
            "force_col_wise": True,
            "verbosity": -1,
        }
        categorical = params.pop("categorical_feature")
        dataset = partial(lightgbm.Dataset, params=params, categorical_feature=categorical)
        data = dataset(train.features, init_score=train.start)
        self.booster = lightgbm.Booster(params, data)
        self._grown, self._stuck, self._history = 0, False, list[Floats]()
        if valid is not None:
            later = dataset(valid.features, init_score=valid.start, reference=data)
            self.booster.add_valid(later, "latest")
            self._watch(valid.start, None)

    def grow(self, rounds: int) -> int:
        """Grow trees up to so many in all, and return how many to use."""
        self.booster.reset_parameter({"verbosity": -1})  # LightGBM keeps its log level per thread.
        best = 0
        while self._grown < rounds and not self._stuck:
            self._stuck = self.booster.update(fobj=self._objective)
            self._grown += 1
            self.bar.update()
            if self.valid is not None:
                self.booster.eval_valid(self._watch)
                best = _best_round(self._history, self.method)
                if self._grown - best >= _PATIENCE[self.method.loss]:
                    break
        return min(rounds, self.booster.current_iteration()) if self.valid is None else best

    def _objective(self, score: Floats, _: Any) -> tuple[Floats, Floats]:
        gradient, curvature = self.train.loss.derivatives(score)
        return gradient * self._scale, curvature * self._scale

    def _watch(self, score: Floats, _: Any) -> tuple[str, float, bool]:
        assert self.valid is not None
        losses = self.valid.loss.group_losses(score)
        blocks = spaced(len(losses), _BLOCKS)
        self._history.append(np.add.reduceat(losses, blocks - blocks[0]))
        return "end to end", float(losses.sum()), False


def least_rounds(method: Method) -> int:
    """Return how many trees may grow whatever validation says.

    Slowdowns come in rare episodes, and a validation period without one can't reward the trees
    that learned them.
    """
    return min(int(method.n_estimators), _LEAST_ROUNDS) if method.loss == "deviance" else 0


def _best_round(history: list[Floats], method: Method) -> int:
    """Return the round with the least validation loss or, by default, the first as good as that."""
    losses = np.array(history)
    if method.loss == "squared":
        return int(losses.sum(axis=1).argmin())
    least = min(least_rounds(method), len(losses) - 1)
    worse = losses[least:] - losses[least + losses[least:].sum(axis=1).argmin()]
    noise = np.sqrt(worse.shape[1]) * worse.std(axis=1)
    return least + int((worse.sum(axis=1) <= noise).argmax())
