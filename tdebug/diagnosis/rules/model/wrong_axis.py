"""wrong-axis: a softmax along another axis than the one that is then summed or scored; positions along the batch."""

from collections.abc import Iterator

import torch

from tdebug.diagnosis.analysis.axes import Axis, class_axis, consumed_axes, reduced_axes, source_axes
from tdebug.diagnosis.analysis.dataflow import DataflowIndex, in_library
from tdebug.diagnosis.analysis.lineage import LINEAGE_LIMIT, sources
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, MOVES, Op
from tdebug.diagnosis.analysis.ops import data_operands, facts, is_op, tensor_argument
from tdebug.diagnosis.analysis.positions import encodings
from tdebug.diagnosis.analysis.reading import BLOCK, read
from tdebug.diagnosis.analysis.roles import BATCH, CHANNEL, HEAD, POSITION
from tdebug.diagnosis.messages import axis_name, depends_on_input, finding_at, op_name, place, shape
from tdebug.diagnosis.rule import Context, Rule, if_downstream
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.log import Call
from tdebug.recording.values import Value

KIND = "wrong-axis"
_CARRIES = Op.COPY | Op.RESHAPE | Op.PERMUTE | Op.DROPOUT | Op.CHOICE | Op.LOGARITHM | Op.CLAMP


def check(context: Context) -> Iterator[Finding]:
    index = context.index
    for op in index.ops:
        if is_op(op, Op.SOFTMAX) and op.outputs() and (axis := class_axis(op)) is not None:
            yield from _check_softmax(index, op, axis)
        elif is_op(op, Op.CLASS_LOSS) and op.outputs():
            yield from _check_soft_labels(index, op)
    yield from _check_positions(index)


RULE = Rule(KIND, check, follows=if_downstream)


def _uses(index: DataflowIndex, start: Axis) -> Iterator[tuple[Call, Axis, list[int]]]:
    """The ops that weigh by a softmax's result or score it, each with the softmax's axis and those that it sums."""
    waiting = [(start, False)]
    for axis, weighted in waiting:
        for user in index.users.get(axis.value.id, ()):
            has_data = len(data_operands(user)) > 1 and all(each.layout.numel > 1 for each in data_operands(user))
            if is_op(user, Op.PRODUCT) or (is_op(user, Op.SUM) and weighted):
                yield user, axis, consumed_axes(user, axis.value)
            elif is_op(user, Op.CLASS_LOSS) and tensor_argument(user, "input") is axis.value:
                yield user, axis, [class_axis(user) or 0]
            elif is_op(user, Op.SELECT) and facts(user).indices and not is_op(user, Op.SUBSCRIPT) and not weighted:
                yield user, axis, consumed_axes(user, axis.value)
            elif is_op(user, _CARRIES | Op.MULTIPLY | Op.SUBSCRIPT) and len(waiting) < LINEAGE_LIMIT:
                for result in user.outputs()[:1]:
                    made = (Axis(result, number) for number in range(len(result.layout.shape)))
                    kept = [each for each in made if axis in (source_axes(user, each) or ())]
                    waiting += [(each, weighted or (is_op(user, Op.MULTIPLY) and has_data)) for each in kept[:1]]


