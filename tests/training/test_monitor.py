"""Training loops, as `tdebug run` sees them."""

import copy
import gc
import itertools
import random
from contextlib import suppress

import numpy
import pytest
import torch
from torch import nn

from tests.engine.scenarios import Custom
from tests.models import square

pytestmark = pytest.mark.filterwarnings("ignore")


def loop(model, steps, batch=lambda step: torch.randn(8, 4), loss=square, every=1, between=lambda: None):
    def run():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(steps):
            loss(model(batch(step))).backward()
            between()
            if (step + 1) % every == 0:
                optimizer.step()
                optimizer.zero_grad()

    return run


def with_middle(body):
    return nn.Sequential(nn.Linear(4, 4, bias=False), Custom(body), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 1))


def zeros_at(bad):
    return lambda step: torch.randn(8, 4) * (step != bad)


def cause(stop):
    finding = stop["finding"]
    return finding["step"], finding["kind"], finding["module"], finding["op"]


def finite(model):
    return all(parameter.isfinite().all() for parameter in model.parameters())


def test_it_pauses_at_the_first_module_with_parameters_and_goes_to_a_step(train):
    model = with_middle(lambda self, x: x.tanh())
    run = train(loop(model, 9, lambda step: nn.Flatten()(torch.full((8, 4), float(step)))))
    assert run.value("type(module).__name__, step, x.max().item()") == ["Sequential", 0, 0]
    assert run("break Sequential if step == 5", "continue")["stop"]["step"] == 5
    assert run.value("x.max().item(), frame.step") == [5, 5] and run("select 1", "info out")["tensor"]["max"] <= 1
    assert run.place("select Sequential", "backward out[0, 0]") == ("backward", "before", "")
    assert run("backward")["stop"]["step"] == 5
    run("until 0")
    torch.testing.assert_close(run.tensor("grad(module.weight)"), model[0].weight.grad)
    assert run("layer")["stop"]["step"] == 6 and "freed" in [run("back", "back"), run.error("backward out.sum()")][1]
    assert run("delete", "continue")["stop"]["reason"] == "exit"


@pytest.mark.parametrize(("flag", "name"), [("", "out"), ("--before", "x")])
def test_a_condition_on_a_value_starts_the_recording_midway(train, flag, name):
    run = train(loop(with_middle(lambda self, x: x * 2), 9, zeros_at(4)))
    stop = run(f"break {flag} 1 if not {name}.any()", "continue")["stop"]
    assert (stop["step"], stop["module"]) == (4, "1") and run("info x")["tensor"]["max"] == 0
    assert run.place("until 4", "backward", "layer") == ("backward", "after", "4")
    assert run("continue")["stop"]["reason"] == "exit"


def test_the_last_gradients_are_still_listed_in_the_next_step(train):
    model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 1))
    run = train(loop(model, 3, every=2))
    assert run("backward", "next", "layer")["stop"]["step"] == 1
    norms = [row["norm"] for row in run("grads")["gradients"]]
    assert norms == pytest.approx([parameter.grad.norm().item() for parameter in model.parameters()], rel=1e-5)


def test_a_nan_made_in_backward_stops_before_the_weights_change(train):
    model = with_middle(lambda self, x: x.square().sqrt())
    run = train(loop(model, 9, zeros_at(5), every=4), pause=False)
    stop = run("where")["stop"]
    assert cause(stop) == (5, "nonfinite-backward", "1", "sqrt") and stop["step"] == 7 and finite(model)


def test_gradients_that_the_script_mends_are_no_fault(train):
    model = with_middle(lambda self, x: x.square().sqrt())
    mend = lambda: [parameter.grad.nan_to_num_() for parameter in model.parameters()]  # noqa: E731
    assert train(loop(model, 9, zeros_at(5), between=mend), pause=False).debuggee.status.stop.reason == "exit"


