"""Answers that are easy to get wrong, and ways in which a debugger can harm a run."""

import gc
import resource
import signal
import weakref
from collections.abc import Mapping

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tdebug
from tdebug.protocol import requests
from tests.engine.scenarios import Custom
from tests.models import square

pytestmark = pytest.mark.filterwarnings("ignore")


def loop(model, losses, steps=4, batch=lambda step: torch.randn(8, 4)):
    def script():
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        for step in range(steps):
            optimizer.zero_grad()
            loss = square(model(batch(step).to(next(model.parameters()).device)))
            losses.append(loss.item())
            loss.backward()
            optimizer.step()

    return script


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def test_an_earlier_call_has_its_own_step_and_loss_and_says_whose_the_weights_are(train, device):
    losses = []
    run = train(loop(mlp().to(device), losses), record=True)
    run("break 0 if step == 3", "continue")
    assert "weights of now" not in run.text("print module.weight")
    assert run.value("loss.item()") == losses[2] and "that of step 2" in run.text("print loss")
    call = next(call for call in run.session.recording.calls.values() if (call.name, call.step) == ("0", 1))
    run(f"select #{call.id}")
    assert run.value("step, loss.item()") == [1, losses[1]]
    assert "now (step 3), not those that this call used in step 1" in run.text("info module.weight").replace("\n", " ")


@pytest.mark.parametrize("record", [False, True])
def test_loss_in_a_condition_is_that_of_the_same_step(train, record):
    losses = []
    run = train(
        loop(nn.Sequential(nn.Linear(4, 1)), losses, 6, lambda step: torch.eye(4) * (1 + 50 * (step == 3))),
        record=record,
    )
    run("break 0 if loss > 5")
    stop = run("continue")["stop"]
    assert (stop["reason"], stop["step"], stop["module"]) == ("breakpoint", 3, "0")
    assert run.value("loss.item()") == losses[3] and losses[2] < 5 < losses[3]


def test_a_module_that_was_only_watched_is_said_to_be(train):
    run = train(loop(mlp(), []), pause=False)
    assert "only watched" in run.error("select Tanh")


def test_the_source_of_a_plain_exception_is_the_line_that_raised(debug):
    def body(self, x):
        return {}["absent"]

    run = debug(nn.Sequential(Custom(body)), torch.ones(2))
    stop = run.finish()
    for at in (None, stop["call"]):
        assert run.debuggee.ask(requests.ReadSource(at)).line == body.__code__.co_firstlineno + 1


def test_an_op_that_is_repeated_keeps_its_own_line(train):
    model = mlp()

    def script():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        output = model(torch.full((8, 4), torch.inf))
        output.sum().backward()
        optimizer.step()

    run = train(script, pause=False)
    lines = {call.line for call in run.session.recording.calls.values() if call.name == "linear"}
    assert lines == {script.__code__.co_firstlineno + 2}


def test_a_second_fault_in_a_step_stops_before_the_weights_change(train):
    model = mlp()
    run = train(loop(model, [], batch=lambda step: torch.randn(8, 4) / (step != 2) * 0), pause=False)
    assert run("where")["stop"]["finding"]["kind"] == "nonfinite-forward"
    stop = run("set out = out.nan_to_num()", "continue")["stop"]
    assert (stop["reason"], stop["step"]) == ("fault", 2)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_one_fault_stops_a_step_once_and_another_stops_it_again(train):
    first, second = (Custom(lambda self, x: self.linear(x).square().neg().sqrt(), linear=nn.Linear(4, 4)) for _ in "ab")
    head = nn.Linear(4, 1)
    run = train(lambda: square(head(first(torch.ones(2, 4))) + second(torch.ones(2, 4))).backward(), pause=False)
    assert run.value("model is frame.first")
    assert run("continue")["stop"]["reason"] == "fault" and run.value("model is frame.second")
    assert run("continue")["stop"]["reason"] == "exit"


@pytest.mark.parametrize("line", ["findings", "print module(x).sum()", "unfold", "backward out.sum()"])
def test_an_extra_run_stays_out_of_the_programs_saved_tensor_hooks(train, device, line):
    model, packed = mlp().to(device), []

    def script():
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: packed.append(0) or tensor.detach(), lambda t: t):
            output = model(torch.ones(8, 4, device=device))
        (output + checkpoint(model, torch.ones(8, 4, device=device), use_reentrant=False)).sum().backward()

    script()
    expected, count = [parameter.grad for parameter in model.parameters()], len(packed)
    model.zero_grad(), packed.clear()
    run = train(script)
    for step in ("until Tanh", "until 0"):  # Inside the hooks, and then inside the checkpoint.
        run(step, line, *(["continue"] if line.startswith("backward") else []))
    assert run("continue")["stop"]["status"] == 0 and len(packed) == count
    assert all(parameter.grad.equal(gradient) for parameter, gradient in zip(model.parameters(), expected))


