"""An LSTM that forecasts noisy waves: 1-D signals, and a module that returns a nested tuple."""

import torch
from torch import Tensor, nn


class Forecaster(nn.Module):
    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.smooth = nn.Conv1d(1, 4, 7, padding=3)
        self.lstm = nn.LSTM(4, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, 1)

    def forward(self, wave: Tensor) -> Tensor:
        states, _ = self.lstm(self.smooth(wave).transpose(1, 2))
        return self.head(states[:, -1]).squeeze(1)


time = torch.linspace(0, 12, 97)
waves = torch.sin(time * torch.tensor([[1.0], [1.7], [2.6]])) + 0.1 * torch.randn(3, 97)


def loss_fn(forecast: Tensor) -> Tensor:
    return nn.functional.mse_loss(forecast, waves[:, -1].to(forecast))


model = Forecaster()
example_inputs = (waves[:, None, :-1],)
