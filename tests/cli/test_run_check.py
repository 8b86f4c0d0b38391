"""`tdebug run --check`, and findings about the loop with no screen, in real processes."""

import json
import subprocess

import pytest

from tests.support import TDEBUG, tdebug, write

SCRIPT = """
    import sys, torch
    from torch import nn

    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.isfinite().all() else -x)

    model = Net(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for step in range(20):
        x = torch.randn(8, 4)
        if "stale" not in sys.argv:
            optimizer.zero_grad()
        (model(x) - (x.sum(1) if "broadcast" in sys.argv else x[:, :1])).square().mean().backward()
        optimizer.step()
        print("step", step)
    sys.exit(3)
"""
SPAWNED = """
    import numpy, torch

    class Noisy(torch.utils.data.Dataset):
        rng = numpy.random.default_rng(0)
        def __len__(self): return 8
        def __getitem__(self, index): return torch.tensor(self.rng.random(4)).float()

    if __name__ == "__main__":
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x in torch.utils.data.DataLoader(Noisy(), 2, num_workers=2, multiprocessing_context="spawn"):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
"""
ACTOR_AND_CRITIC = """
    import sys, torch
    from torch import nn

    actor, critic = nn.Linear(4, 4), nn.Linear(4, 4 if "twin" in sys.argv else 1)  # Both have the same names.
    optimizer = torch.optim.SGD([*actor.parameters(), *critic.parameters()], 0.01)
    for step in range(4):
        optimizer.zero_grad()
        action = actor(torch.randn(8, 4))
        critic(action if step and "later" in sys.argv else action.detach()).square().mean().backward()
        optimizer.step()
"""


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "train.py", SCRIPT)


def kinds(done):
    return [finding["kind"] for finding in json.loads(done.stdout)["findings"]]


def test_it_reports_the_loop_and_the_first_batch_and_ends_early(script):
    done = tdebug("run", "--check", "--json", "--steps", 6, script, "stale", "broadcast")
    assert (done.returncode, kinds(done)) == (1, ["stale-gradient", "silent-broadcast"])
    assert "step 5\n" in done.stderr and "step 6\n" not in done.stderr
    assert "graph-kept" in [each["kind"] for each in json.loads(done.stdout)["skipped"]]


def test_with_nothing_to_report_the_status_is_the_scripts(script):
    done = tdebug("run", "--check", "--json", "--ignore", "stale-gradient", script, "stale")
    assert (done.returncode, kinds(done)) == (3, []) and "stale-gradient" not in done.stderr


def test_with_no_screen_a_finding_is_one_line_and_the_run_goes_on(script):
    done = tdebug("run", "--no-pause", script, "stale")
    (line,) = [line for line in done.stderr.splitlines() if "stale-gradient" in line]
    assert "train.py:14" in line and "zero_grad()" in line
    assert done.returncode == 3 and done.stdout.endswith("step 19\n")


@pytest.mark.parametrize(("trained", "expected"), [("later", []), ("twin", []), ("never", ["no-gradient"])])
def test_a_cut_on_the_first_batch_is_noted_unless_it_is_a_target_or_trained_later(tmp_path, trained, expected):
    assert (
        kinds(tdebug("run", "--check", "--json", write(tmp_path / "train.py", ACTOR_AND_CRITIC), trained)) == expected
    )


def test_spawned_workers_are_compared(tmp_path):
    done = tdebug("run", "--check", "--json", write(tmp_path / "train.py", SPAWNED))
    assert kinds(done) == ["repeated-randomness"] and "dataset.rng" in done.stdout


def test_a_closed_pipe_does_not_hang_it(tmp_path):
    words = [*TDEBUG, "run", "--check", write(tmp_path / "train.py", SCRIPT), "stale"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        run.stdout.close()
        assert run.wait(200) == 141
