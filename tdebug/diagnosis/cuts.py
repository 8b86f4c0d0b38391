"""Parameters that get no gradient, and the line that cut the graph."""

import os
import re
from collections import defaultdict
from typing import Any

from tdebug.diagnosis.dataflow import COMPARISONS, ESCAPES, verb
from tdebug.diagnosis.downstream import FLAT, STOPS, Downstream, Fate
from tdebug.diagnosis.survey import Survey, Weight, in_library
from tdebug.diagnosis.wording import finding_at, listing, op_name
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.log import Call, Recording

KIND = "no-gradient"
_NO_GRAD = re.compile(r"no_grad|inference_mode|set_grad_enabled")
_IF_MEANT = "If that is meant, freeze them with requires_grad_(False)."


def cut_gradients(survey: Survey) -> list[Finding]:
    if not (survey.finished or any(this.done for this in survey.passes)) or not all(p.done for p in survey.passes):
        return []
    starved = [weight for weight in survey.weights.values() if weight.gradient is None or weight.norm == 0]
    if not starved:
        return []
    flow = Downstream(survey)
    by_cut: dict[tuple[str | None, int | None], list[tuple[Call, Weight]]] = defaultdict(list)
    unused: dict[bool, list[Weight]] = defaultdict(list)
    for weight in starved:
        root = survey.root_of[weight.reader.id]
        if root.opaque or not root.grad_enabled or not _registered(survey, weight):
            continue
        cut = flow.cut_of.get(weight.value.name)
        if cut is not None and (weight.gradient is None or verb(cut) in FLAT):
            by_cut[_grouping(survey.recording, cut)].append((cut, weight))
        elif weight.gradient is None and survey.finished:
            fate = flow.fate[weight.reader.id]
            if Fate.COUNTS not in fate:
                unused[not fate].append(weight)
    found = [_cut(survey, flow, pairs[-1][0], [weight for _, weight in pairs]) for pairs in by_cut.values()]
    return found + [_unused(survey, weights, dropped) for dropped, weights in unused.items()]


def _registered(survey: Survey, weight: Weight) -> bool:
    return any(m.name == weight.root and weight.value.name in m.parameters for m in survey.recording.models)


def _outermost_without_grad(recording: Recording, cut: Call) -> Call:
    return [call for call in recording.stack(cut) if not call.grad_enabled][-1]


def _grouping(recording: Recording, cut: Call) -> tuple[str | None, int | None]:
    """The place of a cut. All the ops under one `no_grad` share its line."""
    if cut.grad_enabled:
        return cut.file, cut.line
    call = _outermost_without_grad(recording, cut)
    lines, indent = recording.source_lines(call.file)[: call.line or 0], 1 << 30
    for number in range(len(lines), 0, -1):
        text = lines[number - 1]
        depth = len(text) - len(text.lstrip())
        if text.strip() and (depth < indent or (depth == indent and text.lstrip().startswith("@"))):
            indent = depth
            if _NO_GRAD.search(text):
                return call.file, number
    return call.file, None


def _cut(survey: Survey, flow: Downstream, cut: Call, weights: list[Weight]) -> Finding:
    recording, fate = survey.recording, flow.cut_fate[cut.id]
    how, hint = _mechanism(recording, cut)
    if cut.id in flow.rewrapped:
        how = f"{op_name(cut)} reads a result that was wrapped anew, as by nn.Parameter(x) or Variable(x)"
        hint = "Use the result itself."
    severity, doubt = _judge(survey, cut, fate, weights)
    message = f"{how}, so no gradient reaches {listing([weight.value.name for weight in weights])}."
    # The line that turned gradients off, or wrapped the result, belongs to the module around the call.
    call = cut if cut.grad_enabled else _outermost_without_grad(recording, cut)
    if cut.id in flow.rewrapped and cut.module and cut.module.builtin:
        call = recording.module_call(cut) or cut
    finding = finding_at(recording, call, KIND, severity, f"{message} {doubt}".strip(), f"{hint} {_IF_MEANT}")
    if (holder := recording.get(call.parent)) and holder.module:
        finding.module, finding.classes = holder.path, holder.module.classes
    return finding


