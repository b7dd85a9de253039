"""LightGBM with FastPERT's objective, and the choice of when to stop."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fastpert._arrays import Floats, spaced
from fastpert.latency.method import Method
from fastpert.latency.objective import Loss

if TYPE_CHECKING:
    import lightgbm

_LEAST_ROUNDS = 35
_PATIENCE = {"deviance": 10, "squared": 30}
_BLOCKS = 12  # Stretches of the validation time that count as independent.


@dataclass(frozen=True)
class Problem:
    """Rows' features, the score that they start from, and their loss."""

    features: Floats
    start: Floats
    loss: Loss


def boost(
    train: Problem,
    valid: Problem | None,
    rounds: int,
    settings: dict[str, Any],
    method: Method,
    bar: Any,
) -> tuple["lightgbm.Booster | None", int]:
    """Grow trees on top of the start score. Return them, and how many to use."""
    import lightgbm

    if (
        not rounds
        or not (
            np.nanmax(train.features, axis=0, initial=-np.inf)
            > np.nanmin(train.features, axis=0, initial=np.inf)
        ).any()
    ):
        return None, 0
    # Scaled so that curvature sums to 1, penalties are shares of the data, whatever its weights.
    total = max(train.loss.derivatives(train.start)[1].sum(), np.finfo(float).tiny)

    def objective(score: Floats, _: Any) -> tuple[Floats, Floats]:
        gradient, curvature = train.loss.derivatives(score)
        return gradient * (len(score) / total), curvature * (len(score) / total)

    params: dict[str, Any] = settings | {
        "objective": "none",
        "metric": "none",
        "learning_rate": method.learning_rate,
        "num_leaves": int(method.num_leaves),
        "lambda_l2": settings.get("lambda_l2", 0) * len(train.start),
        "min_data_in_bin": 1,
        "min_data_per_group": 1,
        "feature_pre_filter": False,
        # OpenMP's threads wait for each other by spinning: on a busy machine, 300 times as long.
        "num_threads": 1,
        "seed": method.random_state,
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }
    categorical = params.pop("categorical_feature")
    dataset = partial(lightgbm.Dataset, params=params, categorical_feature=categorical)
    data = dataset(train.features, init_score=train.start)
    booster = lightgbm.Booster(params, data)
    history: list[Floats] = []

    def watch(score: Floats, _: Any) -> tuple[str, float, bool]:
        assert valid is not None
        losses = valid.loss.group_losses(score)
        history.append(
            np.add.reduceat(losses, spaced(len(losses), _BLOCKS) - spaced(len(losses), _BLOCKS)[0])
        )
        return "end to end", float(losses.sum()), False

    if valid is not None:
        booster.add_valid(dataset(valid.features, init_score=valid.start, reference=data), "latest")
        watch(valid.start, None)
    for done in range(1, rounds + 1):
        stuck = booster.update(fobj=objective)
        bar.update()
        if valid is not None:
            booster.eval_valid(watch)
        if stuck or (history and done - _best_round(history, method) >= _PATIENCE[method.loss]):
            break
    return booster, _best_round(history, method) if history else rounds


def _best_round(history: list[Floats], method: Method) -> int:
    """Return the round with the least validation loss or, by default, the first as good as that.

    Slowdowns come in rare episodes, and a validation period without one can't reward the trees
    that learned them. So the default always grows some, and more only for a gain beyond noise.
    """
    losses = np.array(history)
    if method.loss == "squared":
        return int(losses.sum(axis=1).argmin())
    least = min(_LEAST_ROUNDS, len(losses) - 1)
    worse = losses[least:] - losses[least + losses[least:].sum(axis=1).argmin()]
    noise = np.sqrt(worse.shape[1]) * worse.std(axis=1)
    return least + int((worse.sum(axis=1) <= noise).argmax())
