"""What the report says was looked for, and what the checks cost."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tdebug.diagnosis import diagnose, runner
from tdebug.diagnosis.analysis import reading
from tdebug.diagnosis.experiments import crossing
from tdebug.diagnosis.rules import RULES
from tdebug.tensors import devices
from tests.diagnosis.programs import batch, check, diagnosis, mlp, named, net, recorded, square


def skipped(found):
    return {check.kind: check.reason for check in found.skipped}


def test_a_healthy_model_is_checked_for_every_kind(debug):
    found = diagnosis(debug(mlp(6, 8, 2), batch()))
    assert (found.findings, found.checked, found.skipped) == ([], [rule.kind for rule in RULES], [])


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (KeyError("x"), "the check itself failed with KeyError: 'x'"),
        (MemoryError(), "there was not enough free memory"),
    ],
)
def test_a_check_that_fails_leaves_the_others_standing(debug, monkeypatch, error, reason):
    def fail(context):
        raise error

    rules = tuple(replace(rule, check=fail) if rule.kind == "silent-broadcast" else rule for rule in RULES)
    monkeypatch.setattr(runner, "RULES", rules)
    found = diagnosis(debug(nn.Sequential(nn.Linear(6, 3), nn.Softmax(0)), batch()))
    assert [finding.kind for finding in found.findings] == ["batch-mixing"]
    assert skipped(found) == {"silent-broadcast": reason} and len(found.checked) == len(RULES) - 1


def test_a_model_that_cannot_be_called_again_says_so(debug):
    def forward(self, x):
        if not self.training:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.fc(x)

    found = diagnosis(debug(net(forward, fc=nn.Linear(6, 2)), batch()))
    assert skipped(found) == {"batch-mixing": "there was not enough free memory to call the model again"}


@pytest.mark.parametrize(
    ("model", "rows", "launch", "kind", "reason"),
    [
        (lambda: mlp(6, 2), 1, {}, "batch-mixing", "at least two samples"),
        (lambda: mlp(6, 2), 8, {"ignore": ["batch-mixing"]}, "batch-mixing", "ignored"),
        (lambda: mlp(6, 2).requires_grad_(False), 8, {}, "vanishing-gradient", "no backward pass"),
        (lambda: mlp(5, 2), 8, {}, "dead-units", "failed before its end"),
        (
            lambda: net(lambda self, x: x + torch.randn(8, 6) * x.sum().item()),
            8,
            {},
            "nonfinite-backward",
            "no backward",
        ),
    ],
)
def test_why_a_check_did_not_run(debug, model, rows, launch, kind, reason):
    found = diagnosis(debug(model(), batch(rows), **launch))
    assert reason in skipped(found)[kind] and kind not in found.checked


def test_a_model_is_not_called_again_without_room_for_it(debug, monkeypatch):
    driver = debug(mlp(6, 100), batch())
    monkeypatch.setattr(devices, "free_host_memory", lambda: 8 * 100 * 4)
    assert "not enough free memory" in skipped(diagnosis(driver))["batch-mixing"]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_float8_output(debug, axis):
    model = net(lambda self, x: (self.fc(x) * 4).softmax(axis).to(torch.float8_e4m3fn), fc=nn.Linear(6, 4))
    x = batch()
    x[4] *= 3
    found = diagnosis(debug(model, x, loss_fn=square))
    assert [finding.kind for finding in found.findings] == ([] if axis else ["batch-mixing"])
    assert found.skipped == []


class LargestResult(TorchDispatchMode):
    """The most bytes that any ATen call allocates."""

    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {part.untyped_storage().data_ptr() for part in args if isinstance(part, torch.Tensor)}
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in given:
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


def test_a_large_output_is_compared_in_blocks(monkeypatch):
    monkeypatch.setattr(reading, "BLOCK", 1000)
    before = torch.randn(300, 500)
    after = before.clone()
    after[299, 7] += 2
    with LargestResult() as largest:
        assert crossing.largest_change(before, after) == pytest.approx(2)
    assert 0 < largest.nbytes <= 4000


def test_rules_read_large_tensors_in_blocks(debug):
    model = nn.Sequential(nn.Linear(2, 2048), nn.ReLU(), nn.Linear(2048, 1))
    model[0].bias.data[8:] = -30
    recording = recorded(debug(model, batch(4096, 2), loss_fn=square))
    with torch.no_grad(), LargestResult() as largest:
        found = diagnose(recording, [], False, [])
    assert found.findings[0].message.startswith("2040 of 2,048 units")
    assert 0 < largest.nbytes <= 4096 * 2048 * 4 / 8


def test_samples_are_seen_to_meet_in_a_result_that_is_too_large_to_log(monkeypatch):
    monkeypatch.setattr(crossing, "ENTRY_ELEMENTS", 256)

    def forward(self, x):
        return self.fc(x).softmax(0).sum(1)  # here

    named(check(net(forward, fc=nn.Linear(6, 500)), torch.randn(4, 9, 6)), "batch-mixing", "softmax")


@pytest.mark.parametrize("failing_call", [None, 3, 5, 7])
def test_the_checks_leave_no_tensor_to_the_collector(debug, failing_call):
    made = []

    def forward(self, x):
        h = self.fc(x)
        made.append((weakref.ref(x), weakref.ref(h)))
        if len(made) == failing_call:
            raise ValueError("this extra run fails")
        return h.softmax(0) if h.sum() < 1e9 else h

    driver = debug(net(forward, fc=nn.Linear(6, 3)), batch())
    gc.disable()
    try:
        assert len(diagnosis(driver).skipped) == (failing_call is not None)
        assert {tensor() is None for pair in made[1:] for tensor in pair} == {True}
    finally:
        gc.enable()
