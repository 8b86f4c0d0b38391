"""A Linear built for the wrong flattened size. Press c to see which op gave its input that size."""

import torch
from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 16, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        self.head = nn.Linear(16 * 8 * 8, 10)  # 32 / 2 / 2 forgets that each unpadded convolution trims 4 pixels.

    def forward(self, image: Tensor) -> Tensor:
        maps = self.features(image)
        flat = maps.flatten(1)
        return self.head(flat)


model = Classifier()
example_inputs = (torch.rand(4, 3, 32, 32),)
