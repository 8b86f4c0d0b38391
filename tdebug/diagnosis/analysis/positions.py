"""Finds position encodings: tensors that count along one axis of the data, and that no input has touched."""

from collections.abc import Iterator
from typing import NamedTuple

from tdebug.diagnosis.analysis.axes import Axis, source_axes
from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.analysis.lineage import LINEAGE_LIMIT, lineage, producer_of
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import is_op
from tdebug.recording.log import Call
from tdebug.recording.values import Value


class Encoding(NamedTuple):
    user: Call  # The op that adds it to the data.
    data: Value
    origin: int  # Of the axis that it counts along.
    constant_along: list[int]  # The origins of the data's other axes, over which it is broadcast.
    counter: Call  # An `arange`, or a slice of a table.


def encodings(index: DataflowIndex) -> Iterator[Encoding]:
    roles = index.roles
    for op in index.ops:
        if not is_op(op, Op.ADD | Op.MULTIPLY) or len(given := op.inputs()) != 2 or op.error:
            continue
        data, code = sorted(given, key=lambda value: -value.layout.numel)
        rank, offset = len(data.layout.shape), len(data.layout.shape) - len(code.layout.shape)
        if rank < 3 or offset < 0 or code.layout.shape[-1:] != data.layout.shape[-1:]:
            continue
        varying = [n for n, size in enumerate(code.layout.shape[:-1]) if size > 1]
        if len(varying) != 1 or not (origin := roles.origin(data, offset + varying[0])):
            continue
        history = list(lineage(index.recording, code, lambda _: True))
        if any(is_op(step, Op.RANDOM | Op.NOISE) or (step is None and value in index.given) for value, step in history):
            continue
        if counter := _counter(index, op, Axis(code, varying[0])):
            others = [roles.origin(data, axis) for axis in range(rank - 1) if axis != offset + varying[0]]
            yield Encoding(op, data, origin, others, counter)


def _counter(index: DataflowIndex, user: Call, axis: Axis) -> Call | None:
    reader = user
    for _ in range(LINEAGE_LIMIT):
        if (op := producer_of(index.recording, axis.value, reader)) is None:
            return user if axis.value.name and reader is user else None
        earlier = source_axes(op, axis) or []
        if is_op(op, Op.RANGE) or any(each.value.name and each.size > axis.size for each in earlier):
            return op
        if not (alike := [each for each in earlier if each.size == axis.size]):
            return None
        reader, axis = op, alike[0]
    return None
