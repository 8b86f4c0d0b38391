"""Follows axes forwards from a root's inputs, and says what each one is: batch, position, channel or head.

An input's roles are a guess from its shape, until an op such as a convolution or a recurrent layer says otherwise.
"""

import math
from typing import NamedTuple

from tdebug.diagnosis.analysis.axes import Axis, class_axis, reduced_axes, source_axes
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, Axes, Op
from tdebug.diagnosis.analysis.ops import argument, facts, is_op, tensor_argument
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

BATCH, POSITION, CHANNEL, HEAD = "batch", "position", "channel", "head"
_MAKES_CHANNELS = Op.LINEAR | Op.CONVOLUTION | Op.EMBEDDING | Op.RECURRENT | Op.ATTENTION


class Factor(NamedTuple):
    """An axis as it first appeared, or a piece that a reshape split off it."""

    origin: int  # 0 if it is unknown.
    size: int
    stride: int = 1  # The size of the pieces inside it.


Label = tuple[Factor, ...]  # What one axis is made of, outermost first.


class AxisRoles:
    def __init__(self, first_call: int) -> None:
        self.first_call = self._next = first_call
        self._labels: dict[int, list[Label]] = {}
        self._roles = [""]  # By origin.
        self._settled: set[int] = set()
        self.input_axis: dict[int, int] = {}  # For an origin that is an axis of an input.
        self.sequences: dict[int, Call] = {}  # The origins that some op runs along, with the first such op.
        self.pooled: set[int] = set()  # Those that the model reduces by themselves.

    def follow(self, recording: Recording, limit: float = math.inf) -> "AxisRoles":
        """Take in the calls that have run since the last time, up to `limit` in all."""
        while self._next < min(self.first_call + limit, recording.next_call):
            call = recording.get(self._next)
            if call and call.kind == "module" and call.parent is None:
                self._label_inputs(call)
            if call and (call.kind == "op" or (call.opaque and call.parent is not None)):
                if not call.done:
                    break
                self._label_results(call)
            self._next += 1
        return self

    def labels(self, value: Value) -> list[Label]:
        return self._labels.get(value.id) or [(Factor(0, size),) for size in value.layout.shape]

    def origin(self, value: Value, axis: int) -> int:
        """0 unless the axis is the whole of one known origin, or a piece of it."""
        label = self.labels(value)[axis]
        return label[0].origin if len(label) == 1 else 0

    def role_of(self, factor: Factor) -> str:
        role = self._roles[factor.origin]
        return HEAD if role == CHANNEL and factor.stride > 1 else role

    def role(self, value: Value, axis: int) -> str:
        """Empty if it is unknown, or merges several."""
        found = {self.role_of(factor) for factor in self.labels(value)[axis]}
        return found.pop() if len(found) == 1 else ""

    def names(self, value: Value) -> list[str]:
        """For people. An unknown axis has an empty one."""
        labels = self.labels(value)
        factors = [factor for label in labels for factor in label]
        heads = [factor for factor in factors if self.role_of(factor) == HEAD and factor.stride > 1]
        has_positions = any(self.role_of(factor) == POSITION for factor in factors)
        # Channels may also be split into an image, or into queries, keys and values.
        unclear = {head for head in heads if not has_positions or head.stride > min(each.stride for each in heads)}
        unclear |= {each for each in factors if not has_positions and each.origin in {head.origin for head in heads}}
        roles = [["" if factor in unclear else self.role_of(factor) for factor in label] for label in labels]
        names = ["×".join(dict.fromkeys(parts)) if all(parts) else "" for parts in roles]
        shape = value.layout.shape  # A reshape does not tell axes of size 1 apart.
        return ["" if shape.count(1) > 1 and shape[n] == 1 and name != BATCH else name for n, name in enumerate(names)]

    def adopt(self, value: Value, labels: list[Label]) -> None:
        """For a tensor that tdebug has worked out."""
        self._labels[value.id] = labels

    def new(self, role: str, size: int) -> Label:
        self._roles.append(role)
        return (Factor(len(self._roles) - 1, size),)

    def _label_inputs(self, root: Call) -> None:
        inputs = [value for value in root.inputs() if value.layout.shape and not value.layout.kind]
        first = next((value for value in inputs if len(value.layout.shape) > 1), None)
        batch: Label = self._labels[first.id][0] if first and first.id in self._labels else ()
        for value in inputs if first else ():
            shape = value.layout.shape
            if first is None or value.id in self._labels or shape[0] != first.layout.shape[0]:
                continue
            batch = batch or self.new(BATCH, shape[0])
            labels = self._labels[value.id] = [batch, *map(self.new, _guess_roles(value), shape[1:])]
            self.input_axis |= {label[0].origin: axis for axis, label in enumerate(labels)}

    def _label_results(self, op: Call) -> None:
        given = op.inputs()
        if not any(value.id in self._labels for value in given):
            return
        if op.kind == "op" and not is_op(op, ELEMENTWISE):
            self._learn_from(op, given[0])
        for number, value in enumerate(op.outputs()):
            if value.id in self._labels or value.layout.kind or not value.layout.shape:
                continue
            is_plain = is_op(op, ELEMENTWISE) and len(given) == 1 or op.module and op.module.builtin and op.kind != "op"
            if is_plain and given[0].layout.shape == value.layout.shape and not number:
                self._labels[value.id] = self.labels(given[0])
            elif facts(op).axes is Axes.REGROUPED:
                self._labels[value.id] = regroup(self.factors(given[0]), value.layout.shape)
            elif op.kind == "op":
                self._labels[value.id] = [self._inherited(op, Axis(value, n)) for n in range(len(value.layout.shape))]

    def factors(self, value: Value) -> list[Factor]:
        return [factor for label in self.labels(value) for factor in label]

    def _inherited(self, op: Call, axis: Axis) -> Label:
        sources = source_axes(op, axis)
        known = [(source, self.labels(source.value)[source.number]) for source in sources or ()]
        known = [(source, label) for source, label in known if any(factor.origin for factor in label)]
        if alike := [(source.value.layout.numel, label) for source, label in known if source.size == axis.size]:
            return max(alike, key=lambda pair: pair[0])[1]
        for source, label in known:  # It was cut, joined, padded or pooled. One that was broadcast is another axis.
            if len(label) == 1 and (source.size > 1 or is_op(op, Op.JOIN)):
                return (label[0]._replace(size=axis.size),)
        by_weight = is_op(op, Op.PRODUCT) and axis.number == len(axis.value.layout.shape) - 1
        if (sources == [] and is_op(op, _MAKES_CHANNELS)) or (by_weight and any(s.value.name for s in sources or ())):
            return self.new(CHANNEL, axis.size)
        if is_op(op, Op.CONVOLUTION) and axis.number > 1:
            return self.new(POSITION, axis.size)
        return (Factor(0, axis.size),)

    def _learn_from(self, op: Call, value: Value) -> None:
        rank, weight = len(value.layout.shape), tensor_argument(op, "weight") if is_op(op, Op.CONVOLUTION) else None
        if weight and rank == len(weight.layout.shape):
            self._settle(op, value, {0: BATCH, 1: CHANNEL} | dict.fromkeys(range(2, rank), POSITION))
        elif is_op(op, Op.SEQUENCE_FIRST) and rank == 3:
            along = int(bool(argument(op, "batch_first")))
            self._settle(op, value, {along: POSITION, 1 - along: BATCH})
        elif is_op(op, Op.ATTENTION) and rank > 2:
            self._settle(op, value, {rank - 2: POSITION})
        elif is_op(op, Op.LINEAR) and rank:
            self._settle(op, value, {rank - 1: CHANNEL} if value.producer is None else {})
        elif is_op(op, Op.SOFTMAX) and rank > 2 and (axis := class_axis(op)) is not None:
            origins = [self.origin(value, each) for each in range(rank)]
            self._settle(op, value, {axis: POSITION} if origins.count(origins[axis]) > 1 else {})
        elif is_op(op, Op.REDUCTION) and op.module and rank > 2 and len(axes := reduced_axes(op)) == 1:
            self.pooled.add(self.origin(value, axes[0]))

    def _settle(self, op: Call, value: Value, roles: dict[int, str]) -> None:
        for axis, role in roles.items():
            origin = self.origin(value, axis)
            if origin and role == POSITION:
                self.sequences.setdefault(origin, op)
            if origin in self.input_axis and origin not in self._settled:
                self._settled.add(origin)
                self._roles[origin] = role


