"""What the ranks of a job do with tensors, on each device. Two ranks take turns in this process, and share a store."""

import pytest
import torch
from torch import distributed, nn
from torch.testing._internal.distributed import fake_pg  # noqa: F401 - it registers the backend.

from tdebug.protocol.options import Refusal
from tdebug.tensors import c10d, devices


@pytest.fixture
def ranks(train, monkeypatch):
    """`ranks(script)` gives each rank's findings."""
    monkeypatch.setattr(c10d, "default_groups_made", lambda: 0)
    store = distributed.HashStore()

    def run(script):
        found = []
        for rank in range(2):
            distributed.init_process_group("fake", rank=rank, world_size=2, store=store)
            try:
                driver = train(lambda rank=rank: script(rank), pause=False)
                found.append([each for each in driver("findings")["findings"] if each["kind"] == "replica-drift"])
                driver.close()
            finally:
                distributed.destroy_process_group()
        return found

    return run


def fit(device, steps, each=lambda step, model: None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 1)).to(device)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.001), torch.randn(8, 4).to(device)
    for step in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        each(step, model)


@pytest.mark.parametrize("at", [None, 4, 40])
def test_the_first_step_and_parameter_are_named(ranks, device, at):
    def script(rank):
        def decay(step, model):
            if (step, rank) == (at, 1):
                model[2].weight.data.mul_(0.999)

        fit(device, 70, decay)

    first, second = ranks(script)
    assert first == [] and [finding["step"] for finding in second] == ([] if at is None else [at])
    assert at != 4 or "The first parameter that differs is 2.weight." in second[0]["message"]


def test_it_adds_no_wait_for_the_device(ranks, sim):
    counts = []
    ranks(lambda rank: fit("sim", 12, lambda step, model: counts.append(sim.reads.value)))
    assert counts[-1] - counts[-9] == 8


def test_a_device_behind_a_collective_is_not_touched(sim):
    total = torch.ones(3).to("sim").sum()
    before = sim.reads.value
    with devices.blocked("is held up"), pytest.raises(Refusal, match="is held up"):
        devices.read_numbers([total])
    assert sim.reads.value == before and devices.read_numbers([total]) == [3]
