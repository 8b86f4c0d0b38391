"""degenerate-softmax: a softmax over an axis of size 1."""

from tdebug.diagnosis.analysis.axes import class_axis, consumed_axes, size_history
from tdebug.diagnosis.analysis.dataflow import DataflowIndex, in_library
from tdebug.diagnosis.analysis.op_table import MOVES, Op
from tdebug.diagnosis.analysis.ops import data_operands, is_op
from tdebug.diagnosis.messages import depends_on_input, finding_at, shape, size_origin
from tdebug.diagnosis.rule import Context, Rule
from tdebug.diagnosis.rules.model.no_gradient import add_zero_gradients
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call

KIND = "degenerate-softmax"
_CARRIES_WEIGHTS = Op.COPY | MOVES | Op.SCAN | Op.EXTREMUM | Op.DIVIDE | Op.DROPOUT | Op.CHOICE | Op.WRITE


def check(context: Context) -> list[Finding]:
    found: dict[tuple[str | None, int | None], Finding | None] = {}
    for op in context.index.ops:
        applies_softmax = is_op(op, Op.EXPECTS_LOGITS) and is_op(op, Op.SOFTMAX | Op.LOSS)
        if applies_softmax and not op.error and (axis := class_axis(op)) is not None:
            if op.inputs()[0].layout.shape[axis] != 1:
                found[op.file, op.line] = None  # The size varies from call to call, as in decoding.
            elif (op.file, op.line) not in found:
                found[op.file, op.line] = _describe(context.index, op, axis)
    return add_zero_gradients(context.index, [finding for finding in found.values() if finding])


RULE = Rule(KIND, check, causes=("vanishing-gradient",))


def _describe(index: DataflowIndex, op: Call, axis: int) -> Finding | None:
    recording, scores = index.recording, op.inputs()[0]
    history = size_history(recording, op, scores, axis)
    source, maker = history[-1]
    by_weights = bool(source.value.name) or (axis > 0 and is_op(maker, Op.LINEAR))
    by_weights = by_weights or (axis > 0 and source.number == 1 and is_op(maker, Op.CONVOLUTION))
    attention = any(is_op(step, Op.PRODUCT) for _, step in history)
    by_code = is_op(maker, Op.REDUCTION | Op.UNSQUEEZE) and not attention
    if not by_weights and in_library(op.file):
        return None
    constant = "0" if is_op(op, Op.LOGARITHM | Op.LOSS) else "1"
    message = f"{op.name} is over axis {axis} of {shape(scores)}, which has size 1, so its result is always {constant}."
    hint = "Choose the axis that holds the alternatives; for a single score, use sigmoid."
    if is_op(op, Op.LOSS):
        hint = "For a single score, use binary_cross_entropy_with_logits."
    details = [size_origin(recording, op, scores, axis)]
    if not (by_weights or by_code):
        message += " That is normal if this input has just one position."
        return depends_on_input(recording, finding_at(recording, op, KIND, "note", message, hint, details))
    if is_op(op, Op.SOFTMAX) and _weighs_alternatives(index, op, [step for _, step in history if step]):
        message += " That is normal for a mixture with one expert."
        return finding_at(recording, op, KIND, "note", message, hint, details)
    return finding_at(recording, op, KIND, "warning", message, hint, details)


def _weighs_alternatives(index: DataflowIndex, softmax: Call, before: list[Call]) -> bool:
    """Whether its result scales other tensors, and the code picks from or sums over the one alternative."""
    carriers = list(index.reached_from(softmax.outputs(), _CARRIES_WEIGHTS))
    products = [op for op, _ in carriers if is_op(op, Op.MULTIPLY | Op.PRODUCT) and len(data_operands(op)) > 1]
    after = index.reached_from([value for op in products for value in op.outputs()], Op.COPY | Op.RESHAPE)
    sums = [(op, value) for op, value in after if is_op(op, Op.SUM)]
    choices = [(op, op.inputs()[0]) for op in before if is_op(op, Op.SCAN)]
    sizes = (
        value.layout.shape[axis] for op, value in [*choices, *carriers, *sums] for axis in consumed_axes(op, value)
    )
    return bool(products) and 1 in sizes
