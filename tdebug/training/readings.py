"""Brings a step's figures from a device to the host with one wait."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import FrameType

import torch
from torch import Tensor

from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Pass
from tdebug.recording.values import Value
from tdebug.tensors import devices, internals
from tdebug.tensors.layout import layout_of
from tdebug.tensors.statistics import Norms

READ_SECONDS = 2.0  # Between reads where no step calls for one: in an evaluation loop, or with `--watch off`.
WAITING_LIMIT = 1024


class Readings(Observer):
    """Other observers say which values they need, and are called back once the ranges of those are on the host.

    That is at once on a CPU. It must come after the observers that use it.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._values: list[Value] = []  # Those on a device.
        self._records: list[Callable[[], object]] = []
        self._checks: list[Callable[[], Finding | None]] = []
        self._last_read = time.monotonic()
        self._in_flight: deque[tuple[devices.PendingNumbers, Callable[[list[float]], None]]] = deque()
        self._norm: tuple[Pass, GradientNorm] | None = None
        self.waited = 0.0  # Seconds, in all.

    def record(self, values: Sequence[Value], callback: Callable[[], object]) -> None:
        """For a figure that need not be known at once."""
        self._add(values)
        self._records.append(callback)

    def check(self, values: Sequence[Value], callback: Callable[[], Finding | None]) -> None:
        """For a figure that may stop the program."""
        self._add(values)
        self._checks.append(callback)

    def collect(self, scalars: Sequence[Tensor | float], callback: Callable[[list[float]], None]) -> None:
        """For many figures that are only shown. They start for the host now, and nothing waits for them."""
        with suppress(Refusal):  # The device has failed or is full, and the timeline misses this step.
            self._in_flight.append((devices.PendingNumbers(scalars), callback))
        self._receive_arrived()

    def gradient_norm(self, backward_pass: Pass) -> "GradientNorm":
        """Of every leaf, after this pass. It is worked out once, for all observers."""
        if self._norm is None or self._norm[0] is not backward_pass:
            self._norm = backward_pass, GradientNorm(self._engine.recorder.leaves())
        return self._norm[1]

    def _add(self, values: Sequence[Value]) -> None:
        for value in values:
            if value.layout.device != "cpu":  # The host's are read when they are asked for.
                self._values.append(value)

    def root_returned(self, call: Call) -> Iterable[Finding]:
        return self._settle(wait=not call.grad_enabled and self._overdue())

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        return self._settle(wait=False)

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        self._norm = None
        return self._settle(wait=bool(self._checks) and not optimizer_follows(self._engine))

    def optimizer_began(self, optimizer: torch.optim.Optimizer, frame: FrameType | None) -> Iterable[Finding]:
        return self._settle(wait=True)

    def optimizer_ended(self, optimizer: torch.optim.Optimizer) -> Iterable[Finding]:
        return self._settle(wait=False)

    def script_ended(self) -> Iterable[Finding]:
        self.read()
        return ()

    def history_expires(self) -> Iterable[Finding]:
        return self._settle(wait=True)

    def _overdue(self) -> bool:
        return time.monotonic() - self._last_read > READ_SECONDS or len(self._values) > WAITING_LIMIT

    def _settle(self, wait: bool) -> list[Finding]:
        engine = self._engine
        attended = engine.controller.stepping or not engine.settings.script
        if self._values and not attended and not (wait and self._checks):
            self._read_without_waiting()
            return []
        if self._values or self._records or self._in_flight:
            self.waited += self._read_values()
        checks, self._checks = self._checks, []
        return [finding for check in checks if (finding := check())]

    def read(self) -> None:
        """Wait for every figure. The checks still wait for the next event, at which the program can stop."""
        while self._in_flight:
            self._receive()
        self._read_values()

    def _read_values(self) -> float:
        """Returns the seconds for which it waited."""
        (values, records), waited = self._take(), 0.0
        if values:
            start = time.perf_counter()
            with suppress(Refusal):  # The device has failed. The program's own next op will say so.
                _fill(values, devices.read_numbers(_ends(values)))
            waited = time.perf_counter() - start
        self._receive_arrived()  # After that wait, all of them have.
        for record in records:
            record()
        return waited

    def _read_without_waiting(self) -> None:
        self._receive_arrived()
        if not self._checks and self._overdue():
            values, records = self._take()

            def arrived(numbers: list[float]) -> None:
                _fill(values, numbers)
                for record in records:
                    record()

            self.collect(_ends(values), arrived)

    def _take(self) -> tuple[list[Value], list[Callable[[], object]]]:
        taken = list(dict.fromkeys(self._values)), self._records
        self._values, self._records, self._last_read = [], [], time.monotonic()
        return taken

    def _receive_arrived(self) -> None:
        while self._in_flight and self._in_flight[0][0].has_arrived():
            self._receive()

    def _receive(self) -> None:
        numbers, callback = self._in_flight.popleft()
        with suppress(Refusal):  # The device has failed.
            callback(numbers.get())


def _ends(values: list[Value]) -> list[Tensor | float]:
    return [end for value in values for end in value.start_extremes()]


def _fill(values: list[Value], numbers: list[float]) -> None:
    remaining = iter(numbers)
    for value in values:
        if value.extremes:
            value.extremes = tuple(next(remaining) for _ in value.extremes)


class GradientNorm:
    """The norm of all the gradients of some leaves. Making it does not wait for a device."""

    def __init__(self, leaves: list[Tensor]) -> None:
        gradients = [(id(leaf), gradient) for leaf in leaves if leaf.is_leaf and (gradient := leaf.grad) is not None]
        self.count = len(gradients)
        self.by_leaf = Norms(())  # By the id of each leaf.
        self.values: list[Value] = []  # One for each device and dtype. None if a device was full.
        with suppress(Refusal), devices.errors_as_refusals():
            self.by_leaf = Norms(gradients)
            self.values = [
                Value(layout_of(norm), extremes=(norm.item() if norm.is_cpu else norm,))
                for norm in self.by_leaf.totals()
            ]
        self.known = bool(self.values) or not gradients

    def figure(self) -> float:
        return math.hypot(*[number for value in self.values for number in value.range()])


def gradients_of(leaves: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for leaf in leaves if leaf.is_leaf and (gradient := leaf.grad) is not None]


def optimizer_follows(engine: Engine) -> bool:
    """Whether an optimizer is likely to see the gradients before they are applied. In a closure, it has begun."""
    loop = engine.loop
    return engine.settings.script and not loop.in_optimizer and (loop.has_optimizer or internals.an_optimizer_exists())


def unscaled_loss(engine: Engine, backward_pass: Pass) -> tuple[Value | None, Value | None]:
    """The loss as the program computed it, and the scale that GradScaler multiplied it by."""
    loss = backward_pass.loss
    if loss is not None and (maker := engine.recording.get(loss.producer)) and maker.scales_loss:
        return maker.inputs()[0], maker.inputs()[1]
    return loss, None
