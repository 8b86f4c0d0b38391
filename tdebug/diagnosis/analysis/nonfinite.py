"""Follows a NaN or Inf back from a result to the op, input or weight where it began."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tdebug.diagnosis.analysis.axes import class_axis
from tdebug.diagnosis.analysis.elements import contributors, element, first_bad, softmax_row
from tdebug.diagnosis.analysis.op_table import MOVES, Op
from tdebug.diagnosis.analysis.ops import argument, is_op
from tdebug.diagnosis.analysis.reading import Index, count_where, read
from tdebug.recording.log import Call, Recording
from tdebug.recording.structure import values_in
from tdebug.recording.values import Value


@dataclass
class Link:
    """One bad value on the way back from a result."""

    value: Value
    index: Index | None
    producer: Call | None
    later: "Link | None"

    def forwards(self) -> Iterator["Link"]:
        link: Link | None = self
        while link is not None:
            yield link
            link = link.later

    @cached_property
    def nan(self) -> bool:
        number = element(self.value, self.index)
        return self.value.has_nan() if number is None else math.isnan(number)


class Cause(NamedTuple):
    fault: Link | None  # None if every Inf was put there on purpose, and did no harm.
    mask: Link | None  # The deliberate Inf that was involved, if one was.


def find_cause(recording: Recording, values: Sequence[Value]) -> Cause:
    """Of all the places where the NaN or Inf in these values began, the one that ran first."""
    starts = [_link(recording, value, None, None) for value in values if not value.finite()]
    causes: list[Cause] = []
    seen = {start.value.id for start in starts}
    waiting = starts[::-1]
    while waiting:
        link = waiting.pop()
        nans = [cause for cause in _causes(recording, link) if cause.nan] if link.nan else []
        if not nans:
            causes.append(_behind_infs(recording, link))
        for cause in reversed(nans):
            if cause.value.id not in seen:
                seen.add(cause.value.id)
                waiting.append(cause)
    by_time = {_time(recording, cause.fault): cause for cause in reversed(causes) if cause.fault}
    return by_time[min(by_time)] if by_time else next(iter(causes), Cause(None, None))


def _behind_infs(recording: Recording, start: Link) -> Cause:
    """The cause of an Inf, or of a NaN that no operand held."""
    faults: list[Link] = []
    mask: Link | None = None
    waiting, seen = [start], {start.value.id}
    while waiting:
        link = waiting.pop()
        causes = _causes(recording, link)
        if not causes and (link.nan or not _is_deliberate(link)):
            faults.append(link)
        elif not causes:
            mask = mask or link
        for cause in reversed(causes):
            if cause.value.id not in seen:
                seen.add(cause.value.id)
                waiting.append(cause)
    if faults:
        return Cause(min(faults, key=lambda link: _time(recording, link)), None)
    # Every Inf was meant. The fault, if there is one, is the op that made a NaN or a scalar of it.
    path = list(mask.forwards()) if mask else []
    made = [link for link in path if link.producer]
    fault = next((link for link in made if link.nan), None)
    if fault is None and path and path[-1].value.layout.numel == 1:
        fault = next((link for link in made[1:] if link.value.layout.numel == 1), None)
    return Cause(fault, mask)


def _time(recording: Recording, link: Link) -> tuple[int, int]:
    """When a value was made or first read. A call that was repeated counts at the time of the original."""
    op = next((after.producer for after in link.forwards() if after.producer), None)
    if op is None:
        return -1, -1
    root = list(recording.stack(op))[-1]
    originals = (number for number in recording.top_level if recording.calls[number].repeat == root.id)
    return next(originals, root.id), op.id


def _link(recording: Recording, value: Value, index: Index | None, later: Link | None) -> Link:
    producer = recording.get(value.producer)
    if producer and (again := recording.get(producer.repeat)):
        twin = next((new for old, new in zip(producer.outputs(), again.outputs()) if _alike(old, value)), None)
        producer = (twin and not twin.finite() and recording.get(twin.producer)) or producer
    if producer and value not in producer.outputs():
        twin = next((output for output in producer.outputs() if _alike(output, value)), None)
        if twin is None and producer.in_place:  # It wrote to a view of this tensor.
            producer, twin = _last_bad_write(recording, value, producer)
        if twin is not None:
            value, index = twin, index if twin.layout.shape == value.layout.shape else None
    return Link(value, first_bad(value) if index is None else index, producer, later)


def _alike(twin: Value, value: Value) -> bool:
    return twin.layout.shape == value.layout.shape and not twin.finite()


def _last_bad_write(recording: Recording, value: Value, writer: Call) -> tuple[Call | None, Value | None]:
    for number in range(writer.id, next(iter(recording.calls)) - 1, -1):
        op = recording.get(number)
        for output in op.outputs() if op and op.kind == "op" else ():
            if output.storage == value.storage and not output.finite():
                return op, output
    return None, None


def _causes(recording: Recording, link: Link) -> list[Link]:
    """The operands that were already bad. A NaN explains more than an Inf."""
    op = link.producer
    found: list[tuple[Value, Index | None]]
    if op is None:
        found = [(value, None) for value in _before_untraced(recording, link)]
    elif op.kind == "module":
        found = [(value, None) for value in _read_by_opaque(recording, op)]
    elif is_op(op, Op.SOFTMAX):
        found = [(op.inputs()[0], _worst_score(op, link))]
    else:
        found = contributors(op, link.index)
    candidates = [Link(value, index, None, None) for value, index in found if _bad(value, index)]
    nans = [cause for cause in candidates if cause.nan]
    return [_link(recording, cause.value, cause.index, link) for cause in (nans if nans and link.nan else candidates)]


def _bad(value: Value, index: Index | None) -> bool:
    number = element(value, index)
    return not (value.finite() if number is None else math.isfinite(number))


def _worst_score(op: Call, link: Link) -> Index | None:
    row, axis = softmax_row(op, link.index), class_axis(op)
    if row is None or axis is None or link.index is None or not link.nan:
        return link.index
    return (*link.index[:axis], int(row.argmax()), *link.index[axis + 1 :])  # A NaN counts as the greatest.


def _read_by_opaque(recording: Recording, call: Call) -> list[Value]:
    """A module whose ops were not traced may have read its inputs, any parameter under it, or a part's output."""
    prefix = call.path + "." if call.path else ""
    models = [model for model in recording.models if call.module and model.name == call.module.root]
    weights = [value for model in models for name, value in model.parameters.items() if name.startswith(prefix)]
    parts = [value for child in recording.children(call) for value in child.outputs()]
    return [*call.inputs(), *parts, *(call.state or {}).values(), *weights]