def test_a_gradient_spoilt_after_backward_stops_before_the_weights_change(train):
    model = nn.Linear(4, 1, bias=False)
    normalise = lambda: model.weight.grad.data.div_(model.weight.grad.norm())  # noqa: E731
    stop = train(loop(model, 9, zeros_at(5), between=normalise), pause=False)("where")["stop"]
    assert cause(stop)[:2] == (5, "nonfinite-backward") and finite(model)
    assert "of weight holds" in stop["finding"]["message"] and "was finite when" in stop["finding"]["message"]


def test_a_script_that_fills_its_gradients_by_hand(train):
    model = nn.Linear(4, 1, bias=False)

    def script():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(9):
            (model.weight.grad,) = torch.autograd.grad(square(model(zeros_at(5)(step))).sqrt(), model.weight)
            optimizer.step()

    assert cause(train(script, pause=False)("where")["stop"])[:2] == (5, "nonfinite-backward") and finite(model)


@pytest.mark.parametrize("record", [False, True])
def test_a_tensor_hook_that_spoils_a_gradient_is_pointed_at(train, record):
    model = nn.Linear(4, 1, bias=False)
    model.weight.register_hook(lambda gradient: gradient / gradient.norm())
    finding = train(loop(model, 9, zeros_at(5)), pause=False, record=record)("where")["stop"]["finding"]
    assert finding["step"] == 5 and "tensor hook" in finding["hint"] and finite(model)


def test_a_nan_in_the_backward_of_one_of_many_root_calls(train):
    cell = Custom(lambda self, h: (self.fc(h[0]).tanh().square() * h[1]).sqrt(), fc=nn.Linear(4, 4))

    def script():
        optimizer, h = torch.optim.SGD(cell.parameters(), lr=0.01), torch.ones(8, 4)
        for position in range(40):
            h = cell((h, float(position != 1)))
        h.sum().backward()
        optimizer.step()

    assert cause(train(script, pause=False)("where")["stop"]) == (0, "nonfinite-backward", "", "sqrt")


def test_a_nan_from_a_metric_or_a_skipped_loss_is_no_fault(train):
    model, criterion, metric = nn.Linear(4, 4), nn.MSELoss(), Custom(lambda self, x: x * 0 / 0)

    def script():
        for step in range(4):
            output = model(torch.randn(8, 4))
            metric(output.detach())
            if (loss := criterion(output, torch.full((8, 4), torch.nan if step == 2 else 0.0))).isfinite():
                loss.backward()

    assert train(script, pause=False).debuggee.status.stop.reason == "exit"


def test_an_op_after_another_models_step_is_traced(train):
    forger, critic = nn.Linear(4, 4, bias=False), nn.Linear(4, 1)

    def script():
        optimizers = [torch.optim.SGD(part.parameters(), lr=0.01) for part in (critic, forger)]
        for turn in range(4):
            fake = forger(zeros_at(2)(turn))
            for optimizer, prepare in zip(optimizers, (torch.Tensor.detach, lambda x: x.square().sqrt())):
                optimizer.zero_grad()
                critic(prepare(fake)).mean().backward()
                optimizer.step()

    finding = train(script, pause=False)("where")["stop"]["finding"]
    assert (finding["step"], finding["op"]) == (5, "sqrt") and "x.square().sqrt()" in finding["source"]


@pytest.mark.parametrize("make", [torch.Generator, random.Random, numpy.random.default_rng, numpy.random.RandomState])
def test_a_modules_own_generator_is_repeated_and_left_alone(train, make):
    def draw(own):
        return torch.rand(1, generator=own).item() if make is torch.Generator else own.random()

    model = with_middle(lambda self, x: x * torch.tensor(2.0 - 3 * (draw(self.own) == draws[3])).log())
    model[1].own = make()
    twin = copy.deepcopy(model[1].own)
    draws = [draw(twin) for _ in range(5)]
    run = train(loop(model, 9))
    run("print model(x)")
    assert cause(run("continue")["stop"])[::3] == (3, "log")
    run("findings")
    assert draw(model[1].own) == draws[4]


