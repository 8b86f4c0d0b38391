"""Attention weights, against the formula and torch's eager kernels."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from sample_models import gpt


class Fused(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, query, key, mask=None):
        return functional.scaled_dot_product_attention(query, key, key, mask, **self.options)


def formula(query, key, seen, bias=0, scale=None):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5) + bias
    return scores.masked_fill(~seen, -torch.inf).softmax(-1)


def masked(run, head=0):
    return {tuple(place) for place in run(f"map attention --channel {head}")["map"]["tiles"][0]["hidden"]}


def places(mask):
    return {tuple(place) for place in mask.nonzero().tolist()}


@pytest.mark.parametrize("case", ["plain", "causal", "boolean", "additive", "grouped", "scaled"])
@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 7)])
def test_a_fused_kernel_s_weights_are_the_formula_s(debug, device, case, queries, keys):
    query, key = torch.randn(2, 4, queries, 8), torch.randn(2, 2 if case == "grouped" else 4, keys, 8)
    seen = torch.ones(queries, keys, dtype=torch.bool)
    seen = seen.tril() if case == "causal" else seen.tril(1) if case in ("boolean", "additive") else seen
    bias = torch.randn(queries, keys).masked_fill(~seen, -torch.inf) if case == "additive" else 0
    mask = {"boolean": [seen], "additive": [bias]}.get(case, [])
    scale = 0.9 if case == "scaled" else None
    model = Fused(is_causal=case == "causal", enable_gqa=case == "grouped", scale=scale)
    run = debug(model, *(each.to(device) for each in (query, key, *mask)))
    run("continue")
    torch.testing.assert_close(run.tensor("attention").cpu(), formula(query, key, seen, bias, scale))
    assert masked(run) == places(~seen) and "worked out" in run.text("map attention")


def test_a_weight_that_underflows_is_not_called_masked(debug):
    query = torch.randn(1, 1, 6, 8) * 100
    run = debug(Fused(is_causal=True), query, query)
    run("continue")
    assert (run.tensor("attention")[0, 0].tril() == 0).sum() > 15
    assert masked(run) == places(torch.ones(6, 6).triu(1)) and "masked" in run.text("values attention")


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("cross", [False, True])
def test_multihead_attention_that_was_not_asked_for_its_weights(debug, device, batch_first, training, cross):
    layer = nn.MultiheadAttention(8, 2, batch_first=batch_first).train(training)
    query = torch.randn(3, 4, 8) if batch_first else torch.randn(4, 3, 8)
    key = (torch.randn(3, 6, 8) if batch_first else torch.randn(6, 3, 8)) if cross else query
    padding = torch.zeros(3, 6 if cross else 4, dtype=torch.bool)
    padding[0, -1] = True
    expected = layer(query, key, key, padding, average_attn_weights=False)[1].detach()
    query, key = query.to(device), key.to(device)
    options = {"key_padding_mask": padding.to(device), "need_weights": False}
    run = debug(layer.to(device), query, key, key, kwargs=options)
    run("continue")
    torch.testing.assert_close(run.tensor("attention").cpu(), expected)
    assert masked(run) == {(row, padding.shape[1] - 1) for row in range(4)}


def test_a_hand_written_softmax_is_shown_as_recorded(debug):
    model, kept = gpt.GPT(), []
    with model.blocks[1].attn.softmax.register_forward_hook(lambda *call: kept.append(call[-1].detach())):
        model(*gpt.example_inputs)
    run = debug(model, *gpt.example_inputs)
    run("continue")
    assert "2 attentions; select one, such as blocks.0.attn" in run.error("print attention")
    assert "has no attention" in run.error("print at('head').attention")
    assert torch.equal(run.tensor("at('blocks.1.attn').attention"), kept[0])
    run("select blocks.1.attn")
    assert "worked out" not in run.text("map attention") and (0, 1) in masked(run)


def test_a_classifier_s_softmax_is_no_attention(debug):
    run = debug(nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1)), torch.randn(4, 4))
    run("continue")
    assert "has no attention" in run.error("print attention")


def test_grouped_heads_and_a_cache_in_generate_agree_with_the_eager_kernel(train):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)).eval()
    ids, options = torch.tensor([[5, 6, 7, 8]]), {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    model.set_attn_implementation("eager")
    eager = model.generate(ids, output_attentions=True, return_dict_in_generate=True, **options).attentions
    model.set_attn_implementation("sdpa")
    run = train(lambda: model.generate(ids, **options), record=True)
    while run("continue")["stop"]["reason"] != "exit":
        pass
    for number, layers in enumerate(eager):
        torch.testing.assert_close(run.tensor(f"at('model.layers.1.self_attn', {number}).attention"), layers[1])
    lengths = run("each LlamaForCausalLM list(out.values())[1].layers[0].keys.shape[2]")["each"]
    assert [row["value"] for row in lengths] == [4, 5, 6]
