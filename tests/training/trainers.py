"""Small training scripts for going back in, and what plain PyTorch makes of them."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn import functional


class Tied(nn.Module):
    """Dropout, BatchNorm, a tied weight, and a counter that the output depends on."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.norm = nn.Embedding(12, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.drop, self.head = nn.Dropout(0.2), nn.Linear(8, 12, bias=False)
        self.calls = 0

    def forward(self, tokens, gain):
        self.calls += 1
        hidden = self.drop(self.norm(self.mix(self.embed(tokens) * gain)).relu())
        return self.head(hidden) * (1 + 0.01 * self.calls)


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01, foreach=False)


@dataclass
class Trainer:
    """Calling it is the script. `skip` and `rollback` make plain PyTorch do what those commands should, at `at`."""

    device: str = "cpu"
    steps: int = 16
    scaled: bool = False
    accumulate: int = 1
    closure: bool = False
    make_optimizer: Any = adam
    poison: int | None = None  # The step whose batch holds a NaN.
    at: int | None = None
    rollback: int | None = None
    seen: dict = field(default_factory=dict)  # By step.

    def __call__(self):
        torch.manual_seed(1)
        model = self.model = Tied().to(self.device)
        model.head.weight = model.embed.weight
        optimizer = self.optimizer = self.make_optimizer(model.parameters())
        scaler = torch.amp.GradScaler(self.device, 1024.0, enabled=self.scaled)
        for step in range(self.steps):
            if step == self.rollback:
                kept = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            dropped = self.at is not None and step // self.accumulate == self.at // self.accumulate
            if self.closure and not dropped:
                optimizer.step(closure=lambda step=step: self._backward(step, scaler))
            else:
                self._backward(step, scaler)
            if (step + 1) % self.accumulate:
                continue
            if self.scaled:
                scaler.unscale_(optimizer)
            if not (dropped or self.closure):
                scaler.step(optimizer)
            elif dropped and self.rollback is not None:
                model.load_state_dict(kept[0])
                optimizer.load_state_dict(kept[1])
            scaler.update()
            optimizer.zero_grad()
        self.end = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], torch.rand(3), model.calls])

    def _backward(self, step, scaler):
        tokens, labels = torch.randint(12, (2, 16)).to(self.device)
        gain = torch.full((16, 1), torch.nan if step == self.poison else 1.0).to(self.device)
        weight, before = self.model.mix.weight, self.model.mix.weight.grad
        before = None if before is None else before.clone()
        with torch.autocast(self.device, torch.bfloat16, enabled=self.scaled):
            logits = self.model(tokens, gain=gain)
            noisy = functional.dropout(logits.float(), 0.1)
            loss = functional.cross_entropy(noisy, labels) + 1e-3 * weight.square().sum()
        final = scaler.scale(loss / self.accumulate)
        final.backward()
        own = weight.grad.cpu().clone() if before is None else None
        self.seen[step] = {"out": logits.detach().cpu(), "loss": final.item(), "weight": weight.detach().cpu().clone()}
        self.seen[step] |= {"grad": own, "mean": self.model.norm.running_mean.cpu().clone()}
        return loss


def plainly(**settings):
    trainer = Trainer(**settings)
    trainer()
    return trainer


def assert_same_bits(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
