"""Looking changes nothing."""

import gc
import re
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tdebug
from tdebug.engine.capture.recorder import Recorder
from tdebug.tensors.generators import RngState
from tests.engine.scenarios import SCENARIOS, Custom, build
from tests.models import Net, image, square
from tests.support import Driver

pytestmark = pytest.mark.filterwarnings("ignore")
LOOKS = [
    *["info", "map", "hist", "values", "layout", "calls", "graph", "grads", "origin", "where", "unfold"],
    *["locals", "list --forward"],
    "grad out",
    "print torch.rand(2, device=x.device)",
    "print module(*args, **kwargs)",
    "print x.sum()",
]
# The reasons for which a command may rightly be refused.
REFUSALS = {
    "grads": "no gradients yet",
    "grad out": "has not returned|does not require grad|not a tensor",
    "map": "a single number|no elements|torch.func",
    "hist": "no finite elements|torch.func",
    "values": "no elements|torch.func",
    "unfold": "only a traced op|lazy module|set_view_replay_enabled|query should be",
    "print torch.rand(2, device=x.device)": "vmap",
    "print x.sum()": "NestedTensor|Quantized",
    "print module(*args, **kwargs)": "lazy|not require grad|shapes cannot|same dtype|Quantize|: dim$|StopIteration",
    "back": "start of the recording",
    "back --op": "start of the recording",
    "back --line": "no earlier line",
    "locals": "no line of your own code",
    "finish": "no module is running",
    "backward out.sum()": "has not returned",
}


def look(run, line):
    """Returns whether it succeeded."""
    result = run.attempt(line)
    excuses = REFUSALS.get(line, "$^") + "|this line is in no module"
    assert result.ok or re.search(excuses, result.data["error"]), f"{line}: {result.data['error']}"
    return result.ok


def outcome(model, x, output):
    gradients = [tensor.grad for tensor in [x, *model.parameters()]]
    dense = [torch.zeros(0) if gradient is None else gradient.to_dense() for gradient in gradients]
    generators = RngState().as_tensors()
    del generators["random/python"], generators["random/numpy"]
    return [tensor.cpu() for tensor in (output.detach(), *dense, *model.state_dict().values(), *generators.values())]


def assert_same_bits(first, second):
    assert len(first) == len(second)
    for number, (a, b) in enumerate(zip(first, second)):
        assert a.dtype == b.dtype and torch.equal(a, b), f"tensor {number} differs"


def run_plain(model, x):
    output = model(x)
    square(output).backward()
    return outcome(model, x, output)


@pytest.mark.parametrize("name", SCENARIOS)
def test_stepping_and_inspecting_changes_no_bit(debug, name, device):
    expected = run_plain(*build(name, device))
    model, x = build(name, device)
    run, answered = debug(model, x, loss_fn=square), set()
    for number in range(400):
        stop = run("stepi" if number % 3 == 2 else "step")["stop"]
        assert stop["reason"] != "fault", stop
        may_call = not stop.get("op") and (stop["module"] or "while_running" not in name)
        answered |= {line for line in LOOKS if (may_call or "module(" not in line) and look(run, line)}
        if stop["phase"] == "done":
            break
    assert stop["phase"] == "done" and answered == set(LOOKS)
    assert_same_bits(outcome(model, x, run.tensor("out")), expected)


@pytest.mark.parametrize("name", SCENARIOS)
def test_stepping_by_line_changes_no_bit(debug, name, device):
    expected = run_plain(*build(name, device))
    model, x = build(name, device)
    run, stops = debug(model, x, loss_fn=square), []
    while (stop := run("stepline")["stop"])["phase"] != "done":
        assert stop["reason"] != "fault", stop
        stops.append(stop["when"])
        run("list", "where", *["locals", "info"] * (stop["when"] == "line"))
    assert "line" in stops
    assert_same_bits(outcome(model, x, run.tensor("out")), expected)


