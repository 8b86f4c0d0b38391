"""Exceptions that the program catches."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tdebug.recording import tdb


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 2)

    def forward(self, x, width=6):
        hidden = self.first(x)[:, :width]
        self.seen = weakref.ref(hidden)
        return self.second(hidden)


def in_forward(model, x):
    model(x, 5)


def in_loss(model, x):
    nn.functional.cross_entropy(model(x), torch.zeros(7, dtype=torch.long, device=x.device))


def in_backward(model, x):
    model(x).sigmoid().mul_(2).sum().backward()


def essence(stop):
    return {name: stop["finding"][name] for name in ("kind", "module", "line", "message", "hint")}


@pytest.mark.parametrize("fail", [in_forward, in_loss, in_backward])
@pytest.mark.parametrize("exit_in_handler", [True, False])
def test_the_finding_is_that_of_an_uncaught_one(train, device, capfd, fail, exit_in_handler):
    model, x = Net().to(device), torch.ones(3, 4, device=device)

    def catching():
        try:
            fail(model, x)
        except (RuntimeError, ValueError):
            x.min().item()  # What a handler logs is no sign of health.
            if exit_in_handler:
                sys.exit(3)
        sys.exit(3)

    uncaught = train(lambda: fail(model, x), pause=False)
    wanted = essence(uncaught("where")["stop"])
    uncaught.close()
    assert "Traceback" in capfd.readouterr().err
    run = train(catching, pause=False)
    assert essence(run("where")["stop"]) == wanted
    if exit_in_handler and fail is in_forward:
        assert run.value("width") == 5
    assert run("continue")["stop"]["status"] == 3 and "Traceback" not in capfd.readouterr().err


def test_a_model_that_is_gone_by_the_exit_still_gets_its_line(train):
    def main():
        try:
            Net()(torch.ones(3, 4), 5)
        except RuntimeError:
            return 1

    def script():
        status = main()
        gc.collect()
        sys.exit(status)

    finding = train(script, pause=False)("where")["stop"]["finding"]
    assert finding["source"] == "return self.second(hidden)" and "3x5" in str(finding)


@pytest.mark.parametrize("ending", ["retry", "another error", "success"])
def test_one_that_was_dealt_with_is_no_fault_and_keeps_no_tensor(train, ending):
    model, x, alive = Net(), torch.ones(3, 4), []

    def script():
        gc.disable()
        try:
            model(x, 5)
        except RuntimeError:
            pass
        finally:
            gc.enable()
        alive.append(model.seen() is not None)
        if ending == "retry":
            checkpoint(model, x, use_reentrant=False).sum().backward()  # It ends its second call by an exception.
        try:
            {"retry": 1, "success": 0}[ending]
        except KeyError:
            sys.exit(1)
        sys.exit(int(ending == "retry"))

    assert train(script, pause=False)("where")["stop"]["reason"] == "exit" and alive == [False]


def test_catch_exception_stops_once_where_each_is_raised(train, device, tmp_path):
    model, x = Net().to(device), torch.ones(3, 4, device=device)
    wanted = torch.autograd.grad(model(x).sum(), model.first.weight)[0]

    def script():
        for fail in (in_forward, in_forward, in_loss):
            with pytest.raises((RuntimeError, ValueError)):
                fail(model, x)
        model(x).sum().backward()
        model(x, 4)

    run = train(script, save=str(tmp_path / "run.tdb"))
    run("catch exception on")
    for _ in range(2):
        stop = run("continue")["stop"]
        assert (stop["reason"], stop["module"], stop["op"], run.value("width")) == ("fault", "second", "linear", 5)
    assert run("continue")["stop"]["op"] == "cross_entropy"
    assert run("continue")["stop"]["reason"] == "fault" and run.value("width") == 4
    assert torch.equal(model.first.weight.grad, wanted)
    assert run("continue")["stop"]["status"] == 1
    assert "3x4" in tdb.load(str(tmp_path / "run.tdb"), 1 << 20).recording.failure.message


class Sometimes(Net):
    def forward(self, x, both):
        return self.second(self.first(x)) if both else self.first(x)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("first_unused", [0, 3])
def test_the_parameters_that_ddp_waits_for_are_named(train, tmp_path, monkeypatch, wrapped, first_unused):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    net, errors = Sometimes(), []
    net.first.bias.requires_grad_(False)  # So that DDP's indices are not those of `parameters()`.

    class Outer(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, *args):
            return self.inner(*args)

    def script():
        model = nn.parallel.DistributedDataParallel(net)
        net.second.bias.requires_grad_(bool(first_unused))  # Too late: DDP waits for it all the same.
        model = Outer(model) if wrapped else model
        try:
            for step in range(6):
                model(torch.ones(3, 4), step < first_unused).sum().backward()
                with torch.no_grad():
                    model(torch.ones(3, 4), True)
        except RuntimeError as error:
            errors.append(" ".join(str(error).split()))
            raise

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        run = train(script, pause=False)
        finding = run("where")["stop"]["finding"]
        assert "of second.weight and second.bias, " in finding["message"]
        assert errors[0] in " ".join(run.text("findings").split())
        run(f"save {tmp_path}/run.tdb")
        assert tdb.load(f"{tmp_path}/run.tdb", 1 << 20).recording.failure.unreduced == ["second.weight", "second.bias"]
        run.close()
    finally:
        torch.distributed.destroy_process_group()
