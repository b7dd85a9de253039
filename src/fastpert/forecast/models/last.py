"""The last value, repeated."""

import numpy as np

from fastpert.forecast.examples import Examples
from fastpert.forecast.models import Predictor, Session, Weights
from fastpert.forecast.settings import Settings


def fit(train: Examples, valid: Examples, settings: Settings, session: Session) -> Weights:
    return {"change": np.zeros(train.target.shape[1])}


def load(weights: Weights, settings: Settings, device: str) -> Predictor:
    return lambda batch: np.tile(weights["change"], (len(batch), 1))
