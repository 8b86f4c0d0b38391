"""Which op gave an axis its size."""

from tdebug.diagnosis.dataflow import CONVOLUTIONS, PERMUTES, RESHAPES, operands, verb
from tdebug.diagnosis.wording import origin, place, shape
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

MOVES = PERMUTES | RESHAPES | {"getitem"}


def size_history(recording: Recording, reader: Call, value: Value, axis: int) -> list[tuple[Value, int, Call | None]]:
    """Each tensor that handed an axis's size on, with that axis and its maker. The last is the first to have it."""
    history, axis, op = [], axis % len(value.layout.shape), reader
    while (maker := recording.get(value.producer)) and maker.id < op.id and not value.name:
        history.append((value, axis, maker))
        inherited = _inherited(maker, value, axis)
        if inherited is None:
            return list(history)
        op, (value, axis) = maker, inherited
    return [*history, (value, axis, None)]


def size_origin(recording: Recording, reader: Call, value: Value, axis: int) -> str:
    """A sentence on where one axis got its size."""
    value, axis, maker = size_history(recording, reader, value, axis)[-1]
    start = f"The size {value.layout.shape[axis]} comes from"
    if maker is None:
        return f"{start} axis {axis} of {origin(recording, value, reader)}, {shape(value)}."
    before = next((f" from {shape(source)}" for source in operands(maker)), "")
    return f"{start} {place(maker)}, which made {shape(value)}{before}."


def _inherited(op: Call, result: Value, axis: int) -> tuple[Value, int] | None:
    name, sizes = verb(op), result.layout.shape
    from_right = axis - len(sizes)
    if (name == "linear" and from_right == -1) or (name in CONVOLUTIONS and axis == 1):
        return None
    sources = operands(op)
    if name in ("matmul", "mm", "bmm") and from_right == -1:
        sources = sources[1:]
    for source in sources[:1] if name in CONVOLUTIONS | {"linear"} else sources:
        had = source.layout.shape
        candidates = [len(had) + from_right, axis, *(range(len(had)) if name in MOVES else ())]
        for candidate in candidates:
            if 0 <= candidate < len(had) and had[candidate] == sizes[axis]:
                return source, candidate
    return None
