"""Chooses the steps at which each layer's figures go on the timeline, and takes them.

Whether the loss has jumped is known only after backward. The norms of the outputs and of the gradients exist by then,
as the check for NaN needs them at every step, and no weight has changed yet. So any step can still be sampled whole.
"""

import itertools
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import FrameType

import torch
from torch import Tensor

from tdebug.engine.capture.digests import Digests
from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding
from tdebug.recording.gradients import was_reached
from tdebug.recording.log import Call, Pass
from tdebug.recording.values import Value
from tdebug.tensors import devices
from tdebug.tensors.statistics import Norms
from tdebug.training.layers import FIRST_STEPS, LAYER_LIMIT, Layer, Sample
from tdebug.training.readings import GradientNorm, Readings, unscaled_loss
from tdebug.training.timeline import Timeline
from tdebug.training.updates import WeightCopy, own_elements

INTERVAL, LATE_INTERVAL = 13, 47  # Primes, so that models that take turns are all seen.
EARLY_STEPS = 1000
PATIENCE = 64  # The steps that a sample waits for an optimizer, as it must with gradient accumulation.
DIGEST_LIMIT = 8192


@dataclass
class _Model:
    """Where the table has the layers of one root."""

    name: str
    outputs: dict[int, int] = field(default_factory=dict)  # Columns, by the id of the module.
    parameters: dict[str, int | None] = field(default_factory=dict)  # By path.
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # By the module's path.


@dataclass
class _Step:
    """What is known of the step in progress."""

    backward_pass: Pass | None = None
    gradients: GradientNorm | None = None
    scale: Value | None = None
    sample: Sample | None = None
    copy: WeightCopy | None = None
    stepped: bool = False  # Whether some optimizer has.
    optimized: set[int] = field(default_factory=set)  # The ids of the parameters whose optimizer has stepped.


