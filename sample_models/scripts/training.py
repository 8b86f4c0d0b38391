"""A training run to watch: one bad batch, and then a block whose learning rate never stops rising."""

import sys
import time

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Forecaster(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.embed = nn.Linear(8, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(4)))
        self.head = nn.Linear(width, 1)

    def forward(self, readings):
        return self.head(self.blocks(self.embed(readings)))


def batch(size):
    readings = torch.randn(size, 8)
    return readings, readings[:, :4].sin().sum(1, keepdim=True) + 0.05 * torch.randn(size, 1)


torch.manual_seed(0)
model = Forecaster()
late = list(model.blocks[2].parameters())
rest = [parameter for name, parameter in model.named_parameters() if not name.startswith("blocks.2.")]
optimizer = torch.optim.SGD([{"params": rest}, {"params": late}], lr=0.01, momentum=0.9)
rates = [lambda step: min(1, (step + 1) / 50), lambda step: min(1, (step + 1) / 50) * 1.04 ** max(0, step - 700)]
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rates)
for step in range(1200):
    if sys.stdout.isatty():
        time.sleep(0.03)  # Slow enough to watch.
    readings, wanted = batch(64)
    if step == 300:
        wanted[5] *= 12  # In the wrong unit.
    loss = nn.functional.mse_loss(model(readings), wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    if step % 100 == 99:
        with torch.no_grad():
            readings, wanted = batch(512)
            print(f"step {step}: held-out loss {nn.functional.mse_loss(model(readings), wanted):.4f}")
