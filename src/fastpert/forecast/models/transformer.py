"""The paper's Transformer: an encoder over the metrics, and a decoder over the past targets."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastpert.forecast.settings import Settings

_PATCH = 6  # Steps in a token. Attention over single steps costs far more and gains nothing.


class Attention(nn.Module):
    """Attention whose heads have a size of their own, as width 8 with 10 heads needs."""

    batch_first = (
        False  # Keeps PyTorch's layers off their fused path, which assumes their own class.
    )

    def __init__(self, width: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.heads = heads
        self.inward = nn.ModuleList(nn.Linear(width, heads * head_size) for _ in range(3))
        self.outward = nn.Linear(heads * head_size, width)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, **_: Any) -> tuple[Tensor, None]:
        query, key, value = (
            project(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for project, x in zip(self.inward, (query, key, value), strict=True)
        )
        attended = functional.scaled_dot_product_attention(query, key, value)
        return self.outward(attended.transpose(1, 2).flatten(2)), None


class Transformer(nn.Module):
    """Encodes a batch of sequences as one vector each, of `size` numbers."""

    def __init__(self, steps: int, columns: int, settings: Settings) -> None:
        super().__init__()
        width = settings.units
        self.patch = _PATCH if settings.scaling == "window" else 1
        self.padding = -steps % self.patch
        tokens = (steps + self.padding) // self.patch
        self.metrics, self.targets = (nn.Linear(n * self.patch, width) for n in (columns, 1))
        angle = torch.arange(tokens)[:, None] / 10_000 ** (torch.arange(width) // 2 * 2 / width)
        self.position = nn.Buffer(
            torch.where(torch.arange(width) % 2 == 0, angle.sin(), angle.cos()), persistent=False
        )
        self.encoder = nn.Sequential(
            *(_layer(nn.TransformerEncoderLayer, settings) for _ in range(settings.layers))
        )
        self.decoder = nn.ModuleList(
            _layer(nn.TransformerDecoderLayer, settings) for _ in range(settings.decoder_layers)
        )
        self.size = tokens * width

    def forward(self, sequence: Tensor) -> Tensor:
        patches = functional.pad(sequence, (0, 0, self.padding, 0)).unflatten(1, (-1, self.patch))
        memory = self.encoder(self.metrics(patches.flatten(2)) + self.position)
        state = self.targets(patches[..., 0]) + self.position
        for layer in self.decoder:
            state = layer(state, memory)
        return state.flatten(1)


def _layer(kind: Any, settings: Settings) -> nn.Module:
    width, own_heads = settings.units, settings.head_size
    layer = kind(
        width,
        1 if own_heads else settings.heads,
        2 * width,
        settings.dropout,
        batch_first=True,
        norm_first=not own_heads,
    )
    for name in ("self_attn", "multihead_attn") if own_heads else ():
        if hasattr(layer, name):
            setattr(layer, name, Attention(width, settings.heads, own_heads or 0))
    return layer
