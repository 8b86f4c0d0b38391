"""vanishing-gradient: a gradient that shrinks layer after layer on its way back."""

import itertools
from collections import Counter
from collections.abc import Iterator

from tdebug.diagnosis.analysis.dataflow import DataflowIndex, Weight
from tdebug.diagnosis.analysis.magnitudes import ONSET, Suspect, is_gradual, suspects_behind, weights_by_root
from tdebug.diagnosis.analysis.norms import groups_of
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import facts, is_op
from tdebug.diagnosis.messages import MORE_VALUES, about_gradients, few_values, figure, finding_at, norm_finding
from tdebug.diagnosis.rule import Context, Rule
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.log import Call

KIND = "vanishing-gradient"
VANISHED = 1e-5  # The first layers' gradient as a share of the largest.
FADED = 1e-4  # Worth a note.
WIPED_OUT = 1e-9  # Too small for a deliberate scale such as LayerScale's, even in one step.


def check(context: Context) -> Iterator[Finding]:
    index = context.index
    context.require_backward()
    for weights in weights_by_root(index):
        if finding := _vanishing(index, [weight for weight in weights if len(weight.value.layout.shape) > 1]):
            yield about_gradients(index.recording, index.passes[-1], finding)


RULE = Rule(KIND, check)


def _vanishing(index: DataflowIndex, layers: list[Weight]) -> Finding | None:
    norms = [layer.norm or 0.0 for layer in layers]
    if len(norms) < 3:
        return None
    # The best gradient at or before each depth, so that one quiet side branch does not count.
    best = list(itertools.accumulate(norms, max))
    share = best[1 if len(norms) > 4 else 0] / best[-1]
    if share > (FADED if is_gradual(norms) else WIPED_OUT):
        return None
    severity: Severity = "warning" if share <= VANISHED else "note"
    peak = norms.index(best[-1])
    message = (
        f"The gradient's norm falls from {figure(norms[peak])} at {layers[peak].value.name} to {figure(norms[0])} at "
        f"{layers[0].value.name}."
    )
    if suspects := suspects_behind(index, layers[0].root, share, _damps):
        return norm_finding(index.recording, KIND, severity, message, suspects)
    onset = max(depth for depth in range(peak) if best[depth] * ONSET <= best[-1])
    message += f" From layer {onset + 1} of {len(layers)} ({layers[onset].value.name}) down,"
    message += " it is under a tenth of the largest."
    details = [f"That is a factor of {figure((norms[peak] / norms[0]) ** (1 / peak))} a layer, on average."]
    span = [facts(op) for op in index.ops if layers[0].reader.id < op.id < layers[peak].reader.id]
    saturating = Counter(known.name for known in span if known.saturation)
    details += [f"It passes through {name} {times} times." for name, times in saturating.items() if times > 1]
    hint = "Add normalisation or residual connections, use ReLU or GELU, or initialise with a larger gain."
    return finding_at(index.recording, layers[onset].reader, KIND, severity, message, hint, details)


def _damps(index: DataflowIndex, op: Call) -> Suspect | None:
    groups = groups_of(op) if is_op(op, Op.CENTRES) and op.outputs() else None
    gain = index.gain(op, op.inputs()[0]) if groups and groups.size == 2 else None
    if not gain or gain > 0.5:
        return None
    return Suspect(op, gain, f"{few_values(op, 2)}, which become about -1 and 1 whatever they were", MORE_VALUES)
