"""Repeated calls without gradients are not logged, and yet no fault in one is missed."""

import pytest
import torch
from torch import nn

import tdebug
from tdebug.engine.engine import Engine
from tdebug.engine.skimming import LOGGED_CALLS
from tdebug.protocol.views import Breakpoint

CALLS = 40


class Policy(nn.Module):
    def __init__(self, inside=lambda policy, x: x):
        super().__init__()
        self.first, self.last, self.inside = nn.Linear(4, 4), nn.Linear(4, 2), inside

    def forward(self, x):
        return self.last(self.inside(self, self.first(x.sqrt())))


def rollout(model, batch=lambda number: torch.ones(3, 4), results=None):
    def script():
        for number in range(CALLS):
            with torch.no_grad():
                output = model(batch(number))
            if results is not None:
                results.append(output)

    return script


def logged(run):
    return [call for call in run.session.recording.calls.values() if call.kind == "module" and call.parent is None]


@pytest.mark.parametrize("watch", [True, False])
def test_only_the_first_calls_from_a_line_are_logged(train, watch):
    model, results = Policy(), []
    run = train(rollout(model, results=results), pause=False, watch=watch)
    assert len(logged(run)) == LOGGED_CALLS and run.text("calls").count("more skimmed") == 1
    run.close()
    assert len(results) == CALLS and results[-1].equal(model(torch.ones(3, 4)))


def counts(policy, x):
    policy.count = getattr(policy, "count", 0) + 1
    return x


@pytest.mark.parametrize(
    "make",
    [
        lambda: Policy(counts),
        lambda: Policy(lambda _, x: x + torch.randn_like(x)),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
        lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)),
    ],
    ids=["attribute", "random", "buffer", "input"],
)
def test_a_call_that_leaves_a_trace_is_always_logged(train, make):
    assert len(logged(train(rollout(make()), pause=False))) == CALLS


def test_a_nan_in_a_late_call_is_traced_to_its_op_and_sample(train, device):
    def batch(number):
        x = torch.ones(3, 4)
        x[1] = -1 if number == 30 else 1
        return x.to(device)

    run = train(rollout(Policy().to(device), batch), pause=False)
    finding = run("where")["stop"]["finding"]
    assert (finding["kind"], finding["op"], finding["sample"]) == ("nonfinite-forward", "sqrt", 1)
    assert device != "cpu" or sum(call.repeat is not None for call in logged(run)) == 1
    assert run.text("calls").count("repeated below") == 1
    assert run("continue")["stop"]["reason"] == "exit"


@pytest.mark.parametrize("watch", [True, False])
def test_an_exception_in_a_late_call_is_explained(train, watch):
    run = train(rollout(Policy(), lambda number: torch.ones(3, 4 + (number == 30))), pause=False, watch=watch)
    stop = run("where")["stop"]
    assert (stop["reason"], stop["module"]) == ("fault", "first" if watch else "")
    assert run.value("list(x.shape)") == [3, 5]


@pytest.mark.parametrize("how", ["interrupt", "tdebug.breakpoint", "a new breakpoint"])
def test_a_late_call_can_still_be_stopped_in(train, how):
    results, runs = [], []

    def inside(policy, x):
        if len(results) == 30 and how == "tdebug.breakpoint":
            tdebug.breakpoint()
        elif len(results) == 30 and how == "interrupt":
            runs[0].session.controller.interrupt()
        elif len(results) == 29 and how == "a new breakpoint":
            runs[0].session.controller.add(Breakpoint(pattern="last"))
        return x

    runs.append(run := train(rollout(Policy(inside), lambda number: torch.full((3, 4), float(number)), results)))
    stop = run("continue")["stop"]
    assert len(results) == 30 and stop["reason"] != "exit"
    assert how == "tdebug.breakpoint" or stop["module"] == "last"
    assert logged(run)[-1].inputs()[0].range() == [30, 30]
    assert run("delete", "continue")["stop"]["reason"] == "exit" and len(results) == CALLS


def test_their_time_counts_as_evaluation(train, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(Engine, "clock", lambda engine: now[0])

    def takes_a_second(policy, x):
        now[0] += 1
        return x

    def script():
        model = Policy(takes_a_second)
        for _ in range(2):
            rollout(model)()
            model(torch.ones(3, 4)).sum().backward()

    curve = train(script, pause=False).session.run.timeline.curve
    assert [curve("time", part).readings[-1][1] for part in ("evaluation", "forward", "data")] == [CALLS, 1, 0]