def test_check_inside_a_checkpoint_leaves_the_backward_alone():
    model, x = mlp(), torch.ones(8, 4)
    checks = iter([lambda: tdebug.check(mlp(), x), lambda: None])
    checkpoint(lambda x: (next(checks)(), model(x))[1], x, use_reentrant=False).sum().backward()
    assert model[2].bias.grad == 8


@pytest.mark.parametrize("record", [False, True])
def test_the_users_mappings_and_properties_are_not_run(train, record):
    reads = []

    class Lazy(Mapping):
        def __getitem__(self, key):
            reads.append(key)
            return torch.randn(8, 4)

        def __iter__(self):
            reads.append("iter")
            return iter(["x", "y"])

        def __len__(self):
            return 2

        @property
        def extra(self):
            reads.append("property")

    model = Custom(lambda self, batch: self.net(batch["x"]), net=mlp())
    run = train(lambda: model(Lazy()).sum().backward(), record=record)
    run("layer", "up", "up", "calls", "where", "continue")
    assert reads == ["x"]


@pytest.mark.parametrize("record", [False, True])
def test_a_deleted_model_is_freed(train, record):
    alive = []

    def script():
        model = mlp()
        references = [weakref.ref(part) for part in (*model.modules(), model[0].weight.untyped_storage())]
        loop(model, [], 2)()
        del model
        gc.collect()  # An optimizer is part of a cycle.
        alive.extend(reference() is not None for reference in references)

    run = train(script, pause=False, record=record)
    assert alive == [False] * 5 and run("calls")["calls"]


def _jacobian(model, x):
    torch.autograd.functional.jacobian(model, x, vectorize=True)


def _fake(model, x):
    with torch._subclasses.FakeTensorMode():
        mlp()(torch.ones(2, 4)).sum().backward()


def _wrapper(model, x):
    from torch.testing._internal.two_tensor import TwoTensor

    model(TwoTensor(x, x.clone())).sum().backward()


def _meta(model, x):
    model.to("meta")(x.to("meta")).sum().backward()


@pytest.mark.parametrize("record", [False, True])
@pytest.mark.parametrize("work", [_jacobian, _fake, _wrapper, _meta])
def test_unusual_tensors_cause_no_internal_error(train, work, record):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        work(model, torch.ones(2, 4))
        if work is _meta:
            optimizer.step()

    run = train(script, pause=False, record=record)
    assert run("calls", "findings", "where")["stop"]["status"] == 0


def test_the_recording_stays_open_after_the_script_ends(train, tmp_path):
    model, losses = mlp(), []
    run = train(loop(model, losses), pause=False, record=True)
    assert run("where")["stop"]["status"] == 0 and run.value("loss.item()") == losses[-1]
    assert run("select Tanh", "info out")["tensor"]["shape"] == [8, 8]
    assert run("grads")["gradients"][0]["norm"] == pytest.approx(model[0].weight.grad.norm().item())
    assert run("back")["stop"]["history"] and run("continue")["stop"]["reason"] == "exit"
    assert "has ended" in run.error("set model[0].weight[0] = 0")
    assert "wrote" in run.text(f"save {tmp_path}/run.tdb")
    run.debuggee.close()
    run.thread.join(30)
    assert not run.thread.is_alive()


@pytest.mark.parametrize("suffix", ["npy", "pt", "safetensors"])
def test_a_failed_dump_leaves_the_old_file(debug, tmp_path, suffix):
    path, limits = tmp_path / f"x.{suffix}", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_text("old")
    run = debug(nn.Identity(), torch.ones(1 << 23))
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, limits[1]))
    try:
        error = run.error(f"dump x {path}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert str(path) in error and path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_dtype_that_a_format_lacks_is_refused_by_name(debug, tmp_path):
    run = debug(nn.Identity(), torch.ones(2, dtype=torch.complex128))
    assert "complex128" in run.error(f"dump x {tmp_path}/x.safetensors") and not list(tmp_path.iterdir())