def _mechanism(recording: Recording, cut: Call) -> tuple[str, str]:
    name = verb(cut)
    if not cut.grad_enabled:
        file, line = _grouping(recording, cut)
        if file and line:
            return f"This runs under no_grad ({os.path.basename(file)}:{line})", "Move it out of the no_grad block."
        hint = "Look for no_grad in the caller. Use rsample(), not sample(), and checkpoint(use_reentrant=False)."
        return f"{op_name(cut)} runs with gradients off", hint
    if name in STOPS:
        return f".{name}{'()' * (name == 'detach')} cuts the graph", "Remove it, and stay with torch ops from here on."
    if cut.name in ESCAPES:
        taker = "A conversion to Python or NumPy" if cut.name.startswith("__") else f".{name}()"
        return f"{taker} takes the numbers out of the graph", "Keep it a tensor, and use torch ops on it."
    if name in ("tensor", "new_tensor", "as_tensor"):
        return (
            f"torch.{name} copies the numbers into a tensor with no history",
            "Use torch.stack, torch.cat or .clone().",
        )
    if name == "normal":
        return "torch.normal has no derivative", "Write it as mean + std * torch.randn_like(std)."
    soft = "Use a soft form such as softmax or sigmoid, or a straight-through estimator."
    if name in FLAT:
        return f"The derivative of {name} is 0 everywhere", soft
    if name in COMPARISONS:
        return f"The comparison ({name}) has no derivative", soft
    whole = next((value.layout.dtype for value in cut.outputs() if not value.layout.floating), "")
    return f"The {whole + ' ' if whole else ''}result of {op_name(cut)} has no derivative", soft


def _judge(survey: Survey, cut: Call, fate: Fate, weights: list[Weight]) -> tuple[Severity, str]:
    """How sure it is that the cut is a mistake, and if not sure, why."""
    if not survey.passes:
        if survey.losses:
            return "error", "The loss has no gradient at all."
        floats = any(value.layout.floating for root in survey.roots for value in root.outputs())
        if floats and cut.grad_enabled and verb(cut) not in COMPARISONS and survey.roots[0].training:
            return "warning", "No output has a gradient."
        return "note", "No output has a gradient, which is normal for inference."
    if not survey.finished and cut.module is None:
        return "note", "Another loss may yet train them."
    if Fate.COMPARED in fate:
        return "note", "That is normal in a discriminator's step."
    if survey.root_of[cut.id].training and not any(_training(survey, weight) for weight in weights):
        return "note", "They are in eval mode, so they are probably frozen on purpose."
    if cut.name in ESCAPES or verb(cut) in FLAT | {"tensor"} or fate & (Fate.TRAINS | Fate.JOINS):
        return "warning", ""
    if Fate.PREDICTS in fate and not _mirrored(survey, weights):
        return "warning", ""
    if survey.finished and all(weight.gradient is None for weight in survey.weights.values()):
        return "warning", "No parameter has a gradient at all."
    return "note", "That is normal for a target, such as a teacher's or a moving average's."


def _training(survey: Survey, weight: Weight) -> bool:
    call = survey.recording.module_call(weight.reader)
    return call is None or call.training


def _mirrored(survey: Survey, weights: list[Weight]) -> bool:
    """Whether these are a copy of parameters that are being trained, as a momentum encoder's are."""

    def likeness(weight: Weight) -> Any:
        return weight.value.name.partition(".")[2], weight.value.layout.shape

    trained = {likeness(weight) for weight in survey.weights.values() if weight.gradient is not None}
    return all(likeness(weight) in trained for weight in weights)


def _unused(survey: Survey, weights: list[Weight], dropped: bool) -> Finding:
    last, subject = weights[-1].reader, listing([weight.value.name for weight in weights])
    if not dropped:
        message = f"What is computed from {subject} does not reach the loss, so no gradient comes back."
        return finding_at(survey.recording, last, KIND, "note", message, "Add a loss term, if they are to be trained.")
    # Without a real loss, the result may be kept in an attribute for one.
    sure = survey.losses and not in_library(last.file) and last.grad_enabled and _training(survey, weights[-1])
    message = f"What is computed from {subject} is never used, so no gradient comes back."
    hint = "Use the result, as in x = layer(x), or remove the call."
    return finding_at(survey.recording, last, KIND, "warning" if sure else "note", message, hint)
