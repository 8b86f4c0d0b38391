"""batch-mixing: one sample's output depends on another sample."""

from collections.abc import Iterator

from tdebug.diagnosis.analysis.axes import reduced_axes
from tdebug.diagnosis.analysis.dataflow import DataflowIndex, in_library
from tdebug.diagnosis.analysis.lineage import sources
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, LAYERS, MOVES, Op
from tdebug.diagnosis.analysis.ops import argument, is_op, operands, uses_batch_statistics
from tdebug.diagnosis.analysis.paddings import paddings
from tdebug.diagnosis.analysis.positions import encodings
from tdebug.diagnosis.analysis.shifts import shifts
from tdebug.diagnosis.experiments.crossing import Crossing
from tdebug.diagnosis.experiments.rerun import Rerun
from tdebug.diagnosis.experiments.samples import find_mixing
from tdebug.diagnosis.messages import depends_on_input, figure, finding_at, op_name, place, shape
from tdebug.diagnosis.rule import Context, Needs, Rule, if_downstream
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

KIND = "batch-mixing"
_CAUSES = ("scrambled-reshape", "wrong-axis", "future-leak", "padding-leak")
_BATCH_FIRST = "It takes (sequence, batch, features): pass batch_first=True, or transpose the input."


def check(context: Context) -> Iterator[Finding]:
    return context.for_each_rerun(lambda rerun: _check_root(context.index, rerun))


RULE = Rule(KIND, check, needs=Needs.RERUNS, causes=_CAUSES, follows=if_downstream)


def _check_root(index: DataflowIndex, rerun: Rerun) -> Iterator[Finding]:
    mixing, root = find_mixing(index, rerun), rerun.call
    if mixing is None:
        yield from _runs_along_batch(index, root)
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


def _runs_along_batch(index: DataflowIndex, root: Call) -> Iterator[Finding]:
    """A sequence layer along axis 0 is right for sequence-first data, so the rest of the program has to decide."""
    roles = index.roles
    data = next(value for value in root.inputs() if len(value.layout.shape) > 1)
    layer = roles.sequences.get(roles.origin(data, 0))
    if layer is None or not is_op(layer, Op.SEQUENCE_FIRST) or in_library(layer.file) or 1 in data.layout.shape[:2]:
        return
    evidence = _why_batch_first(index, root, data)
    if evidence or data.layout.shape[0] < data.layout.shape[1]:
        message = (
            f"{layer.path or op_name(layer)} runs along axis 0 of {shape(data)}, so each row depends on the others."
        )
        message += (
            f" That axis is the batch, as {evidence}." if evidence else " That is right if axis 0 is the sequence."
        )
        finding = finding_at(index.recording, layer, KIND, "warning" if evidence else "note", message, _BATCH_FIRST)
        yield depends_on_input(index.recording, finding)


def _why_batch_first(index: DataflowIndex, root: Call, data: Value) -> str:
    roles, (rows, columns) = index.roles, data.layout.shape[:2]
    second = roles.origin(data, 1)
    if other := roles.sequences.get(second):
        return f"{place(other)} runs along axis 1"
    if encoding := next((each for each in encodings(index) if each.origin == second), None):
        return f"{place(encoding.counter)} counts positions along axis 1"
    if any(padding.data is data for padding in paddings(index, root)):
        return "the rows are padded along axis 1"
    if any(shift.input is data and shift.axis == 1 for found in shifts(index, root) for shift in found):
        return "the target is the input shifted along axis 1"
    if rows != columns and any(value.layout.shape == (rows,) and not value.layout.floating for value in root.inputs()):
        return "another input has one number for each row"
    for loss in (op for op in index.ops if is_op(op, Op.CLASS_LOSS) and rows < columns):
        scores = loss.inputs()[0]
        if len(scores.layout.shape) == 3 and roles.origin(scores, 0) == roles.origin(data, 0):
            return f"{place(loss)} takes it for that"
    return ""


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
        return _BATCH_FIRST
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
