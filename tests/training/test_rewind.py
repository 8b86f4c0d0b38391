"""Kept steps, and looking at one."""

import gc
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tdebug.training import keeping
from tests.support import eventually
from tests.training.trainers import Trainer, assert_same_bits, plainly

pytestmark = pytest.mark.filterwarnings("ignore")
MIB = 1 << 20
LOOPS = {"plain": {}, "scaled": {"scaled": True}, "accumulated": {"accumulate": 3}, "closure": {"closure": True}}


def kept(driver):
    return driver("timeline loss")["timeline"]["kept"]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_rewound_step_is_the_original_and_the_run_keeps_its_bits(train, device, loop):
    plain, trainer = plainly(device=device, **LOOPS[loop]), Trainer(device=device, **LOOPS[loop])
    driver = train(trainer, keep_every=3)
    driver("break drop if step == 13", "continue")  # The live graph is half made.
    for asked, step in ((7, 6), (2, 0), (99, 12)):
        stop, then = driver(f"rewind {asked}")["stop"], plain.seen[step]
        assert (stop["step"], stop["past"]) == (step, {"now": 13, "differs": False})
        assert "matches the run in the loss" in stop["message"]
        assert driver.value("(step, loss.item())") == [step, then["loss"]]
        assert_same_bits(driver.tensor("out.detach().cpu()"), then["out"])
        assert_same_bits(driver.tensor("model.mix.weight.detach().cpu().clone()"), then["weight"])
        assert_same_bits(driver.tensor("model.norm.running_mean.cpu()"), then["mean"])
        assert_same_bits(driver.tensor("model.mix.weight.grad.cpu()"), then["grad"])
        assert_same_bits(driver.tensor("grad(model.mix.weight).detach().cpu()"), then["grad"])
    assert driver.place("rewind now") == ("forward", "after", "drop") and driver.value("step") == 13
    assert driver.finish()["status"] == 0
    assert_same_bits(trainer.end, plain.end)


@pytest.mark.parametrize("place", ["--backward mix", "--before --backward norm", "trainers.py:23"])
def test_rewinding_from_inside_backward_or_an_op(train, device, place):
    plain, trainer = plainly(device=device), Trainer(device=device)
    driver = train(trainer, keep_every=4)
    assert driver(f"break {place} if step == 9", "continue")["stop"]["step"] == 9
    assert "the loss and the gradient norm" in driver("rewind 4")["stop"]["message"]
    assert driver("select norm", "print list(grad_in.shape)")["value"] == [16, 8]
    driver("rewind now")
    driver.finish()
    assert_same_bits(trainer.end, plain.end)


def test_every_move_and_view_works_in_the_past(train, tmp_path):
    plain, trainer = plainly(), Trainer()
    driver = train(trainer, keep_every=4)
    driver("tbreak Tied if step == 9", "continue")
    assert "before Tied  forward  step 4  ◀ the past (now: step 9)" in driver.text("rewind 4")
    assert driver.place("layer") == ("forward", "after", "embed")
    assert driver.place("until norm") == ("forward", "after", "norm")
    assert driver.place("back") == ("forward", "before", "norm")
    assert driver.place("tbreak head if step == 4", "continue") == ("forward", "after", "head")
    assert driver("finish", "stepi")["stop"]["op"] == "dropout"
    assert driver.place("backward") == ("backward", "before", "")
    for view in ("info", "grads", "graph", "findings", "list", "origin out", f"save {tmp_path / 'past.tdb'}"):
        assert driver.text(view)
    assert "which cannot be changed" in driver.error("set out[0] = 0")
    driver("backward out.sum()", "select head")
    assert driver.value("grad_out.unique().tolist()") == pytest.approx([1.05])
    for _ in range(3):  # It never runs off the end into the program.
        stop = driver("continue")["stop"]
    assert (stop["phase"], stop["step"]) == ("done", 4) and "To return to step 9" in stop["message"]
    driver("rewind now")
    driver.finish()
    assert_same_bits(trainer.end, plain.end)
    assert driver("rewind 8")["stop"]["step"] == 8 and driver.value("loss.item()") == plain.seen[8]["loss"]
    assert driver("rewind now")["stop"]["reason"] == "exit"
    assert_same_bits(trainer.model.state_dict(), plain.end[0])


