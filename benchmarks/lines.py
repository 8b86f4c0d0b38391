"""What tracing lines adds to a recorded forward pass."""

import statistics
import time

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from tests.support import Driver

ROUNDS = 5


class Cell(nn.Module):
    def forward(self, x):
        return x.neg()


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.cell = nn.Linear(8, 8), Cell()

    def forward(self, x):
        x = self.first(x)
        for _ in range(3000):
            x = self.cell(x)
        return x


def seconds(model, x, traced):
    run = Driver.of_model(model, x)
    run.session.run.engine.settings.lines = traced
    start = time.perf_counter()
    run("continue")
    taken = time.perf_counter() - start
    run.close()
    return taken


def main():
    workloads = {
        "GPT-2 small, 1x128": (GPT2LMHeadModel(GPT2Config()), torch.randint(1000, (1, 128))),
        "3,000 calls of one tiny op": (Loop(), torch.randn(4, 8)),
    }
    for name, (model, x) in workloads.items():
        ratios = [seconds(model, x, True) / seconds(model, x, False) for _ in range(ROUNDS + 1)][1:]
        print(f"{name}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
