"""batch-mixing: one sample's output depends on another sample."""

from collections.abc import Iterator

from tdebug.diagnosis.analysis.axes import reduced_axes
from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.analysis.lineage import sources
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, LAYERS, MOVES, Op
from tdebug.diagnosis.analysis.ops import argument, is_op, operands, uses_batch_statistics
from tdebug.diagnosis.experiments.crossing import Crossing
from tdebug.diagnosis.experiments.rerun import Rerun
from tdebug.diagnosis.experiments.samples import find_mixing
from tdebug.diagnosis.messages import depends_on_input, figure, finding_at, op_name, shape
from tdebug.diagnosis.rule import Context, Needs, Rule, if_downstream
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

KIND = "batch-mixing"


def check(context: Context) -> Iterator[Finding]:
    return context.for_each_rerun(lambda rerun: _check_root(context.index, rerun))


RULE = Rule(KIND, check, needs=Needs.RERUNS, follows=if_downstream)


def _check_root(index: DataflowIndex, rerun: Rerun) -> Iterator[Finding]:
    mixing, root = find_mixing(index, rerun), rerun.call
    if mixing is None:
        return
    crossing, batch = mixing.crossing, root.inputs()[mixing.guess.input]
    call = (crossing and crossing.call) or root
    if is_op(call, Op.ACROSS_BATCH) and uses_batch_statistics(call):
        return
    message = (
        f"The output for sample {mixing.guess.kept} of {shape(batch)} moves by up to {figure(mixing.change)} when "
        "only the other samples change."
    )
    if crossing and call is not root:
        what = "puts their elements into the wrong rows" if crossing.scrambles else "is where they first meet"
        message += f" {op_name(call)}{f' of {shape(call.inputs()[0])}' if call.inputs() else ''} {what}."
    fix = _fix(index, crossing, call, batch) if crossing else ""
    if not fix:
        message += " That is normal for all-pairs scores, batch statistics, and the nodes of a graph or set."
    hint = fix or "If axis 0 holds independent samples, look at the axes that this op works on."
    details = ["Axis 0 is taken to be the batch, as the output has as many rows."]
    finding = finding_at(index.recording, call, KIND, "warning" if fix else "note", message, hint, details)
    yield depends_on_input(index.recording, finding)


def _fix(index: DataflowIndex, crossing: Crossing, call: Call, batch: Value) -> str:
    """Empty unless the samples meet in a way that is seldom meant."""
    if crossing.scrambles:
        return "view and reshape keep the order of the elements: permute the batch axis to the front first."
    layer = index.recording.module_call(call)
    if (
        crossing.kinds & Op.SEQUENCE_FIRST
        and layer
        and any(len(value.layout.shape) > 2 for value in layer.inputs()[:1])
    ):
        return "It takes (sequence, batch, features): pass batch_first=True, or transpose the input."
    if crossing.kinds & Op.SOFTMAX and not _scores_pairs(index.recording, call):
        return "This softmax runs over the batch: choose the axis of the classes or keys, usually dim=-1."
    pools_a_set = crossing.kinds & Op.EXTREMUM and argument(call, "dim") == 0 and len(batch.layout.shape) == 2
    if crossing.kinds & Op.REDUCTION and not (pools_a_set or _is_meant(index, call, batch.layout.shape[0])):
        return "This reduces over the batch: give dim= the feature axes only, with keepdim=True."
    if crossing.kinds & Op.NORM and not crossing.kinds & Op.CHANNELS_FIRST:
        return "This normalises over the batch: leave axis 0 out."
    return ""


def _is_meant(index: DataflowIndex, reduction: Call, size: int) -> bool:
    """Whether it pools groups of samples, or its result is detached, kept in a buffer or appended as a feature."""
    given = reduction.inputs()[0].layout.shape if reduction.inputs() else ()
    if (len(given) > 2 and 1 < given[0] < size == given[0] * given[1]) or _is_batch_norm(index.recording, reduction):
        return True
    statistics = reduction.outputs()[:1]
    for value in statistics:  # It grows, for as long as nothing but the statistic goes in.
        for user in index.users.get(value.id, ()):
            if is_op(user, Op.STOP | Op.JOIN):
                return True
            if is_op(user, ELEMENTWISE | Op.REDUCTION | MOVES) and all(read in statistics for read in operands(user)):
                statistics += [made for made in user.outputs() if made not in statistics]
            elif is_op(user, Op.ADD) and any(_is_from_buffer(index.recording, read) for read in operands(user)):
                return True
    return False


def _is_batch_norm(recording: Recording, reduction: Call) -> bool:
    """Whether it is in a module that holds no layer, and takes a mean and a spread for each channel."""
    module = recording.module_call(reduction)
    ops = recording.children(module) if module and module.leaf else []
    statistics = [op for op in ops if is_op(op, Op.REDUCTION) and op.inputs()]
    has_spread = any(is_op(op, Op.VARIANCE) for op in ops) or len(statistics) > 1
    per_channel = all(len(reduced_axes(op)) == len(op.inputs()[0].layout.shape) - 1 for op in statistics)
    return has_spread and per_channel and not any(is_op(op, LAYERS | Op.EXTREMUM) for op in ops)


def _is_from_buffer(recording: Recording, value: Value) -> bool:
    ends = [end for end, _ in sources(recording, value, ELEMENTWISE)]
    return all(end.name and not end.layout.requires_grad for end in ends)


def _scores_pairs(recording: Recording, softmax: Call) -> bool:
    """Whether it takes a table that compares two sets of embeddings, which may be normalised either way."""
    for scores, op in sources(recording, softmax.inputs()[0], ELEMENTWISE) if softmax.inputs() else ():
        if op and is_op(op, Op.PRODUCT) and len(scores.layout.shape) == 2:
            factors = (end for value in op.inputs() for end, _ in sources(recording, value, Op.PERMUTE | Op.COPY))
            return not any(factor.name for factor in factors)
    return False
