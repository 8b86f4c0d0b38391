"""Checkpoints, archives and hub models."""

import argparse
import os
import pickle
import re
import runpy
import zipfile
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn

from tests.support import require

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.fixture
def trained(folder):
    folder.write("NET")
    return folder.load(seed=9).model


def prefixed(prefix):
    return lambda state: {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        dict,
        prefixed("module."),
        prefixed("_orig_mod.module."),
        lambda state: {"epoch": 3, "loss": torch.ones(()), "state_dict": prefixed("model.")(state)},
        lambda state: {"model": state, "args": argparse.Namespace(rate=1), "best": numpy.float64(1)},
        lambda state: {"ema": {key: 0 * value for key, value in state.items()}, "model_state_dict": state},
    ],
)
def test_checkpoints_as_people_save_them(folder, trained, wrap):
    torch.save(wrap(trained.state_dict()), "w.pt")
    loaded = folder.load(weights="w.pt", inputs=["6"])
    torch.testing.assert_close(loaded.model.state_dict(), trained.state_dict())
    notes = [note for note in loaded.notes if "fit as well" not in note]
    assert notes[-1].startswith("Loaded 4 of the model's 4")
    assert (notes != loaded.notes) == ("ema" in wrap({}))


def test_other_formats(folder, trained, monkeypatch):
    safetensors.torch.save_file(trained.state_dict(), "w.safetensors")
    torch.jit.script(trained).save("script.pt")
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(trained.state_dict(), "gpu.pt")
    for name in ("w.safetensors", "script.pt", "gpu.pt"):
        torch.testing.assert_close(folder.load(weights=name).model.state_dict(), trained.state_dict())


def test_keys_that_do_not_fit_are_listed(folder, trained):
    state = trained.state_dict() | {"extra": torch.ones(1), "head.bias": torch.ones(9)}
    del state["hidden.bias"]
    torch.save(state, "w.pt")
    notes = "\n".join(folder.load(weights="w.pt").notes)
    assert "left as built: hidden.bias" in notes and "not loaded: extra" in notes
    assert "head.bias (9 in the file, 3 in the model)" in notes
    torch.save({"other": torch.ones(1)}, "w.pt")
    assert "No key" in str(folder.refusal(weights="w.pt"))


def test_reading_never_runs_code(folder, trained):
    torch.save({"model": MakesFolder()}, "pickled.pt")
    with zipfile.ZipFile("script.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps(MakesFolder()))
        archive.writestr("a/constants.pkl", b"")
    for name in ("pickled.pt", "script.pt"):
        assert "If you trust it" in str(folder.refusal(weights=name))
        assert "If you trust it" in str(folder.refusal(inputs=[name]))
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors", "w.npz"])
def test_a_damaged_file(folder, trained, name):
    Path(name).write_text("version https://git-lfs.github.com/spec/v1")
    assert f"Cannot read {name}" in str(folder.refusal(weights=name))


def test_archives_are_targets(folder):
    model, x = nn.Sequential(nn.Linear(5, 2)), torch.randn(3, 5)
    torch.jit.script(model).save("script.pt")
    torch.export.save(torch.export.export(model, (x,)), "exported.pt2")
    for name in ("script.pt", "exported.pt2"):
        loaded = folder.load(name)
        assert torch.equal(loaded.model(*loaded.args), model(*loaded.args))
    assert torch.equal(loaded.args[0], x)
    torch.save(model.state_dict(), "w.pt")
    assert "--weights w.pt" in str(folder.refusal("w.pt"))


def test_a_transformers_folder_that_takes_pictures(folder):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained("tiny")
    loaded = folder.load("hf:tiny")
    assert loaded.model(*loaded.args, **loaded.kwargs).logits.shape == (2, 3)


def test_a_hub_model(folder):
    transformers = pytest.importorskip("transformers")
    try:
        plain = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        require(False, f"distilgpt2 cannot be downloaded: {error}")
    loaded = folder.load("hf:distilbert/distilgpt2")
    assert torch.equal(loaded.model(**loaded.kwargs).logits, plain(**plain.dummy_inputs).logits)
    assert not loaded.guessed_inputs


@pytest.mark.parametrize("package", ["core", "_core"])
def test_a_numpy_scalar_from_either_version(folder, trained, package):
    torch.save({"model": trained.state_dict(), "best": numpy.float64(1)}, "w.pt", _use_new_zipfile_serialization=False)
    saved, count = re.subn(rb"numpy\._?core\.", f"numpy.{package}.".encode(), Path("w.pt").read_bytes())
    assert count == 1
    Path("w.pt").write_bytes(saved)
    torch.testing.assert_close(folder.load(weights="w.pt").model.state_dict(), trained.state_dict())


@pytest.mark.parametrize(("dtype", "fits"), [(torch.bfloat16, True), (torch.float32, False)])
def test_a_transformers_model_is_sized_in_its_own_dtype(folder, monkeypatch, dtype, fits):
    transformers = pytest.importorskip("transformers", minversion="5")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, n_positions=8))
    model.to(dtype).save_pretrained("tiny")
    monkeypatch.setattr("tdebug.tensors.devices.free_host_memory", lambda: 3 * model.num_parameters())
    if fits:
        assert folder.load("hf:tiny").model.dtype == dtype
    else:
        assert "would take" in str(folder.refusal("hf:tiny"))


LIGHTNING = """
import lightning
class Lit(lightning.LightningModule):
    def __init__(self, {parameters}):
        super().__init__()
        self.save_hyperparameters({saved})
        self.layer = nn.Linear(self.hparams.width, 2)
    def forward(self, x):
        return self.layer(x) * self.hparams.scale
"""


@pytest.mark.parametrize(
    ("parameters", "saved", "call", "rest"),
    [
        ("width, scale=1", "", "Lit(5, scale=3)", ""),
        ("width, scale=1", "", "Lit(5, scale=3)", "model = Lit(9)"),
        ("**options", "", "Lit(width=5, scale=3)", ""),
        ("hparams", "hparams", "Lit(dict(width=5, scale=3))", ""),
        ("args", "args", "Lit(argparse.Namespace(width=5, scale=3))", ""),
    ],
)
def test_a_lightning_checkpoint_gives_the_arguments(folder, parameters, saved, call, rest):
    lightning = pytest.importorskip("lightning")
    path = folder.write(LIGHTNING.format(parameters=parameters, saved=saved) + rest)
    model = eval(call, {"argparse": argparse, **runpy.run_path(str(path))})
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(model)
    trainer.save_checkpoint("last.ckpt")
    loaded = folder.load(weights="last.ckpt")
    assert torch.equal(loaded.model(*loaded.args), model(*loaded.args))
    assert any("hyperparameters in last.ckpt" in note for note in loaded.notes)
    name = f"{saved}.scale" if saved else "scale"
    changed = folder.load(weights="last.ckpt", arguments=[f"{name}=6"])
    torch.testing.assert_close(changed.model(*loaded.args), 2 * model(*loaded.args))


def test_hyperparameters_in_lightnings_own_dict(folder):
    parsing = pytest.importorskip("lightning.pytorch.utilities.parsing")
    folder.write("class Net(nn.Linear):\n    def __init__(self, width):\n        super().__init__(width, 2)")
    torch.save(
        {"state_dict": nn.Linear(5, 2).state_dict(), "hyper_parameters": parsing.AttributeDict(width=5)}, "w.ckpt"
    )
    assert folder.load(weights="w.ckpt").model.in_features == 5
