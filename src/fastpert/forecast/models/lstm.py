"""The paper's LSTM, with its optional convolution, second direction and further layers."""

import torch
from torch import Tensor, nn

from fastpert.forecast.settings import Settings


class LSTM(nn.Module):
    """Encodes a batch of sequences as one vector each, of `size` numbers."""

    def __init__(self, steps: int, columns: int, settings: Settings) -> None:
        super().__init__()
        self.convolution = (
            nn.Conv1d(columns, settings.filters, 3, padding="same") if settings.filters else None
        )
        self.lstm = nn.LSTM(
            settings.filters or columns,
            settings.units,
            settings.layers,
            batch_first=True,
            dropout=settings.dropout if settings.layers > 1 else 0,
            bidirectional=settings.bidirectional,
        )
        self.directions = 2 if settings.bidirectional else 1
        self.size = settings.units * self.directions

    def forward(self, sequence: Tensor) -> Tensor:
        if self.convolution is not None:
            sequence = self.convolution(sequence.transpose(1, 2)).relu().transpose(1, 2)
        hidden = self.lstm(sequence)[1][0]
        return torch.cat(list(hidden[-self.directions :]), dim=1)
