"""The model in the goldens. Its numbers are sums of powers of two, so every machine gets the same figures."""

import torch
from torch import nn


def pattern(*shape):
    return (torch.arange(torch.Size(shape).numel()) * 5 % 7 - 3).view(shape) / 4


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU())
        self.head = nn.Linear(36, 2)
        for parameter in self.parameters():
            parameter.data = pattern(*parameter.shape)

    def forward(self, image):
        maps = self.features(image)
        pooled = maps.sum(1).flatten(1)
        return self.head(pooled)


def loss(output):
    return output.square().mean()
