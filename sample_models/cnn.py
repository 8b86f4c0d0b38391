"""A residual CNN on a drawn picture. Press 2 to see its feature maps."""

import torch
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.norm1(self.conv1(x)))
        y = self.norm2(self.conv2(y))
        return self.relu(y + self.shortcut(x))


class ShapeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1, bias=False)
        self.blocks = nn.Sequential(Block(8, 8), Block(8, 16, stride=2))
        self.head = nn.Linear(16, 3)
        edges = torch.tensor([[1.0, 0.0, -1.0], [2.0, 0.0, -2.0], [1.0, 0.0, -1.0]]) / 8
        with torch.no_grad():  # Two edge detectors and three colour filters, so that the first maps are easy to read.
            self.stem.weight[0], self.stem.weight[1] = edges, edges.T
            self.stem.weight[2:5] = (1.5 * torch.eye(3) - 0.5)[..., None, None] / 9

    def forward(self, image: Tensor) -> Tensor:
        features = self.blocks(self.stem(image))
        return self.head(features.mean((2, 3)))


def draw(size: int = 48) -> Tensor:
    """A red disc, a green square and a blue triangle."""
    y, x = torch.meshgrid(torch.linspace(0, 1, size), torch.linspace(0, 1, size), indexing="ij")
    disc = (x - 0.28) ** 2 + (y - 0.3) ** 2 < 0.04
    square = ((x - 0.74).abs() < 0.16) & ((y - 0.3).abs() < 0.16)
    triangle = (y < 0.92) & ((x - 0.5).abs() < y - 0.58)
    return torch.stack([disc, square, triangle]) * 0.9 + 0.05


def loss_fn(logits: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, torch.tensor([0, 1]))


model = ShapeNet()
example_inputs = (torch.stack([draw(), draw().flip(0, 1)]),)
