"""What it takes to compute a step's loss again, long after its recording has gone.

A tape lists the root calls and the ops between them that the loss depends on. It has a copy of each tensor that came
from elsewhere, such as the batch, and holds no model.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from tdebug.engine.capture.host_tensor import HostTensor, host_bytes, mapped
from tdebug.engine.capture.snapshot import PLACEHOLDER, SMALL_BUFFER, HeldTensor, Snapshot
from tdebug.engine.capture.state_guard import GENERATORS, ModuleStateGuard
from tdebug.engine.capture.training_state import Slot, slots_of
from tdebug.engine.engine import WATCHED_STEP_LIMIT, Engine
from tdebug.protocol.options import Refusal
from tdebug.recording.gradients import gradient_of, node_of
from tdebug.recording.log import Call, Pass
from tdebug.recording.structure import Fields, Opaque, rebuild
from tdebug.recording.values import Value

ROOT_BYTES = 1 << 15  # The states of the random generators.
_LASTING = frozenset((type(None), bool, int, float, str)) | GENERATORS


class KeptRoot:
    """The part of a snapshot that may outlive its step."""

    def __init__(self, snapshot: Snapshot, module: nn.Module, keep: Callable[[Tensor | HeldTensor], HostTensor]):
        self.module = weakref.ref(module)
        self._held = module if next(module.parameters(), None) is None else None  # A loss may be built for one call.
        self.rng, self.default_device = snapshot.rng, snapshot.default_device
        self._states = [
            (
                weakref.ref(part),
                {name: mapped(held, keep) for name, held in attributes.items() if _lasts(held)},
                {name: keep(held) for name, held in buffers.items()} if buffers else None,
            )
            for part, attributes, buffers in snapshot.module_states()
        ]

    def restore_modules(self, guard: ModuleStateGuard) -> None:
        for reference, attributes, buffers in self._states:
            if (module := reference()) is not None:
                guard.set_state(module, *mapped((attributes, buffers), HostTensor.fresh))


def _lasts(attribute: Any) -> bool:
    """Anything else may hold a graph or the model, and is left as it is when the tape is played."""
    kind = type(attribute)
    if kind is Tensor:
        return not attribute.requires_grad and attribute.numel() <= SMALL_BUFFER
    return kind in _LASTING or (kind is tuple and all(map(_lasts, attribute)))


@dataclass
class TapeCall:
    """`inputs` and `outputs` are the ids of values. `arguments` has a placeholder for each input."""

    target: KeptRoot | Callable[..., Any]
    arguments: Any
    inputs: list[int]
    outputs: list[int]
    grad_enabled: bool
    autocast: dict[str, torch.dtype]
    file: str | None
    line: int | None
    scales_loss: bool


@dataclass
class Tape:
    step: int
    file: str | None  # Of its `backward()`.
    line: int | None
    calls: list[TapeCall] = field(default_factory=list)
    constants: dict[int, HostTensor] = field(default_factory=dict)
    leaves: set[int] = field(default_factory=set)  # The constants that required grad, and results that were made to.
    parameters: dict[int, Slot] = field(default_factory=dict)  # Those that an op outside the model reads.
    seeds: dict[int, HostTensor] = field(default_factory=dict)  # Where backward starts, and with what gradient.
    loss: int | None = None  # As it was given to `backward()`.
    unscaled_loss: int | None = None
    scale: int | None = None  # GradScaler's.
    cut: bool = False  # Whether some of the graph was made by code that is not on the tape.
    batch_size: int = 0
    nbytes: int = 0


class TapeWriter:
    """Make it under `Quiet`, once backward has begun. It waits for no device. Raises Refusal."""

    def __init__(self, engine: Engine, backward_pass: Pass) -> None:
        self._engine, self._recording = engine, engine.recording
        self.tape = Tape(engine.loop.step, backward_pass.file, backward_pass.line)
        self._snapshots = {each.call.id: each for each in engine.snapshots}
        self._held: dict[int, HeldTensor] = {}
        self._makers: dict[int, Call] = {}  # By the id of each value that playing will compute.
        self._slots: dict[int, tuple[Slot, Tensor]] | None = None
        self._needed: set[int] = set()
        self._loose_ends: list[Value] = []
        self.roots: list[Call] = []
        recent = (self._recording.calls[number] for number in reversed(self._recording.top_level))
        calls = list(takewhile(lambda call: call.step > self.tape.step - WATCHED_STEP_LIMIT, recent))[::-1]
        playable = [call for call in calls if self._consider(call)]
        self._choose(playable, backward_pass)
        shapes = [value.layout.shape for root in self.roots for value in root.inputs() if value.layout.shape]
        self.tape.batch_size = shapes[0][0] if shapes else 0
        self._write([call for call in playable if call.id in self._needed])

    def finish(self) -> None:
        """After backward. Where the loss cannot be followed back to a root, the run's own gradient stands in."""
        for value in self._loose_ends:
            gradient = gradient_of(self._recording, value)
            if gradient is not None and self._is_readable(gradient):
                self.tape.seeds[value.id] = self._keep_value(gradient)

    # Which calls

    def _consider(self, call: Call) -> bool:
        """Whether the call can be played. If so, its results need no copy."""
        inputs, snapshot = call.inputs(), self._snapshots.get(call.id)
        if snapshot is not None:
            self._held |= {value.id: held for value, held in zip(inputs, snapshot.held_inputs) if not held.overwritten}
        known = snapshot.module if snapshot else call.kind == "op" and self._is_whole_op(call)
        if call.error or known is None or known is False or not all(map(self._is_available, inputs)):
            return False
        for value in call.outputs():
            if value not in inputs and (snapshot or not self._is_better_copied(call, value, inputs)):
                self._makers.setdefault(value.id, call)
        return True

    def _is_whole_op(self, op: Call) -> bool:
        return not op.opaque and self._engine.recorder.callable_of(op) is not None and _is_plain((op.args, op.kwargs))

    def _is_better_copied(self, op: Call, value: Value, inputs: list[Value]) -> bool:
        if value.edge is not None:
            return not op.grad_enabled  # It is inside a custom Function, whose backward the op would not have.
        picks_rows = any(each.id not in self._makers and each.layout.numel > 4 * value.layout.numel for each in inputs)
        from_data = not any(each.id in self._makers for each in inputs)
        return (_is_random(op.name) or (picks_rows and from_data)) and self._is_readable(value)

    def _is_available(self, value: Value) -> bool:
        return value.id in self._makers or value.id in self._held or self._is_readable(value)

    @staticmethod
    def _is_readable(value: Value) -> bool:
        return value.copy is not None or not value.missing()

    def _choose(self, playable: list[Call], backward_pass: Pass) -> None:
        tape, loss = self.tape, backward_pass.loss
        made = {value.edge: value for call in playable for value in call.outputs() if value.id in self._makers}
        for edge, seed in backward_pass.seeds:
            if edge in made and self._is_readable(seed):
                tape.seeds[made[edge].id] = self._keep_value(seed)
                self._need([made[edge]])
            else:
                tape.cut = True
        if loss is not None and self._is_available(loss):
            self._need([loss])
            maker = self._makers.get(loss.id)
            tape.loss = tape.unscaled_loss = loss.id
            if maker and maker.scales_loss:
                tape.unscaled_loss, tape.scale = (value.id for value in maker.inputs()[:2])
        for call in reversed(playable) if tape.cut else ():
            ends = [value for value in call.outputs() if value.edge]
            if call.kind == "module" and call.step == tape.step and ends and call.id not in self._needed:
                self._loose_ends += ends
                self._need(ends)
        self.roots = [call for call in playable if call.kind == "module" and call.id in self._needed]
        if not self.roots and (self._engine.loop.has_modules or not self._needed):
            collective = any(tree.collective for tree in self._engine.recorder.trees.values())
            raise Refusal(
                "a model with FSDP or SyncBatchNorm cannot be called again on one rank"
                if collective
                else "the calls that made its loss could not be kept"
            )
        for call in playable if self.roots else ():  # A random op moves the generators for those after it.
            if call.kind == "op" and call.id > self.roots[0].id and _is_random(call.name):
                self._needed.add(call.id)
                self._need(call.inputs())

    def _need(self, values: list[Value]) -> None:
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            if (maker := self._makers.get(value.id)) is None:
                self._add_constant(value)
            elif maker.id not in self._needed:
                self._needed.add(maker.id)
                waiting += maker.inputs()

    # Copies

    def _add_constant(self, value: Value) -> None:
        tape, held = self.tape, self._held.get(value.id)
        if value.id in tape.constants or value.id in tape.parameters:
            return
        if value.copy is None and not value.missing() and isinstance(tensor := value.tensor(), nn.Parameter):
            self._slots = self._slots or slots_of(self._engine.modules.trees())
            if id(tensor) in self._slots:
                tape.parameters[value.id] = self._slots[id(tensor)][0]
                return
        tape.constants[value.id] = self._keep(held) if held else self._keep_value(value)
        if value.layout.requires_grad:
            tape.leaves.add(value.id)
            node = node_of(self._recording, value)
            tape.cut |= node is not None and not node.leaf

    def _keep(self, held: Tensor | HeldTensor) -> HostTensor:
        tensor = held if isinstance(held, Tensor) else held.tensor
        self.tape.nbytes += host_bytes(tensor)
        if isinstance(held, HeldTensor) and held.transfer is not None:
            return HostTensor(tensor, held.device, held.transfer)
        return HostTensor.of(tensor)

    def _keep_value(self, value: Value) -> HostTensor:
        device = torch.device(value.layout.device)
        if value.transfer is not None and isinstance(value.copy, Tensor):
            self.tape.nbytes += host_bytes(value.copy)
            return HostTensor(value.copy.detach(), device, value.transfer)
        kept = self._keep(value.tensor())
        kept.device = device
        return kept

    def _write(self, calls: list[Call]) -> None:
        autocast: dict[str, torch.dtype] = {}  # An op under autocast is taken to have that of the root before it.
        for call in calls:
            inputs, snapshot = call.inputs(), self._snapshots.get(call.id)
            if snapshot is not None and (module := snapshot.module) is not None:
                target, arguments = KeptRoot(snapshot, module, self._keep), snapshot.arguments
                own, autocast = snapshot.autocast, snapshot.autocast or autocast
                self.tape.nbytes += ROOT_BYTES
            else:
                target = self._engine.recorder.callable_of(call)
                arguments = rebuild((call.args, call.kwargs or {}), lambda _: PLACEHOLDER)
                own = (autocast or _default_autocast(inputs)) if call.autocast else {}
            for value in call.outputs():
                if (node := node_of(self._recording, value)) and node.leaf:
                    self.tape.leaves.add(value.id)  # As for a gradient penalty.
            ids = [[value.id for value in values] for values in (inputs, call.outputs())]
            place = call.file, call.line
            self.tape.calls.append(
                TapeCall(target, arguments, ids[0], ids[1], call.grad_enabled, own, *place, call.scales_loss)
            )


def _default_autocast(inputs: list[Value]) -> dict[str, torch.dtype]:
    return {kind: torch.get_autocast_dtype(kind) for kind in {each.layout.device.split(":")[0] for each in inputs}}


def _is_plain(frozen: Any) -> bool:
    """Whether an op's recorded arguments are the real ones, but for their tensors."""
    if isinstance(frozen, Opaque | Fields):
        return False
    if isinstance(frozen, slice):
        return not any(isinstance(end, Value | Opaque) for end in (frozen.start, frozen.stop, frozen.step))
    parts = frozen.values() if isinstance(frozen, dict) else frozen if isinstance(frozen, tuple | list) else ()
    return all(map(_is_plain, parts))


@cache
def _is_random(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None) if not name.startswith("_") else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, each).tags for each in overloads)