class LayerSampler(Observer):
    def __init__(self, engine: Engine, readings: Readings, timeline: Timeline) -> None:
        self._engine, self._readings, self._timeline, self._table = engine, readings, timeline, timeline.layers
        self._models: weakref.WeakKeyDictionary[ModuleTree, _Model] = weakref.WeakKeyDictionary()
        self._calls: deque[tuple[int, ModuleTree, Digests]] = deque()  # Of the roots that backward may reach.
        self._digest_count = 0
        self._step = _Step()
        self._due = self._updates = 0
        self._uses_closures = False

    # When

    def root_returned(self, call: Call) -> Iterable[Finding]:
        snapshot, calls = self._engine.snapshots.of(call), self._calls
        if snapshot and call.grad_enabled and snapshot.tree.parameters:
            calls.append((call.id, snapshot.tree, snapshot.digests))
            self._digest_count += len(snapshot.digests)
        while len(calls) > 1 and (self._digest_count > DIGEST_LIMIT or calls[0][0] not in self._engine.recording.calls):
            self._digest_count -= len(calls.popleft()[2])
        return ()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        (loss, scale), norm = unscaled_loss(self._engine, backward_pass), self._readings.gradient_norm(backward_pass)
        self._step = _Step(backward_pass, norm, scale)
        self._readings.check([*filter(None, [loss, scale])], self._loss_known)
        return ()

    def _loss_known(self) -> None:
        loop = self._engine.loop
        self._uses_closures |= loop.in_optimizer
        jump, late = self._timeline.loss_jump(loop.step), loop.step - self._due
        due = self._wants_update() if loop.in_optimizer else late >= (PATIENCE if loop.has_optimizer else 0)
        if jump or due or loop.step < FIRST_STEPS:
            self._take(jump)

    def _wants_update(self) -> bool:
        return self._updates <= FIRST_STEPS or self._engine.loop.step >= self._due

    def optimizer_began(self, optimizer: torch.optim.Optimizer, frame: FrameType | None) -> Iterable[Finding]:
        step = self._step
        self._updates += 1
        if self._wants_update() and not (self._uses_closures or step.stepped):
            if step.backward_pass is None:  # The script has filled `.grad` by hand.
                step.gradients = GradientNorm(self._engine.recorder.leaves())
            self._readings.check([], lambda: self._take(0.0))  # By then the scale is known.
        return ()

    def optimizer_ended(self, optimizer: torch.optim.Optimizer) -> Iterable[Finding]:
        self._step.stepped = True
        if self._step.copy is not None:
            self._step.optimized.update(id(each) for group in optimizer.param_groups for each in group["params"])
        return ()

    def step_ended(self) -> None:
        self._attempt(self._take_updates)
        self._step = _Step()

    def catch_up(self, at_fault: bool) -> None:
        """The program has stopped, perhaps for good. A step that ends in a fault is sampled as far as it got."""
        if at_fault and not self._step.stepped:
            self._take(math.inf)
        self._attempt(self._take_updates)

    def _take(self, jump: float) -> None:
        if self._step.sample is None:
            step = self._engine.loop.step
            if not jump:  # Or else a noisy loss might keep every sample away from the optimizer's steps.
                self._due = step + (min(INTERVAL, 1 + step // 5) if step < EARLY_STEPS else LATE_INTERVAL)
            self._step.sample = self._table.sample(step)
            parameters = self.parameters()
            self._attempt(partial(self._take_gradients, parameters))
            self._attempt(partial(self._take_weights, parameters))
            self._attempt(self._take_outputs)
        self._step.sample.jump = max(self._step.sample.jump, jump)

    def _attempt(self, work: Callable[[Sample], None]) -> None:
        if self._step.sample is not None and not devices.is_capturing():
            with suppress(Refusal), devices.errors_as_refusals():  # The device is full, or has failed.
                work(self._step.sample)

    # What

    def _take_gradients(self, parameters: dict[int, Tensor], sample: Sample) -> None:
        step = self._step
        factors = step.scale.range() if step.scale else [1.0]
        if step.gradients is None or not factors:
            return
        norms, columns = step.gradients.by_leaf, {id(each): column for column, each in parameters.items()}

        def put(numbers: list[float]) -> None:
            found, scale = norms.by_key(numbers), factors[0] or 1.0
            self._table.put(sample, "grad", {columns[key]: found[key] / scale for key in found if key in columns})

        self._readings.collect(norms.scalars(), put)

    def _take_weights(self, parameters: dict[int, Tensor], sample: Sample) -> None:
        weights = _elements(parameters)
        norms = Norms(weights.items())
        self._readings.collect(
            norms.scalars(), lambda numbers: self._table.put(sample, "weight", norms.by_key(numbers))
        )
        self._step.copy = WeightCopy({key: each for key, each in weights.items() if parameters[key].requires_grad})

    def _take_updates(self, sample: Sample) -> None:
        if (copy := self._step.copy) is None:
            return
        parameters = self.parameters()
        changes, factors = copy.changes(_elements(parameters)), copy.factors
        estimated = {column for column, factor in factors.items() if factor > 1}
        # No change is a figure only where it is certain, and where an optimizer should have made one.
        expected = {column for column, each in parameters.items() if id(each) in self._step.optimized} - estimated
        self._table.estimated |= estimated

        def put(numbers: list[float]) -> None:
            sizes = dict(enumerate(sample.figures["weight"].tolist())) if "weight" in sample.figures else {}
            updates = {
                column: change * factors[column] / sizes[column]
                for column, change in changes.by_key(numbers).items()
                if (change or column in expected) and sizes.get(column, 0) > 0
            }
            self._table.put(sample, "update", updates)

        self._readings.collect(changes.scalars(), put)

    def _take_outputs(self, sample: Sample) -> None:
        columns, sizes, norms = [], [], []
        for call, tree, digests in self._calls:
            if self._is_of_this_step(call):
                outputs = self._model(tree).outputs
                for module, norm, size in digests.read():
                    if (column := outputs.get(module)) is not None:
                        columns.append(column)
                        sizes.append(size)
                        norms.append(norm)

        def put(numbers: list[float]) -> None:
            squares, counts = defaultdict[int, float](float), defaultdict[int, int](int)
            for column, size, norm in zip(columns, sizes, numbers):  # A module may be called several times.
                squares[column] += norm * norm
                counts[column] += size
            self._table.put(sample, "out", {column: math.sqrt(squares[column] / counts[column]) for column in counts})

        self._readings.collect(norms, put)

    def _is_of_this_step(self, number: int) -> bool:
        """Not an evaluation that merely lacks `no_grad`."""
        recording, backward_pass = self._engine.recording, self._step.backward_pass
        if (call := recording.get(number)) is None:
            return False
        if backward_pass is not None and any(value.edge for value in call.outputs()):
            return was_reached(recording, call, backward_pass)
        return call.step == self._engine.loop.step

    # Columns

    def parameters(self) -> dict[int, Tensor]:
        """By column. One that two roots share is the first one's."""
        found: dict[int, tuple[int, Tensor]] = {}
        for tree in list(self._engine.recorder.trees.values()):
            for path, parameter in tree.named_parameters():
                if id(parameter) not in found and (column := self._parameter_column(tree, path)) is not None:
                    found[id(parameter)] = column, parameter
        return dict(found.values())

    def _parameter_column(self, tree: ModuleTree, path: str) -> int | None:
        model = self._model(tree)
        if path not in model.parameters:
            module, _, name = path.rpartition(".")
            model.parameters[path] = self._column(Layer(model.name, module, name, model.classes.get(module, ())))
        return model.parameters[path]

    def _model(self, tree: ModuleTree) -> _Model:
        if tree not in self._models:
            taken = {model.name for other, model in self._models.items() if other.root() is not None}
            names = (f"{tree.name}#{number}" if number > 1 else tree.name for number in itertools.count(1))
            model = self._models[tree] = _Model(next(name for name in names if name not in taken))
            for key, (_, info) in tree.members.items():
                model.classes[info.path] = info.classes
                if (column := self._column(Layer(model.name, info.path, "", info.classes))) is not None:
                    model.outputs[key] = column
        return self._models[tree]

    def _column(self, layer: Layer) -> int | None:
        column = self._table.column(layer)
        if column is None:
            self._timeline.note(f"Only the first {LAYER_LIMIT:,} modules and parameters are kept.")
        return column


def _elements(parameters: dict[int, Tensor]) -> dict[int, Tensor]:
    return {column: own for column, each in parameters.items() if (own := own_elements(each)) is not None}
