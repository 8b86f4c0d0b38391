"""`whatif` and `saliency`, against hooks and autograd."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from sample_models import gpt


def network():
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3, stride=2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 5))


def zeroed(tensor):
    tensor = tensor.clone()
    tensor[:, 1] = 0
    return tensor


@pytest.mark.parametrize("edit", ["0 out[:, 1] = 0", "3 x[:, 1] = 0", "3 module.weight[:, 1] = 0"])
def test_whatif_is_the_model_with_that_edit(debug, device, edit):
    model, x = network(), torch.randn(2, 3, 8, 8)
    edited, before = copy.deepcopy(model), model(x)
    if "out" in edit:
        edited[0].register_forward_hook(lambda module, args, out: zeroed(out))
    else:
        edited[3].register_forward_pre_hook(lambda module, args: zeroed(args[0]))
    after = edited(x)
    run = debug(model.to(device), x.to(device), loss_fn=lambda out: out.square().mean())
    found = run("continue", f"whatif {edit}")["whatif"]
    torch.testing.assert_close(run.tensor("altered").cpu(), after.detach())
    assert found["loss"] == pytest.approx([each.square().mean().item() for each in (before, after)], rel=1e-4)
    assert found["after"]["choices"][0]["probability"] == pytest.approx(after[0].softmax(0).max().item(), rel=1e-4)
    moved = ((after - before).norm() / before.norm()).item()
    assert found["spread"][-1] == {"module": "5", "change": pytest.approx(moved, rel=1e-4)}


def test_whatif_edits_one_call_of_a_module_that_is_called_twice(debug):
    layer, x = nn.Linear(3, 3), torch.randn(2, 3)
    expected = layer(torch.tanh(2 * layer(x))).detach()
    run = debug(nn.Sequential(layer, nn.Tanh(), layer), x)
    first = run("continue", "each Linear 0")["each"][0]["call"]
    run(f"whatif #{first} out *= 2")
    torch.testing.assert_close(run.tensor("altered"), expected)


def test_experiments_change_no_bit_of_a_training_run_and_use_its_loss(train, device):
    def fit(results):
        torch.manual_seed(1)
        model = nn.Sequential(network(), nn.Dropout(0.3)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            out = model(torch.randn(4, 3, 8, 8).to(device))
            loss = functional.cross_entropy(out, torch.tensor([0, 1, 2, 3]).to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            results.append(loss.item())
        results += [each.tolist() for each in model.state_dict().values()]

    plain, debugged = [], []
    fit(plain)
    run = train(lambda: fit(debugged), record=True)
    run("break 0.3 --backward", "continue")
    found = run("saliency", "saliency --at 0.3", "whatif 0.3 module.weight *= 2", "whatif 0.5 out = 0")["whatif"]
    assert found["loss"] == pytest.approx([plain[0], torch.tensor(5.0).log().item()])
    run("delete")
    while run("continue")["stop"]["reason"] != "exit":
        pass
    assert debugged == plain and "no longer" in run.error("whatif 0.5 out = 0")


def test_saliency_of_tokens_is_gradient_times_embedding(debug, device):
    model, ids, kept = gpt.GPT(), gpt.example_inputs[0], []
    with model.tokens.register_forward_hook(lambda *call: kept.append(call[-1])):
        logits = model(ids)
    run = debug(model.to(device), ids.to(device))
    run("continue")
    for expression, scalar in [("", logits[0, -1].max()), ("out[0, 3, 7]", logits[0, 3, 7])]:
        expected = (torch.autograd.grad(scalar, kept, retain_graph=True)[0] * kept[0])[0].sum(-1)
        found = run(f"saliency {expression}")
        assert [each["score"] for each in found["saliency"]] == pytest.approx(expected.tolist(), abs=1e-4)
        assert "gradient × input" in found["method"]
    assert all(parameter.grad is None for parameter in model.parameters())


def test_saliency_of_a_picture_and_grad_cam_need_no_parameter_with_a_gradient(debug, device):
    model, x = network().eval().requires_grad_(False), torch.randn(1, 3, 8, 8)
    pixels = x.clone().requires_grad_()
    maps = model[:4](pixels)
    at_pixels, at_maps = torch.autograd.grad(model[4:](maps).max(), [pixels, maps])
    heat = (at_maps.mean((2, 3), keepdim=True) * maps).sum(1, keepdim=True).relu().detach()
    run = debug(model.to(device), x.to(device))
    run("break 5", "continue", "finish")
    torch.testing.assert_close(torch.tensor(run("saliency")["saliency"]), (at_pixels * x)[0].abs().sum(0))
    found = run("saliency --at 3")
    assert found["method"] == "Grad-CAM at 3" and heat.any() and "Grad-CAM needs" in run.error("saliency --at 5")
    torch.testing.assert_close(torch.tensor(found["saliency"]), functional.interpolate(heat, 8, mode="bilinear")[0, 0])


class Cut(nn.Linear):
    def forward(self, x):
        if self.how == "no_grad":
            with torch.no_grad():
                return super().forward(x)
        return super().forward(x.detach() if self.how == "detach" else torch.ones(1, 3))


@pytest.mark.parametrize(
    ("how", "reason"), [("detach", "detach"), ("no_grad", "no_grad"), ("unused", "does not depend on the input")]
)
def test_the_reason_for_no_gradient(debug, how, reason):
    model = nn.Sequential(nn.Linear(3, 3), Cut(3, 3))
    model[1].how = how
    run = debug(model, torch.randn(1, 3))
    run("break 1", "continue", "finish")
    assert reason in run.error("saliency")
