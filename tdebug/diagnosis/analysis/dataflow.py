"""One pass over a recording, which every rule shares."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from tdebug.diagnosis.analysis.lineage import LINEAGE_LIMIT, Through, is_among
from tdebug.diagnosis.analysis.op_table import LAYERS, MOVES, Op
from tdebug.diagnosis.analysis.ops import is_op, operands
from tdebug.diagnosis.analysis.reading import norm_of
from tdebug.diagnosis.analysis.roles import AxisRoles
from tdebug.recording.gradients import grad_in, gradient_of
from tdebug.recording.log import Call, Pass, Recording
from tdebug.recording.values import Value
from tdebug.tensors.frames import is_installed_file

_DIFFERENTIABLE = LAYERS | MOVES | Op.ARITHMETIC | Op.EMBEDDING | Op.RECURRENT | Op.ATTENTION | Op.JOIN | Op.CAST


@dataclass
class Weight:
    """A trainable parameter that a recorded call read."""

    root: str
    value: Value
    reader: Call  # The first.
    gradient: Value | None = None

    @cached_property
    def norm(self) -> float | None:
        """Of its gradient."""
        return norm_of(self.gradient)


class DataflowIndex:
    """Which op read and which op used each value."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.ops: list[Call] = []  # With the modules whose ops were not recorded.
        self.modules: list[Call] = []
        self.root_of: dict[int, Call] = {}
        self.users: dict[int, list[Call]] = defaultdict(list)  # By the id of a value.
        self.reads: dict[int, list[Value]] = {}  # By the id of an op.
        self._fed_by: dict[int | None, set[int]] = {None: set()}
        for call in recording.calls.values():
            self.root_of[call.id] = call if call.parent is None else self.root_of.get(call.parent, call)
            if call.kind == "module":
                self.modules.append(call)
            if call.kind == "op" or (call.kind == "module" and call.opaque):
                self.ops.append(call)
                self.reads[call.id] = [*call.inputs(), *(call.state or {}).values()]
                for value in dict.fromkeys(self.reads[call.id]):
                    self.users[value.id].append(call)
        self.roots = [call for call in self.modules if call.parent is None]
        self.passes = [backward for backward in recording.passes if not backward.adhoc]
        # Only an opened model has an end. A script may always do more.
        self.finished = any(event.phase == "done" for event in recording.events[-1:])
        losses = [*(backward.loss for backward in self.passes if not backward.guessed), recording.loss]
        self.losses: list[Value] = [loss for loss in losses if loss]

    @cached_property
    def roles(self) -> AxisRoles:
        return AxisRoles(min(self.recording.calls, default=0)).follow(self.recording)

    @cached_property
    def given(self) -> set[Value]:
        """The roots' inputs."""
        return {value for root in self.roots for value in root.inputs()}

    def is_scaled(self, backward: Pass) -> bool:
        """Whether GradScaler multiplied the loss, in which case gradients are meant to be huge, and may overflow."""
        producer = self.recording.get(backward.loss.producer) if backward.loss else None
        return producer is not None and producer.scales_loss

    def fed_by(self, start: int | None) -> set[int]:
        """An op, and all the ops that its result flows into."""
        if start is not None and start not in self._fed_by:
            reached = self._fed_by[start] = {start}
            for op in self.ops:
                if any(value.producer in reached for value in self.reads[op.id]):
                    reached.add(op.id)
        return self._fed_by[start]

    def reached_from(self, values: list[Value], through: Through) -> Iterator[tuple[Call, Value]]:
        """Each use of these values, as an op and a value; then the same for the results of ops among `through`."""
        waiting = list(values)
        for value in waiting:
            for user in self.users.get(value.id, ()):
                yield user, value
                if len(waiting) < LINEAGE_LIMIT and is_among(user, through):
                    waiting += [result for result in user.outputs() if result not in waiting]

    def feeding(self, value: Value) -> set[int | None]:
        """The ops that a value was made by."""
        found = {value.producer}
        for op in reversed(self.ops):
            if op.id in found:
                found.update(operand.producer for operand in self.reads[op.id])
        return found

    @cached_property
    def weights(self) -> dict[tuple[str, str, int], Weight]:
        """In the order of their first use, each with its latest gradient.

        By root, name and storage, since two models of one class have the same names.
        """
        found: dict[tuple[str, str, int], Weight] = {}
        seen: set[int] = set()
        for op in self.ops:
            for value in self.reads[op.id]:
                if value.name and value.id not in seen and op.module and self.is_leaf(value):
                    seen.add(value.id)
                    key = op.module.root, value.name, value.storage
                    weight = found.setdefault(key, Weight(op.module.root, value, op))
                    weight.gradient = self.gradient(value) or weight.gradient
        return {key: weight for key, weight in found.items() if weight.gradient or not self._is_frozen(weight)}

    def _is_frozen(self, weight: Weight) -> bool:
        """A parameter may have been frozen since it was first seen, which changes no Value."""
        listed = (
            model.parameters.get(weight.value.name) for model in self.recording.models if model.name == weight.root
        )
        if any(latest and not latest.layout.requires_grad for latest in listed):
            return True
        for op in self.users[weight.value.id]:
            if op.grad_enabled and is_op(op, _DIFFERENTIABLE) and weight.value in operands(op):
                results = [value.layout for value in op.outputs()]
                if results and all(layout.floating and not layout.requires_grad for layout in results):
                    return True
        return False

    def is_leaf(self, value: Value) -> bool:
        node = self.recording.nodes.get(value.edge[0]) if value.edge else None
        return node is not None and node.leaf is not None

    def weight(self, op: Call, value: Value) -> Weight | None:
        return self.weights.get((op.module.root, value.name, value.storage)) if value.name and op.module else None

    def gradient(self, value: Value) -> Value | None:
        with self._own_passes():
            return gradient_of(self.recording, value)

    def gain(self, op: Call, operand: Value) -> float | None:
        """By how much an op multiplied the gradient's norm on its way back to one operand."""
        with self._own_passes():
            sent = norm_of(grad_in(self.recording, op, operand))
            received = norm_of(gradient_of(self.recording, op.outputs()[0]))
        return sent / received if sent is not None and received else None

    @contextmanager
    def _own_passes(self) -> Iterator[None]:
        """Read the run's own gradients, even while `backward EXPR` shows others."""
        shown, self.recording.adhoc_pass = self.recording.adhoc_pass, None
        try:
            yield
        finally:
            self.recording.adhoc_pass = shown


def in_library(file: str | None) -> bool:
    """Installed code, where an oddity is seldom the user's to fix."""
    return file is not None and is_installed_file(file)
