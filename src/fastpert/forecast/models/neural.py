"""Training and running the LSTM and the Transformer."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from fastpert._arrays import Floats
from fastpert.errors import InputError
from fastpert.forecast.examples import Batch, Examples
from fastpert.forecast.models import Predictor, Session, Weights, tamed
from fastpert.forecast.models.lstm import LSTM
from fastpert.forecast.models.transformer import Transformer
from fastpert.forecast.settings import Settings

_HEAD = 96
_PATIENCE = 3
_LEAST_STEPS = 100  # In an epoch, for which small data gets smaller batches.
_AT_ONCE = 2048


class Network(nn.Module):
    """A sequence encoder and its output. By default the window's features join in before that."""

    def __init__(self, shape: list[int], settings: Settings) -> None:
        super().__init__()
        steps, columns, features, horizon = shape
        self.body = (LSTM if settings.model == "lstm" else Transformer)(steps, columns, settings)
        layers: list[nn.Module] = [nn.Dropout(settings.dropout)]
        if features:
            layers += [
                nn.Linear(self.body.size + features, _HEAD),
                nn.ReLU(),
                nn.Linear(_HEAD, _HEAD // 2),
                nn.ReLU(),
            ]
        layers.append(nn.Linear(_HEAD // 2 if features else self.body.size, horizon))
        bounded = settings.model == "lstm" and settings.scaling == "minmax"  # Table II's sigmoid.
        self.head = nn.Sequential(*layers, *[nn.Sigmoid()] * bounded)

    def forward(self, sequence: Tensor, summary: Tensor) -> Tensor:
        return self.head(torch.cat([self.body(sequence), summary], dim=1))


def _device(name: str) -> torch.device:
    try:
        device = torch.device(
            ("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name
        )
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"device={name!r} is not available ({error}). Use 'cpu' or 'auto'."
        ) from None
    return device


def _tensors(batch: Batch, settings: Settings, device: torch.device) -> list[Tensor]:
    sequence = tamed(batch.sequence) if settings.scaling == "window" else batch.sequence
    return [torch.from_numpy(x).to(device) for x in (sequence, tamed(batch.summary))]


@torch.no_grad()
def _run(network: Network, inputs: list[Tensor]) -> Floats:
    parts = zip(*(x.split(_AT_ONCE) for x in inputs), strict=True)
    return torch.cat([network(*part) for part in parts]).cpu().numpy()


def fit(train: Examples, valid: Examples, settings: Settings, session: Session) -> Weights:
    device = _device(session.device)
    shape = [*train.batch.sequence.shape[1:], train.batch.summary.shape[1], train.target.shape[1]]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(settings.random_state)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(settings.random_state)
        weights = _train(
            Network(shape, settings).to(device), train, valid, settings, session, device
        )
    return weights | {"shape": np.array(shape)}


def _train(
    network: Network,
    train: Examples,
    valid: Examples,
    settings: Settings,
    session: Session,
    device: torch.device,
) -> Weights:
    inputs, later = (_tensors(part.batch, settings, device) for part in (train, valid))
    target, weight = (torch.from_numpy(x).to(device) for x in (train.target, train.weight))
    cyclic = settings.decay is None
    size = (
        min(settings.batch_size, max(16, len(train) // _LEAST_STEPS))
        if cyclic
        else settings.batch_size
    )
    steps = math.ceil(len(train) / size)
    optimiser = torch.optim.AdamW(
        network.parameters(), settings.learning_rate, weight_decay=0.05 * cyclic, fused=True
    )

    def rate(step: int) -> float:
        if settings.decay is not None:
            return settings.decay ** (step // steps)
        done = (step + 1) / (steps * settings.epochs + 1)
        return min(done / 0.1, (1 - done) / 0.9)

    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, rate)
    best: Weights = {}
    losses = []
    for epoch in range(1, settings.epochs + 1):
        network.train()
        for rows in torch.randperm(len(train)).to(device).split(size):
            error = network(*(x[rows] for x in inputs)) - target[rows]
            optimiser.zero_grad()
            (
                (error.abs() if settings.loss == "mae" else error.square()) * weight[rows]
            ).mean().backward()
            optimiser.step()
            schedule.step()
        losses.append(valid.loss(_run(network.eval(), later)))
        if not best or losses[-1] <= np.nanmin(losses):
            best = {
                name: array.cpu().numpy().copy() for name, array in network.state_dict().items()
            }
        session.report(epoch / settings.epochs, losses[-1])
        # The paper trains for its full number of epochs.
        if cyclic and len(losses) - np.argmin(losses) > _PATIENCE:
            break
    return best


def load(weights: Weights, settings: Settings, device: str) -> Predictor:
    where = _device(device)
    with torch.random.fork_rng([]):
        network = Network(weights["shape"].tolist(), settings)
    network.load_state_dict(
        {name: torch.tensor(array) for name, array in weights.items() if name != "shape"}
    )
    network.to(where).eval()
    return lambda batch: _run(network, _tensors(batch, settings, where))
