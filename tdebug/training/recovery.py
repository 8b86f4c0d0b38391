"""Carries out `skipstep` and `rollback`.

An *update* is all the optimizer steps that follow one run of backward passes. Ranks count them alike, so an order that
names one means the same to a rank that is paused and to one that waits in a collective.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from tdebug.engine.capture.host_tensor import host_bytes
from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.capture.training_state import OptimizerState, TrainingState, parameters_of, slots_of
from tdebug.engine.observer import Observer
from tdebug.engine.state import LoopPhase
from tdebug.protocol.options import Refusal
from tdebug.protocol.timeline import Mark, Recoverable
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Pass
from tdebug.tensors import devices, internals
from tdebug.tensors.layout import is_ordinary
from tdebug.tensors.statistics import all_finite
from tdebug.training.keeping import KeptStep, StepKeeper
from tdebug.training.loop.context import LoopContext
from tdebug.training.readings import unscaled_loss
from tdebug.training.timeline import Timeline

BY_HAND = "the script has no torch.optim optimizer, so its update cannot be held back"


@dataclass
class _Order:
    update: int
    target: KeptStep | None  # None only drops the update.
    unrestored: bool  # Whether the model may differ from the target.
    scale: float | None = None  # GradScaler's, in the first backward pass of the update.
    extended: bool = False


class Recovery(Observer):
    """It must come before every observer that reads weights or gradients."""

    def __init__(self, context: LoopContext, keeper: StepKeeper, timeline: Timeline) -> None:
        self._context, self._engine, self._keeper, self._timeline = context, context.engine, keeper, timeline
        self._update = 0
        self._stepped: dict[int, str] = {}  # The optimizers that have made their part of it, by id.
        self._stepping = self._searching = self._graph_pending = False
        self._order: _Order | None = None
        self._hidden: dict[int, list[tuple[Tensor, Tensor | None]]] = {}  # Gradients, by the id of their optimizer.
        self._before: dict[int, TrainingState] = {}

    @property
    def dropping(self) -> bool:
        """Whether the gradients that are being made will never be applied."""
        return self._order is not None and self._order.update == self._update and not self._applied

    @property
    def ordered(self) -> bool:
        return self._order is not None

    @property
    def _applied(self) -> bool:
        return bool(self._stepped) and not self._stepping

    def describe(self) -> Recoverable:
        """Any thread may ask."""
        optimizers = list(self._context.optimizers)
        kept = [each for each in self._keeper.kept() if not each.at_spike]
        with internals.Quiet():
            return Recoverable(
                update=self._update,
                applied=self._applied,
                ranks=devices.rank_count(),
                skip_obstacle=self._skip_obstacle(optimizers),
                obstacles={each.step: each.state.obstacle(optimizers) if optimizers else BY_HAND for each in kept},
                problem=self._keeper.problem,
            )

    def _skip_obstacle(self, optimizers: list[Optimizer]) -> str:
        if self._searching:
            return "LBFGS has already moved the weights in this step; use rollback"
        for optimizer in (each for each in optimizers if not _ignores_missing_gradients(each)):
            name, size, weights = type(optimizer).__name__, OptimizerState.size(optimizer), parameters_of(optimizer)
            if size is None or not all(map(is_ordinary, weights)):
                return f"{name} has to be copied and put back, and its tensors are not plain ones"
            if size + sum(map(host_bytes, weights)) > devices.free_host_memory():
                return f"{name} has to be copied and put back, and there is not enough free memory for that"
        return "" if optimizers else BY_HAND

    # Orders

    def order(self, update: int, step: int | None) -> _Order:
        """Drop this update and, with `step`, go back to that kept step. Any thread may call it."""
        if update < self._update:
            raise Refusal("it has already applied that update")
        target = next((each for each in self._keeper.kept() if each.step == step), None)
        if step is not None and target is None:
            raise Refusal(f"step {step:,} is no longer kept")
        if target is None and self._order is not None and self._order.target is not None:
            raise Refusal("rollback is dropping this update already")
        order = self._order = _Order(update, target, unrestored=target is not None)
        mark = Mark(self._engine.loop.step, "skipstep" if target is None else "rollback", step)
        self._timeline.marks = [*(each for each in self._timeline.marks if each.step != mark.step), mark]
        return order

    def order_now(self, update: int, step: int | None) -> str:
        """As `order`, on the paused thread and under `Quiet`. Says what is done."""
        slots = slots_of(self._engine.modules.trees(), self._context.optimizers).values()
        if step is None and (bad := [slot for slot, each in slots if each.requires_grad and not all_finite([each])]):
            raise Refusal(
                f"{bad[0].name} already holds a NaN or Inf, so dropping an update will not help; use rollback"
            )
        for kept in (each for each in self._keeper.kept() if each.step == step):
            kept.state.require_finite()
        order, loop = self.order(update, step), self._engine.loop
        if self.dropping and loop.step_finished and (latest := self._engine.recording.latest_pass()):
            order.scale = self._scale(latest)
        if step is None:
            said = "The optimizer's next step will change nothing."
            if self.dropping and self._stepped:
                said += f" {' and '.join(self._stepped.values())} has stepped already, and that stays."
            if bad := [slot for slot, each in slots if slot.is_buffer and _has_nan(each)]:
                said += f" But the buffer {bad[0].name} holds a NaN, which only rollback undoes."
            return said
        state = f"the weights, buffers and optimizer state of step {step:,}"
        if update != self._update or self._searching or not (loop.step_finished or self._applied):
            return f"The update under way will be dropped, and the run will go on from {state}."
        self._restore()
        pending = "" if self._applied else ", and the pending update will be dropped"
        return f"The run now has {state}{pending}. Its data and its count of steps go on from here."

    def _restore(self) -> None:
        order = self._order
        if order and order.target and order.unrestored and order.update == self._update:
            with devices.errors_as_refusals():
                order.target.state.restore()
            order.unrestored = False
            self._engine.weights_changed()

    def _scale(self, backward_pass: Pass) -> float | None:
        scale = unscaled_loss(self._engine, backward_pass)[1]
        return next(iter(scale.range()), None) if scale else None

    # Following the loop

    def _begin_update(self) -> None:
        if not self._stepped:
            return
        self._update, self._stepped = self._update + 1, {}
        if (order := self._order) and order.update < self._update:
            # A generator's graph was made before its discriminator's step, and so on the weights that were given up.
            if order.target and self._graph_pending and not order.extended:
                order.update, order.extended, order.scale = self._update, True, None
            else:
                self._order = None

    def root_began(self, call: Call, tree: ModuleTree) -> None:
        if call.grad_enabled and tree.parameters:
            self._begin_update()
        if self._order is not None and self.dropping:
            self._order.unrestored = True

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        self._begin_update()
        if (order := self._order) and self.dropping and (scale := self._scale(backward_pass)) is not None:
            if order.scale is not None and scale < order.scale:  # GradScaler has dropped the update itself.
                self._order = None
            order.scale = order.scale or scale
        return ()

    def optimizer_began(self, optimizer: Optimizer, frame: FrameType | None) -> Iterable[Finding]:
        if id(optimizer) in self._stepped:
            self._begin_update()
        self._stepping = True
        return ()

    def update_due(self, optimizer: Optimizer) -> None:
        order, self._searching = self._order, isinstance(optimizer, LBFGS)
        if order is None or order.update != self._update:
            return
        if _ignores_missing_gradients(optimizer):
            self._hidden[id(optimizer)] = [(each, each.grad) for each in parameters_of(optimizer)]
            for parameter in parameters_of(optimizer):
                parameter.grad = None
        elif order.target is not None:
            order.unrestored = True
        elif id(optimizer) not in self._before:
            state = self._before[id(optimizer)] = TrainingState()
            slots = slots_of([], [optimizer])
            state.add(slots, copied=slots.keys())
            state.add_optimizer(optimizer, 0)

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        for parameter, gradient in self._hidden.pop(id(optimizer), ()):
            parameter.grad = gradient
        if (before := self._before.get(id(optimizer))) is not None:
            before.restore()
        if (order := self._order) is not None:
            order.unrestored |= not _ignores_missing_gradients(optimizer)
            self._restore()
        self._stepped[id(optimizer)] = type(optimizer).__name__
        self._stepping = self._searching = False
        self._graph_pending = self._engine.loop.phase is LoopPhase.GRAPH_PENDING
        return ()

    def step_ended(self) -> None:
        self._before = {}
        if not self._searching:
            with suppress(Refusal):  # The device has failed. The program's own next op will say so.
                self._restore()

    def released(self) -> None:
        self._order, self._hidden, self._before = None, {}, {}


def _ignores_missing_gradients(optimizer: Optimizer) -> bool:
    """Any other is left to take its step, which is then undone."""
    return type(optimizer).__module__.startswith("torch.optim.") and not isinstance(optimizer, LBFGS)


def _has_nan(buffer: Tensor) -> bool:
    return is_ordinary(buffer) and buffer.is_floating_point() and bool(buffer.isnan().any())
