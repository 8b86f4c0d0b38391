"""Runs that nobody attaches to, with real processes."""

import json
import socket
import subprocess
import sys

import pytest

from tdebug.protocol.launch import seconds_to_wait
from tdebug.protocol.options import Refusal
from tdebug.supervisor import registry
from tests.support import commands, eventually, processes, replies, tdebug, write

FAULTY = """
    import tdebug, torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(9):
        tdebug.breakpoint()
        optimizer.zero_grad()
        (model(torch.ones(3, 2)).abs() * (step != 6)).log().mean().backward()
        optimizer.step()
    print("finished")
"""


def test_durations(monkeypatch):
    monkeypatch.setenv("TDEBUG_WAIT", "2h")
    assert [seconds_to_wait(text) for text in ("0", "90s", "1.5m", None)] == [0, 90, 90, 7200]
    for text in ("30", "-1s", "", "infs", "1h30"):
        with pytest.raises(Refusal, match="--wait"):
            seconds_to_wait(text)


def test_stops_go_on_and_a_fault_ends_the_run(tmp_path):
    done = tdebug("run", "--wait", "0.2s", "--save", "run.tdb", write(tmp_path / "train.py", FAULTY), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "") and not registry.alive()
    assert f"--host {socket.gethostname()} " in done.stderr and "--wait" in done.stderr
    assert done.stderr.count("goes on from") == 1, "a breakpoint in a loop is waited at once"
    assert "error: nonfinite-forward (step 6" in done.stderr
    saved = json.loads(tdebug("check", "--json", tmp_path / "run.tdb").stdout)
    assert saved["findings"][0]["line"] == 7


def test_the_wait_begins_when_the_client_leaves(tmp_path):
    done = tdebug("run", "--wait", "0", *commands("c", "step", "back", "detach"), write(tmp_path / "train.py", FAULTY))
    assert all(reply["ok"] for reply in replies(done))
    eventually(lambda: not processes())
    log = tdebug("attach", replies(done)[-1]["id"]).stdout
    assert "nonfinite-forward (step 6" in log and "status 1" in log


def test_save_on_fault_does_not_wait(tmp_path):
    done = tdebug("run", "--save-on-fault", "nan.tdb", write(tmp_path / "train.py", FAULTY), cwd=tmp_path)
    assert done.returncode == 1 and (tmp_path / "nan.tdb").exists() and "waiting" not in done.stderr


def test_a_program_that_calls_tdebug_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("TDEBUG_WAIT", "0.1s")
    source = FAULTY.replace('print("finished")', 'tdebug.debug(model, torch.ones(2)); print("finished")')
    words = [sys.executable, write(tmp_path / "train.py", source)]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout, done.stderr.count("waiting for")) == (0, "finished\n", 2), done.stderr
