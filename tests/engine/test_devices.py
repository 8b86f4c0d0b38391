"""What is particular to an accelerator. The counters and switches are those of the stand-in."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from tdebug.recording import tdb
from tests.engine.scenarios import Custom
from tests.models import Net, image, square

MIB = 1 << 20


class Tower(nn.Module):
    def __init__(self, device, layers=12):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(layers))
        self.to(device)

    def forward(self, x, shift=2.0, scale=1.0):
        for layer in self.layers:
            x = layer(x).tanh()
        x = (x + shift).log()
        return (x * x * scale).sqrt()


def steps(model, rows, options, each=lambda: None):
    """A script with one step for each of `options`."""

    def script():
        optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
        x = torch.randn(rows, 64).to(model.layers[0].weight.device)
        for keywords in options:
            each()
            optimizer.zero_grad()
            model(x, **keywords).mean().backward()
            optimizer.step()

    return script


def finding(run):
    return run("where")["stop"]["finding"]


def finite(model):
    return all(parameter.isfinite().all() for parameter in model.parameters())


def test_stepping_through_backward_pauses_the_devices_own_thread(debug, accelerator):
    reference = Net().to(accelerator)
    square(reference(image().to(accelerator))).backward()
    run = debug(Net().to(accelerator), image().to(accelerator), loss_fn=square)
    assert run.place("backward", "until head") == ("backward", "after", "head")
    torch.testing.assert_close(run.tensor("grad_out").sum((0, 1, 2)), reference.head.bias.grad)
    assert run.value("grad_out.device.type") == accelerator
    assert run("backward out[0, 0, 0, 1]", "continue")["stop"]["phase"] == "done"
    assert run.value("grad(model.head.bias).tolist()") == [0, 1, 0, 0, 0]
    assert run("findings")["findings"] == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"shift": -2.0}, ("nonfinite-forward", "log")), ({"scale": 0.0}, ("nonfinite-backward", "sqrt"))],
)
def test_a_job_that_fills_its_device_gets_the_op_behind_its_nan(train, sim, options, expected):
    steps(Tower("sim"), 4096, [{}, {}])()
    sim.cap.value = sim.peak.value + MIB
    model = Tower("sim")
    found = finding(train(steps(model, 4096, [{}, {}, options]), pause=False))
    sim.cap.value = 0
    assert (found["step"], found["kind"], found["op"]) == (2, *expected) and finite(model)


@pytest.mark.parametrize("options", [{"shift": -2.0}, {"scale": 0.0}])
def test_a_repeat_that_cannot_be_made_says_so(train, sim, options):
    model, calls = Tower("sim"), itertools.count()

    def fill_the_device(module, args):
        if next(calls):
            torch.empty(1 << 30, device="sim")

    model.layers[3].register_forward_pre_hook(fill_the_device)
    sim.cap.value = sim.used.value + 16 * MIB
    message = finding(train(steps(model, 8, [options]), pause=False))["message"]
    assert "could not be called again" in message and "memory" in message and "did not repeat" not in message


@pytest.mark.parametrize("record", [False, True])
def test_a_full_device_gets_a_post_mortem_and_a_file(train, sim, tmp_path, record):
    model = Tower("sim")
    sim.cap.value = sim.used.value + 8 * MIB
    run = train(steps(model, 4096, [{}]), pause=False, record=record)
    assert finding(run)["kind"] == "exception" and "layer(x)" in finding(run)["source"]
    expected = model.layers[0].weight.detach().cpu().double().std().item()
    assert run("info model.layers[0].weight")["tensor"]["std"] == pytest.approx(expected)
    assert run("info x")["tensor"]["shape"] == [4096, 64]
    run("calls", "findings", f"save {tmp_path}/full.tdb")
    assert tdb.load(f"{tmp_path}/full.tdb", MIB).recording.failure.cause == "out_of_memory"


def test_a_pass_that_has_no_memory_to_begin_is_not_put_down_to_the_pass_before(train):
    model = nn.Linear(2, 2)

    def refuse(gradient):
        raise torch.OutOfMemoryError("out of memory")

    def script():
        model(torch.ones(2)).sum().backward()
        model.bias.register_hook(refuse)
        model.bias.backward(torch.ones(2))

    failure = train(script, pause=False, record=True).session.recording.failure
    assert (failure.cause, failure.node, failure.call) == ("out_of_memory", None, None)


@pytest.mark.parametrize("record", [False, True])
@pytest.mark.parametrize(("ids", "labels", "culprit"), [([1, 12], [0, 1], "12"), ([1, 2], [0, 7], "7")])
def test_a_failed_device_gets_a_post_mortem_and_a_file(train, sim, tmp_path, record, ids, labels, culprit):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 3)).to("sim")
    batches = [[torch.tensor(part).to("sim") for part in batch] for batch in (([1, 2], [0, 1]), (ids, labels))]

    def script():
        for tokens, targets in batches:
            functional.cross_entropy(model(tokens), targets).backward()

    run = train(script, pause=False, record=record)
    found = finding(run)
    assert found["op"] == ("embedding" if culprit == "12" else "cross_entropy") and culprit in found["message"]
    assert "has failed" in run("info model[1].weight")["tensor"]["missing"]
    run("calls", "findings", f"save {tmp_path}/failed.tdb")
    sim.reset()
    assert tdb.load(f"{tmp_path}/failed.tdb", MIB).fault.message == found["message"]


def test_watching_holds_little_of_the_device(train, sim):
    def peak(run_it):
        model = Tower("sim")

        def evaluate():
            with torch.no_grad():
                for _ in range(150):
                    model(torch.randn(1024, 64).to("sim"))
            steps(model, 1024, [{}] * 3)()

        sim.reset()
        before = sim.used.value
        run_it(evaluate)
        return sim.peak.value - before

    assert peak(lambda script: train(script, pause=False)) <= peak(lambda script: script()) + 32 * MIB


@pytest.mark.parametrize(("options", "limit"), [({}, 1), ({"watch": False}, 0), ({"record": True}, 3)], ids=str)
def test_waits_for_the_device_in_each_step(train, sim, options, limit):
    counts = []
    script = steps(Tower("sim"), 8, [{}] * 6, lambda: counts.append(sim.reads.value))
    run = train(script, pause=False, **options)
    assert max(after - before for before, after in zip(counts, counts[1:])) <= limit
    assert [point.step for point in run.debuggee.status.losses] == list(range(6))


def test_two_optimizers_and_accumulation_still_wait_once_a_step(train, sim):
    model, counts = Tower("sim", 2), []

    def script():
        optimizers = [torch.optim.SGD(layer.parameters(), 0.01, foreach=False) for layer in model.layers]
        for step in range(8):
            counts.append(sim.reads.value)
            model(torch.ones(8, 64, device="sim")).mean().backward()
            for optimizer in optimizers if step % 2 else ():
                optimizer.step()
                optimizer.zero_grad()

    train(script, pause=False)
    assert counts[-2] - counts[0] <= 6


def test_a_nan_in_the_last_evaluation_call_is_not_lost(train, accelerator):
    model = Tower(accelerator, 2)
    run = train(torch.no_grad()(lambda: model(torch.ones(8, 64, device=accelerator), shift=-2.0)), pause=False)
    assert finding(run)["op"] == "log"


@pytest.mark.parametrize("options", [{}, {"watch": False}, {"record": True}], ids=str)
def test_graph_capture_is_left_alone(train, sim, options):
    model, x = Tower("sim", 2), torch.ones(8, 64, device="sim")

    def script():
        optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
        for capturing in (0, 1, 0):
            sim.capture.value = capturing
            model(x).mean().backward()
            optimizer.step()

    assert train(script, pause=False, **options)("where")["stop"]["reason"] == "exit"


def test_every_devices_generator_is_repeated_and_left_alone(train, sim):
    def body(self, x):
        return self.linear(x) * (torch.rand(1, device="sim:1").to("sim:0") - x[0, 0]).log()

    model = Custom(body, linear=nn.Linear(2, 2)).to("sim")
    model(torch.ones(1, 2, device="sim"))
    after_one_call = [generator.get_state() for generator in sim.generators]
    torch.manual_seed(0)
    run = train(lambda: model(torch.ones(1, 2, device="sim")).sum().backward(), pause=False)
    run("print torch.rand(3, device='sim:1')", "findings")
    assert finding(run)["op"] == "log"
    assert all(now.get_state().equal(then) for now, then in zip(sim.generators, after_one_call))
    sim.rng_writes.clear()
    run("print x + 1")
    assert not sim.rng_writes  # On CUDA, setting a generator to its own state still changes cuDNN's dropout.


def test_expressions_and_repeats_see_the_devices_autocast(train, accelerator):
    model = Tower(accelerator, 2)

    def script():
        for shift in (2.0, -2.0):
            with torch.autocast(accelerator, torch.float16):
                output = model(torch.ones(8, 64, device=accelerator), shift)
            output.mean().backward()

    run = train(script)
    assert run("layer", "print str(module(x).dtype)")["value"] == "torch.float16"
    assert run("continue")["stop"]["finding"]["op"] == "log"
    assert run("select layers.1", "info out")["tensor"]["dtype"] == "float16"


def test_a_copy_to_the_host_is_recorded_whole_before_it_arrives(debug, accelerator):
    x = torch.arange(6.0).to(accelerator)
    run = debug(Custom(lambda self, x: torch.empty(6).copy_(x * 2, non_blocking=True).shape and x), x)
    run("stepi", "finish", "select #3")
    assert run.value("out.tolist(), out.device.type") == [[0, 2, 4, 6, 8, 10], "cpu"]


def test_a_breakpoint_by_path_fires_in_a_replica(train):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Tanh()))

    def replicate(module):
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: replicate(child) for name, child in module._modules.items()}
        vars(replica).update({name: copy.copy(parameter) for name, parameter in module._parameters.items()})
        return replica

    parallel = Custom(lambda self, x: replicate(self.module)(x), module=model)
    run = train(lambda: [parallel(torch.ones(1, 2)) for _ in range(2)])
    assert run("break 1.0", "continue")["stop"]["module"] == "module.1.0"


def test_backward_is_not_forced_on_a_kernel_that_refuses_it_in_eval_mode(debug):
    class CudnnRnn(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())

        @staticmethod
        def backward(context, gradient):
            raise RuntimeError("cudnn RNN backward can only be called in training mode")

    model = nn.Sequential(nn.Linear(2, 2), Custom(lambda self, x: CudnnRnn.apply(x))).eval()
    run = debug(model, torch.ones(3, 2))
    stop = run.finish()
    assert stop["reason"] == "end" and "training mode" in stop["message"] and run("findings")["findings"] == []
