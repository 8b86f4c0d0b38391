"""Each fault of a loop is named at its line, and its look-alikes are left alone."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn

from tdebug.protocol.views import LOOP_KINDS
from tests.support import ROOT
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


def test_a_finding_that_is_not_caught_does_not_stop_the_run(train):
    run = train(lambda: loops.never_cleared("cpu"), pause=False)
    assert run.debuggee.status.stop.reason == "exit"
    assert [each.kind for each in run.debuggee.status.findings] == ["stale-gradient"]


@pytest.mark.parametrize("kind", ["stale-gradient", "all"])
def test_catch_stops_at_the_update_that_makes_it_certain(train, kind):
    stop = train(lambda: loops.never_cleared("cpu"))(f"catch {kind} on", "continue")["stop"]
    assert (stop["reason"], stop["step"], stop["finding"]["kind"]) == ("fault", 3, "stale-gradient")


@pytest.mark.parametrize(
    ("name", "step", "lag"),
    [("never_cleared", 3, 1), ("the_rate_becomes_nan", 50, 1), ("eps_is_zero_in_float16", 0, 0)],
)
def test_on_an_accelerator_the_stop_waits_for_the_next_update(train, device, name, step, lag):
    stop = train(lambda: loops.FAULTY[name][1](device))("catch all on", "continue")["stop"]
    assert (stop["finding"]["step"], stop["step"]) == (step, step + lag * (device != "cpu"))


@pytest.mark.parametrize(("name", "module"), [("never_cleared", ""), ("a_layer_is_replaced", "2")])
def test_the_module_is_the_one_that_holds_all_the_parameters(train, name, module):
    assert findings_of(train, name, loops.FAULTY[name][1], "cpu")[0]["module"] == module


def test_layers_in_a_plain_list_are_named(train):
    def script():
        model = loops.mlp("cpu")
        model.extra = [nn.Linear(1, 1)]
        model.register_forward_hook(lambda module, args, out: module.extra[0](out))
        loops.fit(model, torch.optim.Adam(model.parameters()), "cpu", 10)

    found = train(script, pause=False)("findings")["findings"][0]
    assert found["kind"] == "not-optimized" and "extra[0].weight and extra[0].bias" in found["message"]


def test_no_model_is_kept_alive(train, device):
    alive = []

    def script():
        model = loops.mlp(device, nn.Dropout(0.1))
        optimizer = torch.optim.Adam(model[0].parameters())
        for _ in range(10):
            loops.loss_of(model, device).backward()
            optimizer.step()
        with torch.no_grad():
            loops.loss_of(model, device)
        held = [weakref.ref(each) for each in (model, optimizer, *model.parameters())]
        del model, optimizer
        loops.never_cleared(device)
        gc.collect()
        alive.extend(each() is not None for each in held)

    kinds = {each["kind"] for each in train(script, pause=False)("findings")["findings"]}
    assert kinds >= {"stale-gradient", "not-optimized", "evaluating-in-train"} and alive == [False] * 6


def test_the_search_for_graphs_runs_none_of_the_users_code(train):
    calls = []

    class Watchful(list):
        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

        __iter__ = __reversed__ = __getitem__ = __len__ = __repr__ = lambda *_: calls.append("a method")

    def script():
        model, history = loops.mlp("cpu"), {"losses": Watchful()}
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(18):
            list.append(history["losses"], loss := loops.loss_of(model, "cpu"))
            loops.update(optimizer, loss)

    assert [each["kind"] for each in train(script, pause=False)("findings")["findings"]] == ["graph-kept"]
    assert calls == []


def test_the_manual_describes_every_kind():
    page = (ROOT / "docs" / "loop-findings.md").read_text()
    assert [kind for kind in LOOP_KINDS if f"### {kind}\n" not in page] == []