def test_a_fault_that_depends_on_the_modules_state_and_the_rng_is_repeated(train):
    def body(self, x):
        self.count = getattr(self, "count", 0) + 1
        return x * (torch.rand(1) - int(self.count == 4)).log()

    model = with_middle(body)
    assert cause(train(loop(model, 9), pause=False)("where")["stop"]) == (3, "nonfinite-forward", "1", "log")
    assert model[1].count == 4 and model[2].num_batches_tracked == 4


def test_a_fault_that_does_not_repeat_names_the_module_and_says_so(train):
    counter = itertools.count()
    model = with_middle(lambda self, x: x * (float("nan") if next(counter) == 3 else 1))
    stop = train(loop(model, 9), pause=False)("where")["stop"]
    assert cause(stop) == (3, "nonfinite-forward", "1", None) and "did not repeat" in stop["finding"]["message"]


def test_an_optimizer_with_a_closure(train):
    model = with_middle(lambda self, x: x.square().sqrt())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = train(lambda: optimizer.step(lambda: square(model(torch.zeros(8, 4))).backward()), pause=False)
    assert cause(run("where")["stop"]) == (0, "nonfinite-backward", "1", "sqrt") and finite(model)


def test_two_models_and_an_evaluation_loop(train):
    forger, critic = with_middle(lambda self, x: x.square().sqrt()), nn.Linear(1, 1)

    def script():
        optimizers = [torch.optim.SGD(part.parameters(), lr=0.01) for part in (critic, forger)]
        for turn in range(5):
            with torch.no_grad():
                critic(forger(torch.randn(8, 4)))
            fake = forger(zeros_at(3)(turn))
            for optimizer, sample in zip(optimizers, (fake.detach(), fake)):
                optimizer.zero_grad()
                critic(sample).mean().backward()
                optimizer.step()

    stop = train(script, pause=False)("where")["stop"]
    assert (stop["finding"]["root"], *cause(stop)[1:]) == ("Sequential", "nonfinite-backward", "1", "sqrt")
    assert stop["step"] == 7 and finite(forger)


def test_a_model_whose_forward_is_called_directly(train):
    model = Custom(
        lambda self, x: self.last(self.first(x).square().log()), first=nn.Linear(4, 4, False), last=nn.Linear(4, 1)
    )
    run = train(lambda: [square(model.forward(zeros_at(2)(step))).backward() for step in range(4)])
    assert run.value("name, model is not module") == ["first", True]
    assert cause(run("continue")["stop"])[::3] == (2, "log")


def test_a_script_of_bare_tensors(train):
    def script():
        weight = torch.ones(3, requires_grad=True)
        for step in range(6):
            loss = (weight * (4 - step)).log().sum()
            loss.backward()
            with torch.no_grad():
                weight -= 0.01 * weight.grad
            weight.grad = None

    run = train(script)
    assert run.value("step, list(weight.shape), round(loss.item(), 2)") == [0, [3], 4.16]
    assert run("stepi")["stop"]["op"] == "SumBackward0"
    assert cause(run("continue")["stop"]) == (4, "nonfinite-forward", "", "log")


def test_only_an_uncaught_exception_opens_a_post_mortem(train):
    model = with_middle(lambda self, x: x[:, : 4 - (len(x) == 5)])

    def script():
        with suppress(RuntimeError):
            model(torch.ones(5, 4))
        loop(model, 9, lambda step: torch.randn(8 - step, 4))()

    run = train(script, pause=False)
    stop = run("where")["stop"]
    assert (stop["step"], stop["module"], stop["finding"]["kind"]) == (3, "2", "exception")
    assert run.value("list(x.shape), frame.step") == [[5, 3], 3] and run("select 0", "info out")["tensor"]["shape"] == [
        5,
        4,
    ]


@pytest.mark.parametrize("keep_every", [0, 1])
def test_memory_stays_flat(train, keep_every):
    counts, steps = [], itertools.count()

    def count():
        if next(steps) in (299, 699):  # By then no more steps are kept than are given up.
            gc.collect()
            counts.append(len(gc.get_objects()))

    train(loop(with_middle(lambda self, x: x), 700, between=count), pause=False, keep_every=keep_every)
    assert counts[1] - counts[0] < 200
