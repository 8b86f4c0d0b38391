"""Follows one element of a result back into an op's operands."""

import math
from typing import Any

import torch
from torch import Tensor

from tdebug.diagnosis.analysis.axes import class_axis
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, MOVES, Axes, Op
from tdebug.diagnosis.analysis.ops import arguments, facts, is_op, operands
from tdebug.diagnosis.analysis.reading import Index, read, widened
from tdebug.recording.log import Call
from tdebug.recording.structure import rebuild
from tdebug.recording.values import Value
from tdebug.tensors.statistics import locate, unravel

REPLAY_LIMIT = 1 << 22  # Replaying a selection takes eight bytes an element.


def first_bad(value: Value) -> Index | None:
    """The first NaN or, with none, the first Inf."""
    tensor, stats = read(value), value.summary()
    return None if tensor is None or stats is None or stats.finite else tuple(locate(tensor, stats, "nan"))


def element(value: Any, index: Index | None) -> float | None:
    """The number that a tensor or scalar gives to this place of a broadcast result."""
    if isinstance(value, int | float):
        return value
    tensor = read(value) if isinstance(value, Value) else None
    place = None if tensor is None or tensor.is_complex() else broadcast_index(value, index)
    return None if tensor is None or place is None else tensor[place].item()


def broadcast_index(value: Value, index: Index | None) -> Index | None:
    sizes = value.layout.shape
    if index is None or len(sizes) > len(index):
        return None
    place = tuple(0 if size == 1 else at for size, at in zip(sizes, index[len(index) - len(sizes) :]))
    return place if all(at < size for at, size in zip(place, sizes)) else None


def softmax_row(op: Call, index: Index | None) -> Tensor | None:
    axis, tensor = class_axis(op), read(op.inputs()[0])
    if axis is None or tensor is None or index is None or len(index) != tensor.dim():
        return None
    return widened(tensor.movedim(axis, -1)[index[:axis] + index[axis + 1 :]].cpu())


def contributors(op: Call, index: Index | None) -> list[tuple[Value, Index | None]]:
    """The operands behind one element of the result, each with its own element where that is known."""
    found = operands(op)
    if index is not None and found:
        if is_op(op, Op.CHOICE):
            found = _chosen(op, index)
        if is_op(op, ELEMENTWISE) or (is_op(op, Op.MATRIX) and facts(op).axes is Axes.ALIGNED):
            return [(value, broadcast_index(value, index)) for value in found]
        if is_op(op, MOVES):
            return [(found[0], _moved_from(op, found[0], index))]
    # What is written matters more than what it replaces, which may be uninitialised.
    return [(value, None) for value in (reversed(found) if is_op(op, Op.WRITE) else found)]


def _chosen(op: Call, index: Index) -> list[Value]:
    """The operand that `where` or `masked_fill` took this element from."""
    named = arguments(op)
    condition = element(named.get(facts(op).mask), index)
    if condition is None:
        return operands(op)
    if_true, if_false = ("value", "input") if "value" in named else ("input", "other")
    chosen = named.get(if_true if condition else if_false)
    return [chosen] if isinstance(chosen, Value) else []


def _moved_from(op: Call, source: Value, index: Index) -> Index | None:
    """Apply the op to a tensor of positions, and see which one lands there."""
    sizes = source.layout.shape
    if not op.args or op.args[0] is not source or math.prod(sizes) > REPLAY_LIMIT:
        return None
    if any(value.missing() for value in op.inputs()[1:]):
        return None
    args, kwargs = rebuild((op.args[1:], op.kwargs or {}), lambda value: value.read().cpu())
    positions = torch.arange(math.prod(sizes), device="cpu").view(sizes)
    try:
        method = getattr(positions, op.name)
        moved = method if isinstance(method, Tensor) else method(*args, **kwargs)
        return tuple(unravel(int(moved[index]), sizes)) if isinstance(moved, Tensor) else None
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # Not every argument is recorded.
        return None
