"""The mean of boosting and of a small perceptron, whose errors differ."""

import numpy as np
from sklearn.neural_network import MLPRegressor

from fastpert._arrays import Floats
from fastpert.forecast.examples import Batch, Examples
from fastpert.forecast.models import Predictor, Session, Weights, boosting, tamed
from fastpert.forecast.settings import Settings

_HIDDEN = (128, 64)
# Growing batches calm the steps, as a falling learning rate would.
_BATCH_SIZES = (128, 256, 256, 512, 512, 1024, 2048, 4096)
_LEAST_STEPS = 100  # In an epoch.
_SHARES = (0.5, 0.25, 0.75, 0)


def _perceptron(weights: Weights, inputs: Floats) -> Floats:
    for layer in range(len(_HIDDEN) + 1):
        inputs = (np.maximum(inputs, 0) if layer else inputs) @ weights[f"matrix{layer}"] + weights[
            f"bias{layer}"
        ]
    return inputs


def _fit_perceptron(train: Examples, valid: Examples, seed: int) -> Weights:
    rng, inputs, later = (
        np.random.default_rng(seed),
        tamed(train.batch.summary),
        tamed(valid.batch.summary),
    )
    chance = train.weight.min(axis=1).astype(np.float64) + 1e-12
    network = MLPRegressor(
        hidden_layer_sizes=_HIDDEN,
        alpha=0.05,
        learning_rate_init=0.002,
        shuffle=False,
        random_state=seed,
    )
    epochs = []
    for size in _BATCH_SIZES:
        # Drawing at even steps along the weights applies them with little noise.
        steps = (np.arange(len(train)) + rng.random()) / len(train) * chance.sum()
        rows = rng.permutation(np.searchsorted(chance.cumsum(), steps).clip(max=len(train) - 1))
        network.set_params(batch_size=min(size, len(train) // _LEAST_STEPS + 1, len(train)))
        network.partial_fit(inputs[rows], train.target[rows].squeeze())
        layers = enumerate(zip(network.coefs_, network.intercepts_, strict=True))
        epochs.append(
            {
                f"{name}{i}": array.copy()
                for i, layer in layers
                for name, array in zip(("matrix", "bias"), layer, strict=True)
            }
        )
    averages = [
        {
            name: np.mean([e[name] for e in epochs[max(0, end - 3) : end]], axis=0)
            for name in epochs[0]
        }
        for end in range(1, len(epochs) + 1)
    ]
    return min(averages, key=lambda weights: valid.loss(_perceptron(weights, later)))


def fit(train: Examples, valid: Examples, settings: Settings, session: Session) -> Weights:
    weights = boosting.fit(train, valid, settings, session) | _fit_perceptron(
        train, valid, settings.random_state
    )
    trees = boosting.load(weights, settings, session.device)(valid.batch)
    network = _perceptron(weights, tamed(valid.batch.summary))
    share = min(_SHARES, key=lambda share: valid.loss(trees + share * (network - trees)))
    return weights | {"share": np.array([share])}


def load(weights: Weights, settings: Settings, device: str) -> Predictor:
    boosted = boosting.load(weights, settings, device)

    def predict(batch: Batch) -> Floats:
        # In double precision, an origin's forecast doesn't depend on the batch that it is in.
        trees, network = (
            boosted(batch),
            _perceptron(weights, tamed(batch.summary).astype(np.float64)),
        )
        return trees + weights["share"] * (network - trees)

    return predict
