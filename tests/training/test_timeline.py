"""The timeline's figures, against those of plain PyTorch."""

import copy
import itertools
import math
import threading
import time

import pytest
import torch
from torch import nn

from tdebug.protocol import requests
from tdebug.training import updates
from tdebug.training.layers import FIRST_STEPS
from tests.engine.scenarios import Custom
from tests.models import square
from tests.support import eventually

pytestmark = pytest.mark.filterwarnings("ignore")
MIB = 1 << 20


def network(device="cpu"):
    return nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 8)), nn.Linear(8, 1)).to(device)


def device_of(model):
    return next(model.parameters()).device


def fit(model, steps, spike=None, every=1, scaler=None, each=lambda: None, figures=None):
    """A script. It writes the figures that the timeline should have into `figures`, by metric, name and step."""

    def note(metric, name, value):
        if figures is not None:
            figures.setdefault(metric, {}).setdefault(name, {})[step] = float(value)

    def script():
        nonlocal step
        torch.manual_seed(1)
        optimizer = torch.optim.Adam(model.parameters(), 0.01, foreach=False)
        for name, module in model.named_modules() if figures is not None else ():
            name = name or type(model).__name__
            module.register_forward_hook(lambda _, x, out, name=name: note("out", name, out.square().mean().sqrt()))
        for step in range(steps):
            each()
            loss = square(model(torch.randn(16, 4).to(device_of(model))) - (100 if step == spike else 1))
            (scaler.scale(loss) if scaler else loss).backward()
            note("loss", "loss", loss)
            before = {name: each.detach().clone() for name, each in model.named_parameters() if figures is not None}
            for name in before:
                note("weight", name, before[name].norm())
                note("grad", name, model.get_parameter(name).grad.norm() / (scaler.get_scale() if scaler else 1))
            if (step + 1) % every == 0:
                (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()
                optimizer.zero_grad()
                for name in before:
                    note("update", name, (model.get_parameter(name) - before[name]).norm() / before[name].norm())

    step = 0
    return script


def timeline(run, words):
    return run(f"timeline {words}")["timeline"]


def by_step(run, words):
    found = timeline(run, words)
    return {
        name: {step: each for step, each in zip(found["steps"], series) if each is not None}
        for name, series in found["series"].items()
    }


@pytest.mark.parametrize("options", [{}, {"record": True}], ids=str)
@pytest.mark.parametrize("every", [1, 4])
def test_every_figure_is_that_of_plain_pytorch(train, device, every, options):
    model, expected = network(device), {}
    fit(copy.deepcopy(model), 60, spike=43, every=every, figures=expected)()
    run = train(fit(model, 60, spike=43, every=every), pause=False, **options)
    assert by_step(run, "loss") == expected["loss"] and not timeline(run, "loss")["sampled"]
    assert by_step(run, "lr") == {"lr": dict.fromkeys(range(every - 1, 60, every), 0.01)}
    for metric in ("grad", "weight", "out", "update"):
        found = by_step(run, metric)
        assert found.keys() == expected[metric].keys() and timeline(run, metric)["sampled"]
        for name, figures in found.items():
            assert figures == pytest.approx({step: expected[metric][name][step] for step in figures}, rel=1e-4)
            assert {*range(FIRST_STEPS), 43} & expected[metric][name].keys() <= figures.keys(), (metric, name)
            assert max(figures) > 45


def test_the_scale_is_kept_and_divided_out(train):
    model, expected = network(), {}
    scalers = [torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=2) for _ in range(2)]
    fit(copy.deepcopy(model), 5, scaler=scalers[0], figures=expected)()
    run = train(fit(model, 5, scaler=scalers[1]), pause=False)
    assert timeline(run, "scale")["series"] == {"scale": [64, 64, 128, 128, 256]}
    assert by_step(run, "loss") == expected["loss"]
    assert by_step(run, "grad 0")["0.weight"] == pytest.approx(expected["grad"]["0.weight"])
    whole = [math.hypot(*(figures[step] for figures in expected["grad"].values())) for step in range(5)]
    assert timeline(run, "gradnorm")["series"]["gradnorm"] == pytest.approx(whole)


