"""What the observers of the loop share: the optimizers, the names of parameters, and a way to read figures."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tdebug.diagnosis.loop_rule import Line, Parameters
from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding
from tdebug.recording.log import ModuleInfo, Pass
from tdebug.recording.values import Value
from tdebug.tensors import devices, internals
from tdebug.tensors.layout import layout_of
from tdebug.tensors.statistics import norms_by_device
from tdebug.training.findings import LiveFindings
from tdebug.training.loop.accesses import Access, GradientAccesses
from tdebug.training.loop.holders import item_name
from tdebug.training.loop.lines import script_line
from tdebug.training.readings import Readings

Stamp = tuple[int, int]  # A gradient's id and version.
# The costly observers look at the first updates, and then at a few in every period.
FIRST_UPDATES = 32
WINDOW, PERIOD = 8, 128
_SELF_INITIALISING = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MODULE_ATTRIBUTES = {*vars(nn.Module()), "_flat_weights"}


def stamp_of(parameter: Tensor) -> Stamp | None:
    gradient = parameter.grad
    return None if gradient is None else (id(gradient), internals.version(gradient))


def norm_of(gradient: Tensor | None) -> Tensor:
    norms = norms_by_device([] if gradient is None else [gradient])
    return norms[0] if norms else torch.zeros((), device="cpu")


def were_handed_over(owned: Iterable[tuple[nn.Module, Tensor]]) -> bool:
    """Torch's layers fill their weights in place, so those that were never written to came from elsewhere."""
    weights = [parameter for module, parameter in owned if isinstance(module, _SELF_INITIALISING)]
    return bool(weights) and not any(map(internals.version, weights))


def owned_parameters(root: nn.Module) -> list[tuple[nn.Module, Tensor]]:
    return [(module, parameter) for module in root.modules() for parameter in module.parameters(recurse=False)]


