"""LightGBM on the window's features, a booster per step."""

from functools import partial

import lightgbm
import numpy as np

from fastpert._arrays import Floats
from fastpert._kernels import in_threads
from fastpert.forecast.examples import Batch, Examples
from fastpert.forecast.models import Predictor, Session, Weights
from fastpert.forecast.settings import Settings

_CHECK_ROUNDS, _PATIENCE = 10, 3


def fit(train: Examples, valid: Examples, settings: Settings, session: Session) -> Weights:
    params = {
        "learning_rate": settings.learning_rate,
        "num_leaves": max(2, settings.units),
        "min_data_in_leaf": int(np.clip(len(train) // 200, 10, 200)),
        "max_bin": 63,
        "feature_fraction": 0.5,
        "num_threads": 1,  # The steps run side by side, which suffers less from a busy machine.
        "seed": settings.random_state,
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }
    bins = lightgbm.Dataset(train.batch.summary, params=params).construct()
    boosters = []
    for target, weight in zip(train.target.T.copy(), train.weight.T.copy(), strict=True):
        data = bins.subset(list(range(len(train))), params).construct()
        data.set_label(target).set_weight(weight + 1e-9)
        boosters.append(lightgbm.Booster(params, data))
    output, losses, rounds = np.zeros(valid.target.shape), list[float](), list[int]()

    def grow(booster: lightgbm.Booster, more: int) -> Floats:
        """Add some trees, and return what they add to the validation output."""
        booster.reset_parameter({"verbosity": -1})  # LightGBM keeps its log level per thread.
        before = booster.current_iteration()
        for _ in range(more):
            booster.update()
        if booster.current_iteration() == before:
            return np.zeros(len(valid))
        return np.asarray(booster.predict(valid.batch.summary, before, num_threads=1))

    for begin in range(0, settings.epochs, _CHECK_ROUNDS):
        end = min(begin + _CHECK_ROUNDS, settings.epochs)
        output += np.column_stack(
            list(in_threads(partial(grow, more=end - begin), boosters, per_core=2))
        )
        losses, rounds = [*losses, valid.loss(output)], [*rounds, end]
        session.report(end / settings.epochs, losses[-1])
        if len(losses) - np.argmin(losses) > _PATIENCE:
            break
    texts = (booster.model_to_string(rounds[np.argmin(losses)]) for booster in boosters)
    return {
        f"booster{step}": np.frombuffer(text.encode(), np.uint8) for step, text in enumerate(texts)
    }


def load(weights: Weights, settings: Settings, device: str) -> Predictor:
    steps = sum(name.startswith("booster") for name in weights)
    boosters = [
        lightgbm.Booster(model_str=weights[f"booster{i}"].tobytes().decode()) for i in range(steps)
    ]

    def predict(batch: Batch) -> Floats:
        # Parts of a large batch already run side by side.
        return np.column_stack(
            [booster.predict(batch.summary, num_threads=1) for booster in boosters]
        )

    return predict
