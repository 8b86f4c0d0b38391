"""Splits each step's time into data, forward, backward, optimizer and evaluation."""

from collections.abc import Iterable

import torch

from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Pass
from tdebug.training.readings import Readings
from tdebug.training.timeline import Timeline


class Stopwatch(Observer):
    """A step runs from the end of the last one's backward pass or optimizer, to the end of its own."""

    def __init__(self, engine: Engine, readings: Readings, timeline: Timeline) -> None:
        self._engine, self._readings, self._timeline = engine, readings, timeline
        self._spent: dict[str, float] = {}
        self._mark: float | None = None  # All time up to here has been given to some part.
        self._timed: int | None = None  # The model call in progress.
        self._latest = "data"  # "forward" once that has begun; "evaluation" after such a call.
        self._only_in_eval: set[int] | None = set()  # The step's models so far, until one is called in train mode.
        self._waited: float | None = None  # What `readings` had waited when backward ended.

    def _lap(self, part: str, until: float | None = None) -> None:
        now = self._engine.clock() if until is None else until
        if self._mark is not None:
            self._spent[part] = self._spent.get(part, 0.0) + now - self._mark
        self._mark = now

    def root_began(self, call: Call, tree: ModuleTree) -> None:
        if not tree.parameters or call.thread != self._engine.main_thread:  # A transform, a loss or a metric.
            return
        self._timed = call.id
        if call.grad_enabled and self._only_in_eval is not None:
            if not call.training:
                self._only_in_eval.add(id(tree))
            else:
                if id(tree) in self._only_in_eval:  # Those calls were an evaluation that lacked `no_grad`.
                    self._spent["evaluation"] = self._spent.get("evaluation", 0.0) + self._spent.pop("forward", 0.0)
                    self._latest = "data"
                self._only_in_eval = None
        self._lap("data" if self._latest == "evaluation" and call.grad_enabled else self._latest)

    def root_returned(self, call: Call) -> Iterable[Finding]:
        if call.id == self._timed:
            part = "forward" if call.grad_enabled else "evaluation"
            self._lap(part)
            self._latest = "forward" if self._latest == "forward" else part
        return ()

    def root_skimmed(self, began: float) -> None:
        self._lap(self._latest, began)
        self._lap("evaluation")

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        self._lap("forward")
        return ()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        self._lap("backward")
        self._waited = self._readings.waited
        return ()

    def optimizer_ended(self, optimizer: torch.optim.Optimizer) -> Iterable[Finding]:
        self._charge_wait()
        self._lap("optimizer")
        return ()

    def _charge_wait(self) -> None:
        """The step's one wait for the device comes later, but what it waits for is backward."""
        if self._waited is not None and self._mark is not None:
            waited, self._waited = self._readings.waited - self._waited, None
            self._spent["backward"] += waited
            self._mark += waited

    def step_ended(self) -> None:
        self._charge_wait()
        self.catch_up()
        self._spent, self._latest, self._only_in_eval = {}, "data", set()

    def catch_up(self) -> None:
        """Put the latest step on the timeline, if its backward pass is over."""
        loop, curve = self._engine.loop, self._timeline.curve
        if loop.step_finished and self._spent:
            training = sum(self._spent.values()) - self._spent.get("evaluation", 0.0)
            curve("time").add(loop.step, training)
            for part, seconds in self._spent.items():
                curve("time", part).add(loop.step, seconds)
