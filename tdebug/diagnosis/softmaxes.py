"""A softmax that is applied twice, or over an axis of size 1."""

from tdebug.diagnosis.dataflow import (
    CONVOLUTIONS,
    COPIES,
    PERMUTES,
    PRODUCTS,
    REDUCTIONS,
    RESHAPES,
    SOFTMAXES,
    source_of,
    verb,
)
from tdebug.diagnosis.dead import starved_by
from tdebug.diagnosis.elements import softmax_axis
from tdebug.diagnosis.sizes import size_history, size_origin
from tdebug.diagnosis.survey import Survey, in_library
from tdebug.diagnosis.wording import depends_on_input, finding_at, place, profile, shape
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call

_UNCHANGED = COPIES | RESHAPES | PERMUTES | {"getitem", "dropout"}
# For each op, the one that must not come before it, and why.
_TWICE = {
    "cross_entropy": ("softmax", "applies log_softmax itself"),
    "log_softmax": ("softmax", "applies softmax again"),
    "softmax": ("softmax", "applies softmax again"),
    "logsumexp": ("softmax", "takes it for logits, as Categorical(logits=...) does"),
    "nll_loss": ("softmax", "expects log-probabilities"),
    "binary_cross_entropy_with_logits": ("sigmoid", "applies sigmoid itself"),
}


def double_softmaxes(survey: Survey) -> list[Finding]:
    found = []
    for op in survey.ops:
        name = verb(op)
        if name not in _TWICE or not op.inputs():
            continue
        wrong, why = _TWICE[name]
        scores, first = source_of(survey.recording, op.inputs()[0], _UNCHANGED)
        if first is None or verb(first) != wrong:
            continue
        if name in SOFTMAXES and (scores is not op.inputs()[0] or softmax_axis(first) != softmax_axis(op)):
            continue  # Rows and then columns, as in matching.
        message = f"This {wrong} feeds {place(op)}, which {why}. The loss is flattened and learning is slow."
        if name == "nll_loss":
            message = f"This softmax feeds {place(op)}, which {why}, not probabilities."
        hint = "Use log_softmax here." if name == "nll_loss" else f"Remove this {wrong}, and pass the raw scores."
        details = [f"{profile(op.inputs()[0])}: what {op.name} received"]
        found.append(finding_at(survey.recording, first, "double-softmax", "warning", message, hint, details))
    return found


def degenerate_softmaxes(survey: Survey) -> list[Finding]:
    found: dict[tuple[str | None, int | None], Finding | None] = {}
    for op in survey.ops:
        if verb(op) in SOFTMAXES | {"cross_entropy"} and op.inputs() and not op.error:
            sizes = op.inputs()[0].layout.shape
            axis = softmax_axis(op) if verb(op) in SOFTMAXES else min(1, len(sizes) - 1) if sizes else None
            if axis is not None and sizes[axis] != 1:
                found[op.file, op.line] = None  # The size varies from call to call, as in decoding.
            elif axis is not None and (op.file, op.line) not in found:
                found[op.file, op.line] = _degenerate(survey, op, axis)
    findings = [finding for finding in found.values() if finding]
    if first := next((finding for finding in findings if finding.severity == "warning"), None):
        first.consequences += starved_by(survey, survey.recording.calls[first.call or 0])
    return findings


def _degenerate(survey: Survey, op: Call, axis: int) -> Finding | None:
    recording, scores = survey.recording, op.inputs()[0]
    history = size_history(recording, op, scores, axis)
    source, _, maker = history[-1]
    by_weights = bool(source.name) or (maker is not None and verb(maker) in CONVOLUTIONS | {"linear"} and axis > 0)
    by_weights = by_weights and not (maker and verb(maker) in CONVOLUTIONS and history[-1][1] != 1)
    attention = any(made and verb(made) in PRODUCTS for _, _, made in history)
    by_code = maker is not None and verb(maker) in REDUCTIONS | {"unsqueeze"} and not attention
    if not by_weights and in_library(op.file):
        return None
    constant = "1" if verb(op) == "softmax" else "0"
    message = f"{op.name} is over axis {axis} of {shape(scores)}, which has size 1, so its result is always {constant}."
    hint = "Choose the axis that holds the alternatives; for a single score, use sigmoid."
    if verb(op) == "cross_entropy":
        hint = "For a single score, use binary_cross_entropy_with_logits."
    details = [size_origin(recording, op, scores, axis)]
    if by_weights or by_code:
        return finding_at(recording, op, "degenerate-softmax", "warning", message, hint, details)
    message += " That is normal if this input has just one position."
    return depends_on_input(recording, finding_at(recording, op, "degenerate-softmax", "note", message, hint, details))
