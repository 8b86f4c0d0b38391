"""Which statements of a file run, and what its imports find."""

import importlib
import inspect
import pickle
import random
import runpy
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch

from tdebug.loading import forget_user_modules

WHOLE = """
NET
model = Net()
example_inputs = (torch.randn(5, 6),)
open("ran", "a").write("x")
def loss_fn(output):
    return output.square().mean()
"""


def test_a_file_with_example_inputs_is_a_plain_import(folder):
    path = folder.write(WHOLE)
    loaded = folder.load(seed=4)
    states = torch.get_rng_state(), random.random(), numpy.random.rand()
    assert Path("ran").read_text() == "x"
    torch.manual_seed(4)
    plain = runpy.run_path(str(path))
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1:] == (random.Random(4).random(), numpy.random.RandomState(4).rand())
    assert loaded.loss_fn(loaded.model(*loaded.args)) == plain["loss_fn"](plain["model"](*plain["example_inputs"]))
    assert (loaded.notes, loaded.guessed_inputs) == ([], False)
    assert "def forward" in path.read_text().splitlines()[loaded.line - 1]


def test_classes_can_be_pickled_and_inspected(folder):
    folder.write(WHOLE)
    model = folder.load().model
    assert type(pickle.loads(pickle.dumps(model))) is type(model)
    assert inspect.getsource(type(model)).startswith("class Net")


def test_options_change_a_whole_file(folder):
    folder.write(WHOLE)
    loaded = folder.load(dtype="f64", mode="eval", autocast="bf16", loss="out.sum()", setup=["model.tag = 1"])
    assert (loaded.args[0].dtype, loaded.model.head.weight.dtype) == (torch.float64, torch.float64)
    assert (loaded.model.training, loaded.autocast, loaded.model.tag) == (False, torch.bfloat16, 1)
    assert loaded.loss_fn(torch.ones(3)) == 3
    smaller = folder.load(arguments=["classes=2"])
    assert smaller.model(*smaller.args).shape == (5, 2)


def test_a_bare_sequential_stands_at_its_statement(folder):
    path = folder.write("model = nn.Sequential(nn.Linear(2, 2))\nexample_inputs = torch.ones(2)")
    loaded = folder.load()
    assert (loaded.file, loaded.line) == (str(path.resolve()), 3)


def test_training_is_skipped_but_seeding_and_weights_are_kept(folder):
    torch.save({"weight": torch.ones(3, 4), "bias": torch.ones(3)}, "head.pt")
    folder.write("""
        import absent_datasets
        NET
        open("ran", "w")
        loader = absent_datasets.download()
        torch.manual_seed(11)
        net = Net()
        net.head.load_state_dict(torch.load("head.pt"))
        for p in net.hidden.parameters():
            p.requires_grad = False
        def train():
            for rows in loader:
                net(rows).sum().backward()
        for epoch in range(9):
            net.train()
            train()
        net.load_state_dict(torch.load("best.pt"))
        torch.save(net.state_dict(), "ran")
        """)
    loaded = folder.load()
    torch.manual_seed(11)
    assert torch.equal(loaded.model.hidden.weight, torch.nn.Linear(6, 4).weight)
    assert loaded.model.head.bias.tolist() == [1, 1, 1] and not loaded.model.hidden.bias.requires_grad
    assert not Path("ran").exists()
    notes = "\n".join(loaded.notes)
    assert "tdebug run net.py" in notes and "absent_datasets" in notes and "failed" not in notes


def test_weights_that_fail_to_load_are_reported(folder):
    folder.write("NET\nnet = Net()\nnet.load_state_dict(torch.load('gone.pt'))")
    assert any("gone.pt" in note for note in folder.load().notes)


def test_define_replaces_a_global_and_what_it_would_cost(folder):
    folder.write("NET\ndata = open('ran', 'w')\nwidth = len(data)\nmodel = Net(width)")
    assert folder.load(defines=["width=9"]).model.hidden.in_features == 9
    assert folder.load(arguments=["width=5"]).model.hidden.in_features == 5
    assert not Path("ran").exists()
    assert "Did you mean width" in str(folder.refusal(defines=["widht=9"]))


