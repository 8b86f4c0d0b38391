"""double-softmax: probabilities that go into an op which expects raw scores."""

from collections.abc import Iterator

from tdebug.diagnosis.analysis.axes import Axis, class_axis, reduced_axes, source_axes
from tdebug.diagnosis.analysis.lineage import lineage, producer_of, sources
from tdebug.diagnosis.analysis.op_table import MOVES, Op
from tdebug.diagnosis.analysis.ops import data_operands, facts, is_op, tensor_argument
from tdebug.diagnosis.messages import finding_at, place, profile
from tdebug.diagnosis.rule import Context, Rule
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

KIND = "double-softmax"
_EXPECTS_SCORES = Op.EXPECTS_LOGITS | Op.EXPECTS_BINARY_LOGITS | Op.EXPECTS_LOG_PROBABILITIES
_KEEPS_PROBABILITIES = Op.COPY | MOVES | Op.JOIN | Op.DROPOUT | Op.CLAMP | Op.RECTIFIER | Op.CHOICE
_RESCALES = Op.ADD | Op.SUBTRACT | Op.MULTIPLY | Op.DIVIDE


def check(context: Context) -> Iterator[Finding]:
    recording = context.recording
    for op in context.index.ops:
        scores = tensor_argument(op, "input") if is_op(op, _EXPECTS_SCORES) else None
        if scores and (first := _source_of_probabilities(recording, op, scores)):
            yield _describe(recording, first, op, scores)


RULE = Rule(KIND, check)


def _passes(op: Call) -> bool:
    """Picking by index does not count: a router may take the softmax of its best few probabilities."""
    return is_op(op, _KEEPS_PROBABILITIES | _RESCALES) and not (facts(op).indices and len(op.inputs()) > 1)


def _source_of_probabilities(recording: Recording, op: Call, scores: Value) -> Call | None:
    """The softmax or sigmoid, if all of the scores come from such ops."""
    ends = [end for value, end in sources(recording, scores, _passes) if value.layout.numel > 1 or value.edge]
    ends = [end for end in ends if not is_op(end, Op.FACTORY)]
    wanted = Op.SIGMOID if is_op(op, Op.EXPECTS_BINARY_LOGITS) else Op.SOFTMAX
    if not ends or not all(is_op(end, wanted) and not is_op(end, Op.LOGARITHM) for end in ends):
        return None
    if any(is_op(step, _RESCALES) for _, step in lineage(recording, scores, _passes)):
        stats = scores.summary()  # Scaled out of this range, they can serve as scores again.
        if stats is None or not 0 <= (stats.min or 0) <= (stats.max or 0) <= 1.01:
            return None
    if is_op(op, Op.LOSS):
        return ends[0]
    # Another axis makes it rows and then columns, as in matching.
    axes = reduced_axes(op) if is_op(op, Op.REDUCTION) else [class_axis(op)]
    found = (_softmax_along(recording, op, Axis(scores, axis)) for axis in axes if axis is not None)
    return next(filter(None, found), None)


def _softmax_along(recording: Recording, reader: Call, axis: Axis) -> Call | None:
    while (op := producer_of(recording, axis.value, reader)) and _passes(op):
        earlier = [source for source in source_axes(op, axis) or () if source.value in data_operands(op)]
        if not earlier:
            return None
        reader, axis = op, max(earlier, key=lambda source: (source.value.edge is not None, source.value.layout.numel))
    return op if op and is_op(op, Op.SOFTMAX) and class_axis(op) == axis.number else None


def _describe(recording: Recording, first: Call, op: Call, scores: Value) -> Finding:
    name = facts(first).name
    if is_op(op, Op.EXPECTS_LOG_PROBABILITIES):
        effect, hint = "expects log-probabilities, not probabilities.", "Use log_softmax here."
    else:
        effect = "takes it for logits, as Categorical(logits=...) does"
        effect = effect if is_op(op, Op.REDUCTION) else f"applies {name} again"
        effect += ". The loss is flattened and learning is slow."
        hint = f"Remove this {name}, and pass the raw scores."
    details = [f"{profile(scores)}: what {op.name} received"]
    return finding_at(
        recording, first, KIND, "warning", f"This {name} feeds {place(op)}, which {effect}", hint, details
    )