def _check_softmax(index: DataflowIndex, softmax: Call, number: int) -> Iterator[Finding]:
    roles, recording, weights = index.roles, index.recording, softmax.outputs()[0]
    uses = [use for use in _uses(index, Axis(weights, number)) if use[2]]
    if weights.layout.shape[number] == 1 or not uses or any(axis.number in summed for _, axis, summed in uses):
        return
    user, axis, summed = uses[0]
    own, other = roles.role(axis.value, axis.number), roles.role(axis.value, summed[0])
    sizes = [size for each, size in enumerate(weights.layout.shape) if each != number and size > 1]
    is_gate = is_op(user, Op.SUM) and axis.value.layout.shape[summed[0]] not in sizes  # It is the same along the sum.
    if (
        axis.value.layout.shape[summed[0]] == 1
        or is_gate
        or own == other == BATCH
        or _is_normalised_again(index, softmax)
    ):
        return
    if is_op(user, Op.CLASS_LOSS | Op.SELECT):
        is_fault = is_op(user, Op.CLASS_LOSS) or (is_op(softmax, Op.LOGARITHM) and other == CHANNEL)
        effect = "takes {} for the classes, so it scores numbers that are no distribution over them"
        if not is_fault:
            return
    else:
        ends = sources(recording, softmax.inputs()[0], ELEMENTWISE | MOVES)
        is_attention = any(is_op(op, Op.PRODUCT) and not any(v.name for v in op.inputs()) for _, op in ends if op)
        is_fault = other == POSITION and (own == BATCH or (is_attention and own in (POSITION, HEAD)))
        effect = "sums over {}, along which the weights do not add up to 1"
        if other != POSITION or is_op(softmax, Op.LOGARITHM) or in_library(softmax.file):
            return
    message = (
        f"{op_name(softmax)} is along {axis_name(roles, weights, number)} of {shape(weights)}, but {place(user)} "
        f"{effect.format(axis_name(roles, axis.value, summed[0]))}."
    )
    severity: Severity = "warning" if is_fault and not in_library(softmax.file) else "note"
    message += "" if is_fault else " That is normal where slots, clusters or capsules compete for each input."
    hint = "Take the softmax along the axis that is summed or scored, usually dim=-1."
    yield depends_on_input(recording, finding_at(recording, softmax, KIND, severity, message, hint))


def _is_normalised_again(index: DataflowIndex, softmax: Call) -> bool:
    """As in slot attention, the weighted sum may be divided by the sum of the weights afterwards."""
    sums = [user for user, _ in index.reached_from(softmax.outputs(), _CARRIES | Op.ADD) if is_op(user, Op.SUM)]
    totals = [value for each in sums for value in each.outputs()]
    return any(is_op(user, Op.DIVIDE) for user, _ in index.reached_from(totals, _CARRIES | Op.ADD | MOVES))


def _check_soft_labels(index: DataflowIndex, loss: Call) -> Iterator[Finding]:
    target = tensor_argument(loss, "target")
    if target is None or not target.layout.floating or len(target.layout.shape) < 3 or target.layout.numel > 16 * BLOCK:
        return
    if (labels := read(target)) is not None and not _sums_to_one(labels, 1) and _sums_to_one(labels, -1):
        message = (
            f"{op_name(loss)} takes axis 1 of {shape(target)} for the classes, but the target adds up to 1 along "
            "its last axis, and not along that one."
        )
        hint = "Move the classes to axis 1 with movedim(-1, 1), or flatten the axes before them."
        yield finding_at(index.recording, loss, KIND, "warning", message, hint)


def _sums_to_one(labels: torch.Tensor, axis: int) -> bool:
    return bool(((labels.sum(axis, dtype=torch.float32) - 1).abs() < 1e-2).all())


def _check_positions(index: DataflowIndex) -> Iterator[Finding]:
    roles, recording = index.roles, index.recording
    for found in encodings(index):
        along = roles.sequences.keys() | roles.pooled
        runs = [origin for origin in found.constant_along if origin in along and roles.input_axis.get(origin)]
        if roles.input_axis.get(found.origin) == 0 and found.origin not in along and runs:
            yield _along_batch(index, found.counter, found.data, found.user)
    for lookup in (op for op in index.ops if is_op(op, Op.EMBEDDING)):
        indices = tensor_argument(lookup, "input")
        for value, op in sources(recording, indices, ELEMENTWISE) if indices else ():
            is_count = op and is_op(op, Op.COUNTING) and len(value.layout.shape) == 2
            if op and is_count and [roles.role(value, axis) for axis in reduced_axes(op)] == [BATCH]:
                yield _along_batch(index, op, value, lookup)


def _along_batch(index: DataflowIndex, counter: Call, data: Value, user: Call) -> Finding:
    message = (
        f"{op_name(counter)} counts along the batch of {shape(data)}, and {place(user)} takes that for the position. "
        "So a sample's positions depend on its row in the batch, and not on their order."
    )
    hint = "Count along the sequence axis. With the batch first, that is size(1), and not size(0) or len()."
    return depends_on_input(index.recording, finding_at(index.recording, counter, KIND, "warning", message, hint))
