import pytest
import torch
from torch import nn

from tests.engine.scenarios import SCENARIOS, Custom
from tests.models import Net, image, square


def test_each_call_of_a_shared_module_has_its_own_parameter_gradient(debug):
    model, x = Custom(lambda self, x: self.layer(self.layer(x).tanh()), layer=nn.Linear(3, 3)), torch.randn(4, 3)
    first, second = (model.layer.weight.detach().clone().requires_grad_() for _ in range(2))
    bias = model.layer.bias.detach()
    square((x @ first.T + bias).tanh() @ second.T + bias).backward()
    run = debug(model, x, loss_fn=square)
    run("break --backward layer", "continue")
    for weight in (second, first):
        (share,) = [tensor for tensor in run("continue", "info")["tensors"] if tensor["name"] == "weight.grad"]
        assert (share["min"], share["max"]) == pytest.approx((weight.grad.min().item(), weight.grad.max().item()))
    torch.testing.assert_close(run.tensor("grad(module.weight)"), first.grad + second.grad)


def test_grad_out_of_an_output_that_is_also_used_inside(debug):
    def both(self, x):
        hidden = x * 2
        return hidden, hidden * 5

    model = Custom(lambda self, x: sum(self.inner(x)), inner=Custom(both))
    run = debug(model, torch.ones(1, requires_grad=True))
    run("break --before --backward inner", "continue", "continue")
    assert run.value("grad_out.item()") == 1
    run("finish")
    assert run.value("grad(out[0]).item(), grad_in.item()") == [6, 12]


def test_a_function_that_returns_a_view(debug):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.view_as(x))
        backward = staticmethod(lambda context, gradient: -gradient)

    model = nn.Sequential(nn.Linear(2, 2), Custom(lambda self, x: Reverse.apply(x)), nn.Linear(2, 1))
    run = debug(model, torch.ones(1, 2))
    run("break --backward 1", "continue", "continue")
    assert run.value("grad_out.tolist()") == run.value("(-grad_in).tolist()") == model[2].weight.tolist()


def test_a_reentrant_checkpoint_has_gradients_inside(debug):
    run = debug(*SCENARIOS["checkpoint_reentrant"](), loss_fn=square)
    assert run.place("break --backward net.4", "continue", "continue") == ("backward", "after", "net.4")
    torch.testing.assert_close(run.tensor("grad_in"), run.tensor("grad_out @ module.weight"))


def test_backward_of_another_scalar_neither_adds_up_nor_touches_grad(debug):
    reference = Net().eval()
    wanted = [torch.autograd.grad(reference(image())[0, 0, 0, n], reference.stem.weight)[0] for n in range(2)]
    model = Net().eval()
    run = debug(model, image(), loss_fn=square)
    run.finish()
    real = model.stem.weight.grad.clone()
    for n in range(2):
        assert run.place(f"backward out[0, 0, 0, {n}]") == ("backward", "before", "")
        torch.testing.assert_close(run.tensor("grad(model.stem.weight)"), wanted[n])
    run("select blocks.0.norm", "backward out[:, 1].square().mean()")
    assert {row["name"]: row["state"] for row in run("grads")["gradients"]}["head.weight"] == "none"
    assert torch.equal(model.stem.weight.grad, real)
    assert "one element" in run.error("backward out")
    run("continue", "continue")
    assert torch.equal(run.tensor("grad(model.stem.weight)"), real)


def test_a_gradient_asked_for_early_is_shown_when_it_arrives(debug):
    run = debug(Net().eval(), image(), loss_fn=square)
    assert "when it arrives" in run("until blocks.0", "grad out")["text"]
    assert "displays" not in run("continue")["stop"]
    (shown,) = run("continue")["stop"]["displays"]
    assert shown["tensor"]["max"] == run("select blocks.0", "info grad_out")["tensor"]["max"]


def test_no_gradient_zero_and_frozen_are_told_apart(debug):
    parts = {name: nn.Linear(2, 2, bias=False) for name in ("used", "zeroed", "frozen", "idle")}
    model = Custom(lambda self, x: self.frozen(self.used(x)) + 0 * self.zeroed(x), **parts)
    model.frozen.requires_grad_(False)
    run = debug(model, torch.ones(3, 2))
    run.finish()
    rows = {row["name"].partition(".")[0]: row for row in run("grads --sort norm")["gradients"]}
    assert {name: row["state"] for name, row in rows.items()} == dict(
        used="ok", zeroed="zero", frozen="frozen", idle="none"
    )
    assert rows["used"]["ratio"] == pytest.approx((model.used.weight.grad.norm() / model.used.weight.norm()).item())
    assert "guess" in run("grads")["scalar"]


def test_the_users_hooks_are_listed_and_their_changes_shown(debug):
    model, x = SCENARIOS["the_users_hooks"]()
    model[2].register_forward_hook(lambda module, args, out: out.register_hook(lambda gradient: gradient * 2) and None)
    run = debug(model, x, loss_fn=square)
    run("until 0")
    torch.testing.assert_close(run.tensor("out"), nn.functional.linear(2 * x, model[0].weight, model[0].bias) + 1)
    text = run.text("info")
    assert all(words in text for words in ("forward pre-hook", "replaced the input", "replaced the output", "received"))
    run.finish()
    assert "backward hook replaced grad_in" in [run("select 1"), run.text("info")][1]
    text = [run("select 2"), run.text("info")][1]
    assert text.count("tensor hook replaced its gradient") == 2 and "replaced the output" not in text
