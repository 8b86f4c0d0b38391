"""For `run --check`: records the first training step in full, and runs the model's rules on it."""

from collections.abc import Iterable

from tdebug.diagnosis import diagnose
from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.engine.replay.rerun import Rerun
from tdebug.protocol.launch import Launch
from tdebug.protocol.views import Diagnosis, Finding
from tdebug.recording.log import Call, Pass
from tdebug.tensors.statistics import all_finite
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
        self._begin()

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
        if self._recording:
            self._end()
            if all_finite(gradients_of(engine.recorder.leaves())):
                reruns = [Rerun(engine, snapshot) for snapshot in engine.snapshots]
                self.diagnosis = diagnose(engine.recording, reruns, self._launch.export, self._launch.ignore, True)
                for finding in self.diagnosis.findings:
                    for each in [finding, *finding.consequences]:
                        each.call = None  # The recording will be gone.
        return ()
