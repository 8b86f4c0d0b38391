"""Which weights count as loaded. Each case builds `model`, a Linear(4, 4), beside another called `other`."""

import copy
import threading
from contextlib import nullcontext

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn

from tdebug.agent.targets.diff.provenance import Provenance
from tdebug.agent.targets.diff.weight_sharing import weights_of
from tests.support import pretrained

BOTH, WEIGHT, NONE = {"weight", "bias"}, {"weight"}, set()
START = "other, model = nn.Linear(4, 4), nn.Linear(4, 4); w = other.weight.detach()"
META = "with torch.device('meta'):\n    model = nn.Linear(4, 4)\n"
CASES = [
    ("pass", NONE),
    ("model.load_state_dict(other.state_dict())", BOTH),
    ("model.load_state_dict(other.state_dict(), assign=True)", BOTH),
    ("model.load_state_dict({'weight': w.T}, strict=False)", WEIGHT),
    ("model.load_state_dict(model.state_dict() | {'weight': w})", WEIGHT),
    ("model.state_dict()['weight'].copy_(w.t())", WEIGHT),
    ("model.weight.data.copy_(w * 2 + 1)", WEIGHT),
    ("model.weight.data[:2] = w[2:]", WEIGHT),
    ("model.weight.data = w.T", WEIGHT),
    ("model.weight.data = torch.cat([w[2:], w[:2]])", WEIGHT),
    ("model.weight.data += w", WEIGHT),
    ("torch.mul(w, 2, out=model.weight.data)", WEIGHT),
    ("torch._foreach_copy_([model.weight.data], [w])", WEIGHT),
    ("model.weight = other.weight", WEIGHT),
    ("model.weight = nn.Parameter(w.T); del other", WEIGHT),
    ("model.weight = nn.Parameter(other.weight.clone())", WEIGHT),
    ("nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(other.parameters()), model.parameters())", BOTH),
    ("model = copy.deepcopy(other)", BOTH),
    ("model.load_state_dict(nn.TransformerEncoder(layer(), 2).layers[1].linear1.state_dict())", BOTH),
    ("model.load_state_dict(other.state_dict()); model.bfloat16()", BOTH),
    ("model.weight.data = torch.from_numpy(w.numpy().T.copy())", WEIGHT),
    ("model.weight.data.copy_(torch.tensor(w.tolist()))", WEIGHT),
    ("model.weight.detach().numpy()[:] = w.numpy()", WEIGHT),
    ("t = threading.Thread(target=model.weight.data.copy_, args=[w]); t.start(); t.join()", WEIGHT),
    ("torch.save(model.state_dict(), path); model.load_state_dict(torch.load(path))", BOTH),
    ("torch.save(model.state_dict(), path); model.load_state_dict(torch.load(path, mmap=True))", BOTH),
    ("torch.save(other, path); model = torch.load(path, weights_only=False)", BOTH),
    ("safetensors.torch.save_model(model, path); safetensors.torch.load_model(model, path)", BOTH),
    ("numpy.savez(path, w=numpy.eye(4)); model.weight.data = torch.as_tensor(numpy.load(path + '.npz')['w'])", WEIGHT),
    ("model(torch.ones(4)).sum().backward(); torch.optim.SGD(model.parameters(), 0.1).step()", BOTH),
    (META + "model.load_state_dict(other.state_dict(), assign=True)", BOTH),
    (META + "model.to_empty(device='cpu').reset_parameters(); model.weight.data.copy_(w)", WEIGHT),
    (META + "model.to_empty(device='cpu')", NONE),
    ("model.load_state_dict(other.state_dict()); model.reset_parameters()", NONE),
    ("model.load_state_dict(other.state_dict()); model.bias.data[:] = 0", WEIGHT),
    ("model.weight.data.copy_(torch.randn(4, 4) * 0.02); model.bias.data.copy_(torch.zeros(4))", NONE),
    ("model.weight.data = torch.randn_like(w).type_as(w); model.bias.data = w.new_zeros(4).to(w)", NONE),
    ("model.weight.data.copy_(torch.from_numpy(numpy.random.randn(4, 4)))", NONE),
    ("model.weight = nn.Parameter(torch.tensor(numpy.random.randn(4, 4)).float())", NONE),
    ("model.weight = nn.Parameter(torch.Tensor(4, 4)); nn.init.xavier_uniform_(model.weight)", NONE),
    ("model.bias = nn.Parameter(torch.tensor([0.1] * 4)); model.scale = nn.Parameter(torch.tensor(2.0))", NONE),
    ("nn.init.orthogonal_(model.weight); nn.init.trunc_normal_(model.bias)", NONE),
    ("nn.init.eye_(model.weight); model.weight.data *= 2; model.bias.data[1:].fill_(1)", NONE),
    ("model.double().float()", NONE),
    ("model = nn.LazyLinear(4); model(torch.ones(4))", NONE),
    ("nn.utils.parametrizations.weight_norm(model)", NONE),
    ("nn.utils.parametrizations.spectral_norm(model)", NONE),
    ("other.weight = model.weight; model = nn.Sequential(model, other)", NONE),
    ("model = nn.Sequential(copy.deepcopy(other), copy.deepcopy(other))", NONE),
    ("model = nn.TransformerEncoder(layer(), 1).double()", NONE),
    (
        "model = nn.Sequential(nn.LSTM(4, 4), nn.BatchNorm1d(4), nn.Embedding(4, 4, 0), nn.MultiheadAttention(4, 2))",
        NONE,
    ),
]


