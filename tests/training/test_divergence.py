"""Runs that diverge, and their look-alikes."""

import pytest
import torch
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.filterwarnings("ignore")


def regression(steps, rates, device="cpu", kind=torch.optim.SGD, target=lambda step: 1.0, weight=lambda step: 1.0):
    """`rates(step)` gives the learning rate of each of two layers."""

    def script():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 1)).to(device)
        optimizer = kind([{"params": layer.parameters()} for layer in model], lr=0.01, foreach=False)
        for step in range(steps):
            for group, rate in zip(optimizer.param_groups, rates(step)):
                group["lr"] = rate
            x = torch.randn(64, 6)
            wanted = (x.sum(1, keepdim=True) + 0.3 * torch.randn(64, 1)) * target(step)
            optimizer.zero_grad()
            ((model(x.to(device)) - wanted.to(device)).square().mean() * weight(step)).backward()
            optimizer.step()

    return script


def divergences(run):
    return [finding for finding in run("findings")["findings"] if finding["kind"] == "divergence"]


@pytest.mark.parametrize("layer", [0, 1])
def test_it_names_the_layer_and_the_step_and_is_the_cause_of_the_overflow(train, device, layer):
    script = regression(200, lambda step: [3.0 if step >= 80 and each == layer else 0.02 for each in (0, 1)], device)
    run = train(script, pause=False)
    top = run("findings")["findings"][0]
    assert (top["kind"], top["severity"], top["module"]) == ("divergence", "warning", str(layer))
    assert 80 < top["step"] <= 83 and top["source"] == "optimizer.step()" and "now 3" in top["hint"]
    assert run("where")["stop"]["finding"]["kind"] in [each["kind"] for each in top["consequences"]]


def test_catch_stops_it_long_before_the_overflow(train):
    run = train(regression(200, lambda step: (0.0, 0.02 if step < 80 else 2.0)))
    stop = run("catch divergence on", "continue")["stop"]
    assert stop["finding"]["kind"] == "divergence" and stop["step"] < 100 and run.value("loss.item()") < 1e8


def bowl(steps, rate):
    """One weight, whose distance from its best value is multiplied by 1 - 2 * rate at each step."""

    def script():
        torch.manual_seed(0)
        model = nn.Linear(1, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = rate(step)
            optimizer.zero_grad()
            (model(torch.ones(1)) - 1 - 0.001 * torch.randn(1)).square().add(0.01).sum().backward()
            optimizer.step()

    return script


def test_a_slow_divergence_is_traced_back_to_its_start(train):
    (found,) = divergences(train(bowl(900, lambda step: 0.1 if step < 300 else 1.015), pause=False))
    assert found["severity"] == "warning" and 300 < found["step"] < 450


def test_a_run_that_comes_back_leaves_a_note(train):
    (found,) = divergences(train(bowl(200, lambda step: 2.5 if 100 <= step < 112 else 0.3), pause=False))
    assert found["severity"] == "note" and "back by step" in found["message"]


def test_a_loss_that_goes_back_to_chance_and_stays_is_a_note(train):
    def script():
        model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(180):
            optimizer.param_groups[0]["lr"], x = 0.01 if step < 100 else 2.0, torch.randn(64, 6)
            optimizer.zero_grad()
            functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
            optimizer.step()

    (found,) = divergences(train(script, pause=False))
    assert 100 <= found["step"] <= 103


HEALTHY = {
    "one bad batch": {"target": lambda step: 3000.0 if step == 50 else 1.0},
    "a burst of ever worse batches": {"target": lambda step: 4.0 ** (step - 50) if 50 < step < 58 else 1.0},
    "a target that grows": {"target": lambda step: 1.03**step, "rates": lambda step: (0.05, 0.05)},
    "a new task": {"target": lambda step: 1.0 if step < 60 else 100.0},
    "a loss whose weight is warmed up": {"weight": lambda step: min(1.0, 1e-9 * 3.0**step)},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_loss_that_the_data_raises_is_no_warning(train, name):
    options = {"rates": lambda step: (0.01, 0.01), "kind": torch.optim.Adam} | HEALTHY[name]
    run = train(regression(200, **options), pause=False)
    assert run.debuggee.status.stop.reason == "exit"
    assert [each for each in divergences(run) if each["severity"] != "note"] == []
