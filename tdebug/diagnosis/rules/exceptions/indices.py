"""Finds the index, label or probability that is outside what an op takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tdebug.diagnosis.analysis.axes import class_axis, subscript_axes
from tdebug.diagnosis.analysis.lineage import sources
from tdebug.diagnosis.analysis.op_table import MOVES, Bound, Op
from tdebug.diagnosis.analysis.ops import argument, facts, is_op, tensor_argument
from tdebug.diagnosis.analysis.reading import find_where, read
from tdebug.diagnosis.messages import figure, op_name, origin, profile, shape
from tdebug.diagnosis.rules.exceptions.explanation import Explanation
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

_FIX_INDICES = "Fix the indices, or the axis that they index."


@dataclass
class Lookup:
    """A tensor of indices, and the size that they must stay below."""

    indices: Value
    size: int
    reason: str  # Where that size comes from.
    hint: str  # `{}` stands for the size that would do.
    noun: str = "Index"
    skipped: int | None = None  # A value that the op ignores.


def lookups(op: Call) -> Iterator[Lookup]:
    known, table = facts(op).indices, tensor_argument(op, "input")
    if known is None or table is None:
        return
    sizes, indices = table.layout.shape, argument(op, known.argument)
    if known.bound is Bound.SUBSCRIPT:
        for part, axis in subscript_axes(indices, len(sizes)):
            if isinstance(part, Value) and part.layout.dtype in ("int64", "int32") and axis < len(sizes):
                yield _along_axis(table, part, axis)
    elif isinstance(indices, Value) and not indices.layout.floating:
        yield from filter(None, [_lookup(op, known.bound, table, indices)])


def _along_axis(table: Value, indices: Value, axis: int) -> Lookup:
    size = table.layout.shape[axis]
    return Lookup(indices, size, f"axis {axis} of {shape(table)} has size {size}", _FIX_INDICES)


def _lookup(op: Call, bound: Bound, table: Value, indices: Value) -> Lookup | None:
    sizes = table.layout.shape
    if bound is Bound.ROWS and (weight := tensor_argument(op, "weight")) and weight.layout.shape:
        size, hint = weight.layout.shape[0], "Give the table at least {} rows, or fix the indices."
        return Lookup(indices, size, f"{weight.name or 'the table'} has {size} rows", hint)
    if bound is Bound.CLASSES and (axis := class_axis(op)) is not None:
        reason = f"the scores {shape(table)} have {sizes[axis]} classes"
        hint, skipped = "Number labels from 0, or give the model {} outputs.", argument(op, "ignore_index", -100)
        return Lookup(indices, sizes[axis], reason, hint, "Label", skipped)
    if bound is Bound.NUM_CLASSES and (size := argument(op, "num_classes", -1)) > 0:
        return Lookup(indices, size, f"num_classes is {size}", "Number labels from 0, or pass num_classes={}.", "Label")
    if bound is not Bound.AXIS:
        return None
    axis = argument(op, "dim")
    if axis is None:
        return Lookup(indices, table.layout.numel, f"{shape(table)} has {table.layout.numel} elements", _FIX_INDICES)
    return _along_axis(table, indices, axis) if isinstance(axis, int) and -len(sizes) <= axis < len(sizes) else None


def explain_index(recording: Recording, op: Call) -> Explanation | None:
    return next(filter(None, (_out_of_range(recording, op, lookup) for lookup in lookups(op))), None)


def _out_of_range(recording: Recording, op: Call, lookup: Lookup) -> Explanation | None:
    known, tensor, size = facts(op).indices, read(lookup.indices), lookup.size
    lowest = -size if known and known.wraps else 0

    def is_wrong(block: Tensor) -> Tensor:
        wrong = (block < lowest) | (block >= size)
        return wrong if lookup.skipped is None else wrong & (block != lookup.skipped)

    wrong = find_where(tensor, is_wrong) if tensor is not None and size > 0 else None
    if tensor is None or wrong is None:
        return None
    message = f"{lookup.noun} {wrong.number} at {list(wrong.index)} is out of range: {lookup.reason}, "
    message += f"so the valid ones are 0 to {size - 1}."
    source = sources(recording, lookup.indices, Op.COPY | MOVES)[0][0]
    details = [f"{wrong.count:,} of {tensor.numel():,} are out of range. They are {origin(recording, source, op)}."]
    if wrong.number < 0:
        return Explanation(message, "Replace the negative ones; a loss can skip them with ignore_index.", details)
    return Explanation(message, lookup.hint.format(int(tensor.max()) + 1), details)


def explain_bounds(recording: Recording, op: Call) -> Explanation | None:
    """Such as raw scores where probabilities are expected."""
    known = facts(op)
    low, high = known.limits
    for name in known.bounded:
        value = tensor_argument(op, name)
        stats = value.summary() if value else None
        if value and stats and not (stats.finite and low <= (stats.min or 0) <= (stats.max or 0) <= high):
            wanted = "probabilities" if math.isfinite(high) else f"finite weights of at least {figure(low)}"
            message = f"{op_name(op)} takes {wanted} as its {name}, but got {profile(value)}."
            hint = f"Look at {origin(recording, value, op)}."
            if name == "input" and stats.finite:
                on_scores = "Use binary_cross_entropy_with_logits on raw scores."
                hint = on_scores if is_op(op, Op.LOSS) else "Apply softmax or sigmoid to raw scores first."
            return Explanation(message, hint)
    return None
