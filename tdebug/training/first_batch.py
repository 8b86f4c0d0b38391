"""For `run --check`: records the first training step in full, and runs the model's rules on it."""

import weakref
from collections.abc import Iterable

from torch import Tensor, nn

from tdebug.diagnosis import diagnose
from tdebug.diagnosis.rules.model import no_gradient
from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.engine.replay.rerun import Rerun
from tdebug.protocol.launch import Launch
from tdebug.protocol.views import Diagnosis, Finding
from tdebug.recording.log import Call, Pass
from tdebug.tensors import internals
from tdebug.tensors.statistics import all_finite
from tdebug.tensors.unfilled import AllocationWatch
from tdebug.training.readings import gradients_of

# Root calls before the first backward pass, beyond which the script is evaluating or collecting data.
EVALUATION_LIMIT = 8
CALL_LIMIT = 512
ATTEMPT_LIMIT = 32


class FirstBatch(Observer):
    """If a step will not do, as when GradScaler skips it, a later one is recorded."""

    def __init__(self, engine: Engine, launch: Launch) -> None:
        self._engine, self._launch = engine, launch
        self.diagnosis: Diagnosis | None = None
        self._always_record, self._attempts = engine.settings.record, 0
        # Notes that another loss may disprove, and the parameters that have yet to get a gradient.
        self._doubts: list[Finding] = []
        self._waiting: list[weakref.ref[Tensor]] = []
        self._allocations = AllocationWatch()
        internals.place_mode(self._allocations, True)
        self._begin()

    def root_began(self, call: Call, tree: ModuleTree) -> None:
        self.released()

    def released(self) -> None:
        if internals.has_mode(self._allocations):
            internals.place_mode(self._allocations, False)

    def _begin(self) -> None:
        self._recording = self._engine.settings.record = True
        self._attempts += 1
        self._calls = self._evaluations = 0

    def _end(self) -> None:
        self._recording, self._engine.settings.record = False, self._always_record

    def step_began(self) -> None:
        engine = self._engine
        is_fresh = self._always_record or engine.recorder.first_step == engine.loop.step
        if self.diagnosis is None and not self._recording and is_fresh and self._attempts < ATTEMPT_LIMIT:
            self._begin()

    def root_returned(self, call: Call) -> Iterable[Finding]:
        self._calls += 1
        self._evaluations += not call.grad_enabled
        if (
            self._recording
            and self._attempts == 1
            and (self._evaluations > EVALUATION_LIMIT or self._calls > CALL_LIMIT)
        ):
            self._end()
        return ()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        engine = self._engine
        if self._doubts:
            self._review_doubts()
        if self._recording:
            self._end()
            if all_finite(gradients_of(engine.recorder.leaves())):
                reruns = [Rerun(engine, snapshot) for snapshot in engine.snapshots]
                self.diagnosis = diagnose(engine.recording, reruns, self._launch.export, self._launch.ignore, True)
                self._note_doubts(self.diagnosis.findings)
                for finding in self.diagnosis.findings:
                    for each in [finding, *finding.consequences]:
                        each.call = None  # The recording will be gone.
        return ()

    def _note_doubts(self, findings: list[Finding]) -> None:
        recording, recorder = self._engine.recording, self._engine.recorder
        called = {
            id(root): root
            for call in recording.calls.values()
            if call.parent is None and call.grad_enabled and isinstance(root := recorder.callable_of(call), nn.Module)
        }
        parameters = (each for root in called.values() for each in root.parameters())
        self._waiting = [weakref.ref(each) for each in parameters if each.requires_grad and each.grad is None]
        if self._waiting:
            self._doubts = [each for each in findings if no_gradient.may_be_disproved(recording, each)]

    def _review_doubts(self) -> None:
        """An actor or a generator gets its first gradient from a later pass than its critic does."""
        self._waiting = [each for each in self._waiting if (parameter := each()) is None or parameter.grad is None]
        if self.diagnosis and not self._waiting:
            self.diagnosis.findings = [each for each in self.diagnosis.findings if each not in self._doubts]
            self._doubts = []
