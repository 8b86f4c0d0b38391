"""The table of op facts, against torch itself."""

import pytest
import torch
import torch.nn.functional as F

from tdebug.diagnosis.analysis.op_table import TABLE, Op
from tdebug.diagnosis.analysis.ops import arguments, facts_named
from tdebug.recording.values import Value
from tests.diagnosis.programs import batch, net, recorded


def test_every_name_in_the_table_is_torchs():
    def exists(name):
        places = torch, F, torch.Tensor, torch.special, torch.ops.aten
        return any(hasattr(place, form.format(name)) for place in places for form in ("{}", "{}_", "_{}", "__{}__"))

    assert [name for name in TABLE if not exists(name)] == []


@pytest.mark.parametrize(
    ("name", "plain", "kind"),
    [
        ("__radd__", "add", Op.ADD),
        ("sigmoid_", "sigmoid", Op.SIGMOID),
        ("special_softmax", "softmax", Op.SOFTMAX),
        ("erfc", "erfc", Op.POINTWISE),
        ("fft_rfft", "fft_rfft", Op.UNKNOWN),
        ("my_kernel.default", "my_kernel", Op.UNKNOWN),
    ],
)
def test_spellings(name, plain, kind):
    assert facts_named(name).name == plain and facts_named(name).kinds & kind


@pytest.mark.parametrize(
    ("op", "wanted"),
    [
        (lambda x: x.var(0), {"input": "float32", "dim": 0}),
        (lambda x: x.var(False), {"input": "float32", "unbiased": False}),
        (lambda x: x.sum(axis=1, keepdims=True), {"input": "float32", "dim": 1, "keepdim": True}),
        (lambda x: x.view(4, 12), {"input": "float32", "size": (4, 12)}),
        (lambda x: F.embedding(torch.arange(2), x), {"input": "int64", "weight": "float32"}),
        (lambda x: torch.embedding(x, torch.arange(2)), {"input": "int64", "weight": "float32"}),
        (lambda x: x.where(x > 0, 1.0), {"input": "float32", "condition": "bool", "other": 1.0}),
        (lambda x: torch.where(x > 0, x, 1.0), {"input": "float32", "condition": "bool", "other": 1.0}),
        (lambda x: torch.dropout(x, 0.25, True), {"p": 0.25, "training": True}),
    ],
)
def test_arguments_are_found_by_name(debug, op, wanted):
    *_, call = recorded(debug(net(lambda self, x: op(x)), batch())).calls.values()
    found = {name: part.layout.dtype if isinstance(part, Value) else part for name, part in arguments(call).items()}
    assert {name: found.get(name) for name in wanted} == wanted