@pytest.mark.parametrize("record", [False, True], ids=["watching", "recording"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_running_freely_changes_no_bit(train, name, device, record):
    expected, results = run_plain(*build(name, device)), []
    run = train(lambda: results.append(run_plain(*build(name, device))), pause=False, record=record)
    assert run("where")["stop"]["reason"] == "exit"
    assert_same_bits(results[0], expected)


@pytest.mark.parametrize("broken", ["enter", "leave", "finish_op"])
def test_training_goes_on_when_a_hook_of_ours_fails(train, monkeypatch, broken):
    def step():
        return run_plain(*build("in_place_dropout_and_batch_norm", "cpu"))

    expected, results = step(), []
    monkeypatch.setattr(Recorder, broken, lambda *arguments: 1 / 0)
    run = train(lambda: results.extend([step(), step()]), pause=False, record=True)
    assert run.internal_errors and run.debuggee.status.stop.reason == "exit"
    assert_same_bits(results[1], expected)


LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "relu_": lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)),
    "tanh": nn.Tanh,
    "norm": lambda: nn.LayerNorm(4),
    "batch": lambda: nn.BatchNorm1d(3),
    "drop": lambda: nn.Dropout(0.3),
    "swap": lambda: Custom(lambda self, x: x.flip(1).transpose(0, 1).transpose(0, 1)),
}
WIRING = {
    "chain": lambda self, x: self.b(self.a(x)),
    "residual": lambda self, x: x + self.b(self.a(x)),
    "gate": lambda self, x: self.a(x) * self.b(x).sigmoid(),
    "shared": lambda self, x: self.a(self.b(self.a(x))),
}
networks = st.recursive(
    st.sampled_from(sorted(LAYERS)),
    lambda inner: st.tuples(st.sampled_from(sorted(WIRING)), inner, inner),
    max_leaves=6,
)
MOVES = [
    *["step", "next", "layer", "stepi", "finish", "back", "backward", "findings"],
    *["nextline", "stepline", "back --op", "back --line"],
    "backward out.sum()",
    f"break test_promise.py:{WIRING['gate'].__code__.co_firstlineno}",
    "break --backward Linear",
]
scripts = st.lists(st.sampled_from([*MOVES, *LOOKS]), max_size=14)


def network(plan):
    return LAYERS[plan]() if isinstance(plan, str) else Custom(WIRING[plan[0]], a=network(plan[1]), b=network(plan[2]))


def own_gradients(model, x):
    """For each call, its grad_out and its own share of grad_in, from plain PyTorch with a copy on either side."""
    calls, open_calls = [], []

    def tap(record, key, tensor):
        copy = tensor.clone()
        copy.register_hook(lambda gradient: record.__setitem__(key, gradient.clone()))
        return copy

    def before(module, args):
        calls.append({})
        open_calls.append(calls[-1])
        return tap(calls[-1], "grad_in", args[0])

    for module in model.modules():
        module.register_forward_pre_hook(before)
        module.register_forward_hook(lambda module, args, out: tap(open_calls.pop(), "grad_out", out))
    square(model(x)).backward()
    return calls


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(networks, scripts)
def test_random_networks_under_random_commands(plan, script):
    def make():
        torch.manual_seed(0)
        return network(("chain", plan, "linear")), torch.randn(2, 3, 4, requires_grad=True)

    expected = run_plain(*make())
    reference = own_gradients(*make())
    model, x = make()
    run = Driver.of_model(model, x, loss_fn=square)
    try:
        for line in script:
            if "module(" not in line or not run("where")["stop"].get("op"):
                look(run, line)
        while run.finish().get("history"):
            pass
        assert_same_bits(outcome(model, x, run.tensor("out")), expected)
        calls = [call.id for call in run.session.recording.calls.values() if call.kind == "module"]
        assert len(calls) == len(reference)
        for call, gradients in zip(calls, reference):
            run(f"select #{call}")
            for name, gradient in gradients.items():
                torch.testing.assert_close(run.tensor(name).detach(), gradient)
    finally:
        run.close()


def test_nothing_is_left_behind():
    model, x = Net(), image()
    model.head.register_forward_hook(lambda module, args, out: out * 2)
    outputs = []
    model.stem.register_forward_hook(lambda module, args, out: outputs.append(weakref.ref(out)))
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    rng, backward, export = torch.get_rng_state(), torch.autograd._engine_run_backward, torch.export.export
    gc.collect()
    tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
    gc.disable()  # Tensors must go at once, since the collector does not know that a device is full.
    try:
        assert tdebug.check(model, x, loss_fn=square).ok
        assert sum(type(thing) is torch.Tensor for thing in gc.get_objects()) <= tensors
    finally:
        gc.enable()
    assert outputs and all(output() is None for output in outputs)
    assert not nn.modules.module._global_forward_hooks and not nn.modules.module._global_forward_pre_hooks
    assert torch._C._len_torch_function_stack() == 0
    assert (torch.autograd._engine_run_backward, torch.export.export) == (backward, export)
    assert len(model.head._forward_hooks) == 1 and all(parameter.grad is None for parameter in model.parameters())
    assert_same_bits([*model.state_dict().values(), torch.get_rng_state()], [*state.values(), rng])
