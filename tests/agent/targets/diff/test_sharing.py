"""What B takes from A, what it keeps, and what the verdict then says."""

import json

import pytest
import torch

from tdebug.protocol.options import LoadOptions
from tdebug.render.comparison import divergence
from tests.diff.nets import first
from tests.support import tdebug, write

ORIGINAL = """
import torch
from torch import nn

def build():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 2))

torch.manual_seed(1)
model, example_inputs = build(), torch.randn(4, 8)
model[1].running_mean.normal_()
"""
PORT = """
import torch, original
from torch import nn

model, example_inputs = original.build(), original.example_inputs
w = dict(original.model.state_dict())
{}
"""
LOAD = "model.load_state_dict(w, strict=False)"


@pytest.fixture
def port(tmp_path):
    write(tmp_path / "original.py", ORIGINAL)
    return lambda *lines: write(tmp_path / "port.py", PORT.format("\n".join(lines))).name


def text(comparison):
    return [line.plain for line in divergence(comparison, 1000)]


@pytest.mark.parametrize(
    "wrong, relation, words",
    [
        ("w['2.weight'].T", "transpose", "is the transpose of A's"),
        ("w['2.weight'][[0, 1, 2, 3, 6, 7, 4, 5]]", "permutation", "4 of its 8 rows have moved"),
        ("w['2.weight'].flip(1)", "permutation", "8 of its 8 columns have moved"),
        ("w['2.weight'].view(2, 4, 8).transpose(0, 2).reshape(8, 8)", "permutation", "same elements in another order"),
        ("w['0.weight']", "other_weight", "equals A's 0.weight"),
        ("w['2.weight'].half()", "rounded", "rounded to float16"),
        ("w['2.weight'] * 1.5", "values", "differs from A's by 0.5"),
    ],
)
def test_a_wrong_conversion_is_named(diff, port, device, wrong, relation, words):
    found = diff("original.py", LoadOptions(target=port(f"w['2.weight'] = {wrong}", LOAD), device=device))
    assert first(found) == ("2", "forward") and found.first_divergence.relation == relation
    assert [(each.name, each.relation) for each in found.weights.differences] == [("2.weight", relation)]
    assert "each with its own weights" in text(found)[0] and words in text(found)[1]


def test_a_right_conversion_passes_with_nothing_shared(diff, port):
    for dtype in (None, "bf16"):
        found = diff("original.py", LoadOptions(target=port(LOAD), dtype=dtype))
        assert (found.first_divergence, found.weights.shared, found.weights.equal) == (None, [], 11)
        assert text(found)[0].startswith("✓ No divergence, each with its own weights")


def test_weights_that_were_only_initialised_are_shared_and_the_verdict_says_so(diff, port):
    found = diff("original.py", port())
    assert text(found)[0] == "✓ No divergence, with A's weights shared: every paired tensor is identical."


def test_a_partly_loaded_port_is_told_what_it_did_not_load(diff, port):
    name = port("del w['2.bias'], w['1.running_mean']", LOAD)
    found = diff("original.py", name)
    assert found.first_divergence is None and found.weights.replaced == ["2.bias", "1.running_mean"]
    assert (
        text(found)[0].startswith("? No divergence, with 2 of 11 weights shared from A") and "2.bias" in text(found)[1]
    )
    assert first(diff("original.py", name, weights_of="each")) == ("2", "forward")


def test_weights_of_a_replaces_what_was_loaded(diff, port):
    found = diff("original.py", port("w['0.weight'] = w['0.weight'].T", LOAD), weights_of="a")
    assert found.first_divergence is None and found.weights.replaced == ["0.weight"]


def test_the_weights_option_loads_too(diff, port, tmp_path):
    names = {}
    exec(ORIGINAL, names)
    torch.save({"3.weight": names["model"][3].weight.flip(0)}, tmp_path / "w.pt")
    found = diff("original.py", LoadOptions(target=port(), weights="w.pt"))
    assert first(found) == ("3", "forward") and found.weights.loaded == ["3.weight"]


