"""Findings part of the way through a run, their side effects, and `--ignore`."""

import copy
import sys

import pytest
import torch
from torch import nn

from tests.diagnosis.programs import batch, check, mlp, net, square
from tests.support import commands, replies, tdebug, write


def kinds(driver):
    return [finding["kind"] for finding in driver("findings")["findings"] if finding["severity"] != "note"]


def test_no_stop_of_a_healthy_run_has_a_finding(debug):
    driver = debug(nn.Sequential(mlp(6, 16, 16), nn.BatchNorm1d(16), nn.Dropout(), mlp(16, 2)), batch(), loss_fn=square)
    while driver("step")["stop"]["phase"] != "done":
        assert driver("findings")["findings"] == []


def test_a_cut_is_known_only_after_backward_and_outlasts_another_backward(debug):
    model = net(lambda self, x: self.b(self.a(x).detach()), a=nn.Linear(6, 6), b=nn.Linear(6, 2))
    driver = debug(model, batch(), loss_fn=square)
    driver("continue")
    assert kinds(driver) == []
    driver.finish()
    assert kinds(driver) == ["no-gradient"]
    driver("backward out[0, 0]")
    assert kinds(driver) == ["no-gradient"]


def test_a_nan_is_named_with_no_tensors_kept(debug):
    driver = debug(net(lambda self, x: self.fc(x).log() + 1, fc=nn.Linear(6, 6)), batch(), memory=0)
    assert driver("continue")["stop"]["finding"]["op"] == "log"
    driver.finish()
    assert kinds(driver) == ["nonfinite-forward"]


@pytest.mark.parametrize(
    ("rule", "silenced"),
    [
        ("batch-mixing", True),
        ("batch-mixing:1.0", True),
        ("batch-mixing:*.0", True),
        ("batch-mixing:Softmax", True),
        ("batch-mixing:0", False),
        ("batch-mixing:Linear", False),
        ("dead-units", False),
    ],
)
def test_ignore(debug, rule, silenced):
    driver = debug(nn.Sequential(nn.Linear(6, 3), nn.Sequential(nn.Softmax(0))), batch(), ignore=[rule])
    driver.finish()
    assert kinds(driver) == ([] if silenced else ["batch-mixing"])


@pytest.mark.parametrize("update", ["none", "in place", "rebinding"])
def test_extra_runs_leave_no_mark(debug, update):
    def forward(self, x):
        self.calls += 1
        if update == "in place":
            self.average.data.mul_(0.5)
        elif update == "rebinding":
            self.average.data = self.average.data * 0.5
        return self.layers(x) + self.average

    layers = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Softmax(0))
    model = net(forward, layers=layers, calls=0, average=nn.Parameter(torch.ones(4), requires_grad=False))
    driver = debug(model, batch())
    driver.finish()

    def state():
        gradients = [parameter.grad for parameter in layers.parameters()]
        modes = torch.tensor([model.calls, *(part.training for part in model.modules())])
        return copy.deepcopy([*model.state_dict().values(), *gradients, modes, torch.get_rng_state()])

    before = state()
    assert kinds(driver) == ([] if update == "in place" else ["batch-mixing"])
    assert all(map(torch.equal, before, state()))


def test_extra_runs_spare_a_generator_and_gradients_made_in_forward(debug):
    def forward(self, x):
        out = self.fc(x) + torch.randn(8, 2, generator=self.dice)
        if self.training:
            out.sum().backward(retain_graph=True)
        return out

    model = net(forward, fc=nn.Linear(6, 2), dice=torch.Generator())
    driver = debug(model, batch())
    driver.finish()
    gradient, state = model.fc.weight.grad.clone(), model.dice.get_state()
    assert [finding["kind"] for finding in driver("findings")["findings"]] == ["export-branch"]
    assert torch.equal(gradient, model.fc.weight.grad) and torch.equal(state, model.dice.get_state())


def test_a_mask_in_a_watched_output_is_no_fault(tmp_path):
    script = write(
        tmp_path / "policy.py",
        """
        import torch, tdebug

        class Policy(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x).masked_fill(torch.tensor([False, True, False]), -torch.inf)

        model = Policy(4, 3)
        model(torch.randn(8, 4)).softmax(1)[:, 0].mean().backward()
        tdebug.breakpoint()
        """,
    )
    (reply,) = replies(tdebug("run", "--no-pause", *commands("findings"), script))
    assert reply["findings"] == []


def test_an_earlier_tracer_is_put_back():
    def tracer(frame, event, argument):
        return None

    earlier = sys.gettrace()
    sys.settrace(tracer)
    try:
        report = check(net(lambda self, x: x if x.sum() else -x), batch())
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(earlier)
    assert report.ok


def test_a_recorded_gan_has_no_fault(tmp_path):
    script = write(
        tmp_path / "gan.py",
        """
        import torch, tdebug
        from torch import nn
        from torch.nn.functional import softplus

        generator = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 6))
        critic = nn.Sequential(nn.Linear(6, 16), nn.LeakyReLU(), nn.Linear(16, 1))
        optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in (critic, generator)]
        for step in range(2):
            fake = generator(torch.randn(8, 3))
            (softplus(critic(fake.detach())).mean() + softplus(-critic(torch.randn(8, 6))).mean()).backward()
            optimizers[0].step()
            tdebug.breakpoint()
            softplus(-critic(fake)).mean().backward()
            optimizers[1].step()
            tdebug.breakpoint()
        """,
    )
    done = tdebug("run", "--record", "--no-pause", *commands(*["findings", "continue"] * 4), script)
    reports = [reply["findings"] for reply in replies(done) if reply["command"] == "findings"]
    assert len(reports) == 4, done.stderr
    assert [finding for report in reports for finding in report if finding["severity"] != "note"] == []


def test_a_script_whose_loss_has_no_graph(tmp_path):
    script = write(
        tmp_path / "train.py",
        """
        import torch

        model = torch.nn.Linear(4, 3)
        guesses = model(torch.randn(8, 4)).argmax(1)
        (guesses != 0).float().mean().backward()
        """,
    )
    (reply,) = replies(tdebug("run", "--no-pause", *commands("findings"), script))
    assert [(finding["kind"], finding["op"], finding["line"]) for finding in reply["findings"]] == [
        ("exception", "argmax", 4)
    ]


@pytest.mark.parametrize("frozen_at", [0, 1])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_frozen_layer_in_a_recorded_run_is_no_fault(train, frozen_at, autocast):
    def script():
        model = mlp(6, 8, 2, act=nn.Tanh)
        optimizer = torch.optim.SGD(model[2].parameters(), 0.1)
        for step in range(4):
            model[0].requires_grad_(step < frozen_at)
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=autocast):
                loss = square(model(batch()))
            loss.backward()
            optimizer.step()

    driver = train(script, record=True)
    driver("break 2 if step == 2", "continue")
    assert driver("findings")["findings"] == []
