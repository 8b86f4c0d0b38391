"""Watches the timeline for a loss that runs away, and finds the layer in which that began."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import numpy
from msgspec.structs import replace

from tdebug.diagnosis.loop_rule import Line
from tdebug.diagnosis.rules.loop import divergence
from tdebug.diagnosis.rules.loop.divergence import CALM_STEPS, SUSPECT_RISE, Climb, Mover
from tdebug.engine.observer import Observer
from tdebug.protocol.timeline import Reading
from tdebug.protocol.views import Finding
from tdebug.recording.log import Pass
from tdebug.training.curves import Curve
from tdebug.training.layers import Figures, Sample
from tdebug.training.loop.context import LoopContext
from tdebug.training.loop.lines import script_line
from tdebug.training.readings import Readings
from tdebug.training.sampling import LayerSampler
from tdebug.training.timeline import Timeline

LOSS_LIMIT = 8
STUCK_STEPS = 32
FIRST_GROWTH = 1.5


@dataclass
class _Loss:
    """The finite losses of one `backward()` line. A GAN has two, of unrelated sizes."""

    line: Line
    curve: Curve = field(default_factory=Curve)
    record: float = 0.0  # The latest loss that was looked into.
    raised: int = 0  # For how many steps it has stayed well above `usual`.
    usual: float = 0.0
    reported: tuple[Finding, Climb] | None = None


class DivergenceWatch(Observer):
    """It must come after the sampler."""

    def __init__(self, context: LoopContext, readings: Readings, timeline: Timeline, sampler: LayerSampler) -> None:
        self._context, self._readings, self._timeline, self._sampler = context, readings, timeline, sampler
        self._losses: dict[object, _Loss] = {}

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        place = backward_pass.file, backward_pass.line
        if place not in self._losses and len(self._losses) < LOSS_LIMIT:
            self._losses[place] = _Loss(script_line())
        if place in self._losses:
            self._readings.check([], partial(self._follow, self._losses[place], self._context.engine.loop.step))
        return ()

    def overflowed(self) -> None:
        """A NaN or Inf has been found. A climb that led straight to it needs less evidence."""
        for loss in self._losses.values():
            readings = loss.curve.readings
            if readings and self._context.engine.loop.step - readings[-1][0] <= LOSS_LIMIT:
                self._look_into(loss, overflowed=True)

    def _follow(self, loss: _Loss, step: int) -> None:
        latest = self._timeline.curve("loss").readings[-1:]
        if not latest or latest[0][0] != step:
            return
        value = latest[0][1]
        if not math.isfinite(value):
            self.overflowed()
            return
        loss.curve.add(step, value)
        if loss.reported:
            self._check_recovery(loss, *loss.reported)
        elif value < SUSPECT_RISE * abs(loss.curve.readings[0][1]):
            loss.record = 0.0
        elif value > 2 * loss.record:
            loss.record = value
            self._look_into(loss, overflowed=False)
        self._check_stuck(loss)

    def _look_into(self, loss: _Loss, overflowed: bool) -> None:
        if not loss.reported and (climb := divergence.climb_in(loss.curve.readings)):
            samples, growth = self._growth(climb)
            if divergence.is_certain(climb, growth.max(initial=0), overflowed):
                loss.reported = self._report(loss, climb, samples, growth, certain=True), climb

    def _check_stuck(self, loss: _Loss) -> None:
        """A loss that is bounded, as cross-entropy nearly is, only goes back to where it began and stays there."""
        readings = loss.curve.readings
        if readings[-1][1] < 0.9 * abs(readings[0][1]) or len(readings) < 2 or loss.reported:
            loss.raised = 0
            return
        if not loss.raised:
            loss.usual = median(abs(value) for _, value in readings[-1 - 2 * CALM_STEPS : -1])
        loss.raised = loss.raised + 1 if readings[-1][1] > 2 * loss.usual else 0
        if loss.raised == STUCK_STEPS:
            climb, loss.raised = Climb(readings[-STUCK_STEPS:], loss.usual, loss.usual), 0
            samples, growth = self._growth(climb)
            recovering = 2 * _level(climb.losses[-CALM_STEPS:]) < _level(climb.losses[-2 * CALM_STEPS : -CALM_STEPS])
            if growth.max(initial=0) >= 2 and not recovering:
                self._report(loss, climb, samples, growth, certain=False)

    def _check_recovery(self, loss: _Loss, finding: Finding, climb: Climb) -> None:
        """It is then no cause of a later overflow."""
        step = loss.curve.readings[-1][0]
        if max(abs(each) for _, each in loss.curve.readings[-CALM_STEPS:]) <= 2 * climb.usual:
            findings, loss.reported, loss.record = self._context.findings, None, 0.0
            findings.withdraw(finding.kind, loss.line)
            note = replace(finding, severity="note", message=f"{finding.message} It was back by step {step:,}.")
            findings.report(note, finding.step, loss.line)

    def _growth(self, climb: Climb) -> tuple[list[Sample], Figures]:
        """The samples from the last one before the climb, and each weight's norm in them as a multiple of its first."""
        table, onset = self._timeline.layers, climb.losses[0][0]
        weighed = [sample for sample in table.samples if "weight" in sample.figures]
        start = max((place for place, sample in enumerate(weighed) if sample.step < onset), default=0)
        samples, norms = table.matrix("weight", weighed[start:])
        before = norms[:1].ravel()
        if not (known := before[before > 0]).size:
            return samples, numpy.zeros_like(norms)
        # A bias that starts near zero multiplies in any healthy run.
        with numpy.errstate(invalid="ignore"):
            growth = numpy.where(before >= 0, norms / numpy.maximum(before, numpy.median(known)), 0)
        return samples, numpy.nan_to_num(growth, nan=0.0).astype(numpy.float32)

    def _report(self, loss: _Loss, climb: Climb, samples: list[Sample], growth: Figures, certain: bool) -> Finding:
        place = int((growth.max(1) >= FIRST_GROWTH).argmax())
        column = int(growth[place].argmax())
        _, norms = self._timeline.layers.matrix("weight", samples)
        before, first, latest = ((samples[each].step, float(norms[each, column])) for each in (0, place, -1))
        mover = Mover(self._timeline.layers.layers[column].path, None, before, first, latest, loss.line)
        if (parameter := self._sampler.parameters().get(column)) is not None:
            mover.module = self._context.describe([parameter]).module
            for optimizer, record in self._context.optimizers.items():
                for group in optimizer.param_groups:
                    if record.updates and any(each is parameter for each in group["params"]):
                        mover.optimizer, mover.line, mover.built = record.name, record.line, record.built
                        mover.rate = rate if isinstance(rate := group.get("lr"), int | float) else None
        finding = divergence.judge(climb, mover, certain)
        self._context.findings.report(finding, climb.losses[0][0], loss.line)
        return finding


def _level(readings: Iterable[Reading]) -> float:
    return median(value for _, value in readings)
