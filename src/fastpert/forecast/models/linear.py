"""Ridge regression on the window's features, with the penalty chosen on validation data."""

import numpy as np

from fastpert._arrays import Floats
from fastpert.forecast.examples import Batch, Examples
from fastpert.forecast.models import Predictor, Session, Weights
from fastpert.forecast.settings import Settings

_PENALTIES = (1e-5, 1e-3, 1e-2, 1e-1, 1, 10)
_LARGEST_INPUT = 30


def _inputs(batch: Batch) -> Floats:
    return np.column_stack(
        [batch.summary.clip(-_LARGEST_INPUT, _LARGEST_INPUT), np.ones(len(batch))]
    )


def fit(train: Examples, valid: Examples, settings: Settings, session: Session) -> Weights:
    inputs, later = _inputs(train.batch), _inputs(valid.batch)
    weight = train.weight / (train.weight.sum(axis=0) + 1e-12)
    grams = np.stack([inputs.T @ (inputs * column[:, None]) for column in weight.T])
    moments = (inputs.T @ (weight * train.target)).T[..., None]
    fits = [
        np.linalg.solve(grams + p * np.eye(inputs.shape[1]), moments)[..., 0].T for p in _PENALTIES
    ]
    best = min(fits, key=lambda coefficients: valid.loss(later @ coefficients))
    session.report(1, valid.loss(later @ best))
    return {"coefficients": best}


def load(weights: Weights, settings: Settings, device: str) -> Predictor:
    return lambda batch: _inputs(batch) @ weights["coefficients"]
