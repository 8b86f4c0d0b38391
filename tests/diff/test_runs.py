import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdebug.diff import compare_runs
from tdebug.diff.tolerances import UserTolerance
from tdebug.protocol.options import Refusal
from tests.diff.nets import Apply, Original, around, first, resnet, tokens
from tests.support import pretrained

HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(scope="module")
def gpt2():
    from transformers import AutoModelForCausalLM

    model = pretrained(AutoModelForCausalLM, "distilgpt2").transformer
    model.wte = nn.Embedding.from_pretrained(model.wte.weight[:2000].clone(), freeze=False)  # Most of its size.
    model.requires_grad_(False).wte.requires_grad_()  # Backward still goes through every block, in half the time.
    return model


SENTENCE = torch.tensor([[464, 1893, 286, 262, 1578, 1829, 318, 257, 845, 922, 582, 13]])
_references = {}


@pytest.fixture
def against_gpt2(gpt2, record):
    """Compares a model with distilgpt2, which is recorded once."""
    if not _references:
        _references["gpt2"] = record(gpt2, SENTENCE)
    return lambda other, **options: compare_runs(_references["gpt2"], record(other, SENTENCE, **options)).comparison


def test_a_model_against_itself_is_identical_with_dropout(compare):
    model = Original().train()
    comparison = compare(model, model, tokens())
    assert {pair.verdict for pair in comparison.calls} == {"same"}
    names = [(pair.module, pair.phase) for pair in comparison.calls]
    assert names[:3] == [("embed", "forward"), ("blocks.0.ln1", "forward"), ("blocks.0.attn.q", "forward")]
    assert names[names.index(("", "forward")) :][:2] == [("", "forward"), ("head", "backward")]


def test_the_figures_are_those_of_plain_torch(compare):
    a, b, x = around(torch.tanh), around(torch.sin), torch.randn(4, 8)
    comparison = compare(a, b, x)
    ours, theirs = a[:2](x).detach().double(), b[:2](x).detach().double()
    found = comparison.first_divergence
    assert (found.module, found.inherited) == ("1", 0)
    assert found.max_abs == pytest.approx(float((ours - theirs).abs().max()))
    assert found.relative == pytest.approx(float((ours - theirs).norm() / ours.norm()))
    assert [pair.verdict for pair in comparison.calls[:4]] == ["same", "diverges", "inherited", "inherited"]


def test_a_pair_gives_both_tensors_and_their_difference(record):
    a, b, x = around(torch.tanh), around(torch.sin), torch.randn(4, 8)
    difference = compare_runs(record(a, x), record(b, x))
    tensors = {name: value.read() for name, value in difference.tensors(1)}
    assert list(tensors) == ["A: out", "B: out", "B - A"]
    assert tensors["B - A"].equal(b[:2](x) - a[:2](x))
    with pytest.raises(Refusal, match="no pair 99"):
        difference.tensors(99)


@pytest.mark.parametrize(
    "options", [{"dtype": torch.float16}, {"dtype": torch.bfloat16}, {"autocast": torch.bfloat16}], ids=str
)
def test_rounding_through_distilgpt2_is_no_divergence(against_gpt2, gpt2, options):
    comparison = against_gpt2(gpt2, **options)
    assert comparison.first_divergence is None
    assert max(pair.relative for pair in comparison.calls) > 1e-4


def test_another_attention_kernel_is_no_divergence(against_gpt2, gpt2):
    other = copy.deepcopy(gpt2)
    other.set_attn_implementation("eager")
    assert against_gpt2(other).first_divergence is None


@pytest.mark.parametrize("epsilon", [1e-3, 1e-6])
def test_a_changed_epsilon_in_distilgpt2_is_found(against_gpt2, gpt2, epsilon):
    other = copy.deepcopy(gpt2)
    other.h[4].ln_2.eps = epsilon
    comparison = against_gpt2(other)
    assert first(comparison) == ("h.4.ln_2", "forward")
    assert f"eps={epsilon}" in comparison.first_divergence.note
    assert sum(pair.verdict == "diverges" for pair in comparison.calls if pair.phase == "forward") == 1


