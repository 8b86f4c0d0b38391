import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.act(self.norm(self.conv(x)))
        return self.act(y + x)


class Crop(nn.Module):
    def forward(self, x):
        return x[:, 1:, ::2].transpose(1, 3)


class Net(nn.Module):
    """In-place writes, a shared module, a strided view and dropout. Every instance has the same weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.blocks = nn.Sequential(Block(), Block())
        self.crop = Crop()
        self.drop = nn.Dropout(0.25)
        self.head = nn.Linear(3, 5)

    def forward(self, image):
        return self.head(self.drop(self.crop(self.blocks(self.stem(image)))))


def image():
    return torch.randn(2, 3, 8, 6, generator=torch.Generator().manual_seed(1))


def square(output):
    return output.square().mean()
