"""The loss-spike finding: when it is made, and its three answers."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from tdebug.diagnosis.rules.loop.loss_spike import Series
from tests.training.trainers import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore")


def spikes_in(figures, sizes=None, metric="loss", self_made=False):
    series = Series(metric)
    found = (series.add(n, figure, sizes[n] if sizes else 8, self_made) for n, figure in enumerate(figures))
    return [spike.step for spike in found if spike]


NOISES = {
    "falling": lambda draw, step: 10 / (1 + step / 20) * draw.lognormvariate(0, 0.3),
    "long tail": lambda draw, step: draw.lognormvariate(0, 1.5),
    "squares": lambda draw, step: draw.gauss(0, 1) ** 2,
    "around zero": lambda draw, step: draw.gauss(0, 1) * draw.expovariate(1),
    "two tasks": lambda draw, step: (20 if step % 16 == 0 else 1) * draw.uniform(0.9, 1.1),
    "rising": lambda draw, step: 1.01**step * draw.uniform(0.9, 1.1),
    "nearly fitted": lambda draw, step: 2 * 0.95**step + (0.03 if draw.random() < 0.01 else 1e-5),
    "wild at first": lambda draw, step: 500.0 if step == 7 else draw.uniform(1, 2),
}


@pytest.mark.parametrize("noise", NOISES)
def test_noise_is_no_spike(noise):
    for draw in map(random.Random, range(10)):
        assert spikes_in([NOISES[noise](draw, step) for step in range(2000)]) == []


def test_a_spike_is_measured_against_the_noise_and_is_reported_once():
    draw = random.Random(0)
    figures = [draw.gauss(2.5, 0.04) for _ in range(300)]
    figures[100:104], figures[200] = [3.8, 6, 9, 4], 3.8
    assert spikes_in(figures) == [100, 200]
    assert spikes_in(figures, metric="gradient norm") == spikes_in(figures, self_made=True) == []


def test_a_batch_of_another_size_is_allowed_for():
    figures = [1 + step % 3 / 100 for step in range(40)] + [8.0]
    assert spikes_in(figures) == [40]
    assert spikes_in(figures, [8] * 40 + [64]) == spikes_in(figures, [8] * 40 + [1]) == []


class Regressor(nn.Module):
    def __init__(self, inner_loss):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(6, 16), nn.Linear(16, 16), nn.Linear(16, 1)
        self.inner_loss = inner_loss

    def forward(self, x, wanted):
        CALLS.append(None)
        guess = self.last(functional.dropout(self.second(self.first(x).tanh()).relu(), 0.05))
        return functional.mse_loss(guess, wanted) if self.inner_loss else guess


CALLS = []


class Script:
    """With `fault` of "target", one row of the data is bad. With "weights", step 44 spoils a layer."""

    def __init__(self, fault, device="cpu", inner_loss=False, workers=0, skip=False):
        self.fault, self.device, self.inner_loss, self.workers, self.skip = fault, device, inner_loss, workers, skip

    def __call__(self):
        torch.manual_seed(0)
        CALLS.clear()
        features, order = torch.randn(960, 6), torch.randperm(960).tolist()
        targets, self.index = features.sum(1, keepdim=True) + 0.3 * torch.randn(960, 1), order[45 * 16 + 11]
        if self.fault == "target":
            targets[self.index] = 300
        model = Regressor(self.inner_loss).to(self.device)
        optimizer = torch.optim.SGD(model.parameters(), 0.03, foreach=False)
        loader = DataLoader(TensorDataset(features, targets), 16, sampler=order, num_workers=self.workers)
        for step, batch in enumerate(loader):
            x, wanted = (each.to(self.device) for each in batch)
            loss = model(x, wanted) if self.inner_loss else functional.mse_loss(model(x, wanted), wanted)
            optimizer.zero_grad()
            loss.backward()
            if step == 45:
                self.loss = loss.item()
            if step == 46 and not self.skip:
                break
            if not (self.skip and step == 45):
                optimizer.step()
            if self.fault == "weights" and step == 44:
                model.second.weight.data *= 10
        self.end = [each.detach().cpu() for each in model.parameters()]


def caught(train, script, **options):
    driver = train(script, **options)
    stop = driver("catch loss-spike on", "continue")["stop"]
    assert (stop["reason"], stop["finding"]["kind"], stop["step"]) == ("fault", "loss-spike", 45)
    return driver, stop


@pytest.mark.parametrize("inner_loss", [False, True])
def test_a_bad_sample_is_named_before_the_optimizer_applies_it(train, device, inner_loss):
    (plain := Script("target", device, inner_loss, skip=True))()
    script = Script("target", device, inner_loss, workers=int(device == "cpu"), skip=True)
    driver, stop = caught(train, script, keep_every=10)
    finding = stop["finding"]
    assert (finding["sample"], finding["dataset_index"], finding["severity"]) == (11, plain.index, "note")
    assert f"jumped to {plain.loss:.0f} at step 45" in finding["message"] and "It was the batch" in finding["message"]
    assert "This batch on the weights of step 40" in " ".join(finding["details"])
    assert "The batch's [16, 1] tensor reaches a magnitude of 300, against " in " ".join(finding["details"])
    assert driver("continue")["stop"]["reason"] == "exit"
    assert_same_bits(script.end, plain.end)


def test_bad_weights_are_told_from_a_bad_batch(train, device):
    driver, stop = caught(train, Script("weights", device), keep_every=10)
    finding = stop["finding"]
    assert "It was the weights, not the batch" in finding["message"] and finding["sample"] is None
    assert "second.weight moved first" in finding["details"][-1] and "magnitude" not in " ".join(finding["details"])
    assert "optimizer.step()" in driver.session.recording.source(stop["file"], stop["line"])
    assert driver("select second", "print (out.std().item() > 2, list(grad_out.shape))")["value"] == [True, [16, 16]]
    assert stop["remedies"] == {"skip": True, "rollback": 40, "urgent": False}


def test_with_no_kept_step_it_says_what_it_could_not_try(train):
    finding = caught(train, Script("target"), keep_every=0)[1]["finding"]
    assert finding["sample"] == 11 and "is not known: no earlier step is kept" in " ".join(finding["details"])


def test_a_spike_that_is_not_caught_calls_nothing_again_until_it_is_rewound_to(train, device):
    script = Script("target", device)
    driver = train(script)
    driver("break Regressor if step == 46", "continue")
    (finding,) = driver.session.run.findings.all()
    assert len(CALLS) == 47 and (finding.step, finding.sample, finding.dataset_index) == (45, 11, script.index)
    assert "rewind 45 tries them" in " ".join(finding.details)
    assert driver("rewind 45", "print loss.item()")["value"] == script.loss
    found = next(each for each in driver("findings")["findings"] if each["kind"] == "loss-spike")
    assert "It was the batch, in sample 11" in found["message"] and found["dataset_index"] == script.index


def test_a_spike_in_the_gradient_alone(train):
    model = nn.Linear(4, 4)

    def script():
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(40):
            x, shift = torch.randn(8, 4), torch.ones(8, 4)
            shift[2] = 1e-10 if step == 35 else 1
            out = model(x)
            optimizer.zero_grad()
            ((out - out.detach() + shift).sqrt().mean() + out.square().mean()).backward()
            optimizer.step()

    finding = train(script, keep_every=10)("catch loss-spike on", "continue")["stop"]["finding"]
    assert finding["message"].startswith("The gradient norm jumped") and (finding["step"], finding["sample"]) == (35, 2)


def test_a_rollback_is_not_taken_for_a_spike(train):
    driver, _ = caught(train, Script("target", skip=True))
    assert driver("rollback 0", "continue")["stop"]["reason"] == "exit"
