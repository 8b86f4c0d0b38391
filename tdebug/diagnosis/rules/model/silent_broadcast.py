"""silent-broadcast: `(N, 1)` against `(N,)`, which pairs every sample with every other by accident."""

from collections.abc import Iterator

import torch

from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.analysis.lineage import lineage, sources
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, MOVES, Op
from tdebug.diagnosis.analysis.ops import argument, data_operands, is_op, operands
from tdebug.diagnosis.messages import depends_on_input, finding_at, op_name, origin, place, shape
from tdebug.diagnosis.rule import Context, Rule, if_downstream
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

KIND = "silent-broadcast"
_PAIRWISE = Op.ARITHMETIC | Op.COMPARISON | Op.PAIRED
_TAKES_ANY_SHAPE = ELEMENTWISE | Op.PAIRED | Op.REDUCTION | Op.RESHAPE | Op.JOIN | Op.FACTORY | Op.ESCAPE


def check(context: Context) -> Iterator[Finding]:
    index = context.index
    judged: set[tuple[str | None, int | None, str]] = set()
    accidental: set[int] = set()  # Values that owe their size to a broadcast that was reported.
    for op in index.ops:
        if not is_op(op, _PAIRWISE) or not op.outputs() or (op.file, op.line, op.name) in judged:
            continue
        if pair := _column_and_flat(op):
            judged.add((op.file, op.line, op.name))
            if finding := _judge(index, op, *pair, accidental):
                yield finding


RULE = Rule(KIND, check, causes=(KIND, "batch-mixing"), follows=if_downstream)


def _column_and_flat(op: Call) -> tuple[Value, Value, int] | None:
    """Two operands whose shapes differ only by this axis of size 1, if their broadcast is larger than either."""
    if len(op.inputs()) != 2:
        return None
    flat, column = sorted(op.inputs(), key=lambda value: len(value.layout.shape))
    long, short = column.layout.shape, flat.layout.shape
    for axis in range(1, len(long)):
        if long[axis] == 1 and long[:axis] + long[axis + 1 :] == short and any(size > 1 for size in long[:axis]):
            return column, flat, axis
    return None


def _judge(
    index: DataflowIndex, op: Call, column: Value, flat: Value, axis: int, accidental: set[int]
) -> Finding | None:
    recording, doubt = index.recording, ""
    if not _is_loss(index, op):
        if _is_written_as_pairs(recording, column, flat):
            return None
        uses = list(_uses(index, op))
        derived = {value.id for _, value in uses}
        if any(_needs_table(recording, user, value, derived | accidental) for user, value in uses):
            return None
        accidental |= derived
        if unknown := next((user for user, _ in uses if is_op(user, Op.UNKNOWN) and user.outputs()), None):
            doubt = f" That may be meant: tdebug does not know what {place(unknown)} does with the result."
    if not (doubt or is_op(op, Op.LOSS) or index.root_of[op.id].done or recording.failure):
        doubt = " A later op may yet show that this is meant."
    first, second = op.inputs()
    result = list(torch.broadcast_shapes(column.layout.shape, flat.layout.shape))
    message = (
        f"{op_name(op)} broadcasts {shape(first)} against {shape(second)} to {result}, "
        f"so every sample is paired with every other.{doubt}"
    )
    details = [f"{shape(value)} is {origin(recording, value, op)}." for value in (first, second)]
    hint = f"Give them one shape: .squeeze({axis}) on the {shape(column)} tensor."
    finding = finding_at(recording, op, KIND, "note" if doubt else "warning", message, hint, details)
    return depends_on_input(recording, finding)


def _is_loss(index: DataflowIndex, op: Call) -> bool:
    """One of torch's, or the mean of a squared or absolute difference from a target."""
    if not is_op(op, Op.SUBTRACT) or sum(value.edge is not None for value in op.inputs()) != 1:
        return is_op(op, Op.LOSS)
    for wanted in (Op.POWER | Op.MAGNITUDE | Op.MULTIPLY, Op.SUM):
        users = index.users.get(op.outputs()[0].id, [])
        if len(users) != 1 or not is_op(users[0], wanted) or not users[0].outputs():
            return False
        if is_op(users[0], Op.MULTIPLY) and users[0].inputs() != op.outputs() * 2:
            return False
        op = users[0]
    return op.outputs()[0].layout.numel == 1


def _is_written_as_pairs(recording: Recording, column: Value, flat: Value) -> bool:
    if _has_added_axis(recording, column):
        return True  # That is how an outer product is written.
    for value in (column, flat):
        ends = [(end, op) for end, op in sources(recording, value, _rearranges) if end.layout.numel > 1]
        if ends and all(end.name or is_op(op, Op.RANGE) for end, op in ends):
            return True  # A table of frequencies or weights, which is as long as the batch by chance.
    through = ELEMENTWISE | MOVES | Op.REDUCTION
    a, b = ({end.id for end, _ in sources(recording, each, through) if end.layout.numel > 1} for each in (column, flat))
    return bool(a and b) and (a <= b or b <= a)  # One tensor against itself.


def _rearranges(op: Call) -> bool:
    """A lookup such as `table[steps]` does not count: it gives a value for each sample."""
    return is_op(op, ELEMENTWISE) or (is_op(op, MOVES) and len(operands(op)) == 1)


def _has_added_axis(recording: Recording, column: Value) -> bool:
    makers = [op for end, op in sources(recording, column, ELEMENTWISE) if end.layout.shape == column.layout.shape]
    return bool(makers) and all(op and _adds_axis(op) for op in makers)


def _adds_axis(op: Call) -> bool:
    if is_op(op, Op.SUBSCRIPT):
        subscript = argument(op, "index")
        return any(part is None for part in (subscript if isinstance(subscript, tuple) else [subscript]))
    return is_op(op, Op.RESHAPE) and len(op.inputs()[0].layout.shape) < len(op.outputs()[0].layout.shape)


def _takes_any_shape(op: Call) -> bool:
    picks_by_mask = is_op(op, Op.SELECT) and any(value.layout.dtype == "bool" for value in op.inputs()[1:])
    return picks_by_mask or is_op(op, _TAKES_ANY_SHAPE)


def _uses(index: DataflowIndex, op: Call) -> Iterator[tuple[Call, Value]]:
    """Those of the result, for as long as it keeps its size."""
    size = op.outputs()[0].layout.numel
    return index.reached_from(
        op.outputs()[:1], lambda user: _takes_any_shape(user) and all(v.layout.numel >= size for v in user.outputs())
    )


def _needs_table(recording: Recording, user: Call, value: Value, doubtful: set[int]) -> bool:
    """Whether an op only makes sense on a table of pairs, or puts the value beside a real one."""
    if value in data_operands(user) and user.outputs() and not (_takes_any_shape(user) or is_op(user, Op.UNKNOWN)):
        return True
    others = [other for other in operands(user) if other.id not in doubtful]
    return any(other.layout.numel == value.layout.numel and _is_table(recording, other) for other in others)


def _is_table(recording: Recording, value: Value) -> bool:
    """False if it owes its size to a broadcast of the same doubtful sort."""
    pairs = (_column_and_flat(op) for _, op in lineage(recording, value, ELEMENTWISE) if op)
    pair = next(filter(None, pairs), None)
    return pair is None or _has_added_axis(recording, pair[0])
