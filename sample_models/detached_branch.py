"""A branch that never learns, as one line cuts the graph. The findings name that line."""

import torch
from torch import Tensor, nn


class TwoTowers(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.user = nn.Sequential(nn.Linear(8, width), nn.Tanh())
        self.item = nn.Sequential(nn.Linear(12, width), nn.Tanh())
        self.head = nn.Linear(2 * width, 1)

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        taste = self.user(user)
        traits = self.item(item).detach()  # Added for a plot, and never taken out.
        return self.head(torch.cat([taste, traits], dim=1)).squeeze(1)


def loss_fn(ratings: Tensor) -> Tensor:
    return nn.functional.mse_loss(ratings, torch.linspace(1, 5, len(ratings)))


model = TwoTowers()
example_inputs = (torch.randn(6, 8), torch.randn(6, 12))
