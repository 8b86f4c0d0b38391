"""Both sides as `tdebug diff` records them: first in this process, then through the real command."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tdebug.protocol.options import LoadOptions, Refusal
from tdebug.supervisor import registry
from tests.diff.nets import first
from tests.support import ROOT, TDEBUG, commands, replies, tdebug, write

NETS = (ROOT / "tests/diff/nets.py").read_text()
GATED = """
    import random, torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self, width=8):
            super().__init__()
            self.{0}, self.{1}, self.drop = nn.Linear(8, width), nn.Linear(8, width), nn.Dropout()

        def forward(self, x):
            return self.drop({2}) * random.random()

    model = Net()
    example_inputs = torch.randn(4, 8) + random.SystemRandom().random()
    torch.seed(), random.seed()
"""


@pytest.fixture(autouse=True)
def files(tmp_path):
    write(tmp_path / "models.py", NETS)
    write(tmp_path / "a.py", GATED.format("gate", "up", "self.gate(x).sigmoid() * self.up(x)"))


def net(name, **options):
    return LoadOptions(target=f"models.py:{name}", inputs=["2x12:i64"], **{"mode": "eval"} | options)


def test_both_get_the_same_inputs_and_random_numbers(diff):
    comparison = diff(LoadOptions(target="a.py"), LoadOptions(target="a.py"))
    assert {pair.verdict for pair in comparison.calls} == {"same"}
    assert diff(LoadOptions(target="a.py"), LoadOptions(target="a.py", dtype="bf16")).first_divergence is None


def test_a_port_is_given_the_weights_under_its_own_names(diff):
    spoil = "[torch.nn.init.normal_(p) for p in model.parameters()]"
    original = net("Original", setup=[f"{spoil} if hasattr(model, 'table') else 0"])
    comparison = diff(original, net("Port", setup=original.setup))
    assert comparison.first_divergence is None
    assert len(comparison.weights.shared) == 51 and "51 of them matched under other names" in " ".join(comparison.notes)
    faulty = net("Port", setup=[*original.setup, "model.layers[1].mixer.scale = 1"])
    assert first(diff(original, faulty)) == ("blocks.1.attn", "forward")


@pytest.mark.parametrize("product", ["self.w3(x) * self.w1(x).sigmoid()", "self.w3(x).sigmoid() * self.w1(x)"])
def test_layers_defined_or_called_in_another_order_get_the_right_weights(diff, tmp_path, product):
    write(tmp_path / "b.py", GATED.format("w1", "w3", product))
    assert diff(LoadOptions(target="a.py"), LoadOptions(target="b.py")).first_divergence is None


def test_setup_for_one_side_is_not_undone_by_the_copy(diff):
    found = diff(net("Original"), net("Original", setup=["model.head.bias.data += 1"])).first_divergence
    assert found.module == "head" and "head.bias differs" in found.note
    assert diff(net("Original"), net("Original", setup=["model.head = nn.Linear(32, 50)"])).first_divergence is None


def test_what_is_not_shared_is_said(diff):
    wide = diff(LoadOptions(target="a.py"), LoadOptions(target="a.py:Net", arguments=["width=9"], inputs=["4x8"]))
    assert first(wide) == ("gate", "forward")
    assert "keeps its own gate.weight (its shape is [9, 8], against [8, 8])" in " ".join(wide.notes)
    seeded = diff(net("Original"), net("Original", seed=1), own_inputs=True, weights_of="each")
    assert (
        seeded.first_divergence and sum("its own" in note for note in seeded.notes) == 2 and not seeded.weights.shared
    )


def test_a_side_that_fails_says_why(diff):
    with pytest.raises(Refusal, match="cannot be loaded"):
        diff(net("Original"), net("Missing"))
    with pytest.raises(Refusal, match=r"raised TypeError at .*models.py:\d+"):
        diff(net("Original"), net("Original", setup=["model.head = None"]))


def test_the_command_exits_1_on_a_divergence(diff):
    against = "--against=--setup 'model.blocks[1].ln2.eps = 1e-6'"
    done = tdebug("diff", "models.py:Original", "-i", "2x12:i64", against, "--json")
    found = json.loads(done.stdout)["first_divergence"]
    assert (done.returncode, found["module"], found["phase"]) == (1, "blocks.1.ln2", "forward")


def test_a_recording_gives_its_inputs_to_a_model(diff):
    assert tdebug("a.py", *commands("continue", "continue", "save a.tdb")).returncode == 0
    done = tdebug("diff", "a.py", "a.tdb", *commands("compare", "print x.shape[0]"))
    comparison, shown = replies(done)
    assert {pair["verdict"] for pair in comparison["calls"]} == {"same"}
    assert (done.returncode, shown["value"]) == (0, 4)


WIDE = """
    import torch
    from torch import nn

    model = nn.Sequential(nn.Embedding(1024, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 1024, bias=False))
    model[2].weight = model[0].weight
    example_inputs = torch.arange(4)
    model(example_inputs).sum().backward()