def test_a_gelu_variant_in_distilgpt2_is_found(against_gpt2, gpt2):
    other = copy.deepcopy(gpt2)
    other.h[1].mlp.act = nn.GELU("tanh")  # The same function as its own, written another way.
    assert against_gpt2(other).first_divergence is None
    other.h[3].mlp.act = nn.GELU()
    assert first(against_gpt2(other)) == ("h.3.mlp.act", "forward")


@pytest.mark.parametrize("dtype", [*HALVES, torch.float64], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_rounding_through_a_resnet_is_no_divergence(compare, dtype, training):
    model = resnet().train(training)
    assert compare(model, model, torch.randn(4, 3, 18, 18), dtype=dtype).first_divergence is None


@pytest.mark.parametrize(
    "function",
    [lambda x: (x + 100) - 100, lambda x: x - x * 1.001, lambda x: (x * 20).round(), lambda x: (x * 30).softmax(-1)],
)
def test_cancellation_and_thresholds_are_no_divergence(compare, function):
    model = around(function)
    assert compare(model, model, torch.randn(64, 8), dtype=torch.bfloat16).first_divergence is None


def test_a_gradient_that_cancels_is_no_divergence(compare):
    a = nn.Sequential(nn.Linear(8, 8), Apply(lambda x: x.softmax(-1)))
    b = nn.Sequential(a[0], Apply(lambda x: x.exp() / x.exp().sum(-1, keepdim=True)))
    assert compare(a, b, torch.randn(16, 8), loss_fn=torch.sum).first_divergence is None


@pytest.mark.parametrize("rows", [slice(None), slice(1)])
def test_an_overflow_that_comes_out_as_zeros_is_found(compare, rows):
    model, x = around(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)), torch.randn(64, 8)
    x[rows] *= 2000
    comparison = compare(model, model, x, dtype=torch.float16)
    assert first(comparison) == ("1", "forward")
    assert "pow" in comparison.first_divergence.note and "overflows float16" in comparison.first_divergence.note
    assert compare(model, model, x, dtype=torch.bfloat16).first_divergence is None


def test_a_gradient_that_underflows_is_found(compare):
    model = around(lambda x: x * 1e-4)
    comparison = compare(model, model, torch.randn(16, 8), dtype=torch.float16, loss_fn=lambda out: out.mean() * 1e-2)
    assert first(comparison) == ("1", "backward")
    assert "underflows float16" in comparison.first_divergence.note


def square(slope):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return slope * ctx.saved_tensors[0] * gradient

    return Square.apply


@pytest.mark.parametrize("right", [lambda x: x * x, square(2)])
@pytest.mark.parametrize("wrong", [square(2.01), lambda x: x * x.detach(), lambda x: (x * x).detach()])
def test_a_fault_only_in_backward_is_found(compare, right, wrong):
    x = torch.randn(4, 8)
    assert first(compare(around(right), around(wrong), x)) == ("1", "backward")
    assert compare(around(right), around(square(2)), x).first_divergence is None


class Parent(nn.Module):
    def __init__(self, between):
        super().__init__()
        torch.manual_seed(0)
        self.one, self.two, self.between = nn.Linear(8, 8), nn.Linear(8, 8), between

    def forward(self, x):
        return self.two(self.between(self.one(x)))


@pytest.mark.parametrize("wrong, phase", [(lambda x: x * x * 1.01, "forward"), (square(3), "backward")])
def test_a_fault_between_children_is_the_parents(compare, wrong, phase):
    a, b = (nn.Sequential(Parent(between), nn.Tanh()) for between in (lambda x: x * x, wrong))
    comparison = compare(a, b, torch.randn(4, 8))
    assert first(comparison) == ("0", phase)
    assert [pair.module for pair in comparison.calls if pair.verdict == "diverges"] == ["0"]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nan_or_inf_on_one_side_is_found_and_on_both_is_not(compare, bad):
    spoiled, x = around(lambda x: x.index_fill(0, torch.tensor([0]), bad)), torch.randn(4, 8)
    found = compare(around(torch.clone), spoiled, x).first_divergence
    assert (found.module, found.relative) == ("1", math.inf) and "8 in B" in found.note
    assert compare(spoiled, spoiled, x).first_divergence is None


