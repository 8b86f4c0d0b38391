import subprocess
import sys

import pytest
import torch
from torch import nn

import tdebug
from tdebug.engine.capture.tracker import Tracker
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


SMALL = {
    "ordinary": lambda: torch.randn(3, 5).relu(),
    "transposed": lambda: torch.randn(4, 7)[1:].T,
    "strided": lambda: torch.randn(4, 6)[:, ::2],
    "far from zero": lambda: torch.randn(33) * 1e-3 + 1e3,
    "huge": lambda: torch.randn(9) * 1e37,
    "constant": lambda: torch.full((5,), 0.1),
    "one": lambda: torch.randn(()),
    "not finite": lambda: torch.tensor([1.0, torch.nan, -torch.inf, 0.0, 2.0]),
    "negated": lambda: torch.randn(1, dtype=torch.complex64).conj().imag,
    "half": lambda: torch.randn(7).bfloat16(),
    "integers": lambda: torch.randint(9, (11,)),
    "mask": lambda: torch.randn(3) > 0,
}


def test_small_tensors_keep_their_bits_and_then_their_statistics():
    store = Store(1 << 16)
    tracker, kept = Tracker(store, watching=False), []
    for make in [*SMALL.values()] * 300:
        tensor = make()
        kept.append((tracker.capture(tensor, None), tensor.clone()))
        torch.testing.assert_close(kept[-1][0].read(), tensor, rtol=0, atol=0, equal_nan=True)
        tensor.zero_()
    assert store.used <= store.budget and all("evicted" in value.missing() for value, _ in kept[:100])
    for value, tensor in kept[:100] + kept[-20:]:
        stats, finite = value.summary(), tensor.double()[tensor.isfinite()]
        assert (stats.min, stats.max, stats.zeros) == (finite.min(), finite.max(), (tensor == 0).sum())
        assert (stats.nan, stats.inf) == (tensor.isnan().sum(), tensor.isinf().sum())
        assert (stats.mean, stats.norm) == pytest.approx((finite.mean().item(), finite.norm().item()), 1e-6, 1e-7)
        assert stats.std == (pytest.approx(finite.std().item(), rel=1e-6) if finite.numel() > 1 else None)


def test_a_tensor_whose_storage_was_freed_is_not_read():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(0)
    assert Tracker(Store(1 << 20), watching=False).capture(tensor, None).missing()


def test_a_large_gradient_is_read_from_grad_while_that_holds_it(train, device):
    model = nn.Linear(1024, 512, bias=False).to(device)

    def script():
        square(model(torch.ones(1, 1024, device=device))).backward()
        tdebug.breakpoint()
        model.weight.grad.data.mul_(0.5)

    run = train(script, pause=False, record=True)
    gradient = model.weight.grad.clone()
    assert run.session.recording.store.used < gradient.nbytes / 4
    assert run.tensor("grad(model.weight)").equal(gradient)
    tensor = run("continue", "grad model.weight")["tensor"]
    assert "no longer holds it" in tensor["missing"] and tensor["std"] == pytest.approx(gradient.std().item(), rel=1e-5)


def test_check_fits_under_a_cap_that_the_plain_run_fits():
    code = """
import resource, psutil, torch, tdebug
from torch import nn
torch.set_num_threads(1)
model = nn.Sequential(nn.Embedding(9, 2500), *(nn.Tanh() for _ in range(8)), nn.Linear(2500, 4), nn.Linear(4, 25_000))
ids, loss = torch.zeros(2000, dtype=torch.int64), lambda logits: logits.logsumexp(1).mean()
tdebug.check(model, ids[:2], loss_fn=loss)  # The cap is for tensors, not for code and threads.
cap = psutil.Process().memory_info().vms + 1200 * 10**6
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
loss(model(ids)).backward()
print([finding.kind for finding in tdebug.check(model, ids, loss_fn=loss).findings])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


@pytest.mark.parametrize("width", [8, 512], ids=["packed", "copied"])
def test_what_is_evicted_after_its_step_keeps_its_extremes_and_a_nan_its_count(train, width):
    model, batches = nn.Linear(width, width), torch.randn(60, 64, width)
    batches[30, 0, 0] = float("nan")

    def script():
        for batch in batches:
            model(batch).sum().backward()

    run = train(script, memory=width << 14, record=True, pause=False, watch=False)
    inputs = [call.inputs()[0] for call in run.session.recording.calls.values() if call.kind == "module"]
    for value, batch in zip(inputs[:30], batches):
        assert "extremes remain" in value.missing() and value.stats is None
        assert value.range() == [batch.min(), batch.max()]
    assert "statistics remain" in inputs[30].missing() and inputs[30].stats.nan == 1