"""


def test_gradients_that_only_grad_holds_are_compared_element_by_element(diff, tmp_path, device):
    write(tmp_path / "wide.py", WIDE)
    wide = LoadOptions(target="wide.py", device=device)
    assert {(pair.verdict, pair.relative) for pair in diff(wide, wide).calls} == {("same", 0)}
    flip = (
        "model[1].forward = lambda x, f=model[1]: x @ (f.weight.detach() + (f.weight - f.weight.detach()).T).T + f.bias"
    )
    found = diff(wide, LoadOptions(target="wide.py", device=device, setup=[flip])).first_divergence
    assert (found.module, found.phase) == ("1", "backward") and "weight.grad" in found.tensor


@pytest.mark.parametrize("device_of_a", ["cpu", None], ids=["from the cpu", "on one device"])
def test_a_side_runs_on_an_accelerator(diff, accelerator, device_of_a):
    original = net("Original", device=device_of_a or accelerator)
    for name in ("Original", "Port"):
        comparison = diff(original, net(name, device=accelerator))
        assert comparison.first_divergence is None and len(comparison.weights.shared) == 51
        assert {pair.verdict for pair in comparison.calls} <= {"same", "rounding", "inherited", "unpaired"}
        assert ("embed", "backward") in [(pair.module, pair.phase) for pair in comparison.calls]
    faulty = net("Port", device=accelerator, setup=["model.layers[1].mixer.scale = 1"])
    assert first(diff(original, faulty)) == ("blocks.1.attn", "forward")


def test_dropout_repeats_on_one_accelerator(diff, accelerator):
    side = LoadOptions(target="a.py", device=accelerator)
    assert {pair.verdict for pair in diff(side, side).calls} == {"same"}


def test_the_command_compares_the_cpu_with_an_accelerator(diff, tmp_path, accelerator):
    write(tmp_path / "m.py", ("import tests.simdevice\n" if accelerator == "sim" else "") + NETS)
    words = "diff", "m.py:Original", "-i", "2x12:i64", "--eval", f"--against=--device {accelerator}"
    done = tdebug(*words, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr
    assert "No divergence, with A's weights shared" in done.stdout.splitlines()[0]


def running(pid):
    return subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout.strip()[:1] not in b"Z"


def test_a_kill_leaves_no_process_or_file(diff, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    code = "import os, time; open('p', 'w').write(str(os.getpid())); os.rename('p', 'pid'); time.sleep(99)"
    wait = f'--against=--setup "{code}"'
    command = [*TDEBUG, "diff", "a.py", wait, "--batch"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}, stderr=subprocess.PIPE) as front:
        while not Path("pid").exists() and front.poll() is None:
            time.sleep(0.1)
        (program,) = registry.alive()
        os.kill(program.pid, signal.SIGKILL)
        assert front.wait(60) == 2
    deadline = time.monotonic() + 10
    while running(Path("pid").read_text()):
        assert time.monotonic() < deadline
    assert not [path for path in scratch.rglob("*") if path.is_file()]
