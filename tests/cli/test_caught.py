"""Programs that catch the model's exception and then fail, with real processes."""

import json

import pytest

from tdebug.recording import tdb
from tests.support import commands, replies, tdebug, write

HANDLED = """
    import atexit, os, sys, traceback, torch
    atexit.register(print, "goodbye")
    try:
        torch.nn.Linear(4, 3)(torch.ones(2, 5))
    except RuntimeError:
        traceback.print_exc()
        {}(7)
"""
TESTS = """
    import pytest, torch

    def test_broken():
        batch = torch.ones(2, 5)
        torch.nn.Linear(4, 3)(batch)

    def test_expected():
        with pytest.raises(RuntimeError):
            torch.nn.Linear(4, 3)(torch.ones(2, 6))
"""


@pytest.mark.parametrize(
    ("exit", "options", "output"),
    [("sys.exit", ["--save-on-fault"], "goodbye\n"), ("os._exit", ["--no-pause", "--wait", "0", "--save"], "")],
)
def test_it_is_saved_and_ends_in_its_own_way(tmp_path, exit, options, output):
    done = tdebug("run", *options, tmp_path / "run.tdb", write(tmp_path / "job.py", HANDLED.format(exit)))
    assert (done.returncode, done.stdout, done.stderr.count("Traceback")) == (7, output, 1)
    assert "job.py:4" in done.stderr and tdb.load(f"{tmp_path}/run.tdb", 1 << 20).recording.failure.line == 4


def test_under_pytest(tmp_path):
    write(tmp_path / "test_model.py", TESTS)
    steps = commands("where", "batch.shape[1]", "catch exception off", "continue")
    done = tdebug("run", "--no-pause", "--catch", "exception", *steps, "-m", "pytest", cwd=tmp_path)
    where, width, _, end = replies(done)
    assert (where["stop"]["finding"]["line"], width["value"]) == (5, 5)
    assert (end["stop"]["reason"], end["stop"]["status"]) == ("exit", 1), "the last exception was expected"
    done = tdebug("run", "--check", "--json", "-m", "pytest", "-x", cwd=tmp_path)
    assert json.loads(done.stdout)["findings"][0]["line"] == 5
