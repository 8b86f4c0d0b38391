"""A stack of sigmoids whose gradient fades layer by layer. Run backward and look at the gradients."""

import torch
from torch import Tensor, nn


class DeepSigmoid(nn.Module):
    def __init__(self, width: int = 24, depth: int = 10) -> None:
        super().__init__()
        # A sigmoid's slope is at most 1/4, and nothing here makes up for it.
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Sigmoid()) for _ in range(depth)))
        self.head = nn.Linear(width, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x))


def loss_fn(logits: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, torch.arange(len(logits)) % 3)


model = DeepSigmoid()
example_inputs = (torch.randn(16, 24),)
