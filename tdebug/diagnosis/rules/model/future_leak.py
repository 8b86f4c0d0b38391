"""future-leak: the target is the input shifted, and a scored position depends on what it should predict."""

from collections.abc import Iterator

from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.analysis.naming import Naming
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import is_op
from tdebug.diagnosis.experiments.future import find_future_leak
from tdebug.diagnosis.experiments.rerun import Rerun
from tdebug.diagnosis.messages import count, figure, finding_at, op_name, origin, place, shape
from tdebug.diagnosis.rule import Context, Needs, Rule
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call

KIND = "future-leak"
_FIXES = {
    Op.ATTENTION | Op.SOFTMAX: "Give it a causal mask, and check its polarity: True hides a key in "
    "MultiheadAttention and masked_fill, but shows it in scaled_dot_product_attention.",
    Op.CONVOLUTION | Op.POOL: "Pad only on the left, by (kernel size - 1) * dilation.",
    Op.NORM | Op.REDUCTION: "Take the statistics of each position by itself, as LayerNorm over the channels does.",
    Op.RECURRENT: "A layer that is bidirectional cannot be used to predict the next position.",
}


def check(context: Context) -> Iterator[Finding]:
    return context.for_each_rerun(lambda rerun: _check_root(context.index, rerun))


RULE = Rule(KIND, check, needs=Needs.RERUNS, causes=("padding-leak",))


def _check_root(index: DataflowIndex, rerun: Rerun) -> Iterator[Finding]:
    if (leak := find_future_leak(index, rerun)) is None:
        return
    recording, shift, call = index.recording, leak.shift, leak.culprit or rerun.call
    tokens = Naming(recording, index.roles, rerun.call).tokens() if shift.axis == 1 else []
    token = "".join(f" ({word!r} in the first sample)" for word in tokens[leak.position : leak.position + 1])
    message = (
        f"The scores up to position {leak.position}{token} move by up to {figure(leak.change)} when only what "
        "they are to predict, and what comes after that, changes. So the model can read its answers."
    )
    if leak.culprit:
        message += f" Information first flows backwards in {op_name(call)}."
    evidence = (
        f"The target of {place(shift.loss)} is {origin(recording, shift.input, rerun.call)}, {shape(shift.input)}, "
        f"shifted by {count(shift.steps, 'position')} along axis {shift.axis}."
    )
    yield finding_at(recording, call, KIND, "warning", message, _fix(call), [evidence])


def _fix(call: Call) -> str:
    general = "Let each position depend only on itself and those before it."
    return next((fix for kinds, fix in _FIXES.items() if is_op(call, kinds)), general)
