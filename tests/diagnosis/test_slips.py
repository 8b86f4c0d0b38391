"""discarded-result, shared-module and uninitialised-parameter."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdebug.tensors.unfilled import AllocationWatch
from tests.diagnosis.programs import batch, check, named, net
from tests.support import tdebug, write


def bare_method(self, h):
    h.clamp(min=0)  # here
    return h


def bare_layer(self, h):
    self.drop(h)  # here
    return h


def bare_operator(self, h):
    h * 2  # here
    return h


def never_read(self, h):
    active = F.gelu(h)  # noqa: F841  # here
    return h * 2


def overwritten(self, h):
    out = h.relu()  # here
    out = h + 1
    return out


def scaled(h):
    return h / 2


def bare_helper(self, h):
    scaled(h)  # here
    return h


def through_a_mask(self, h):
    h[h > 0].zero_()  # here
    return h


def through_two_subscripts(self, h):
    h[[0, 2]][:, 1] = 0  # here
    return h


def meant(self, h):
    h[h > 0] *= 2
    h[0][1] = 0
    h[:, :2].mul_(2)
    _ = h.tanh()
    self.seen = h.sigmoid()
    self.log = {}
    self.log["copy"] = h[[0]].add_(1)
    [].append(h.abs())
    extra = h.exp()
    return (h, extra) if self.seen is None else h


def slipping(slip):
    model = net(lambda self, x: self.out(slip(self, self.fc(x))), fc=nn.Linear(6, 6), out=nn.Linear(6, 2))
    model.drop = nn.Dropout()
    return check(model, batch())


@pytest.mark.parametrize(
    "slip",
    [
        bare_method,
        bare_layer,
        bare_operator,
        never_read,
        overwritten,
        bare_helper,
        through_a_mask,
        through_two_subscripts,
    ],
)
def test_discarded_result(slip):
    named(slipping(slip), "discarded-result")


def test_results_that_are_kept_or_dropped_on_purpose():
    assert "discarded-result" not in [each.kind for each in slipping(meant).findings]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(6, 2)] * 2)

    def forward(self, x):
        return torch.cat([expert(part) for expert, part in zip(self.experts, (x, -x))], 1)  # here


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*[nn.Linear(6, 6)] * 3)

    def forward(self, x):
        return self.layers(x)


def test_shared_module():
    def forward(self, x):
        return self.mean(x) + self.spread(x).exp()  # here

    layer = nn.Linear(6, 6)
    named(check(net(forward, mean=layer, spread=layer), batch()), "shared-module", "mean and spread", "same input")
    named(check(Experts(), batch()), "shared-module", "side by side", "repeats the one")
    assert [(each.kind, each.severity) for each in check(Deep(), batch()).findings] == [("shared-module", "note")]
    siamese = net(lambda self, a, b: self.left(a) * self.right(b), left=layer, right=layer)
    assert check(siamese, batch(), batch()).findings == check(nn.Sequential(layer, layer), batch()).findings == []


class Bilinear(nn.Module):
    def __init__(self, fill):
        super().__init__()
        memory = torch.empty(6, 6)  # here
        self.forms = nn.ParameterList([memory])
        fill(self.forms[0])

    def forward(self, x):
        return x @ self.forms[0]


def leave(garbage):
    """Writes past every sign of a write, as an earlier owner of the memory did."""

    def fill(tensor):
        with torch._C.DisableTorchFunction():
            tensor.data.fill_(garbage)

    return fill


@pytest.mark.parametrize("garbage", [0, 0.1, 1e30, math.nan])
def test_unfilled_memory_is_found_whatever_it_holds(garbage, device):
    with AllocationWatch():
        model = Bilinear(leave(garbage)).to(device)
    named(check(model, batch().to(device)), "uninitialised-parameter", "forms.0")


FILLS = [
    nn.init.orthogonal_,
    lambda weight: weight.data.normal_(),
    lambda weight: weight.data.__setitem__(..., torch.eye(6)),
    lambda weight: setattr(weight, "data", torch.eye(6)),
    lambda weight: torch.randn(6, 6, out=weight.data),
    lambda weight: weight.detach().numpy().fill(0.5),
]


@pytest.mark.parametrize("fill", FILLS)
def test_every_way_to_fill_it(fill):
    with AllocationWatch():
        model = Bilinear(fill).double()
    assert check(model, batch().double()).ok


def test_weights_that_are_loaded_later_count_too():
    with AllocationWatch():
        model = Bilinear(leave(0))
    model.load_state_dict({"forms.0": torch.eye(6)})
    assert check(model, batch()).ok


SCRIPT = """
    import torch
    from torch import nn

    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("scale", torch.ones(4), persistent=False)

        def forward(self, x):
            return super().forward(x) * self.scale

    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.Tensor(1, 4))

        def forward(self, x):
            return x + self.shift

    with torch.device("meta"):
        first = Scaled()
    first.to_empty(device="cpu").reset_parameters()
    model, example_inputs = nn.Sequential(first, Shifted()), torch.randn(3, 4)
    if __name__ == "__main__":
        model(example_inputs).sum().backward()
"""


@pytest.mark.parametrize("command", [["check"], ["run", "--check"]])
def test_to_empty_and_the_old_constructor(tmp_path, command):
    done = tdebug(*command, "--json", write(tmp_path / "net.py", SCRIPT))
    found = [(each["kind"], each["line"]) for each in json.loads(done.stdout)["findings"]]
    assert sorted(found[:2]) == [("uninitialised-parameter", 15), ("uninitialised-parameter", 22)], done.stdout
