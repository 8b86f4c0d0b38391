"""Both sides as `tdebug diff` records them: first in this process, then through the real command."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tdebug.agent.targets import embedded
from tdebug.agent.targets.diff import worker
from tdebug.diff import Difference
from tdebug.loading import forget_user_modules
from tdebug.protocol.launch import DiffOptions, Launch
from tdebug.protocol.options import LoadOptions, Refusal
from tdebug.recording import tdb
from tdebug.supervisor import registry
from tests.diff.nets import first
from tests.support import TDEBUG, commands, replies, tdebug, write

NETS = Path(__file__).with_name("nets.py").read_text()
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


@pytest.fixture
def diff(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tmp_path / "models.py", NETS)
    write(tmp_path / "a.py", GATED.format("gate", "up", "self.gate(x).sigmoid() * self.up(x)"))

    def run(a, b, **options):
        launch = Launch(kind="diff", target=a.target, options=a, diff=DiffOptions(other=b, **options), catch=False)
        runs = []
        for name, own in (("A", a), ("B", b)):
            with embedded.visiting(launch, embedded.Unattended) as target, tempfile.TemporaryFile() as file:
                lead = runs[0] if runs else None
                notes = worker.record(
                    target.session, worker.Job(name, own, launch, "", None), lead, file, lambda text: None
                )
                runs.append(tdb.read(file, name, 1 << 20))
            forget_user_modules()
        return Difference(runs[0].recording, runs[1].recording, launch.diff.renames, notes=notes).comparison

    return run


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
    assert "Both have the weights of A (51 tensors, 51 of them matched under other names)." in comparison.notes
    faulty = net("Port", setup=[*original.setup, "model.layers[1].mixer.scale = 1"])
    assert first(diff(original, faulty)) == ("blocks.1.attn", "forward")


@pytest.mark.parametrize("product", ["self.w3(x) * self.w1(x).sigmoid()", "self.w3(x).sigmoid() * self.w1(x)"])
def test_layers_defined_or_called_in_another_order_get_the_right_weights(diff, tmp_path, product):
    write(tmp_path / "b.py", GATED.format("w1", "w3", product))
    assert diff(LoadOptions(target="a.py"), LoadOptions(target="b.py")).first_divergence is None


def test_setup_for_one_side_is_not_undone_by_the_copy(diff):
    found = diff(net("Original"), net("Original", setup=["model.head.bias.data += 1"])).first_divergence
    assert found.module == "head" and "bias differs" in found.note
    assert diff(net("Original"), net("Original", setup=["model.head = nn.Linear(32, 50)"])).first_divergence is None


def test_what_is_not_shared_is_said(diff):
    wide = diff(LoadOptions(target="a.py"), LoadOptions(target="a.py:Net", arguments=["width=9"], inputs=["4x8"]))
    assert first(wide) == ("gate", "forward")
    assert "keeps its own gate.weight (its shape is [9, 8], against [8, 8])" in " ".join(wide.notes)
    seeded = diff(net("Original"), net("Original", seed=1), own_inputs=True, own_weights=True)
    assert seeded.first_divergence and sum("its own" in note for note in seeded.notes) == 3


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