def layer():
    return nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)


def build(code, tmp_path, provenance=None, device="cpu"):
    torch.manual_seed(0)
    numpy.random.seed(0)
    modules = {"copy": copy, "threading": threading, "numpy": numpy, "safetensors": safetensors, "torch": torch}
    names = modules | {"nn": nn, "layer": layer, "path": str(tmp_path / "file")}
    with provenance or nullcontext():
        exec(f"{START}\n{code}", names)
        return names["model"].to(device)


@pytest.mark.parametrize("code, loaded", CASES, ids=[code[-60:] for code, _ in CASES])
def test_what_counts_as_loaded(tmp_path, device, code, loaded):
    provenance = Provenance()
    model = build(code, tmp_path, provenance, device)
    assert provenance.loaded_weights(model, weights_of(model)) == loaded


@pytest.mark.parametrize(
    "code",
    [
        *(code for code, _ in CASES if not code.endswith("to_empty(device='cpu')")),
        "model.weight.data /= torch.linalg.svdvals(w).prod() * w.cumprod(0)",
        "x = nn.TransformerEncoder(layer(), 2).eval().requires_grad_(False)\n"
        "model.weight.data = x(w[None], src_key_padding_mask=torch.arange(4)[None] > 1)[0]",
        "model.weight.data = torch.compile(other, backend='eager', fullgraph=True)(w)",
        "model.weight.data = torch.export.export(other, (w,), strict=True).module()(w)",
        "model.weight.data = torch.compile(layer().eval(), backend='eager', fullgraph=True)(w[None])[0]",
        "model.weight.data = torch.jit.script(layer().eval())(w[None])[0]",
        "model.weight.data = torch.jit.trace(other, w)(w) + torch.func.vmap(other)(w)",
        "torch.set_default_device('cpu'); model.weight.data = torch.randn(4, 4); torch.set_default_device(None)",
    ],
    ids=lambda code: code[-60:],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*nested tensors")
def test_watching_changes_no_bit(tmp_path, code, monkeypatch):
    # On torch 2.6, `set_default_device(None)` breaks `get_default_device` for every later test.
    monkeypatch.setattr(torch, "_GLOBAL_DEVICE_CONTEXT", threading.local())
    plain = build(code, tmp_path).state_dict(), torch.get_rng_state(), numpy.random.rand()
    watched = build(code, tmp_path, Provenance()).state_dict(), torch.get_rng_state(), numpy.random.rand()
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)
    assert not torch.overrides.has_torch_function([torch.ones(1)])


def test_transformers_models_are_loaded_or_initialised():
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2ForSequenceClassification, GPT2LMHeadModel

    def initialised(make):
        with Provenance() as provenance:
            model = make()
        return weights_of(model).keys() - provenance.loaded_weights(model, weights_of(model))

    assert not initialised(lambda: pretrained(AutoModelForCausalLM, "distilgpt2"))
    assert initialised(lambda: pretrained(GPT2ForSequenceClassification, "distilgpt2")) == {"score.weight"}
    assert len(initialised(lambda: GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=24)))) == 16
