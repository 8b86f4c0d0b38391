"""Finds the sample, a row of the model's input, that a NaN or Inf belongs to."""

from collections.abc import Iterable

from tdebug.diagnosis.analysis.axes import consumed_axes, size_history
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import argument, is_op
from tdebug.diagnosis.analysis.reading import count_where, read
from tdebug.recording.log import Recording
from tdebug.recording.values import Value


def bad_sample(recording: Recording, suspects: Iterable[tuple[Value, Value]]) -> int | None:
    """Each suspect is a bad tensor, and the value of forward whose axes it has. The first with a batch axis decides."""
    roots = (recording.calls[number] for number in recording.top_level)
    sizes = {value.layout.shape[:1] for root in roots if root.kind == "module" for value in root.inputs()}
    for bad, value in suspects:
        for axis, size in enumerate(value.layout.shape):
            if (size,) in sizes and _is_batch_axis(recording, value, axis):
                rows = _bad_rows(bad, axis)
                # What spoils most samples is the model's fault, unless they came that way.
                came_so = bad is value and value.producer is None
                return rows[0] if rows and (came_so or 2 * len(rows) <= size) else None
    return None


def _is_batch_axis(recording: Recording, value: Value, number: int) -> bool:
    """Whether it is the first axis of an input or a target, with its rows still in order."""
    history = size_history(recording, None, value, number)
    for (_, op), (source, _) in zip(history, history[1:]):
        assert op is not None
        turned = is_op(op, Op.SELECT) and argument(op, "dims") is not None
        if turned or source.number in consumed_axes(op, source.value):
            return False
    first, maker = history[-1]
    return maker is None and first.number == 0 and not first.value.name


def _bad_rows(value: Value, axis: int) -> list[int]:
    """Those with a NaN or, if there is none, with an Inf."""
    tensor, nan = read(value), value.has_nan()
    rows = () if tensor is None else tensor.cpu().unbind(axis)
    return [n for n, row in enumerate(rows) if count_where(row, lambda block: block.isnan() if nan else block.isinf())]
