"""What the observers of the loop share: the optimizers, the names of parameters, and a way to read figures."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType

import torch
from torch import Tensor
from torch.optim import Optimizer

from tdebug.diagnosis.loop_rule import Line
from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding
from tdebug.recording.log import ModuleInfo
from tdebug.recording.values import Value
from tdebug.tensors import devices, internals
from tdebug.tensors.frames import is_user_file, user_frame
from tdebug.tensors.layout import layout_of
from tdebug.training.findings import LiveFindings
from tdebug.training.readings import Readings


def script_line(frame: FrameType | None = None) -> Line:
    """The innermost line that the user can edit. Inside a trainer library, that is the call which started it."""
    start = frame = frame or internals.current_frame(1)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    frame = frame or user_frame(start)
    return Line(frame.f_code.co_filename, frame.f_lineno) if frame else Line()


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@dataclass(eq=False)
class OptimizerRecord:
    name: str
    built: Line
    line: Line = Line()  # Of its latest step.
    updates: int = 0  # Those that have ended.


class LoopContext(Observer):
    """It must come before the observers that use it."""

    def __init__(self, engine: Engine, readings: Readings, findings: LiveFindings) -> None:
        self.engine, self._readings, self.findings = engine, readings, findings
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, OptimizerRecord] = weakref.WeakKeyDictionary()
        self.updates = 0  # Of all optimizers.

    def record_of(self, optimizer: Optimizer) -> OptimizerRecord:
        if (record := self.optimizers.get(optimizer)) is None:
            record = self.optimizers[optimizer] = OptimizerRecord(type(optimizer).__name__, script_line())
        return record

    def optimizer_built(self, optimizer: Optimizer) -> None:
        self.record_of(optimizer)

    def optimizer_began(self, optimizer: Optimizer, frame: FrameType | None) -> Iterable[Finding]:
        self.record_of(optimizer).line = script_line(frame)
        return ()

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        self.record_of(optimizer).updates += 1
        self.updates += 1
        return ()

    def describe(self, parameters: Iterable[Tensor]) -> list[tuple[str, ModuleInfo | None]]:
        """The name of each, and its module. It is slow, so call it only for a finding."""
        known: dict[int, tuple[str, ModuleInfo | None]] = {}
        for tree in self.engine.modules.trees():
            infos = {info.path: info for info in tree.infos}
            for name, parameter in tree.named_parameters():
                known[id(parameter)] = name, infos.get(name.rpartition(".")[0])
        return [known.get(id(each)) or (f"a tensor of shape {list(each.shape)}", None) for each in parameters]

    def read(self, measure: Callable[[], Sequence[Tensor]], callback: Callable[[list[float]], None]) -> None:
        """`measure` gives scalars. They reach `callback` with the step's one wait, or never if a device is full."""
        with suppress(Refusal), devices.errors_as_refusals():
            scalars = measure()
            places: dict[torch.device, list[int]] = {}
            for place, scalar in enumerate(scalars):
                places.setdefault(scalar.device, []).append(place)
            # One block of memory for each device, however many scalars wait there.
            stacks = [torch.stack([scalars[place] for place in group]) for group in places.values()]
            values = [Value(layout_of(s), extremes=tuple(s.tolist() if s.is_cpu else s.unbind())) for s in stacks]

            def arrived() -> None:
                order = [place for group in places.values() for place in group]
                numbers = [number for value in values for number in value.range()]
                if len(numbers) == len(order):
                    callback([number for _, number in sorted(zip(order, numbers))])

            self._readings.record(values, arrived)
