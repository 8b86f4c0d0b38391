import pytest
import torch
from torch import nn

from tests.engine.scenarios import Custom
from tests.models import Net, image, square


def zero_channel(tensor):
    return tensor.index_fill(1, torch.tensor([1], device=tensor.device), 0)


def on_output(module, change):
    module.register_forward_hook(lambda module, args, out: change(out))


EDITS = [
    (["until blocks.0", "set out[:, 1] = 0"], lambda net: on_output(net.blocks[0], zero_channel)),
    (["until blocks.0.norm", "set out *= 3"], lambda net: on_output(net.blocks[0].norm, lambda out: out * 3)),
    (["until stem", "set out[out < 0] = 0"], lambda net: on_output(net.stem, lambda out: out.masked_fill(out < 0, 0))),
    (["stepi", "set out = out.flip(0)"], lambda net: on_output(net.stem, lambda out: out.flip(0))),
    (
        ["break --before blocks.1", "continue", "set x[:, 1] = 0"],
        lambda net: net.blocks[1].register_forward_pre_hook(lambda module, args: zero_channel(args[0])),
    ),
    (
        ["break --before --backward blocks.1", "continue", "continue", "set grad_out[:, 1] = 0"],
        lambda net: on_output(net.blocks[1], lambda out: out.register_hook(zero_channel) and None),
    ),
    (["layer", "set model.head.weight[0] = 0.5"], lambda net: net.head.weight.data[0].fill_(0.5)),
]


@pytest.mark.parametrize(("commands", "hook"), EDITS, ids=[commands[-1] for commands, _ in EDITS])
def test_an_edit_is_what_a_hook_would_have_done(debug, device, commands, hook):
    reference = Net().to(device)
    hook(reference)
    square(reference(image().to(device))).backward()
    model = Net().to(device)
    run = debug(model, image().to(device), loss_fn=square)
    run(*commands)
    run.finish()
    assert all(torch.equal(ours.grad, theirs.grad) for ours, theirs in zip(model.parameters(), reference.parameters()))
    assert any(row["edited"] for row in run("calls")["calls"])


def test_keywords_and_parts_of_a_result_can_be_edited(debug):
    class Pair(nn.Module):
        def forward(self, *, first):
            return {"a": first, "b": first + 1}

    run = debug(Custom(lambda self, x: sum(self.pair(first=x).values()), pair=Pair()), torch.zeros(2))
    run("step", "set kwargs['first'][0] = 10", "step", "set out['b'] = 100", "continue")
    assert run.value("out.tolist(), x.tolist()") == [[110, 100], [0, 0]]


@pytest.mark.parametrize(("name", "expected"), [("x", 110), ("args[-1]", 101), ("kwargs['third']", 11)])
def test_one_of_several_arguments_that_are_the_same_tensor(debug, name, expected):
    class Digits(nn.Module):
        def forward(self, first, second, third):
            return first + 10 * second + 100 * third

    model = Custom(lambda self, x: self.digits(x, x, third=x), digits=Digits())
    run = debug(model, torch.ones((), requires_grad=True))
    run("step", f"set {name} = 0", "continue")
    assert run.value("out.item()") == expected
    text = [run("continue", "select digits"), run.text("info")][1]
    assert text.count("grad_in of") == 1 and "are one tensor" in text


def test_the_result_of_an_in_place_op_is_edited_only_if_it_is_used(debug):
    def body(self, x):
        y = x.clone()
        y.mul_(2)
        y += 1
        return y

    run = debug(Custom(body), torch.ones(2))
    assert "drops its result" in [run("stepi", "stepi"), run.error("set out = 0")][1]
    assert [run("stepi", "set out[0] = 7", "continue"), run.value("out.tolist()")][1] == [7, 3]


def test_an_edit_that_cannot_apply_says_why(debug):
    run = debug(Net(), image())
    run("layer")
    assert "[2, 4, 8, 6]" in run.error("set out = torch.zeros(3)")
    assert "out of bounds" in run.error("set out[9] = 0")
    assert "already run" in run.error("set x = 0")
    assert "set NAME" in run.error("set out")
    assert "before a module" in [run("backward", "layer"), run.error("set grad_out = 0")][1]


def test_origin_leads_to_the_op_its_operands_and_its_users(debug):
    run = debug(Net(), image())
    origin = run("continue", "select blocks.0", "origin out")
    assert (origin["origin"]["label"], origin["origin"]["source"]) == ("relu", "return self.act(y + x)")
    assert [operand["from"]["label"] for operand in origin["operands"]] == ["add"]
    assert [user["label"] for user in origin["consumers"]] == ["conv2d", "add"]
    assert run("select stem", "origin x")["origin"]["label"] == "an input of Net"


@pytest.mark.filterwarnings("ignore")
def test_ops_and_torchscript_unfold_into_aten_calls(debug):
    run = debug(nn.Sequential(nn.Linear(3, 3), torch.jit.script(nn.Softmax(-1))), torch.ones(2, 5, 3))
    labels = [row["label"] for row in run("stepi", "unfold")["calls"] if row["kind"] == "aten"]
    assert sorted(labels) == ["aten.addmm", "aten.t", "aten.view", "aten.view"]
    assert "TorchScript" in [run("until 1"), run.text("info")][1]
    assert "aten._softmax" in [row["label"] for row in run("unfold")["calls"]]


def test_an_op_under_autocast_unfolds_as_it_ran(debug):
    def body(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.last(self.first(x))

    run = debug(Custom(body, first=nn.Linear(4, 4), last=nn.Linear(4, 4)), torch.ones(2, 4))
    run("until first", "stepi", "unfold")
    calls = run.session.recording.calls.values()
    assert [call.result.layout.dtype for call in calls if call.name == "aten.addmm"] == ["bfloat16"]