def _before_untraced(recording: Recording, link: Link) -> list[Value]:
    """What an untraced op between two parts of an opaque module can have made this value from."""
    reader = link.later.producer if link.later else None
    outer = recording.get(reader.parent) if reader else None
    if link.value.name or reader is None or outer is None or not outer.opaque or link.value in outer.inputs():
        return []
    earlier = [value for child in recording.children(outer) if child.id < reader.id for value in child.outputs()]
    return [*outer.inputs(), *earlier]


def _is_deliberate(link: Link) -> bool:
    """Whether an Inf was put here on purpose."""
    op = link.producer
    if op is None:
        stats = link.value.summary()
        if stats is None or (link.value.name and link.value.layout.requires_grad):
            return False
        if stats.min == stats.max:  # Nothing but 0 and -inf, say.
            return True
        return _is_added(link) and element(link.value, link.index) == -math.inf
    if op.kind == "module":  # Its ops are unknown. A mask gives only -inf, and an overflow seldom does.
        tensor = read(link.value)
        if tensor is None or tensor.is_complex():
            return (link.value.range() or [math.inf])[-1] < math.inf
        return not count_where(tensor, lambda block: ~(block < math.inf))
    if is_op(op, Op.LOGARITHM) and not is_op(
        op, Op.SOFTMAX | Op.ARITHMETIC
    ):  # `mask.log()` turns a mask of 0 and 1 into one to add.
        tensor = read(op.inputs()[0])
        flags = tensor is not None and not count_where(tensor, lambda block: (block != 0) & (block != 1))
        return flags and not link.value.layout.requires_grad and _is_added(link)
    literal = is_op(op, Op.FROM_DATA) and not values_in(argument(op, "data"))
    return literal or _mentions_inf((op.args, tuple((op.kwargs or {}).values())))


def _is_added(link: Link) -> bool:
    users = [after.producer for after in link.forwards() if after.producer and after is not link]
    return is_op(next((user for user in users if not is_op(user, Op.COPY | MOVES)), None), Op.ADD | Op.ATTENTION)


def _mentions_inf(item: object) -> bool:
    if isinstance(item, tuple | list):
        return any(map(_mentions_inf, item))
    return isinstance(item, float) and math.isinf(item)