def test_a_global_that_the_data_decides_is_asked_for(folder):
    folder.write("""
        dataset = None
        if dataset == "cifar":
            channels = 3
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(channels, 2)
        net = Net()
        """)
    (blank,) = folder.refusal().question.blanks
    assert (blank.flag, blank.name, blank.suggestion) == ("--define", "channels", "3")
    assert folder.load(defines=["channels=3"]).model.in_features == 3


@pytest.mark.parametrize("inputs", [[], ["2x6"]])
@pytest.mark.parametrize(
    "source",
    [
        "import absent_ops\nclass A(nn.Module):\n    def forward(self, x):\n        return absent_ops.mix(x)",
        "import absent_ops\nclass A(absent_ops.Base):\n    def forward(self, x):\n        return x",
    ],
)
def test_a_needed_package_is_named(folder, source, inputs):
    folder.write(source)
    message = str(folder.refusal(inputs=inputs))
    assert "absent_ops" in message and "net.py:3" in message and sys.executable in message


def test_an_optional_import_still_fails(folder):
    folder.write("import absent_kernels", "fast.py")
    folder.write("try:\n    import fast\n    FAST = True\nexcept ImportError:\n    FAST = False\nNET")
    assert folder.load().namespace["FAST"] is False


@pytest.mark.parametrize("with_init", [True, False])
@pytest.mark.parametrize(
    "line",
    ["from .parts import N", "from ..deep.parts import N", "from parts import N", "from pack.deep.parts import N"],
)
def test_imports_work_from_any_directory(folder, line, with_init):
    folder.write("import absent_plots\nN = 5", "project/pack/deep/parts.py")
    folder.write(f"{line}\nNET\nmodel = Net(N)", "project/pack/deep/net.py")
    if with_init:
        folder.write("import absent_plots\nfrom .deep.net import Net", "project/pack/__init__.py")
        folder.write("", "project/pack/deep/__init__.py")
    assert folder.load("project/pack/deep/net.py").model.hidden.in_features == 5


def test_a_file_named_like_a_standard_module_leaves_it_alone(folder):
    folder.write("NET", "random.py")
    assert type(folder.load("random.py").model).__name__ == "Net"
    assert sys.modules["random"] is random


@pytest.mark.parametrize(("start", "encoding"), [("", "utf-8-sig"), ("# coding: euc-kr\r\n", "euc-kr")])
def test_encodings_and_odd_paths(folder, start, encoding):
    lines = ["from torch import nn", "class 모델(nn.Linear):", "\tdef __init__(self):", "\t\tsuper().__init__(5, 2)"]
    Path("my model (1).py").write_bytes((start + "\r\n".join(lines)).encode(encoding))
    assert type(folder.load("my model (1).py").model).__name__ == "모델"


def test_an_edit_within_the_second_is_seen(folder, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.syspath_prepend(Path.cwd())
    before = dict(sys.modules)
    folder.write("N = 1", "sizes.py")
    assert importlib.import_module("sizes").N == 1
    folder.write("N = 2", "sizes.py")
    forget_user_modules()
    assert {"torch", "numpy", "tdebug.loading", "pytest"} <= sys.modules.keys()
    sys.modules.update(before)  # the tests are the user's modules too
    assert importlib.import_module("sizes").N == 2


def test_guessing_and_sizing_do_not_import_the_compiler(folder):
    folder.write("""
        class Net(nn.Sequential):
            def __init__(self, n=2**20):
                super().__init__(nn.Embedding(n, n), nn.LayerNorm(n), nn.Linear(n, n))
        """)
    program = """
import sys
from tdebug.loading import load
from tdebug.protocol.options import LoadOptions, Refusal
try:
    load(LoadOptions(target="net.py"), len)
except Refusal:
    print(load(LoadOptions(target="net.py", arguments=["n=4"]), len).guessed_inputs)
print({"torch._dynamo", "sympy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\nset()\n"


def test_a_size_from_absent_data_is_asked_for_with_the_cause(folder):
    folder.write("""
        text = open("input.txt").read()
        vocab = len(set(text))
        model = nn.Embedding(vocab, 2)
        """)
    refusal = folder.refusal()
    assert "input.txt" in str(refusal)
    assert folder.load(defines=["vocab=5"]).model.num_embeddings == 5
    folder.write("n = int(open('n.txt').read())\nclass A(nn.Linear):\n    def __init__(self):\n        n")
    refusal = folder.refusal()
    assert "n.txt" in str(refusal) and refusal.question.blanks[0].name == "n"