def test_each_group_has_a_rate_and_a_new_optimizer_carries_it_on(train, device):
    model = network(device)

    def script():
        for rate in (0.5, 0.25):
            groups = [
                {"params": model[0].parameters()},
                {"params": model[2].parameters(), "lr": torch.tensor(rate / 8)},
            ]
            optimizer = torch.optim.SGD(groups, rate, foreach=False)
            square(model(torch.randn(8, 4).to(device))).backward()
            optimizer.step()

    run = train(script, pause=False)
    assert timeline(run, "lr")["series"] == {"lr": [0.5, 0.25], "lr 1": [0.0625, 0.03125]}
    assert set(by_step(run, "update")) == {"0.weight", "0.bias", "2.weight", "2.bias"}


@pytest.mark.parametrize("way", ["by hand", "closure", "autograd.grad"])
def test_updates_without_the_usual_optimizer_step(train, way):
    model, expected = nn.Linear(4, 1, bias=False), {}

    def script():
        optimizer = None if way == "by hand" else torch.optim.SGD(model.parameters(), 0.01)
        for step in range(40):
            before, x, model.weight.grad = model.weight.detach().clone(), torch.randn(64, 4), None
            if way == "closure":
                optimizer.step(lambda x=x: square(model(x)).backward())
            elif way == "by hand":
                square(model(x)).backward()
                model.weight.data -= 0.01 * model.weight.grad
            else:
                (model.weight.grad,) = torch.autograd.grad(square(model(x)), model.weight)
                optimizer.step()
            expected[step] = ((model.weight.data - before).norm() / before.norm()).item()

    found = by_step(train(script, pause=False), "update")["weight"]
    assert found == pytest.approx({step: expected[step] for step in found}, rel=1e-4)
    assert set(range(FIRST_STEPS)) <= found.keys() and max(found) > 30


def test_a_large_weights_update_is_estimated_and_says_so(train, monkeypatch):
    monkeypatch.setattr(updates, "COPIED_ELEMENTS", 4096)
    model, expected = nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 256)), {}
    fit(copy.deepcopy(model), 4, figures=expected)()
    run = train(fit(model, 4), pause=False)
    assert timeline(run, "update")["estimated"] == ["1.weight"] and "≈" in run.text("timeline update 1.weight")
    assert by_step(run, "update")["1.weight"] == pytest.approx(expected["update"]["1.weight"], rel=0.05)


def test_half_precision_does_not_overflow_a_figure(train):
    model = Custom(lambda self, x: self.fc(x.half()).expand(16, 4096) * 0 + 1000, fc=nn.Linear(4, 1).half())
    run = train(lambda: model(torch.ones(16, 4)).float().mean().backward(), pause=False)
    assert by_step(run, "out")["Custom"] == {0: pytest.approx(1000, rel=1e-3)}


@pytest.mark.parametrize("without_gradients", [True, False])
def test_evaluation_and_pauses_are_kept_apart(train, monkeypatch, without_gradients):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def spend(seconds, result=None):
        now[0] += seconds
        return result

    model = Custom(lambda self, x: spend(2, self.fc(self.same(x))), same=nn.Identity(), fc=nn.Linear(4, 1))
    model.fc.weight.register_hook(lambda gradient: spend(3))

    def script():
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        optimizer.register_step_pre_hook(lambda *_: spend(4))
        for step in range(3):
            with torch.set_grad_enabled(not without_gradients):
                for _ in range(5 * (step == 2)):
                    model.eval()(torch.full((8, 4), 1000.0))
            square(model.train()(nn.Flatten()(spend(1, torch.ones(8, 4))))).backward()
            optimizer.step()

    run = train(script)
    run("break --before fc if step == 1", "continue")
    spend(500)
    run("delete", "continue")
    parts = {"data": [None, 1, 1], "forward": [2] * 3, "backward": [3] * 3, "optimizer": [4] * 3}
    assert timeline(run, "time")["series"] == {"time": [9, 10, 10], **parts, "evaluation": [None, None, 10]}
    assert timeline(run, "out same")["series"] == {"same": pytest.approx([1, 1, 1])}


