"""Follows an axis of a result back into the operands, as the table of op facts says that axes map."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tdebug.diagnosis.analysis.lineage import producer_of
from tdebug.diagnosis.analysis.op_table import Axes, Op
from tdebug.diagnosis.analysis.ops import argument, data_operands, facts, is_op, is_reflected, operands, tensor_argument
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value


class Axis(NamedTuple):
    """One axis of one value, counted from 0."""

    value: Value
    number: int

    @property
    def size(self) -> int:
        return self.value.layout.shape[self.number]


def class_axis(op: Call) -> int | None:
    """The axis of alternatives, for a softmax or a loss over classes."""
    rank = len(op.inputs()[0].layout.shape) if op.inputs() else 0
    if not rank:
        return None
    if is_op(op, Op.LOSS):
        return min(1, rank - 1)
    axis = argument(op, "dim")
    if isinstance(axis, int):
        return axis % rank
    return 0 if rank in (1, 3) else 1  # Torch's old default.


def reduced_axes(op: Call) -> list[int]:
    """Those that `dim` names, or all if it names none."""
    rank, given = len(op.inputs()[0].layout.shape), argument(op, "dim", ())
    named = [axis % rank for axis in (given if isinstance(given, tuple | list) else [given]) if rank and _is_int(axis)]
    return named or list(range(rank))


def consumed_axes(op: Call, value: Value) -> list[int]:
    """The axes of an operand that an op picks from, sorts or sums over by name. Empty if that is not known."""
    rank = len(value.layout.shape)
    if is_op(op, Op.PRODUCT):
        return _contracted_axes(op, value)
    if not rank or argument(op, "input") is not value:
        return []
    if is_op(op, Op.SUBSCRIPT):
        parts = subscript_axes(argument(op, "index"), rank)
        return [axis for part, axis in parts if _width(part) == 1 and part != slice(None) and axis < rank]
    if argument(op, "dim") is None:
        return [rank - 1] if is_op(op, Op.SCAN) else []
    return reduced_axes(op) if is_op(op, Op.REDUCTION | Op.SCAN | Op.SELECT) else []


def _contracted_axes(op: Call, value: Value) -> list[int]:
    rank, factors = len(value.layout.shape), _factors(op)
    if value not in factors:
        return []
    if facts(op).axes is Axes.MULTIPLIED:
        return [rank - 1 if value is factors[0] else max(0, rank - 2)]
    given, result = _letters(op) or ([[]] * len(factors), [])
    return [axis for axis, letter in enumerate(given[factors.index(value)]) if letter not in result]


def _factors(op: Call) -> list[Value]:
    """Without what `addmm` adds."""
    return operands(op)[::-1] if is_reflected(op) else operands(op)[-2:] if is_op(op, Op.ADD) else operands(op)


def _letters(op: Call) -> tuple[list[list[str]], list[str]] | None:
    """An einsum's name for each axis of each operand, and of its result. Those of `...` are numbered from the right."""
    equation = argument(op, "equation")
    if not isinstance(equation, str):
        return None
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))

    def spelled(term: str, rank: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *map(str, reversed(range(rank - len(before + after) if dots else 0))), *after]

    named = [spelled(term, len(value.layout.shape)) for term, value in zip(given.split(","), operands(op))]
    made = len(op.outputs()[0].layout.shape) if op.outputs() else 0
    return (named, spelled(result, made)) if len(named) == len(operands(op)) else None


def subscript_axes(index: Any, rank: int) -> list[tuple[Any, int]]:
    """Each part of a subscript, with the first axis that it applies to. `...` is written out as slices."""
    several = isinstance(index, tuple) or (isinstance(index, list) and any(isinstance(p, Value) for p in index))
    parts = list(index) if several else [index]
    if not any(part is ... for part in parts):
        parts.append(...)
    rest = [slice(None)] * (rank - sum(map(_width, parts)))
    found, axis = [], 0
    for part in (each for given in parts for each in (rest if given is ... else [given])):
        found.append((part, axis))
        axis += _width(part)
    return found


def _width(part: Any) -> int:
    if isinstance(part, Value) and part.layout.dtype in ("bool", "uint8"):
        return len(part.layout.shape)
    return 0 if part is None or part is ... or isinstance(part, bool) else 1


def _is_int(part: Any) -> bool:
    return type(part) is int


def source_axes(op: Call, axis: Axis) -> list[Axis] | None:
    """The operands' axes that became this one. Empty if the op made it, and None if that is not known."""
    follow, given = _FOLLOW.get(facts(op).axes), data_operands(op) or operands(op)
    return follow(op, given[0], axis) if follow and given else None


def _from_right(values: list[Value], axis: Axis) -> list[Axis]:
    back = len(axis.value.layout.shape) - axis.number
    return [Axis(value, len(value.layout.shape) - back) for value in values if len(value.layout.shape) >= back]


def _aligned(op: Call, source: Value, axis: Axis) -> list[Axis]:
    return _from_right([source] if is_op(op, Op.NORM) else operands(op), axis)


def _regrouped(op: Call, source: Value, axis: Axis) -> list[Axis]:
    """An axis survives a reshape if as many elements come before it as did."""
    before, had = math.prod(axis.value.layout.shape[: axis.number]), source.layout.shape
    return [Axis(source, n) for n, size in enumerate(had) if size == axis.size and math.prod(had[:n]) == before][-1:]


