"""TF32 is imitated, by rounding the operands of each product below autograd, where a GPU would."""

import copy

import pytest
import torch
from torch import nn

from tdebug.diff import compare_runs
from tdebug.tensors import devices
from tdebug.tensors.internals import TorchDispatchMode
from tests.diff.nets import Apply, Original, first, resnet, tokens

aten = torch.ops.aten


class Tf32(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward):
            args = [to_tf32(x) if isinstance(x, torch.Tensor) else x for x in args]
        return func(*args, **kwargs or {})


def to_tf32(x):
    return (x.cpu().contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32).to(x.device)


@pytest.fixture
def on_a_gpu(record, device, monkeypatch):
    """Compares two runs on one device that has TF32. Only the second uses it."""
    monkeypatch.setattr(devices, "TF32_BACKENDS", (device,))

    def compare(a, b, x, allowed=devices.ALL_TF32):
        exact = record(a, x, device=device)
        with Tf32():
            rounded = record(b, x, device=device)
        exact.tf32, rounded.tf32 = (), allowed
        return compare_runs(exact, rounded).comparison

    return compare


def routed():
    return nn.Sequential(nn.Linear(16, 64), Apply(lambda x: (x * 20).round()), nn.Linear(64, 2))


@pytest.mark.parametrize(
    "make, inputs",
    [(Original, tokens), (resnet, lambda: torch.randn(4, 3, 18, 18)), (routed, lambda: torch.randn(256, 16))],
)
def test_tf32_is_no_divergence_where_it_was_allowed(on_a_gpu, make, inputs):
    model, x = make().eval(), inputs()
    found = on_a_gpu(model, model, x)
    assert found.first_divergence is None and max(pair.relative for pair in found.calls) > 1e-4
    assert "TF32" in " ".join(found.notes)
    assert on_a_gpu(model, model, x, allowed=["recurrent"]).first_divergence is not None


def test_faults_are_still_found_beside_tf32(on_a_gpu):
    model, x = Original().eval(), tokens()
    other = copy.deepcopy(model)
    other.blocks[1].ln2.eps = 0.1
    assert first(on_a_gpu(model, other, x)) == ("blocks.1.ln2", "forward")
    other = copy.deepcopy(model)
    other.head.bias.data += 1e-4
    assert first(on_a_gpu(model, other, x)) == ("head", "forward")
    a, b = nn.Sequential(Apply(torch.tanh)), nn.Sequential(Apply(lambda x: x.tanh() * 1.001))
    assert first(on_a_gpu(a, b, torch.randn(8))) == ("0", "forward")


def test_torchs_switches_are_read():
    assert devices.allowed_tf32() == ["convolution", "recurrent"]
    assert devices.uses_tf32(["matmul"], "cuda", "matmul") and not devices.uses_tf32(["matmul"], "cpu", "matmul")
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        with torch.backends.cudnn.flags(allow_tf32=False):
            assert devices.allowed_tf32() == ["matmul"]
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