def test_memory_is_that_of_the_process_and_of_the_device(train, sim, monkeypatch):
    monkeypatch.setattr(sim.module, "memory_allocated", lambda index: 1000 + index, raising=False)
    series = timeline(train(fit(network("sim"), 2), pause=False), "memory")["series"]
    assert series["device"] == [2001, 2001] and min(series["memory"]) > 50 * MIB


def test_two_models_of_one_class_and_patterns(train):
    forger, critic = network(), nn.Sequential(nn.Linear(1, 1))

    def script():
        fake = forger(torch.randn(8, 4))
        critic(fake.detach()).mean().backward()
        critic(fake).mean().backward()

    run = train(script, pause=False)
    assert list(by_step(run, "grad Sequential#2/*")) == ["Sequential#2/0.weight", "Sequential#2/0.bias"]
    assert list(by_step(run, "grad 1")) == ["Sequential/1.1.weight", "Sequential/1.1.bias"]
    assert list(by_step(run, "weight 2.weight")) == ["Sequential/2.weight"]
    assert {name: list(steps) for name, steps in by_step(run, "out Tanh").items()} == {"Sequential/1.0": [1]}
    assert "matches head" in run.error("timeline grad head") and "there are: loss" in run.error("timeline accuracy")
    assert timeline(run, "scale")["series"] == {} and "no figure" in run.text("timeline scale")


def test_the_step_of_a_nan_is_sampled_as_far_as_it_got(train):
    count = itertools.count()
    model = nn.Sequential(nn.Linear(4, 4), Custom(lambda self, x: x / 0 * 0 if next(count) == 29 else x))
    outputs = by_step(train(fit(model, 40), pause=False), "out")
    assert outputs["1"][29] == "nan" and outputs["0"][29] < 10


def test_it_answers_while_the_program_runs(train):
    counter, asked = itertools.count(), threading.Event()
    run = train(fit(network(), 9, each=lambda: next(counter) == 5 and asked.wait(120)))
    run.debuggee.ask(requests.Resume("continue"))
    eventually(lambda: timeline(run, "grad")["steps"] == list(range(5)))
    assert run.debuggee.status.state == "running" and timeline(run, "")["steps"] == list(range(5))
    asked.set()


def test_a_variable_of_the_same_name_comes_first(train):
    def script():
        timeline = 21  # noqa: F841
        square(network()(torch.ones(1, 4))).backward()

    run = train(script)
    assert run("timeline")["value"] == 21 and run("timeline * 2")["value"] == 42
    assert ":timeline" in run.text("timeline") and "timeline" in run(":timeline") and "timeline" in run("timeline lr")


@pytest.mark.parametrize("options", [{}, {"every": 3}, {"spike": 20}], ids=str)
def test_it_waits_for_the_device_once_a_step(train, sim, options):
    counts = []
    run = train(fit(network("sim"), 30, each=lambda: counts.append(sim.reads.value), **options), pause=False)
    waits = [after - before for before, after in itertools.pairwise(counts)]
    # A step that has no optimizer waits as the next begins, so two of its neighbours' waits may fall in one count.
    assert all(sum(waits[:number]) <= number for number in range(len(waits) + 1))
    assert len(timeline(run, "update")["steps"]) >= FIRST_STEPS and timeline(run, "loss")["steps"] == list(range(30))


def test_with_watch_off_only_the_loss_is_kept_and_nothing_waits(train, sim):
    counts = []
    run = train(fit(network("sim"), 5, each=lambda: counts.append(sim.reads.value)), pause=False, watch=False)
    assert len(set(counts)) == 1 and timeline(run, "loss")["steps"] == list(range(5))
    assert timeline(run, "grad")["series"] == {}


