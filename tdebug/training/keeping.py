"""Keeps some whole steps, for `rewind` and `rollback`, within a share of the run's time and of its memory."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from tdebug.engine.capture.host_tensor import host_bytes
from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.capture.training_state import OptimizerState, Slot, TrainingState, parameters_of, slots_of
from tdebug.engine.observer import Observer
from tdebug.engine.replay.tape import Tape, TapeWriter
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Pass
from tdebug.tensors import devices
from tdebug.tensors.layout import is_ordinary
from tdebug.training.loop.context import LoopContext
from tdebug.training.readings import gradients_of, unscaled_loss
from tdebug.training.timeline import Timeline

TIME_SHARE = 0.0125  # Below the 2% that is promised: freeing copies and refilling caches are not timed.
MEMORY_SHARE = 0.75
TRANSFER_RATE = 8e9  # Bytes a second from a device, which copies behind the host's back.
COUNT_LIMIT = 32
ASKED_COUNT_LIMIT = 256  # With `--keep-every`.
RANKS_INTERVAL = 200  # Ranks must keep the same steps, so they cannot go by their clocks.
LEAST_INTERVAL, ENOUGH_INTERVAL = 5, 50
SMALL_BYTES = 4 << 20
COMPARED_ROOTS = 8


@dataclass(eq=False)
class KeptStep:
    step: int
    state: TrainingState = field(default_factory=TrainingState)
    tape: Tape | None = None
    problem: str = "it has had no backward pass"  # Why there is no tape.
    at_spike: bool = False  # It was kept only once its loss was known, so its buffers are not those of its start.
    # What the run gave, to compare with.
    ranges: dict[int, list[float]] = field(default_factory=dict)  # Of the loss and the roots' outputs, by value.
    gradient_norm: float | None = None

    @property
    def nbytes(self) -> int:
        return self.state.nbytes + (self.tape.nbytes if self.tape else 0)


class StepKeeper(Observer):
    """`every` is the interval that the user asked for. With None, a step is kept whenever there is time for one."""

    def __init__(self, context: LoopContext, timeline: Timeline, every: int | None) -> None:
        self._context, self._engine, self._timeline, self._every = context, context.engine, timeline, every
        self._kept: list[KeptStep] = []  # Never changed in place: a client's thread may be reading it.
        self.problem = "--keep-every is 0" if every == 0 else "no training step has run yet"  # If there is none.
        self._current: KeptStep | None = None
        self._writer: TapeWriter | None = None
        self._own_gradients = False
        self._attempted: int | None = None  # The latest step that was due.
        self._began, self._spent, self._cost = self._engine.clock(), 0.0, 0.0
        self._in_search = False  # Between the closures of one step of LBFGS, whose state is then half made.

    def kept(self) -> list[KeptStep]:
        return self._kept

    def nearest(self, step: int, steps: Iterable[KeptStep]) -> KeptStep:
        """The latest of these at or before the step."""
        if not self._kept:
            raise Refusal(f"no step is kept: {self.problem}")
        candidates = list(steps) or self._kept
        if step < candidates[0].step:
            raise Refusal(f"no step at or before {step:,} is kept; the earliest is {candidates[0].step:,}")
        return next(each for each in reversed(candidates) if each.step <= step)

    # When

    def _is_due(self) -> bool:
        step, last = self._engine.loop.step, self._attempted
        if self._every == 0 or step == last or self._in_search:
            return False
        if last is None:
            return True
        if interval := self._every or (devices.rank_count() > 1 and RANKS_INTERVAL):
            return step // interval > last // interval
        if step - last < min(max(LEAST_INTERVAL, step // 4), ENOUGH_INTERVAL):
            return False
        return self._spent + self._cost <= TIME_SHARE * (self._engine.clock() - self._began)

    def root_began(self, call: Call, tree: ModuleTree) -> None:
        trains = call.grad_enabled and tree.parameters and (call.training or self._context.optimizers)
        if self._current is None and trains and self._is_due():
            self._begin()
        elif self._current is not None and tree.parameters:
            with self._attempt():
                self._add_model(self._current, tree)
        if self._current is not None and (snapshot := self._engine.snapshots.of(call)) and not snapshot.watched:
            for reference, _ in tree.members.values():  # A recorded call does not note its modules' state.
                if (module := reference()) is not None:
                    snapshot.visit(module, tree.handle_on(module))

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        if self._current is None and not self._engine.loop.has_modules and self._is_due():
            self._begin()
        if self._current is not None and self._current.tape is None:
            self._write_tape(self._current, backward_pass)
        return ()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        kept, writer, self._writer = self._current, self._writer, None
        if kept is not None and writer is not None:
            with self._attempt():
                writer.finish()
            if self._own_gradients:
                self._note_gradient_norm(kept, backward_pass)
        return ()

    def update_due(self, optimizer: Optimizer) -> None:
        self._in_search = isinstance(optimizer, LBFGS)

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        self._in_search = False
        return ()

    def step_ended(self) -> None:
        self._current = self._writer = None

    def keep_spike(self, backward_pass: Pass) -> KeptStep | None:
        """Keep this step after all. No weight has changed yet."""
        if self._current is None and self._every is None and devices.rank_count() == 1 and not self._in_search:
            self._begin(at_spike=True)
            if self._current is not None:
                self._write_tape(self._current, backward_pass)
                self._own_gradients = False
                self.backward_ended(backward_pass)
        return self._current

    def released(self) -> None:
        self._kept = []
        self.step_ended()

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        """Times the work, and gives up the step if it cannot be done."""
        kept, start = self._current, time.perf_counter()
        assert kept is not None
        before = kept.nbytes
        try:
            with devices.errors_as_refusals("there was not enough free memory to copy it"):
                yield
        except Refusal as refusal:
            self.problem, self._current = str(refusal), None
            self._kept = [each for each in self._kept if each is not kept]
            self._timeline.note(f"A step could not be kept for rewind: {refusal}.")
        self._publish()
        seconds = time.perf_counter() - start
        if any(each.copy and each.copy.transfer for each in kept.state.weights.values()):
            seconds += (kept.nbytes - before) / TRANSFER_RATE
        self._spent, self._cost = self._spent + seconds, self._cost + seconds

    def _publish(self) -> None:
        self._timeline.kept = [each.step for each in self._kept]
        self._engine.set_aside(sum(each.nbytes for each in self._kept))

    # What

    def _begin(self, at_spike: bool = False) -> None:
        kept = self._current = KeptStep(self._engine.loop.step, at_spike=at_spike)
        self._attempted, self._cost = kept.step, 0.0
        with self._attempt():
            self._kept = [*filter(_has_model, self._kept), kept]
            trees, optimizers = self._engine.modules.trees(), list(self._context.optimizers)
            if any(tree.sharded for tree in trees):
                raise Refusal("the weights are sharded")
            self._add_weights(kept, slots_of(trees, optimizers), [] if at_spike else optimizers)

    def _add_model(self, kept: KeptStep, tree: ModuleTree) -> None:
        """One that is first called in this step. The script may also have frozen or thawed one since it began."""
        slots, known = slots_of([tree]), kept.state.weights
        for key, (slot, tensor) in slots.items():
            if key in known:
                known[key].slot, known[key].requires_grad = slot, tensor.requires_grad
        places = {(id(each.slot.owner()), each.slot.key) for each in known.values()}
        new = {key: pair for key, pair in slots.items() if (id(pair[0].owner()), pair[0].key) not in places}
        self._add_weights(kept, {key: pair for key, pair in new.items() if key not in known}, [])

    def _add_weights(self, kept: KeptStep, slots: dict[int, tuple[Slot, Tensor]], optimizers: list[Optimizer]) -> None:
        optimized = {id(each) for optimizer in self._context.optimizers for each in parameters_of(optimizer)}
        trained = {
            key for key, (_, each) in slots.items() if each.requires_grad and (key in optimized or not optimized)
        }
        if not all(is_ordinary(slots[key][1]) for key in trained):
            raise Refusal("the weights are lazy, or are not plain tensors")
        sizes = {key: host_bytes(tensor) for key, (_, tensor) in slots.items() if is_ordinary(tensor)}
        buffers = {key for key in sizes if slots[key][0].is_buffer and _is_training(slots[key][0])}
        copied = trained | buffers
        needed, rest = sum(sizes[key] for key in copied), sum(sizes[key] for key in sizes.keys() - copied)
        room = int(MEMORY_SHARE * self._engine.settings.budget) - kept.nbytes
        if needed > room:
            raise Refusal(f"the weights do not fit in --memory; {_memory_for(needed + kept.nbytes)} would hold them")
        states = [OptimizerState.size(optimizer) for optimizer in optimizers]
        state_bytes = sum(size or 0 for size in states)
        if None in states:
            kept.state.lacks, optimizers = "the optimizer's state is not plain tensors, so it was not kept", []
        elif needed + state_bytes > room:
            enough = _memory_for(needed + state_bytes)
            kept.state.lacks, optimizers = f"the optimizer's state did not fit in --memory; {enough} would hold it", []
            self._timeline.note(f"Kept steps lack the optimizer's state, which rollback needs; {enough} would hold it.")
        needed += state_bytes if optimizers else 0
        # An averaged teacher is as large as its student. A frozen base is far larger than its adapters.
        if rest <= min(max(2 * sum(sizes[key] for key in copied) + kept.state.nbytes, SMALL_BYTES), room - needed):
            copied, needed = set(sizes), needed + rest
        self._make_room(needed)
        kept.state.add(slots, copied)
        for optimizer, size in zip(optimizers, states):
            kept.state.add_optimizer(optimizer, size or 0)

    def _write_tape(self, kept: KeptStep, backward_pass: Pass) -> None:
        with self._attempt():
            try:
                writer = TapeWriter(self._engine, backward_pass)
            except Refusal as refusal:
                kept.problem = str(refusal)
                return
            if (total := kept.nbytes + writer.tape.nbytes) > MEMORY_SHARE * self._engine.settings.budget:
                kept.problem = f"its batch did not fit in --memory; {_memory_for(total)} would hold it"
                return
            kept.tape, self._writer = writer.tape, writer
            self._make_room(0)
            loss, leaves = unscaled_loss(self._engine, backward_pass)[0], self._engine.recorder.leaves()
            outputs = [value for root in writer.roots[-COMPARED_ROOTS:] for value in root.outputs()]
            values = [value for value in [*outputs, loss] if value is not None and value.start_extremes()]
            self._context.readings.record(values, lambda: kept.ranges.update({v.id: v.range() for v in values}))
            # With accumulation or several ranks, `.grad` will hold more than this step's gradients.
            alone = devices.rank_count() == 1 and not gradients_of(leaves)
            self._own_gradients = alone and all(id(each) in kept.state.weights for each in leaves)

    def _note_gradient_norm(self, kept: KeptStep, backward_pass: Pass) -> None:
        readings = self._context.readings
        norm, scale = readings.gradient_norm(backward_pass), unscaled_loss(self._engine, backward_pass)[1]

        def note() -> None:
            if norm.known and (factors := scale.range() if scale else [1.0]):
                kept.gradient_norm = norm.figure() / (factors[0] or 1.0)

        readings.record([*norm.values, *filter(None, [scale])], note)

    # Thinning

    def _make_room(self, nbytes: int) -> None:
        room, limit = MEMORY_SHARE * self._engine.settings.budget, ASKED_COUNT_LIMIT if self._every else COUNT_LIMIT
        kept = list(self._kept)
        while len(kept) > 1 and (len(kept) > limit or sum(each.nbytes for each in kept) + nbytes > room):
            del kept[least_missed([each.step for each in kept], [each.at_spike for each in kept])]
        self._kept = kept
        if nbytes > SMALL_BYTES and 2 * nbytes > devices.free_host_memory():
            raise Refusal("there was not enough free memory to copy it")


def least_missed(steps: list[int], spared: list[bool]) -> int:
    """The place of the step that would leave the smallest gap for its age. The first goes last; the latest stays."""

    def gap(place: int) -> tuple[bool, float]:
        return spared[place], (steps[place + 1] - steps[place - 1]) / (steps[-1] - steps[place])

    return min(range(1, len(steps) - 1), key=gap, default=0)


def _has_model(kept: KeptStep) -> bool:
    weights = kept.state.weights.values()
    return not weights or any(each.slot.owner() is not None for each in weights if each.copy)


def _is_training(buffer: Slot) -> bool:
    return bool(getattr(buffer.owner(), "training", True))


def _memory_for(nbytes: int) -> str:
    """With a little to spare, for the batch."""
    return f"--memory {math.ceil(1.1 * nbytes / MEMORY_SHARE / 2**20)}M"