def _permuted(op: Call, source: Value, axis: Axis) -> list[Axis] | None:
    """The result is a view, so each axis keeps its stride."""
    had, has = source.layout.stride, axis.value.layout.stride
    if had is None or has is None:
        return None
    pairs = enumerate(zip(source.layout.shape, had))
    return [Axis(source, n) for n, pair in pairs if pair == (axis.size, has[axis.number])][:1]


def _reduced(op: Call, source: Value, axis: Axis) -> list[Axis] | None:
    rank, made = len(source.layout.shape), len(axis.value.layout.shape)
    kept = [n for n in range(rank) if n not in reduced_axes(op)]
    if made == rank:
        return [Axis(source, axis.number)] if axis.number in kept else []
    return [Axis(source, kept[axis.number])] if made == len(kept) else None


def _subscripted(op: Call, source: Value, axis: Axis) -> list[Axis] | None:
    parts = subscript_axes(argument(op, "index", (None,)), len(source.layout.shape))
    if not all(part is None or isinstance(part, slice) or _is_int(part) for part, _ in parts):
        return None
    part, number = [pair for pair in parts if not _is_int(pair[0])][axis.number]
    return [] if part is None else [Axis(source, number)]


def _stacked(op: Call, source: Value, axis: Axis) -> list[Axis]:
    new = argument(op, "dim", 0) % len(axis.value.layout.shape)
    return [] if axis.number == new else [Axis(value, axis.number - (axis.number > new)) for value in operands(op)]


def _new_features(op: Call, source: Value, axis: Axis) -> list[Axis]:
    return [] if axis.number == len(axis.value.layout.shape) - 1 else [Axis(source, axis.number)]


def _new_channels(op: Call, source: Value, axis: Axis) -> list[Axis] | None:
    weight = tensor_argument(op, "weight")
    if weight is None:
        return None
    channels = len(source.layout.shape) - len(weight.layout.shape) + 1
    return [] if axis.number == channels else [Axis(source, axis.number)]


def _multiplied(op: Call, source: Value, axis: Axis) -> list[Axis] | None:
    pair = _factors(op)
    if len(pair) != 2 or any(len(value.layout.shape) < 2 for value in pair):
        return None
    back = len(axis.value.layout.shape) - axis.number
    return _from_right({1: pair[1:], 2: pair[:1]}.get(back, pair), axis)


def _lettered(op: Call, source: Value, axis: Axis) -> list[Axis] | None:
    if (letters := _letters(op)) is None or axis.number >= len(letters[1]):
        return None
    pairs = zip(operands(op), letters[0])
    return [Axis(value, n) for value, own in pairs for n, letter in enumerate(own) if letter == letters[1][axis.number]]


def _looked_up(op: Call, source: Value, axis: Axis) -> list[Axis] | None:
    indices = tensor_argument(op, "input")
    if indices is None or axis.number == len(axis.value.layout.shape) - 1:
        return None if indices is None else []
    return [Axis(indices, axis.number)] if indices.layout.shape[axis.number : axis.number + 1] == (axis.size,) else None


def _attended(op: Call, source: Value, axis: Axis) -> list[Axis] | None:
    is_last = axis.number == len(axis.value.layout.shape) - 1
    return _from_right([(tensor_argument(op, "value") if is_last else None) or source], axis)


def _sequenced(op: Call, source: Value, axis: Axis) -> list[Axis] | None:
    is_first = axis.value is op.outputs()[0] and len(source.layout.shape) == len(axis.value.layout.shape)
    return _new_features(op, source, axis) if is_first else None


_FOLLOW: dict[Axes, Callable[[Call, Value, Axis], list[Axis] | None]] = {
    Axes.ALIGNED: _aligned,
    Axes.REGROUPED: _regrouped,
    Axes.PERMUTED: _permuted,
    Axes.REDUCED: _reduced,
    Axes.SUBSCRIPTED: _subscripted,
    Axes.STACKED: _stacked,
    Axes.NEW_FEATURES: _new_features,
    Axes.NEW_CHANNELS: _new_channels,
    Axes.MULTIPLIED: _multiplied,
    Axes.LETTERED: _lettered,
    Axes.LOOKED_UP: _looked_up,
    Axes.ATTENDED: _attended,
    Axes.SEQUENCED: _sequenced,
}


def size_history(
    recording: Recording, reader: Call | None, value: Value, number: int
) -> list[tuple[Axis, Call | None]]:
    """Each axis that passed its size on to this one, with the op that made its value. The last had that size first."""
    history: list[tuple[Axis, Call | None]] = []
    axis = Axis(value, number % len(value.layout.shape))
    while (op := producer_of(recording, axis.value, reader)) and not axis.value.name:
        history.append((axis, op))
        candidates = source_axes(op, axis)
        if candidates is None:  # An operand with that size in that place shows that the size is not new.
            from_left = [Axis(each, axis.number) for each in operands(op) if axis.number < len(each.layout.shape)]
            candidates = [*_from_right(operands(op), axis), *from_left]
        inherited = next((candidate for candidate in candidates if candidate.size == axis.size), None)
        if inherited is None:
            return history
        reader, axis = op, inherited
    return [*history, (axis, None)]
