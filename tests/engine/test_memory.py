import subprocess
import sys

import pytest
import torch
from torch import nn

from tdebug.recording import log
from tdebug.recording.store import Store
from tdebug.recording.values import Value
from tdebug.tensors.layout import layout_of
from tests.models import square


def deep(layers):
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(layers)))


def test_an_evicted_tensor_keeps_its_statistics_and_says_so(debug):
    model, x = deep(20), torch.randn(256, 64)
    std = model[0][0](x).double().std().item()
    run = debug(model, x, loss_fn=square, memory=500_000)
    run.finish()
    assert 0 < run.session.recording.store.used <= 500_000
    tensor = run("select 0.0", "info out")["tensor"]
    assert tensor["std"] == pytest.approx(std) and "evicted" in tensor["missing"]
    assert run.value("list(out.shape)") == [256, 64] and "evicted" in run.error("print out.sum()")
    assert "evicted" in run.error("map")


def test_reusing_an_evicted_copy_spares_a_view_that_is_still_held():
    store, held = Store(1 << 20), []
    for number in range(20):
        tensor = torch.full((50_000,), float(number))
        value = Value(layout_of(tensor))
        store.keep(value, tensor, tensor.nbytes)
        held.append((value, value.read() if number % 2 else None, value.copy.data_ptr()))
    assert all(value.summary().max == number for number, (value, _, _) in enumerate(held))
    assert all(view is None or view.max() == number for number, (_, view, _) in enumerate(held))
    assert held[5][2] == held[0][2] and store.used <= store.budget


def test_a_tensor_over_the_budget_is_read_where_it_lives(debug):
    model, x = deep(1), torch.randn(256, 64)
    expected = model[0][0](x)[0, 0].item()
    run = debug(model, x, memory=1000)
    assert float(run("layer", "values")["window"]["cells"][0][0]) == pytest.approx(expected, abs=1e-3)
    assert run.session.recording.store.used <= 1000


def test_the_oldest_calls_are_dropped_visibly(debug, monkeypatch):
    monkeypatch.setattr(log, "CALL_LIMIT", 100)
    model = deep(60)
    run = debug(model, torch.randn(2, 64), loss_fn=square)
    run.finish()
    assert len(run.session.recording.calls) <= 100 and run("calls")["dropped"] >= 200
    assert "were dropped" in run.text("calls") and "Tanh 59.1" in run.text("graph")
    assert run("findings")["findings"] == [] and run("back")["stop"]["history"]
    run.finish()
    norms = {row["name"]: row["norm"] for row in run("grads")["gradients"]}
    assert norms["59.0.weight"] == pytest.approx(model[59][0].weight.grad.norm().item())
    run("select 59.0")
    torch.testing.assert_close(run.tensor("grad_out").sum(0), model[59][0].bias.grad)
    assert model[0][0].weight.grad is not None


def test_a_very_deep_graph_is_freed_without_a_crash():
    code = """
import threading, torch, tdebug
def chain(x):
    for _ in range(20_000):
        x = x.neg()
    return x
def work():
    print(tdebug.check(chain, torch.ones(1, requires_grad=True)).ok)
threading.stack_size(1 << 21)  # A quarter of the usual, so that a shorter chain shows it.
threading.Thread(target=work).start()
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "True\n"