def test_a_wrong_weight_that_no_output_shows_is_a_divergence(diff, port):
    found = diff("original.py", port("w['1.running_mean'] = w['1.running_mean'].flip(0)", LOAD))
    pair = found.first_divergence
    assert (pair.module, pair.tensor, pair.relation) == ("1", "running_mean", "permutation") and pair in found.calls


def test_the_same_random_numbers_in_another_order_are_not_replaced(diff, port):
    same_draw = "torch.manual_seed(1); model = original.build(); model[2].weight.data = model[2].weight.data.T"
    assert diff("original.py", port(same_draw)).first_divergence.relation == "transpose"


DENSE = """
class Dense(nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.kernel, self.offset = nn.Parameter(weight), nn.Parameter(bias)

    def forward(self, x):
        return {}
model.load_state_dict(w)
model[2] = Dense({})
"""
PRODUCT, EINSUM = "x @ self.kernel + self.offset", "torch.einsum('bi,io->bo', x, self.kernel) + self.offset"


def test_a_layer_that_keeps_its_matrix_transposed(diff, port):
    right = diff("original.py", port(DENSE.format(PRODUCT, "w['2.weight'].T, w['2.bias']")))
    assert (right.first_divergence, right.weights.differences) == (None, [])
    wrong = diff("original.py", port(DENSE.format(PRODUCT, "w['2.weight'], w['2.bias']")))
    assert first(wrong) == ("2", "forward") and "2.kernel lacks a transpose" in wrong.first_divergence.note
    fresh = diff("original.py", port(DENSE.format(PRODUCT, "torch.randn(8, 8), torch.zeros(8)")))
    assert (fresh.first_divergence, fresh.weights.shared) == (None, ["2.kernel", "2.offset"])


def test_a_weight_that_the_code_makes_up_for_is_no_alarm(diff, port):
    found = diff("original.py", port(DENSE.format(EINSUM, "w['2.weight'].T, w['2.bias']")))
    assert [each.harmless for each in found.weights.differences] == [True] and text(found)[0].startswith("✓")


MASKED = """
import torch
from torch import nn

class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.mask + self.noise

model, example_inputs = Net(4, 4), torch.randn(4, 4)
torch.seed()
model.register_buffer("mask", torch.ones(4, 4).tril({}))
model.register_buffer("noise", torch.randn(4))
"""


def test_a_buffer_that_the_code_computes_is_compared_and_a_random_one_is_shared(diff, tmp_path):
    for name, diagonal in (("a.py", 0), ("b.py", 1)):
        write(tmp_path / name, MASKED.format(diagonal))
    assert diff("a.py", "a.py").first_divergence is None
    found = diff("a.py", "b.py")
    assert first(found) == ("", "forward") and [each.name for each in found.weights.differences] == ["mask"]


def test_a_recording_is_compared_with_what_a_port_loaded(diff, port, debug):
    names = {}
    exec(ORIGINAL, names)
    driver = debug(names["model"], names["example_inputs"])
    driver.finish()
    driver("save a.tdb")
    driver.close()
    for sides in (("a.tdb", "port.py"), ("port.py", "a.tdb")):
        port("w['2.weight'] = w['2.weight'].T", LOAD)
        found = diff(*sides)
        assert (first(found), found.first_divergence.relation) == (("2", "forward"), "transpose")
        port()
        found = diff(*sides)
        assert (found.first_divergence, len(found.weights.shared), found.weights.differences) == (None, 11, [])


def test_the_command_takes_weights_of(diff, port):
    name = port("w['0.weight'] = w['0.weight'].T", LOAD)
    done = tdebug("diff", "original.py", name, "--json")
    assert done.returncode == 1 and json.loads(done.stdout)["weights"]["differences"][0]["name"] == "0.weight"
    assert tdebug("diff", "original.py", name, "--weights-of", "a").returncode == 0
    refused = tdebug("diff", "original.py", "b.tdb", "--weights-of", "a")
    assert refused.returncode == 2 and "is a recording" in refused.stderr