def fit(model, loss_of, steps=6):
    def script():
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for step in range(steps):
            optimizer.zero_grad()
            loss = loss_of(torch.randn(8, 4), step)
            loss.backward()
            script.seen.append((loss.item(), next(model.parameters()).grad.clone()))
            optimizer.step()

    script.seen = []
    return script


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.square().mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand(8, 4) * 2


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], self[0](x), use_reentrant=True)


def sampled(model, x, step):
    mean = model[0](x)
    return functional.mse_loss(model[1](mean + torch.randn_like(mean)), x) + mean.square().mean() * numpy.float64(step)


def summed_in_place(model, x, step):
    loss, parts = torch.zeros(()), torch.zeros(2)
    for place in range(2):
        x = model(x).tanh()
        parts[place] = nn.L1Loss()(x, x.detach().roll(1, 0))
        loss += x[:, 1:].mean()
    return loss + parts.sum()


def penalised(model, x, step):
    mixed = torch.lerp(x, model(x).detach(), torch.rand(8, 1))
    mixed.requires_grad = True
    (slope,) = torch.autograd.grad(model(mixed).tanh().sum(), mixed, create_graph=True)
    return slope.square().mean()


LOSSES = {
    "a gradient penalty": penalised,
    "two roots and noise": sampled,
    "summed in place": summed_in_place,
    "a large target": lambda model, x, _: (model(x)[..., None] - torch.randn(8, 4, 4096)).square().mean(),
    "a direct call of forward": lambda model, x, _: model.forward(x).square().mean(),
    "a custom function": lambda model, x, _: Doubled.apply(model(x)) + 1,
    "a NumPy index": lambda model, x, _: model(x)[numpy.array([1, 2])].sum(),
    "reentrant checkpointing": lambda model, x, _: model(x).square().mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_code_is_kept_too(train, name):
    model = (Checkpointed if "checkpoint" in name else nn.Sequential)(nn.Linear(4, 4), nn.Linear(4, 4))
    script = fit(model, lambda x, step: LOSSES[name](model, x, step))
    driver = train(script, keep_every=2, pause=False)
    said = driver("rewind 2")["stop"]["message"]
    assert "matches the run" in said and ("stand in" in said) == (name in ("a custom function", "a NumPy index"))
    assert driver.value("loss.item()") == script.seen[2][0]
    driver.session.scope.variables["whole"] = model
    assert_same_bits(driver.tensor("whole[0].weight.grad"), script.seen[2][1])


def test_a_step_that_comes_out_otherwise_says_so(train):
    hidden = [1.0]

    class Leaky(nn.Linear):
        def forward(self, x):
            return super().forward(x) * hidden[0]

    def loss_of(x, step):
        hidden[0] = step + 1.0
        return model(x).square().mean()

    model = Leaky(4, 4)
    script = fit(model, loss_of)
    stop = train(script, keep_every=2, pause=False)("rewind 2")["stop"]
    assert stop["past"]["differs"] and f"and was {script.seen[2][0]:.8g}" in stop["message"]


def test_a_script_of_bare_tensors(train):
    weight, losses = torch.zeros(4, requires_grad=True), []

    def script():
        for _ in range(6):
            losses.append((torch.randn(8, 4) @ weight - 1).square().mean())
            losses[-1].backward()
            with torch.no_grad():
                weight.sub_(0.1 * weight.grad)
            weight.grad = None

    driver = train(script, keep_every=2, pause=False)
    assert driver("rewind 3", "print loss.item()")["value"] == losses[2].item()


def test_what_cannot_be_rewound_says_why(train, debug):
    driver = debug(nn.Linear(2, 2), torch.ones(2))
    assert "is for a script" in driver.error("rewind 0")
    driver.close()
    driver = train(Trainer(), keep_every=0, pause=False)
    assert "--keep-every is 0" in driver.error("rewind 3")
    assert all("write rewind STEP" in driver.error(f"rewind {text}") for text in ("", "-1", "soon", "²"))
    driver.close()
    assert "--watch is off" in train(Trainer(), watch=False, pause=False).error("rewind 3")


def wide(steps):
    model = nn.Sequential(nn.Linear(512, 512, bias=False))  # 1 MiB.

    def script():
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(2, 512)).square().mean().backward()
            optimizer.step()

    return script


