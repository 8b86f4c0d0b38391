"""Walks from a value back through the ops that made it."""

from collections.abc import Callable, Iterator

from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import data_operands, is_op
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

LINEAGE_LIMIT = 128  # A residual stream is one long line of adds, and following it from each would take quadratic time.

Through = Op | Callable[[Call], bool]


def is_among(op: Call, through: Through) -> bool:
    return is_op(op, through) if isinstance(through, Op) else through(op)


def producer_of(recording: Recording, value: Value, reader: Call | None) -> Call | None:
    """A write through a view can make a tensor seem its own ancestor, so an op after the reader does not count."""
    op = recording.get(value.producer)
    return None if op and reader and op.id >= reader.id else op


def lineage(recording: Recording, value: Value, through: Through) -> Iterator[tuple[Value, Call | None]]:
    """A value and the op that made it, then the same for every operand of an op among `through`. Nearest first."""
    return ((found, op) for found, op, _ in _walk(recording, value, through))


def sources(recording: Recording, value: Value, through: Through) -> list[tuple[Value, Call | None]]:
    """The values at which the lineage ends, each with the op that made it."""
    return [(found, op) for found, op, is_end in _walk(recording, value, through) if is_end]


def _walk(recording: Recording, value: Value, through: Through) -> Iterator[tuple[Value, Call | None, bool]]:
    waiting: list[tuple[Value, Call | None]] = [(value, None)]
    seen = {value.id}
    for found, reader in waiting:
        op = producer_of(recording, found, reader)
        earlier = data_operands(op) if op and is_among(op, through) and len(waiting) < LINEAGE_LIMIT else []
        yield found, op, not earlier
        for operand in earlier:
            if operand.id not in seen:
                seen.add(operand.id)
                waiting.append((operand, op))


def input_name(recording: Recording, value: Value, reader: Call | None) -> str:
    """The name under which the root around `reader` received this value, if it did."""
    roots = list(recording.stack(reader))[-1:]
    arguments = roots[0].named_arguments() if roots and roots[0].kind == "module" else []
    return next((name for name, part in arguments if part is value), "")
