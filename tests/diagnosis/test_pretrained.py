"""Real models give no false alarm, and a NaN planted deep in each is named at its module."""

import math

import pytest
import torch

from tests.diagnosis.programs import check, named
from tests.support import pretrained

transformers = pytest.importorskip("transformers")
WORDS = torch.tensor([[464, 3290, 3332, 319, 262, 2603, 13, 198], [40, 588, 284, 1100, 3835, 379, 1755, 13]])


def pictures():
    ramp = torch.linspace(-2, 2, 64)
    one = torch.stack([ramp[:, None] * ramp, ramp.expand(64, 64), (3 * ramp[:, None] + ramp).sin()])
    return torch.stack([0.5 * one, -0.7 * one])


MODELS = {
    "distilbert/distilgpt2": (
        "AutoModelForCausalLM",
        "transformer.h.4.mlp.c_fc",
        lambda: {"input_ids": WORDS, "labels": WORDS},
    ),
    "distilbert/distilbert-base-uncased": (
        "AutoModelForMaskedLM",
        "distilbert.transformer.layer.4.ffn.lin1",
        lambda: {"input_ids": WORDS + 1000, "attention_mask": (torch.arange(8) < torch.tensor([[8], [5]])).long()},
    ),
    "google-t5/t5-small": (
        "AutoModelForSeq2SeqLM",
        "decoder.block.3.layer.1.EncDecAttention.k",
        lambda: {"input_ids": WORDS, "labels": WORDS[:, :5].contiguous()},
    ),
    "microsoft/resnet-50": (
        "AutoModelForImageClassification",
        "resnet.encoder.stages.2.layers.3.layer.1.convolution",
        lambda: {"pixel_values": pictures(), "labels": torch.tensor([3, 7])},
    ),
    "google/vit-base-patch16-224": (
        "AutoModelForImageClassification",
        None,
        lambda: {"pixel_values": pictures(), "interpolate_pos_encoding": True},
    ),
    "openai/whisper-tiny": (
        "AutoModelForSpeechSeq2Seq",
        "model.decoder.layers.2.fc1",
        lambda: {"input_features": torch.randn(1, 80, 3000) * 0.3, "labels": torch.tensor([[50259, 50359, 50363]])},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_pretrained_model(name):
    loader, deep, inputs = MODELS[name]
    model = pretrained(getattr(transformers, loader), name)
    report = check(model, **inputs())
    assert report.ok, str(report)

    # The names inside ViT differ between releases of transformers.
    deep = deep or [path for path, part in model.named_modules() if isinstance(part, torch.nn.Linear)][-12]
    model.requires_grad_(False).get_submodule(deep).weight.view(-1)[5] = math.nan
    named(check(model, **inputs()), "nonfinite-forward", f"{deep}.weight already held NaN", module=deep, marked=False)
