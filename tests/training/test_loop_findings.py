"""Each fault of a loop is named at its line, and its look-alikes are left alone."""

import sys

import pytest
import torch

from tests.training import loops

pytestmark = pytest.mark.filterwarnings("ignore")


def findings_of(train, name, loop, device):
    if device != "cpu" and name in loops.CPU_ONLY:
        pytest.skip("it needs worker processes, or kernels that the stand-in lacks")
    traced = []
    run = train(lambda: (loop(device), traced.append(sys.gettrace())), pause=False, check=True)
    found = run("findings")["findings"]
    assert traced in ([], [None]) or found[0]["kind"] == "graph-kept"
    assert run.debuggee.status.stop.reason != "exit" or "grad" not in vars(torch.Tensor)
    return found


@pytest.mark.parametrize("name", loops.FAULTY)
def test_a_fault_is_named_at_its_line(train, device, name):
    kind, loop = loops.FAULTY[name]
    found = findings_of(train, name, loop, device)
    assert [each["kind"] for each in found if each["severity"] != "note"] == [kind], found
    assert found[0]["source"].endswith("# here"), found[0]


@pytest.mark.parametrize("name", loops.NOTED)
def test_what_may_be_intended_is_a_note(train, device, name):
    kind, loop = loops.NOTED[name]
    found = findings_of(train, name, loop, device)
    assert [(each["kind"], each["severity"], each["source"][-6:]) for each in found] == [(kind, "note", "# here")], (
        found
    )


@pytest.mark.parametrize("name", loops.HEALTHY)
def test_a_normal_loop_gives_no_finding(train, device, name):
    found = findings_of(train, name, loops.HEALTHY[name], device)
    assert not found, [(each["kind"], each["message"]) for each in found]
