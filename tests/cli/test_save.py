"""`run --save`, however the run ends, and `diff` of two such files."""

import json

import pytest

from tdebug.recording import tdb
from tdebug.recording.steps import ROW
from tests.support import ROOT, commands, replies, tdebug, write

SCRIPT = """
    import os, signal, sys, time
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(8):
        if step == 5:
            exec(sys.argv[1])
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "train.py", SCRIPT)
    return lambda name, code, *options: tdebug("run", "--no-pause", "--save", name, *options, "train.py", code)


@pytest.mark.parametrize(
    ("code", "options", "status", "whole"),
    [
        ("sys.exit(3)", [], 3, True),
        ("1 / 0", ["--batch"], 1, True),
        ("model.bias.data *= torch.nan", ["--batch"], 1, True),
        ("pass", ["--check", "--steps", "5"], 0, True),
        ("os._exit(4)", [], 4, False),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", [], -15, False),
    ],
)
def test_it_is_saved_however_the_run_ends(run, code, options, status, whole):
    assert run("a.tdb", code, *options).returncode == status
    saved = tdb.load("a.tdb", 0)
    assert len(saved.scene.fingerprints.rows) // ROW.itemsize == 5
    assert (bool(saved.recording.calls), saved.fault is not None) == (whole, status == 1)


def test_a_run_that_is_killed_leaves_a_file_that_opens(run):
    run("a.tdb", "while not os.path.exists('a.tdb'): time.sleep(0.05)\nos.kill(os.getpid(), signal.SIGKILL)")
    assert replies(tdebug("a.tdb", *commands("findings")))[0]["findings"] == []
    assert "holds no calls" in tdebug("diff", "a.tdb", ROOT / "tests/recording/version_1.tdb", "--batch").stderr


def test_diff_of_two_runs(run):
    run("a.tdb", "pass")
    run("b.tdb", "model.bias.data += 1e-3")
    done = tdebug("diff", "a.tdb", "b.tdb", "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["first_divergence"]["step"], found["first_divergence"]["cause"]) == (1, 5, "weights")
    assert found["runs"]["losses"]["A"][:5] == found["runs"]["losses"]["B"][:5]
    done = tdebug("diff", "a.tdb", "a.tdb", "--batch", "--ascii")
    assert done.returncode == 0 and "The runs match at steps 0 to 7" in done.stdout and "loss B" in done.stdout


def test_a_bad_name_is_refused_before_the_run(run):
    assert "must end in .tdb" in run("a.pt", "pass").stderr
    assert "its folder is missing" in run("missing/a.tdb", "pass").stderr


def test_quitting_while_rewound_saves_the_present_however_slow_the_disk(run):
    code = "model.bias.data *= torch.nan; os.fsync = lambda _: time.sleep(1.5)"
    run("a.tdb", code, "--keep-every", "2", *commands("rewind 2", "layer", "quit"))
    stop = replies(tdebug("a.tdb", *commands("where")))[0]["stop"]
    assert (stop["step"], stop["finding"]["kind"]) == (5, "nonfinite-forward")