def test_nothing_is_read_or_launched_during_graph_capture(train, sim):
    model, counts = network("sim"), []

    def capture():
        optimizer, x = torch.optim.SGD(model.parameters(), 0.01, foreach=False), torch.ones(8, 4).to("sim")
        for capturing in (0, 0, 1, 0):
            sim.capture.value, before = capturing, (sim.reads.value, sim.kernels.value)
            optimizer.zero_grad()
            square(model(x)).backward()
            optimizer.step()
            counts.extend([(sim.reads.value - before[0], sim.kernels.value - before[1])] * capturing)

    capture()
    run = train(capture, pause=False)
    assert counts[0] == counts[1] and timeline(run, "update")["steps"] == [0, 1, 2]


def test_it_holds_little_of_the_device(train, sim):
    def peak(run_it):
        model = nn.Sequential(nn.Linear(4, 2048), *(nn.Linear(2048, 2048) for _ in range(3))).to("sim")
        sim.reset()
        before = sim.used.value
        run_it(fit(model, 3))
        return sim.peak.value - before

    assert peak(lambda script: train(script, pause=False)) <= peak(lambda script: script()) + 12 * MIB


def test_accumulation_a_scaler_two_optimizers_and_evaluation_together(train):
    model, expected = network(), {}

    def note(metric, name, step, value):
        expected.setdefault(metric, {}).setdefault(name, {})[step] = float(value)

    def script():
        optimizers = [torch.optim.Adam(model[0].parameters(), 0.01), torch.optim.SGD(model[1:].parameters(), 0.1)]
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=3)
        for step in range(60):
            with torch.autocast("cpu"):
                out = model(torch.randn(16, 4))
            loss = square(out.float() - 1) / 3
            scaler.scale(loss).backward()
            note("loss", "loss", step, loss)
            note("scale", "scale", step, scaler.get_scale())
            note("out", "Sequential", step, out.float().square().mean().sqrt())
            before = {name: each.detach().clone() for name, each in model.named_parameters()}
            norms = {name: each.grad.norm() / scaler.get_scale() for name, each in model.named_parameters()}
            note("gradnorm", "gradnorm", step, math.hypot(*norms.values()))
            for name, optimizer in zip(("lr", "lr 1"), optimizers) if step % 3 == 2 else ():
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
                scaler.step(optimizer)
                optimizer.zero_grad()
                note("lr", name, step, optimizer.param_groups[0]["lr"])
            for name, weight in before.items():
                note("grad", name, step, norms[name])
                note("weight", name, step, weight.norm())
                note("update", name, step, (model.get_parameter(name) - weight).norm() / weight.norm())
            if step % 3 == 2:
                scaler.update()
            if step % 2:
                with torch.no_grad():
                    model.eval()(100 * torch.randn(5, 4))
                model.train()

    run = train(script, pause=False)
    for metric, series in expected.items():
        found = by_step(run, metric)
        for name, figures in series.items():
            assert len(found[name]) >= (10 if metric in ("update", "grad", "weight", "out") else len(figures))
            assert found[name] == pytest.approx({step: figures[step] for step in found[name]}, rel=1e-4)


@pytest.mark.parametrize("hidden", [True, False])
def test_a_step_is_counted_though_none_of_its_calls_is_seen(train, hidden):
    """As in a compiled function. A second pass through a graph that was seen is no new step."""
    model, x, losses = nn.Linear(4, 1), torch.ones(2, 4), []

    def script():
        model.eval()
        with torch.no_grad():
            model(x)
        for step in range(4):
            out = model.forward(x * step) if hidden else model(x * step)
            losses.append(out.sum().item())
            out.sum().backward(retain_graph=True)
            if not hidden:
                out.sum().backward()

    curve = train(script, pause=False).session.run.timeline.curve("loss")
    assert curve.readings == list(enumerate(losses))
