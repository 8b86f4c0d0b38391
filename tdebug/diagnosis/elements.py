"""Follows one element of a result back into an op's operands."""

import math
from typing import Any

import torch
from torch import Tensor

from tdebug.diagnosis.dataflow import ELEMENTWISE, PERMUTES, RESHAPES, SELECTS, argument, operands, read, verb
from tdebug.recording.log import Call
from tdebug.recording.structure import rebuild
from tdebug.recording.values import Value
from tdebug.tensors.statistics import locate, unravel

Index = tuple[int, ...]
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


def softmax_axis(op: Call) -> int | None:
    axis, inputs = argument(op, 1, "dim"), op.inputs()
    rank = len(inputs[0].layout.shape) if inputs else 0
    if not rank:
        return None
    return axis % rank if isinstance(axis, int) else 0 if rank in (1, 3) else 1  # The last is torch's old default.


def softmax_row(op: Call, index: Index | None) -> Tensor | None:
    axis, tensor = softmax_axis(op), read(op.inputs()[0])
    if axis is None or tensor is None or index is None or len(index) != tensor.dim():
        return None
    return tensor.movedim(axis, -1)[index[:axis] + index[axis + 1 :]]


def contributors(op: Call, index: Index | None) -> list[tuple[Value, Index | None]]:
    """The operands behind one element of the result, each with its own element where that is known."""
    name, found = verb(op), operands(op)
    if index is not None and found:
        if name == "where" and len(found) > 1:
            method = found[0].layout.dtype != "bool"  # `x.where(condition, y)`
            condition = element(argument(op, int(method), "condition"), index)
            if condition is not None:
                chosen = argument(op, int(not method), "input") if condition else argument(op, 2, "other")
                found = [chosen] if isinstance(chosen, Value) else []
        elif name == "masked_fill" and element(argument(op, 1, "mask"), index):
            found = found[2:]
        if name in ELEMENTWISE:
            return [(value, broadcast_index(value, index)) for value in found]
        if name in RESHAPES | PERMUTES | SELECTS:
            return [(found[0], _moved_from(op, found[0], index))]
    # What is assigned matters more than what it replaces, which may be uninitialised.
    return [(value, None) for value in (reversed(found) if name == "setitem" else found)]


def _moved_from(op: Call, source: Value, index: Index) -> Index | None:
    """Apply the op to a tensor of positions, and see which one lands there."""
    sizes = source.layout.shape
    if not op.args or op.args[0] is not source or math.prod(sizes) > REPLAY_LIMIT:
        return None
    if any(value.missing() for value in op.inputs()[1:]):
        return None
    args, kwargs = rebuild((op.args[1:], op.kwargs or {}), lambda value: value.read().cpu())
    positions = torch.arange(math.prod(sizes)).view(sizes)
    try:
        method = getattr(positions, op.name)
        moved = method if isinstance(method, Tensor) else method(*args, **kwargs)
        return tuple(unravel(int(moved[index]), sizes))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # Not every argument is recorded.
        return None