def test_kept_steps_stay_within_memory_and_say_what_would_fit(train):
    def at_last_step(memory):
        driver = train(wide(12), keep_every=1, memory=memory)
        driver("break Sequential if step == 11", "continue")
        assert (
            sum(each.nbytes for each in driver.session.run.keeper.kept()) + driver.session.recording.store.used
            <= memory
        )
        return driver

    def asked_for(refusal):
        return int(refusal.rpartition("--memory ")[2].partition("M")[0]) * MIB

    driver = at_last_step(MIB)
    assert "the weights do not fit" in (refusal := driver.error("rewind 5"))
    driver.close()
    driver = at_last_step(asked_for(refusal) * 2)
    assert driver("rewind 11")["stop"]["step"] < 11
    assert "optimizer's state did not fit" in (refusal := driver.error("rollback 11"))
    driver.close()
    assert at_last_step(asked_for(refusal))("rollback 11")["step"] == 11


def test_kept_steps_thin_out_with_age():
    steps = []
    for step in range(0, 100_000, 10):
        steps.append(step)
        if len(steps) > keeping.COUNT_LIMIT:
            del steps[keeping.least_missed(steps, [each == 500 for each in steps])]
    assert steps[:2] == [0, 500] and steps[-3:] == [99_970, 99_980, 99_990]
    assert all(later - earlier <= 2 * (100_000 - later) for earlier, later in zip(steps[1:], steps[2:]))


def test_a_frozen_base_is_not_copied(train):
    model = nn.Sequential(nn.Linear(4, 2048), nn.Linear(2048, 1024), nn.Linear(1024, 1))
    model[1].requires_grad_(False)
    driver = train(fit(model, lambda x, _: model(x).tanh().mean()), keep_every=2, pause=False)
    assert "matches the run" in driver("rewind 2")["stop"]["message"]
    assert max(each.nbytes for each in driver.session.run.keeper.kept()) < MIB


def test_a_kept_step_keeps_no_model_alive(train):
    alive = []

    def script():
        model, other = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 4)
        model[0].owner = [model]
        fit(model, lambda x, _, model=model: model(x).sum() + model[0].weight.sum())()
        parts = [weakref.ref(each) for each in (model, model[0], model[0].weight)]
        del model
        fit(other, lambda x, _: other(x).sum())()
        # `collect` does nothing while another thread is collecting.
        eventually(lambda: gc.collect() >= 0 and all(each() is None for each in parts), seconds=10)
        alive.extend(each() is not None for each in parts)

    driver = train(script, keep_every=1, pause=False)
    assert alive == [False] * 3 and "deleted the model" in driver.error("rewind 2")


def test_keeping_neither_waits_for_a_device_nor_takes_its_memory(train, sim):
    costs = []
    for every in (0, 1):
        sim.reset()
        start = sim.used.value
        train(Trainer("sim"), keep_every=every, pause=False).close()
        costs.append((sim.reads.value, sim.peak.value - start))
        gc.collect()
    assert costs[1][0] == costs[0][0] and costs[1][1] <= costs[0][1] + 4096


def test_a_full_device_gives_up_the_gradients_and_then_refuses(train, sim):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8))).to("sim")
    driver = train(fit_wide(model), keep_every=1, pause=False)
    before = [each.detach().cpu().clone() for each in model.parameters()]
    sim.cap.value = sim.used.value + 4 * MIB
    assert "not enough free memory" in driver.error("rewind 1")
    sim.cap.value = sim.used.value + 13 * MIB
    assert "matches the run" in driver("rewind 1")["stop"]["message"]
    assert driver("select 0", "print list(grad_out.shape)")["value"] == [2, 512]
    driver("rewind now")
    assert_same_bits([each.detach().cpu() for each in model.parameters()], before)


def fit_wide(model):
    def script():
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        for _ in range(3):
            model(torch.randn(2, 512).to("sim")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return script
