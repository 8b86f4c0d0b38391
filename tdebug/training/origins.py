"""Finds where a NaN or Inf began. A root that was only watched is called again for that, and recorded in full."""

import math
from types import FrameType

import torch
from torch import Tensor

from tdebug.diagnosis import trace_gradient, trace_nonfinite
from tdebug.engine.capture.snapshot import Snapshot
from tdebug.engine.engine import Engine
from tdebug.engine.replay.rerun import repeat
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding
from tdebug.recording.gradients import was_reached
from tdebug.recording.log import Call, Pass
from tdebug.recording.values import Value
from tdebug.tensors import devices, internals
from tdebug.tensors.statistics import all_finite
from tdebug.training.readings import gradients_of

REPEAT_LIMIT = 16


def of_value(engine: Engine, value: Value) -> Finding | None:
    """None if the NaN or Inf is deliberate."""
    watched = engine.snapshots.watched()
    bad = [snapshot for snapshot in watched if not all(output.finite() for output in snapshot.call.outputs())]
    for snapshot in bad[:REPEAT_LIMIT]:
        again, problem = _repeat(engine, snapshot, None)
        nan = any(output.has_nan() for output in snapshot.call.outputs())
        if again is None or not any(each.has_nan() if nan else not each.finite() for each in again.outputs()):
            return _first_bad_module(snapshot, problem)
    if watched and not bad:  # The loss made it, but the model's last ops may be the reason.
        _repeat(engine, watched[-1], None)
    return trace_nonfinite(engine.recording, value)


def _repeat(engine: Engine, snapshot: Snapshot, backward_pass: Pass | None) -> tuple[Call | None, str]:
    """The new call, and what kept it from being made or from running to its end."""
    try:
        again = repeat(engine, snapshot, backward_pass)
    except Refusal as refusal:
        snapshot.call.note(f"it could not be called again: {refusal}")
        return None, str(refusal)
    return again.call, again.error and f"it raised {again.error.partition(chr(10))[0]}"


def _first_bad_module(snapshot: Snapshot, problem: str) -> Finding:
    call, members = snapshot.call, snapshot.tree.members
    outputs = list(snapshot.digests.read())
    digests = devices.read_numbers([norm for _, norm, _ in outputs])
    # A norm cannot tell a harmful Inf from a mask's, so a NaN comes first.
    is_bad, what = (math.isinf, "an Inf") if digests and not any(map(math.isnan, digests)) else (math.isnan, "a NaN")
    bad = (key for (key, _, _), digest in zip(outputs, digests) if is_bad(digest))
    info = next((members[key][1] for key in bad if key in members), call.module)
    assert info is not None
    file, line = (info.file, info.line) if info.file and not info.builtin else (call.file, call.line)
    first = f"was the first module to return {what}" if digests else "returned a NaN or Inf"
    outcome = (
        f"The model could not be called again ({problem})" if problem else "Calling the model again did not repeat it"
    )
    return Finding(
        kind="nonfinite-forward",
        severity="error",
        module=info.path,
        root=info.root,
        classes=info.classes,
        call=call.id,
        step=call.step,
        file=file,
        line=line,
        message=f"{info.path or info.root} {first}. {outcome}, so the op is not known.",
        hint=f"Run with --record, or with: break {info.root} if step == {call.step}",
    )


def of_gradients(engine: Engine, backward_pass: Pass, leaves: list[Tensor]) -> Finding:
    """For a pass after which one of these leaves has a gradient that is not finite."""
    watched = [each for each in engine.snapshots.watched() if was_reached(engine.recording, each.call, backward_pass)]
    problems = [_repeat(engine, snapshot, backward_pass)[1] for snapshot in reversed(watched)]
    if finding := trace_gradient(engine.recording, backward_pass):
        return finding
    leaf, subject = _first_bad_gradient(engine, leaves)
    finding = _gradient_finding(engine, backward_pass.file, backward_pass.line)
    if problem := next(filter(None, problems), ""):
        finding.message = f"{subject}. The model could not be called again ({problem}), so the op is not known."
        finding.hint = "Run with --record to trace every step."
    elif torch.distributed.is_available() and torch.distributed.is_initialized():
        finding.severity, finding.hint = "warning", "Look at the other ranks."
        finding.message = "This rank's own backward was finite: it received the NaN or Inf from another rank."
    elif leaf is not None and internals.tensor_hooks(leaf):
        finding.message = f"{subject}, though no op's backward was seen to make one."
        finding.hint = "Look at the tensor hook that was registered on it."
    elif watched:
        finding.message = f"{subject}, but calling the model again did not repeat it."
        finding.hint = "Run with --record to trace every step."
    else:
        finding.message = f"{subject}, though every term of this backward pass was finite."
        finding.hint = "Their sum overflowed, or .grad held it already: look at where the gradients are zeroed."
    return finding


def record_step(engine: Engine, backward_pass: Pass) -> None:
    """Record inside this step's roots, for the user to look at. The pass may be one that has only begun."""
    for snapshot in engine.snapshots.watched()[::-1][:REPEAT_LIMIT]:
        if backward_pass.done and was_reached(engine.recording, snapshot.call, backward_pass):
            _repeat(engine, snapshot, backward_pass)
        elif not backward_pass.done and snapshot.call.grad_enabled:
            _repeat(engine, snapshot, None)


def after_backward(engine: Engine, parameters: list[Tensor], frame: FrameType | None) -> Finding:
    """For gradients that no backward pass left bad. `frame` is the one that calls the optimizer."""
    finding = _gradient_finding(engine, *((frame.f_code.co_filename, frame.f_lineno) if frame else (None, None)))
    finding.message = f"{_first_bad_gradient(engine, parameters)[1]}, and the optimizer is about to apply it."
    finding.hint = "No backward() made it: look at the code that fills .grad."
    if latest := engine.recording.latest_pass():
        finding.message += f" It was finite when the backward() of line {latest.line} ended."
        finding.hint = "Look at what scales or clips .grad in between: a division by a norm of 0 does this."
    return finding


def _gradient_finding(engine: Engine, file: str | None, line: int | None) -> Finding:
    step = engine.loop.step
    return Finding(
        kind="nonfinite-backward", severity="error", module=None, file=file, line=line, step=step, message=""
    )


def _first_bad_gradient(engine: Engine, leaves: list[Tensor]) -> tuple[Tensor | None, str]:
    """A leaf whose gradient is not finite, and the words for that."""
    leaf = next((leaf for leaf in leaves if not all_finite(gradients_of([leaf]))), None)
    if leaf is None:  # The script has cleared them.
        return None, "A gradient held a NaN or Inf"
    trees = engine.recorder.trees.values()
    names = (name for tree in trees for name, parameter in tree.named_parameters() if parameter is leaf)
    return leaf, f"The gradient of {next(names, f'a tensor of shape {list(leaf.shape)}')} holds a NaN or Inf"
