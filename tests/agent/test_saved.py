import linecache
import os
import runpy

import pytest
import torch

from tdebug.agent.targets.saved import SavedTarget
from tdebug.protocol.launch import Launch
from tdebug.protocol.options import LoadOptions
from tdebug.recording import tdb
from tests.support import Driver, commands, replies, tdebug, write
from tests.training.test_timeline import fit, network

MODEL = """
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.norm, self.act = nn.Linear(8, 8), nn.BatchNorm1d(3), nn.ReLU(inplace=True)

        def forward(self, x):
            return x + self.act(self.fc(self.norm(x)))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.unused = Block(), Block(), nn.Linear(2, 2)

        def forward(self, x):
            return self.b(self.a(x)).tanh()
"""
LOOKS = ["info", "info x", "where", "list", "grads", "graph", "findings", "calls", "origin x", "print loss", "hist x"]


@pytest.fixture
def model(tmp_path):
    torch.manual_seed(0)
    return runpy.run_path(str(write(tmp_path / "net.py", MODEL)))["Net"]()


@pytest.fixture
def reopen(tmp_path):
    """Saves a live session, ends it, deletes its source and opens the file."""
    drivers = []

    def start(path):
        launch, options = Launch(kind="saved", target="run.tdb"), LoadOptions(target=str(path))
        drivers.append(Driver(launch, SavedTarget, lambda target: target.session.stay_at(target.open(options))))
        return drivers[-1]

    def again(live):
        if isinstance(live, Driver):
            live(f"save {tmp_path / 'run.tdb'}")
            live.close()
        for source in tmp_path.glob("*.py"):
            source.unlink()
        linecache.clearcache()
        return start(tmp_path / "run.tdb")

    yield again
    for driver in drivers:
        driver.close()


def tour(driver):
    """What the panes say at the end, and at each of some hooks before it."""
    seen = [driver.text(look) for look in LOOKS]
    for _ in range(9):
        seen += [driver.text(line) for line in ("back", "back", "back", "info")]
    return [*seen, driver.text("grad x"), driver.session.server.status.model]


@pytest.mark.parametrize("options", [{}, {"loss_fn": torch.sum}, {"memory": 9000}], ids=["guess", "loss", "evicting"])
def test_a_reopened_run_gives_the_same_figures(debug, reopen, model, device, options):
    live = debug(model.to(device), torch.randn(2, 3, 8).to(device).requires_grad_(), **options)
    live.finish()
    looks = (lambda d: [d.text("grads"), d.text("calls"), d.text("graph")]) if "memory" in options else tour
    before = looks(live)
    assert looks(reopen(live)) == before


def test_stepping_goes_through_the_recording(debug, reopen, model, tmp_path):
    x = torch.randn(2, 3, 8)
    live = debug(model, x)
    live.finish()
    saved = reopen(live)
    assert saved.place("restart") == ("forward", "before", "")
    assert saved.place("break b.* if out.min() >= 0", "continue") == ("forward", "after", "b.act")
    assert saved.place("delete", "finish") == ("forward", "after", "b")
    saved(f"dump out {tmp_path / 'out.pt'}")
    assert torch.load(tmp_path / "out.pt").equal(model.b(model.a(x)))
    assert saved.place("continue") == ("forward", "after", "")
    assert saved.place("backward") == ("backward", "before", "")
    assert saved.place("continue")[0] == saved.place("continue")[0] == "done"
    for line in ("print model", "print module", "set x = 0", "backward out.sum()"):
        assert "needs a live program" in saved.error(line)


def test_it_opens_where_it_was_saved_and_can_be_saved_again(debug, reopen, model):
    live = debug(model, torch.randn(2, 3, 8))
    live("until a.fc")
    mean = live.value("out.mean().item()")
    saved = reopen(reopen(live))
    assert saved.value("(name, out.mean().item())") == ["a.fc", mean]
    assert "end of the recording" in saved.text("continue")
    assert "must end in .tdb" in saved.error("save net.py")
    assert "No such file" in saved.error("save /no/such/folder/run.tdb")


def test_a_recording_of_a_gpu_opens_without_one(debug, reopen, model, tmp_path):
    live = debug(model, x := torch.randn(2, 3, 8))
    live.finish()
    live(f"save {tmp_path / 'run.tdb'}")
    live.close()
    whole = tdb.load(str(tmp_path / "run.tdb"), 1 << 20)
    for call in whole.recording.calls.values():
        for value in (*call.inputs(), *call.outputs()):
            value.layout.device = "cuda:3"
    with tdb.replacing(tmp_path / "run.tdb") as file:
        tdb.write(file, whole, 1 << 20)
    saved = reopen(None)
    assert saved("info x")["tensor"]["device"] == "cuda:3"
    assert saved.value("x.sum().item()") == x.sum().item()


def test_the_input_is_saved_though_it_was_evicted(debug, reopen, model):
    live = debug(model, x := torch.randn(2, 3, 8), memory=3000)
    live.finish()
    assert reopen(live).tensor("x").equal(x)


TRAINING = """
    import sys, torch
    from torch import nn

    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x.log())

    model = Net(300, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for step in range(5):
        batch = torch.full((1000, 300), 2.5 - step)
        loss = model(batch * 1).mean()
        if sys.argv[1:] and step == 1:
            raise ValueError("no more data")
        loss.backward()
        optimizer.step()
"""


def test_an_unattended_job_leaves_its_failing_batch(tmp_path):
    script = write(tmp_path / "train.py", TRAINING)
    done = tdebug("run", "--save-on-fault", "run.tdb", "train.py", cwd=tmp_path)
    assert done.returncode == 1 and "wrote" in done.stderr
    script.unlink()
    done = tdebug("run.tdb", *commands("findings", "print step, x.unique().tolist()", "list"), cwd=tmp_path)
    findings, batch, source = replies(done)
    assert [findings["findings"][0][key] for key in ("kind", "line", "step")] == ["nonfinite-forward", 6, 3]
    assert batch["value"] == [3, [-0.5]]
    assert source["ok"] and os.listdir(tmp_path) == ["run.tdb"]


def test_the_timeline_is_saved(train, reopen):
    run = train(fit(network(), 30, spike=25), pause=False)
    lines = [f"timeline {each}" for each in ("loss", "lr", "time", "memory", "grad", "update", "weight", "out Linear")]
    expected = [*map(run, lines)]
    for reply in expected:
        reply["timeline"] |= {"kept": []} if "kept" in reply["timeline"] else {}  # A file has no step to rewind to.
    assert [*map(reopen(run), lines)] == expected and 25 in expected[-1]["timeline"]["steps"]


def test_an_exception_is_a_fault_too(tmp_path, reopen):
    write(tmp_path / "train.py", TRAINING)
    assert tdebug("run", "--save-on-fault", "run.tdb", "train.py", "raise", cwd=tmp_path).returncode == 1
    status = reopen(None).session.server.status
    assert (status.stop.reason, status.stop.finding.kind, status.stop.step) == ("fault", "exception", 1)
    assert status.stop.source == 'raise ValueError("no more data")' and len(status.losses) == 1
