"""Each export finding, against what `torch.jit.trace` really does."""

import pytest
import torch
from torch import nn

from tests.diagnosis.programs import check, net

pytestmark = pytest.mark.filterwarnings("ignore")
ONES = torch.ones(3, 2)


def branches(model, *args):
    return [finding for finding in check(model, *args).findings if finding.kind == "export-branch"]


def same(a, b):
    return a.shape == b.shape and torch.equal(a, b)


def on_a_value(self, x):
    if x.sum() > 0:  # here
        return x * 2
    return x * 3


def in_one_line(self, x):
    return x * 2 if x.sum() < 0 else x * 3  # here


def on_a_number_taken_earlier(self, x):
    peak = x.max().item()
    big = peak > 0
    if not big:  # here
        x = x * 2
    return x + 1


def is_positive(x):
    return bool(x.sum() > 0)


def through_a_helper(self, x):
    if is_positive(x):  # here
        x = x * 2
    return x + 1


def until_it_is_large(self, x):
    while x.abs().max() < 8:  # here
        x = x * 2
    return x + 1


def over_the_rows(self, x):
    total = x.new_zeros(2)
    for row in range(x.shape[0]):  # here
        total = total + x[row]
    return total


@pytest.mark.parametrize(
    ("forward", "other", "phrases"),
    [
        (on_a_value, -ONES, ["a tensor's value", "It was true."]),
        (in_one_line, -ONES, ["a tensor's value", "It was false."]),
        (on_a_number_taken_earlier, -ONES, ["a tensor's value", "It was false."]),
        (through_a_helper, -ONES, ["a tensor's value", "It was true."]),
        (until_it_is_large, ONES * 4, ["a tensor's value", "3 turns"]),
        (over_the_rows, torch.ones(5, 2), ["a tensor's shape", "3 turns"]),
    ],
)
def test_a_branch_on_a_tensor(forward, other, phrases):
    model = net(forward)
    (finding,) = branches(model, ONES)
    assert finding.source.endswith("# here") and finding.severity == "note"
    assert all(phrase in finding.message for phrase in phrases), finding.message
    traced = torch.jit.trace(model, ONES)
    assert same(traced(ONES), model(ONES)) and not same(traced(other), model(other))


def test_a_branch_on_an_attribute():
    def forward(self, x):
        return x * 2 if self.doubles else x * 3

    model = nn.Sequential(net(forward, doubles=True))
    (finding,) = branches(model, ONES)
    assert "the attribute self.doubles = True. It was true." in finding.message and finding.module == "0"
    traced = torch.jit.trace(model, ONES)
    model[0].doubles = False
    assert not same(traced(ONES), model(ONES))


def test_arguments_that_are_no_tensors():
    def forward(self, x, steps, scale=2.0):
        for _ in range(steps):
            x = x * scale
        return x

    model = net(forward)
    loop, *arguments = check(model, ONES, 2).findings
    assert "the non-tensor argument steps = 2" in loop.message and "2 turns" in loop.message
    assert [(finding.kind, finding.message.split()[2]) for finding in arguments] == [
        ("export-argument", "scale"),
        ("export-argument", "steps"),
    ]
    with pytest.raises(RuntimeError, match="cannot be traced"):
        torch.jit.trace(model, (ONES, 2))
    assert len(list(torch.jit.trace(model, (ONES, torch.tensor(2))).graph.inputs())) == 3  # `scale` is not one.


def test_what_a_trace_gets_right_is_not_reported():
    def forward(self, x):
        if x.dim() != 2:
            raise ValueError("not a table")
        for number, layer in enumerate(self.layers):
            x = layer(x)
            if number == 0:
                x = torch.where(x > 0, x, x * 2)
        return x

    model, other = net(forward, layers=nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])), torch.randn(5, 2)
    assert not check(model, ONES).findings
    assert same(torch.jit.trace(model, ONES)(other), model(other))


def test_export_makes_them_warnings(debug):
    driver = debug(net(on_a_value), ONES, export=True)
    driver.finish()
    assert [(found["kind"], found["severity"]) for found in driver("findings")["findings"]] == [
        ("export-branch", "warning")
    ]