def _guess_roles(value: Value) -> list[str]:
    """Of the axes after the batch."""
    shape = value.layout.shape[1:]
    if not value.layout.floating:
        return [POSITION] * len(shape)
    if len(shape) < 3 or shape[-1] <= 4 < shape[0]:
        return [POSITION] * (len(shape) - 1) + [CHANNEL]
    return [CHANNEL] + [POSITION] * (len(shape) - 1)


def joined(factors: list[Factor]) -> list[Factor]:
    """Pieces of one origin that lie side by side, in their first order, are one again."""
    found: list[Factor] = []
    for factor in factors:
        last = found[-1] if found else None
        if last and last.origin == factor.origin != 0 and last.stride == factor.size * factor.stride:
            found[-1] = factor._replace(size=last.size * factor.size)
        else:
            found.append(factor)
    return found


def regroup(factors: list[Factor], shape: tuple[int, ...]) -> list[Label]:
    """What the axes of a reshape's result are made of. One that begins or ends inside an element's run is unknown."""
    if math.prod(shape) != math.prod(factor.size for factor in factors) or 0 in shape:
        return [(Factor(0, size),) for size in shape]
    singles = [factor for factor in factors if factor.size == 1 and factor.origin]  # Such as a batch of one.
    labels, start = list[Label](), 1
    for number, size in enumerate(shape):
        pieces, before, end = [], 1, start * size
        for factor in factors:
            low, high, after = max(before, start), min(before * factor.size, end), before * factor.size
            if low < high and not (low % before or high % low or after % high):
                pieces.append(Factor(factor.origin, high // low, factor.stride * (after // high)))
            before = after
        if size == 1 and number == 0 and singles[:1] == factors[:1]:
            pieces = singles[:1]
        is_whole = pieces and math.prod(piece.size for piece in pieces) == size
        labels.append(tuple(joined(pieces)) if is_whole else (Factor(0, size),))
        start = end
    return labels
