"""Stops the program once a NaN or Inf is certain to do harm.

It checks only the roots' outputs, the loss and the final gradients, and always before a weight changes.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from types import FrameType

import torch
from torch import Tensor

from tdebug.diagnosis import ignored
from tdebug.diagnosis.rules.loop import nonfinite_update
from tdebug.engine.capture.recorder import Recorder
from tdebug.engine.capture.snapshot import Snapshots
from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.protocol.launch import Launch
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Pass
from tdebug.recording.values import Value
from tdebug.tensors import internals
from tdebug.tensors.statistics import all_finite
from tdebug.training import origins
from tdebug.training.findings import LiveFindings
from tdebug.training.readings import GradientNorm, Readings, gradients_of, optimizer_follows, unscaled_loss

# GradScaler halves its scale at each step that it skips. By here, no overflow explains the bad gradients.
HOPELESS_SCALE = 2.0**-6
HOPELESS_SKIPS = 8


@dataclass
class _Suspect:
    """A pass that left bad gradients, which GradScaler or the script may yet skip or repair."""

    recorder: Recorder
    snapshots: Snapshots
    backward_pass: Pass


class NonfiniteMonitor(Observer):
    def __init__(self, engine: Engine, readings: Readings, findings: LiveFindings, launch: Launch) -> None:
        self._engine, self._readings, self._findings, self._launch = engine, readings, findings, launch
        self.is_moot: Callable[[], bool] = lambda: False  # Whether this step's update is going to be dropped.
        self._suspect: _Suspect | None = None
        self._deliberate: set[int] = set()  # Roots whose NaNs do no harm, by the id of their ModuleInfo.
        self._step = -1
        self._reported: set[Hashable] = set()  # The faults of `_step`, each of which stops the program once.
        self._versions: set[tuple[int, int]] = set()  # Of the gradients on a device, as backward left them.
        self._skipped_at: deque[float] = deque(maxlen=HOPELESS_SKIPS)  # The falling scales of bad passes.
        self._stall_reported = False
        self._optimizers = 0  # How many have begun since then.

    @property
    def active(self) -> bool:
        return self._launch.catch and self._engine.settings.watch and not self.is_moot()

    def gradients_were_finite(self) -> bool:
        """Whether that is known of those which the optimizer has just applied."""
        return self.active and not self._faults()

    def _faults(self) -> set[Hashable]:
        if self._step != self._engine.loop.step:
            self._step, self._reported = self._engine.loop.step, set()
        return self._reported

    def _report(self, finding: Finding | None, fault: Hashable = None) -> Finding | None:
        """`fault` tells it from the step's others. By default that is the call in which it began."""
        if finding is None or ignored(finding, self._launch.ignore) or (fault or finding.call) in self._faults():
            return None
        self._faults().update({fault, finding.call} - {None})
        # On a device, a bad update is known only now. The program stops for that, as it is the cause.
        return None if self._findings.stop_is_due_for(nonfinite_update.RULE.kind) else finding

    # Forward

    def root_returned(self, call: Call) -> Iterable[Finding]:
        outputs = call.outputs()
        # One part of a larger model is judged by the loss that it feeds.
        if not self.active or (call.name and any(value.edge for value in outputs)):
            return ()
        module = self._engine.recorder.callable_of(call)
        if self._engine.settings.script and next(module.parameters(), None) is None:
            return ()  # A metric or a loss, whose NaN the script may well skip.
        if id(call.module) not in self._deliberate:
            self._readings.check(outputs, lambda: self._check_outputs(call))
        return ()

    def _check_outputs(self, call: Call) -> Finding | None:
        # All the batches of an evaluation loop are in one step, and are one fault.
        fault = None if call.grad_enabled else ("evaluation", id(call.module))
        for value in () if fault in self._faults() or id(call.module) in self._deliberate else call.outputs():
            if value.has_nan() if self._engine.settings.script else not value.finite():
                finding = origins.of_value(self._engine, value)
                if finding and not ignored(finding, self._launch.ignore):
                    return self._report(finding, fault)
                self._deliberate.add(id(call.module))
        return None

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        if self._suspect and all_finite(gradients_of(self._suspect.recorder.leaves())):
            self._suspect = None
        loss, _ = unscaled_loss(self._engine, backward_pass)
        if self.active and loss is not None:
            self._readings.check([loss], lambda: self._check_loss(loss))
        return ()

    def _check_loss(self, loss: Value) -> Finding | None:
        return None if loss.finite() else self._report(origins.of_value(self._engine, loss))

    # Gradients

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        if self.active:
            engine, norm = self._engine, self._readings.gradient_norm(backward_pass)
            scale = unscaled_loss(engine, backward_pass)[1]
            may_be_skipped = optimizer_follows(engine) or scale is not None
            self._readings.check(norm.values, lambda: self._check_pass(backward_pass, norm, may_be_skipped))
            if scale is not None:
                self._readings.check([scale], lambda: self._check_scale(norm, scale))
            on_device = any(value.layout.device != "cpu" for value in norm.values)
            self._versions = _versions(engine.recorder.leaves()) if on_device else set()
            self._optimizers = 0
        return ()

    def _check_pass(self, backward_pass: Pass, norm: GradientNorm, may_be_skipped: bool) -> Finding | None:
        engine = self._engine
        if math.isfinite(norm.figure()) or self._follows_from_reported_fault():
            return None
        if may_be_skipped:
            self._suspect = self._suspect or _Suspect(engine.recorder, engine.snapshots, backward_pass)
            return None
        leaves = engine.recorder.leaves()
        if all_finite(gradients_of(leaves)):  # Only the norm overflowed.
            return None
        return self._report(origins.of_gradients(engine, backward_pass, leaves), "gradients")

    def _check_scale(self, norm: GradientNorm, scale: Value) -> Finding | None:
        factor, scales, suspect = next(iter(scale.range()), math.inf), self._skipped_at, self._suspect
        if math.isfinite(norm.figure()) or suspect is None or self._stall_reported:
            return None
        if not scales or factor != scales[-1]:
            if scales and factor > scales[-1]:
                scales.clear()
            scales.append(factor)
        if factor > HOPELESS_SCALE or len(scales) < HOPELESS_SKIPS:
            return None
        self._stall_reported, self._suspect = True, None
        self._engine.return_to(suspect.recorder, suspect.snapshots)
        finding = origins.of_gradients(self._engine, suspect.backward_pass, suspect.recorder.leaves())
        skips = f"GradScaler keeps skipping the step: at a scale of {factor:.3g}, the gradients are still not finite."
        finding.details.insert(0, skips)
        return self._report(finding, "gradients")

    def optimizer_began(self, optimizer: torch.optim.Optimizer, frame: FrameType | None) -> Iterable[Finding]:
        if not self.active or hasattr(optimizer, "found_inf"):  # A fused one skips by itself.
            return ()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._optimizers += 1
        # The step's one wait for the device is over, and it found these very gradients finite.
        if self._optimizers > 1 and self._suspect is None and self._versions >= _versions(parameters):
            return ()
        norm = GradientNorm(parameters)
        self._readings.check(norm.values, lambda: self._check_update(parameters, norm, frame))
        return ()

    def _check_update(self, parameters: list[Tensor], norm: GradientNorm, frame: FrameType | None) -> Finding | None:
        if (norm.known and math.isfinite(norm.figure())) or "gradients" in self._faults():
            return None
        if self._follows_from_reported_fault() or all_finite(gradients_of(parameters)):
            return None
        suspect, self._suspect = self._suspect, None
        if suspect is None:
            return self._report(origins.after_backward(self._engine, parameters, frame), "gradients")
        self._engine.return_to(suspect.recorder, suspect.snapshots)
        return self._report(origins.of_gradients(self._engine, suspect.backward_pass, parameters), "gradients")

    def _follows_from_reported_fault(self) -> bool:
        """Whether the user has seen this step's NaN, and let backward start from it."""
        recording = self._engine.recording
        if not (self._faults() and (latest := recording.latest_pass())):
            return False
        if latest.loss is None:
            return not any(call.edited for call in recording.calls.values())
        return not latest.loss.finite()


def _versions(leaves: list[Tensor]) -> set[tuple[int, int]]:
    return {(id(gradient), internals.version(gradient)) for gradient in gradients_of(leaves)}
