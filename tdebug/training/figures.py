"""Puts each step's loss, gradient norm, scale, learning rates and memory on the timeline."""

import time
from collections.abc import Iterable
from functools import partial
from numbers import Real

import psutil
import torch
from torch import Tensor

from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.protocol.views import Finding
from tdebug.recording.log import Pass
from tdebug.recording.values import Value
from tdebug.tensors import devices
from tdebug.training.curves import READING_LIMIT, Curve
from tdebug.training.readings import Readings, unscaled_loss
from tdebug.training.timeline import Timeline

GROUP_LIMIT = 64
MEMORY_SECONDS = 0.02  # Between readings, once the curve is being thinned. One takes a tenth of a small model's step.
_RATES = (float, Real, Tensor)


class RunFigures(Observer):
    def __init__(self, engine: Engine, readings: Readings, timeline: Timeline) -> None:
        self._engine, self._readings, self._timeline = engine, readings, timeline
        self._process = psutil.Process()
        self._memory_due = 0.0
        self._rates: dict[int, Curve] = {}  # By the id of a group's first parameter, so a new optimizer carries on.

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        (loss, scale), step = unscaled_loss(self._engine, backward_pass), self._engine.loop.step
        if loss is not None:
            self._readings.record([loss], partial(_add, self._timeline.curve("loss"), step, loss))
        if self._engine.settings.watch:
            if scale is not None:
                self._readings.record([scale], partial(_add, self._timeline.curve("scale"), step, scale))
            self._add_memory(step)
        return ()

    def _add_memory(self, step: int) -> None:
        """Before backward, while the step's activations are all alive."""
        if step >= READING_LIMIT and time.monotonic() < self._memory_due:
            return
        self._memory_due = time.monotonic() + MEMORY_SECONDS
        on_host, on_devices = self._process.memory_info().rss, devices.allocated_bytes()
        self._timeline.curve("memory").add(step, on_host)
        if on_devices:
            self._timeline.curve("memory", "device").add(step, on_devices)

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        if not self._engine.settings.watch:
            return ()
        (_, scale), step = unscaled_loss(self._engine, backward_pass), self._engine.loop.step
        norm = self._readings.gradient_norm(backward_pass)
        self._timeline.asynchronous |= any(value.layout.device != "cpu" for value in norm.values)

        def add() -> None:
            if norm.known and (factors := scale.range() if scale else [1.0]):
                self._timeline.curve("gradnorm").add(step, norm.figure() / (factors[0] or 1.0))

        self._readings.record([*norm.values, *filter(None, [scale])], add)
        return ()

    def optimizer_ended(self, optimizer: torch.optim.Optimizer) -> Iterable[Finding]:
        """Not at its beginning: a closure has yet to begin the step then."""
        step = self._engine.loop.step
        for group in optimizer.param_groups if self._engine.settings.watch else ():
            rate = group.get("lr")
            if isinstance(rate, _RATES) and group["params"] and (curve := self._rate_curve(group["params"][0])):
                if isinstance(rate, Tensor):
                    self._readings.collect([rate.reshape(()).clone()], partial(_add_first, curve, step))
                else:
                    curve.add(step, float(rate))
        return ()

    def _rate_curve(self, parameter: Tensor) -> Curve | None:
        if id(parameter) not in self._rates:
            if len(self._rates) == GROUP_LIMIT:
                self._timeline.note(f"Only the first {GROUP_LIMIT} groups' learning rates are kept.")
                return None
            self._rates[id(parameter)] = self._timeline.curve("lr", f"lr {len(self._rates)}" if self._rates else "")
        return self._rates[id(parameter)]


def _add_first(curve: Curve, step: int, figures: list[float]) -> None:
    curve.add(step, figures[0])


def _add(curve: Curve, step: int, value: Value) -> None:
    if ends := value.range():
        curve.add(step, ends[0])
