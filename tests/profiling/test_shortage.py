"""Running out of memory: the advice is followed, and must work."""

import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

MIB = 1 << 20


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 256), nn.Linear(256, 32)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.checkpointed = nn.ModuleList(Block() for _ in range(12)), False

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x


def fit(model, batch):
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(batch, 32).to("sim")).mean().backward()
        optimizer.step()


@pytest.mark.parametrize("record", [False, True])
@pytest.mark.parametrize("room", [9, 14.5])
def test_the_batch_and_the_checkpointing_that_it_advises_fit(train, sim, record, room):
    model = Deep().to("sim")
    sim.cap.value = sim.used.value + int(room * MIB)
    run = train(lambda: fit(model, 1024), pause=False, record=record)
    found = run("findings")["findings"][0]
    text = " ".join([found["message"], *found["details"]])
    assert all(words in text for words in ("asking for 1 MiB", "from tanh (test_shortage.py:", "in blocks.", "itself"))
    assert "12 Block modules (blocks.0 to blocks.11)" in found["hint"]
    batch = int(re.search(r"batch of about (\d+)", found["hint"])[1])
    run.close()

    def needs(batch, checkpointed=False):
        sim.reset()
        fresh = Deep().to("sim")
        fresh.checkpointed, start = checkpointed, sim.used.value
        sim.reset()
        fit(fresh, batch)
        return (sim.peak.value - start) / MIB

    assert needs(batch) < room < needs(batch * 3 // 2)
    saving = float(re.search(r"about ([\d.]+) MiB less", found["hint"])[1])
    assert needs(1024) - needs(1024, checkpointed=True) == pytest.approx(saving, rel=0.15)


@pytest.mark.parametrize(("width", "batch", "is_blamed"), [(1024, 2, False), (64, 16384, True)])
def test_a_guessed_input_is_blamed_only_if_it_is_the_cause(debug, sim, width, batch, is_blamed):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(3))).to("sim")
    x = torch.randn(batch, width).to("sim")
    sim.cap.value = sim.used.value + 6 * MIB
    run = debug(model, x, guessed=True, loss_fn=torch.sum)
    run.finish()
    found = run("findings")["findings"][0]
    assert "out of memory" in found["message"] and ("guessed" in found["message"]) == is_blamed
    assert is_blamed or (found["severity"], found["hint"][:8]) == ("error", "No batch")