def _common_module(weights: list[tuple[ModuleTree, str]]) -> ModuleInfo | None:
    """The innermost that holds all of them, if they are of one model."""
    if len({tree for tree, _ in weights}) != 1:
        return None
    around = (
        each for each in weights[0][0].infos if all(f".{name}".startswith(f".{each.path}.") for _, name in weights)
    )
    return max(around, key=lambda info: len(info.path), default=weights[0][0].infos[0])


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_torchs_own(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def named_weights(tree: ModuleTree) -> list[tuple[str, Tensor]]:
    """Its parameters, and those that `parameters()` misses because a module keeps them in a plain container."""
    found: list[tuple[str, Tensor]] = [*tree.named_parameters()]
    root = tree.root()
    for path, module in root.named_modules() if root is not None else ():
        for name, held in vars(module).items():
            if type(held) in (list, tuple, dict) and name not in _MODULE_ATTRIBUTES:
                for key, item in islice(held.items() if type(held) is dict else enumerate(held), 256):
                    place = item_name(f"{path}.{name}".lstrip("."), key)
                    if issubclass(type(item), nn.Module):
                        found += [(f"{place}.{own}", each) for own, each in internals.named_parameters(item)]
                    elif type(item) is nn.Parameter:
                        found.append((place, item))
    return list({id(each): (name, each) for name, each in reversed(found)}.values())[::-1]


@dataclass(eq=False)
class OptimizerRecord:
    name: str
    built: Line
    line: Line = Line()  # Of its latest step.
    sequence_number: int = -1  # Autograd's, at that step.
    updates: int = 0  # Those that have ended.
    # The rest are kept only while the context is examining.
    reached: set[int] = field(default_factory=set)  # The ids of its parameters that the latest pass gave gradients to.
    ever_reached: set[int] = field(default_factory=set)
    passes: int = 0  # Those that have reached it since its latest update.
    passes_applied: int = 0  # And before that update.


class LoopContext(Observer):
    """It must come before the observers that use it."""

    def __init__(self, engine: Engine, readings: Readings, findings: LiveFindings) -> None:
        self.engine, self.readings, self.findings = engine, readings, findings
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, OptimizerRecord] = weakref.WeakKeyDictionary()
        self.updates = self.passes = 0  # Of all optimizers.
        self.examining = True
        self.backward_line = Line()
        self.loaded: set[int] = set()  # The ids of the parameters that were loaded or copied.
        self.accesses = GradientAccesses()
        self.accessed: list[Access] | None = None  # Since the latest pass, if an observer started `accesses`.
        # The script's own may be gone by its end, when some faults become certain.
        self._recent: deque[OptimizerRecord] = deque(maxlen=16)
        self._examine_until = FIRST_UPDATES
        self._stamps: dict[OptimizerRecord, list[Stamp | None]] = {}

    def record_of(self, optimizer: Optimizer) -> OptimizerRecord:
        if (record := self.optimizers.get(optimizer)) is None:
            record = self.optimizers[optimizer] = OptimizerRecord(type(optimizer).__name__, script_line())
            self._recent.append(record)
        return record

    def keep_examining(self) -> None:
        self._examine_until = max(self._examine_until, self.updates + 2 * WINDOW)

    def optimizer_built(self, optimizer: Optimizer) -> None:
        self.record_of(optimizer)
        if len(self.optimizers) <= WINDOW:
            self.keep_examining()

    def weights_loaded(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        self.loaded.update(id(parameter) for name, parameter in internals.named_parameters(module) if name in state)

    def module_copied(self, module: nn.Module) -> None:
        # A deep copy has never been written to, and may be one of a new model's stacked layers.
        own = internals.own_parameters(module).values()
        self.loaded.update(id(each) for each in own if each is not None and internals.version(each))

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        self._collect_accesses()
        self.passes, self.backward_line = self.passes + 1, script_line()
        self.examining = self.updates < self._examine_until or self.updates % PERIOD < WINDOW
        pairs = self.optimizers.items() if self.examining else ()
        self._stamps = {record: list(map(stamp_of, parameters_of(optimizer))) for optimizer, record in pairs}
        return ()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        self.accessed = None
        for optimizer, record in self.optimizers.items() if self._stamps else ():
            pairs = zip(parameters_of(optimizer), self._stamps.get(record, ()))
            record.reached = {id(parameter) for parameter, before in pairs if stamp_of(parameter) != before}
            record.ever_reached |= record.reached
            record.passes += bool(record.reached)
        return ()

    def optimizer_began(self, optimizer: Optimizer, frame: FrameType | None) -> Iterable[Finding]:
        self._collect_accesses()
        self.record_of(optimizer).line = script_line(frame)
        return ()

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        record = self.record_of(optimizer)
        record.updates, record.passes_applied, record.passes = record.updates + 1, record.passes, 0
        record.sequence_number = internals.next_sequence_number()
        self.updates += 1
        return ()

    def script_ended(self) -> Iterable[Finding]:
        self.accesses.stop()
        self.readings.read()
        return ()

    def released(self) -> None:
        self.accesses.stop()

    def _collect_accesses(self) -> None:
        if (accesses := self.accesses.stop()) is not None:
            self.accessed = [*(self.accessed or ()), *accesses]

    def describe(self, parameters: Sequence[Tensor], with_model: bool = True) -> Parameters:
        """It is slow, so call it only for a finding. `with_model` names the model too, while several are alive."""
        trees = sorted((tree for tree in self.engine.modules.trees() if tree.parameters), key=lambda t: len(t.infos))
        known = {id(each): (tree, name) for tree in trees for name, each in named_weights(tree)}
        names = [f"a tensor of shape {list(each.shape)}" for each in parameters]
        found = {place: known[id(each)] for place, each in enumerate(parameters) if id(each) in known}
        for place, (tree, name) in found.items():
            names[place] = f"{tree.name}/{name}" if with_model and len(trees) > 1 else name
        return Parameters(names, _common_module([*found.values()]), sum(each.numel() for each in parameters))

    def attempt(self, work: Callable[[], object]) -> None:
        """For work on a device that nothing waits for. It is left undone if the device is full or has failed."""
        with suppress(Refusal), devices.errors_as_refusals():
            work()

    def afterwards(self, callback: Callable[[], object]) -> None:
        """Call it once every figure that was asked for so far has arrived."""
        self.readings.record([], callback)

    def read(self, measure: Callable[[], Sequence[Tensor]], callback: Callable[[list[float]], None]) -> None:
        """`measure` gives scalars. They reach `callback` with the step's one wait, or never if a device is full."""
        with suppress(Refusal), devices.errors_as_refusals():
            scalars = measure()
            if all(scalar.is_cpu for scalar in scalars):
                self.afterwards(partial(callback, [scalar.item() for scalar in scalars]))
                return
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

            self.readings.record(values, arrived)