def test_differing_shapes_are_found(compare):
    found = compare(around(torch.clone), around(lambda x: x.reshape(2, 2, 8)), torch.randn(4, 8)).first_divergence
    assert (found.module, found.relative) == ("1", None)
    assert "[4, 8] in A and [2, 2, 8] in B" in found.note


def test_a_changed_weight_or_mode_is_named(compare):
    model, x = Original().eval(), tokens()
    other = copy.deepcopy(model)
    other.blocks[1].attn.v.bias.data += 0.01
    found = compare(model, other, x).first_divergence
    assert (found.module, found.relation) == ("blocks.1.attn.v", "values") and "v.bias differs" in found.note
    found = compare(model, copy.deepcopy(model).train(), x, dtype=torch.bfloat16).first_divergence
    assert found.module == "blocks.0.drop" and "training mode only in B" in found.note


def test_other_inputs_or_another_loss_are_a_divergence(record):
    model, x = around(torch.tanh), torch.randn(4, 8)
    found = compare_runs(record(model, x), record(model, x + 1)).comparison.first_divergence
    assert found.module == "" and "different inputs" in found.note
    found = compare_runs(record(model, x, loss_fn=torch.sum), record(model, x, loss_fn=torch.mean)).comparison
    assert (found.first_divergence.module, found.first_divergence.tensor) == ("", "loss")


def test_rounding_in_a_loss_is_no_divergence(compare):
    model, x = Original().eval(), tokens()
    for dtype in HALVES:
        comparison = compare(model, model, x, dtype=dtype, loss_fn=lambda out: F.cross_entropy(out.mT * 20, x))
        assert comparison.first_divergence is None


def test_evicted_tensors_never_count_as_equal(compare):
    x = torch.randn(256, 8)
    comparison = compare(around(torch.tanh), around(lambda x: x.tanh().flip(0)), x, memory=30_000)
    assert comparison.calls[1].verdict == "unknown" and comparison.calls[1].relative is None
    assert "only by their statistics" in comparison.notes[-1]
    found = compare(around(torch.tanh), around(torch.exp), x, memory=30_000).first_divergence
    assert found.module == "1" and "lower bounds" in found.note
    model = Original().eval()
    assert compare(model, model, tokens(), dtype=torch.bfloat16, memory=100_000).first_divergence is None


def test_given_tolerances_replace_the_automatic_ones(compare):
    a, b, x = around(torch.tanh), around(lambda x: x.tanh() * 1.001), torch.randn(4, 8)
    assert first(compare(a, b, x)) == first(compare(a, b, x, tolerance=UserTolerance(1e-4, 0))) == ("1", "forward")
    assert first(compare(a, b, x, tolerance=UserTolerance(0, 1e-5))) == ("1", "forward")
    assert (
        first(compare(a, b, x, tolerance=UserTolerance(1e-2, 0)))
        is first(compare(a, b, x, tolerance=UserTolerance(0, 0.1)))
        is None
    )
    assert first(compare(a, a, x, dtype=torch.bfloat16, tolerance=UserTolerance(1e-5, 0))) == ("0", "forward")
    assert first(compare(a, a, x, tolerance=UserTolerance(0, 0))) is None


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 4), nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        chosen, out = self.router(x).argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            out[chosen == number] = expert(x[chosen == number])
        return out


def test_a_token_that_rounding_sends_to_another_expert_is_no_divergence(compare):
    model = Experts()
    comparison = compare(model, model, torch.randn(2000, 16), dtype=torch.bfloat16)
    assert comparison.first_divergence is None and any("Its shape is" in pair.note for pair in comparison.calls)


def test_positions_too_large_for_bfloat16_are_found(compare):
    model = around(lambda x: x + torch.arange(1000, 1064, dtype=x.dtype)[:, None].sin())
    found = compare(model, model, torch.randn(64, 8), dtype=torch.bfloat16).first_divergence
    assert found.module == "1" and "grows most in its sin" in found.note


def test_an_extra_output_is_remarked_on(compare):
    class Both(torch.nn.Linear):
        def forward(self, x):
            return (super().forward(x), x * self.weight[0])[: self.count]

    one = Both(8, 2)
    two, one.count = copy.deepcopy(one), 1
    two.count = 2
    found = compare(one, two, torch.randn(4, 8))
    assert found.first_divergence is None and "returns 1 tensors in A and 2 in B" in " ".join(found.notes)
