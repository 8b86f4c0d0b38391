"""padding-leak: the program says what is padding, and a sample's result still depends on it."""

from collections.abc import Iterator

from tdebug.diagnosis.analysis.dataflow import DataflowIndex, in_library
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import is_op
from tdebug.diagnosis.experiments.padding import find_padding_leak
from tdebug.diagnosis.experiments.rerun import Rerun
from tdebug.diagnosis.messages import count, depends_on_input, figure, finding_at, op_name
from tdebug.diagnosis.rule import Context, Needs, Rule
from tdebug.protocol.views import Finding, Severity

KIND = "padding-leak"
_FIXES = {
    Op.ATTENTION | Op.SOFTMAX: "Give it the padding mask, and check its polarity.",
    Op.EXTREMUM: "Fill the padded positions with -inf first.",
    Op.REDUCTION: "Multiply by the mask, sum, and divide by the number of real positions.",
    Op.RECURRENT: "Pack the input with pack_padded_sequence.",
    Op.SELECT: "Take each sample's last real position, as in h[torch.arange(len(h)), lengths - 1].",
    Op.CONVOLUTION | Op.POOL: "Set the padded positions to 0 before it, and leave them out of any pooling.",
}


def check(context: Context) -> Iterator[Finding]:
    return context.for_each_rerun(lambda rerun: _check_root(context.index, rerun))


RULE = Rule(KIND, check, needs=Needs.RERUNS)


def _check_root(index: DataflowIndex, rerun: Rerun) -> Iterator[Finding]:
    if (leak := find_padding_leak(index, rerun)) is None:
        return
    recording, root, call = index.recording, rerun.call, leak.culprit or rerun.call
    edit = "are cut off" if leak.trimmed else "hold other values"
    message = (
        f"The result for sample {leak.row} moves by up to {figure(leak.change)} when its "
        f"{count(leak.padded, 'padded position')} {edit}."
    )
    if leak.culprit:
        message += f" The padding first reaches it in {op_name(call)}."
    severity: Severity = "warning"
    if root.module and in_library(root.module.file) and not root.module.builtin and leak.is_told:
        severity, message = "note", message + " This installed model may have been trained that way."
    general = "Keep the padded positions out of whatever mixes positions."
    hint = next((fix for kinds, fix in _FIXES.items() if is_op(call, kinds)), general)
    finding = finding_at(recording, call, KIND, severity, message, hint, [f"The padding is {leak.evidence}."])
    finding.sample = leak.row
    yield depends_on_input(recording, finding)
