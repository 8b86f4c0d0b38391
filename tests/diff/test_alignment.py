import copy

import pytest
import torch
from torch import nn

from tdebug.diff import alignment
from tdebug.protocol.options import Refusal
from tdebug.recording.log import ModuleInfo, Recording
from tests.diff.nets import Apply, Original, Port, first, tokens


def partners(comparison):
    return {pair.module: pair.other for pair in comparison.calls if pair.phase == "forward"}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_faithful_port_is_no_divergence(compare, dtype):
    model = Original().eval()
    comparison = compare(model, Port(model).eval(), tokens(), dtype=dtype)
    assert comparison.first_divergence is None
    found = partners(comparison)
    assert (found["blocks.1.attn.k"], found["blocks.2.mlp.2"]) == ("layers.1.mixer.key", "layers.2.down")
    assert found["blocks.0.mlp.1"] is found["blocks"] is None
    assert list(found)[-4:] == ["blocks.2", "blocks", "head", ""]


@pytest.mark.parametrize(
    "path, attribute, value, blamed",
    [
        ("layers.1.mixer", "scale", 32**-0.5, "blocks.1.attn"),
        ("layers.2.second", "unbiased", True, "blocks.2.ln2"),
        ("layers.1", "approximate", "tanh", "blocks.1"),
    ],
)
def test_a_fault_in_a_port_is_found(compare, path, attribute, value, blamed):
    model = Original().eval()
    port = Port(model).eval()
    setattr(port.get_submodule(path), attribute, value)
    found = compare(model, port, tokens()).first_divergence
    assert (found.module, found.other, found.phase) == (blamed, path, "forward")


def test_an_added_layer_does_not_shift_the_pairs(compare):
    one, two = nn.Linear(8, 8), nn.Linear(8, 8)
    comparison = compare(
        nn.Sequential(one, nn.ReLU(), two), nn.Sequential(one, nn.Identity(), nn.ReLU(), two), torch.randn(4, 8)
    )
    assert [(pair.module, pair.other) for pair in comparison.calls[:4]] == [
        ("0", "0"),
        (None, "1"),
        ("1", "2"),
        ("2", "3"),
    ]
    assert comparison.first_divergence is None


class Both(nn.Module):
    def __init__(self, combine, **parts):
        super().__init__()
        self.parts, self.combine = nn.ModuleDict(parts), combine

    def forward(self, x):
        return self.combine(x, *self.parts.values())


def test_a_port_that_scales_before_a_layer_and_not_after_is_no_divergence(compare):
    layer, x = nn.Linear(8, 8, bias=False), torch.randn(4, 8)
    a, b = Both(lambda x, f: f(x) * 3, f=layer), Both(lambda x, f: f(x + x + x), f=layer)
    assert compare(a, b, x).first_divergence is None
    assert first(compare(a, Both(lambda x, f: f(x + x), f=layer), x)) == ("", "forward")


def test_layers_called_in_another_order_are_paired_by_their_weights(compare):
    gate, up = nn.Linear(8, 8), nn.Linear(8, 8)
    a, b = (
        Both(lambda x, f, g: f(x).sigmoid() * g(x), gate=gate, up=up),
        Both(lambda x, f, g: f(x) * g(x).sigmoid(), w3=up, w1=gate),
    )
    comparison = compare(a, b, torch.randn(4, 8))
    assert partners(comparison)["parts.gate"] == "parts.w1" and comparison.first_divergence is None


@pytest.mark.parametrize("renames", [[("parts.s", "parts.sine"), ("parts.c", "parts.cosine")], [("s", "sine")]])
def test_a_map_corrects_a_wrong_guess(compare, renames):
    a = Both(lambda x, f, g: f(x) + g(x) * 2, s=Apply(torch.sin), c=Apply(torch.cos))
    b = Both(lambda x, f, g: f(x) * 2 + g(x), cosine=Apply(torch.cos), sine=Apply(lambda x: x.sin() + 0.1))
    x = torch.randn(4, 8)
    assert partners(compare(a, b, x))["parts.s"] == "parts.cosine"
    comparison = compare(a, b, x, renames=renames)
    assert partners(comparison) == {"parts.s": "parts.sine", "parts.c": "parts.cosine", "": ""}
    assert first(comparison) == ("parts.s", "forward")


def test_a_map_takes_prefixes_and_refuses_unknown_names(compare):
    model, x = Original().eval(), tokens()
    found = partners(
        compare(
            model, Port(model), x, renames=[("blocks", "layers"), ("blocks.0", "layers.1"), ("blocks.1", "layers.0")]
        )
    )
    assert (found["blocks.0"], found["blocks.0.attn.q"], found["blocks.2"]) == (
        "layers.1",
        "layers.1.mixer.query",
        "layers.2",
    )
    with pytest.raises(Refusal, match="A has no module layers; A's name comes first"):
        compare(model, Port(model), x, renames=[("layers", "blocks")])


def flat(kinds):
    recording = Recording(0)
    for number, kind in enumerate(kinds):
        info = ModuleInfo(path=str(number), root="Net", classes=(kind,))
        recording.begin("module", info.path, info, None, 0, None, None)
    return recording


@pytest.mark.parametrize("prefix", ["", "My"])
def test_the_work_of_alignment_grows_with_the_calls_and_not_their_square(monkeypatch, prefix):
    def scores_for(count):
        kinds = [f"Kind{n % 7}" for n in range(count)]
        scored = []
        monkeypatch.setattr(alignment, "_similarity", lambda a, b: scored.append(None) or similarity(a, b))
        top = alignment.align(flat(kinds), flat([prefix + kind for n, kind in enumerate(kinds) if n % 100]))
        assert len(top.call_pairs()) >= 0.98 * count
        assert prefix or all(a.module.classes == b.module.classes for a, b in top.call_pairs())
        return len(scored)

    similarity = alignment._similarity
    assert 0 < scores_for(4000) < 9 * scores_for(500)


def test_a_port_that_orders_its_hidden_units_in_another_way_is_no_divergence(compare):
    up, down, order = nn.Linear(8, 16), nn.Linear(16, 8), torch.randperm(16)
    a = Both(lambda x, f, g: g(f(x).relu()), up=up, down=down)
    b = Both(lambda x, f, g: g(f(x).clamp(min=0)), up=copy.deepcopy(up), down=copy.deepcopy(down))
    b.parts.up.load_state_dict({"weight": up.weight[order], "bias": up.bias[order]})
    b.parts.down.weight.data = down.weight.data[:, order]
    comparison = compare(a, b, torch.randn(4, 8))
    assert comparison.first_divergence is None
    assert [(each.relation, each.harmless) for each in comparison.weights.differences] == [("permutation", True)] * 3
