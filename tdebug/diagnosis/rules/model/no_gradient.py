"""no-gradient: parameters that get no gradient, and the line that cut the graph."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from tdebug.diagnosis.analysis.dataflow import DataflowIndex, Weight, in_library
from tdebug.diagnosis.analysis.downstream import Downstream, Fate
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import facts, is_op
from tdebug.diagnosis.messages import finding_at, listing, op_name
from tdebug.diagnosis.rule import Context, Rule
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.graph import behind
from tdebug.recording.log import Call, Recording

KIND = "no-gradient"
_NO_GRAD = re.compile(r"no_grad|inference_mode|set_grad_enabled")
_REPARAMETRISE = "Draw the noise apart, as in mean + std * torch.randn_like(std), or use F.gumbel_softmax."
_IF_MEANT = "If that is meant, freeze them with requires_grad_(False)."


def check(context: Context) -> Iterator[Finding]:
    index = context.index
    if index.passes or not index.finished:  # A finished run with no backward pass may be this very fault.
        context.require_backward()
    starved = [weight for weight in index.weights.values() if weight.gradient is None or weight.norm == 0]
    if not starved:
        return
    flow = Downstream(index)
    by_cut: dict[tuple[str | None, int | None], list[tuple[Call, Weight]]] = defaultdict(list)
    unused: dict[bool, list[Weight]] = defaultdict(list)
    for weight in starved:
        root = index.root_of[weight.reader.id]
        if root.opaque or not root.grad_enabled or not _is_registered(index, weight):
            continue
        cut = flow.cut_of.get((weight.value.name, weight.value.storage))
        if cut is not None and (weight.gradient is None or is_op(cut, Op.FLAT)):
            by_cut[_grouping(index.recording, cut)].append((cut, weight))
        elif weight.gradient is None and index.finished:
            fate = flow.fate[weight.reader.id]
            if Fate.COUNTS not in fate:
                unused[not fate].append(weight)
    for pairs in by_cut.values():
        cut, weights = pairs[-1][0], [weight for _, weight in pairs]
        # A script detaches the result of a target network.
        if not (
            cut.module is None and is_op(cut, Op.STOP) and not index.finished and _is_copy_of_trained(index, weights)
        ):
            yield _describe_cut(index, flow, cut, weights)
    for dropped, weights in unused.items():
        yield _describe_unused(index, weights, dropped)


RULE = Rule(KIND, check)


def may_be_disproved(recording: Recording, finding: Finding) -> bool:
    """Whether it is a note that falls if a later pass gives those parameters a gradient. One of 0 would not do."""
    cut = recording.get(finding.call)
    is_bare_note = finding.kind == KIND and finding.severity == "note" and not finding.consequences
    return is_bare_note and cut is not None and not is_op(cut, Op.FLAT)


def add_zero_gradients(index: DataflowIndex, findings: list[Finding]) -> list[Finding]:
    """For a rule whose ops pass no gradient back: give its first warning the parameters that get none."""
    first = next((finding for finding in findings if finding.severity == "warning"), None)
    if first and (op := index.recording.get(first.call)):
        ends = [value.edge[0] for value in op.inputs()[:1] if value.edge]
        upstream = {node.leaf.name for node in behind(index.recording, ends) if node.leaf}
        if names := [w.value.name for w in index.weights.values() if w.value.name in upstream and w.norm == 0]:
            message = f"The gradient of {listing(names)} is exactly 0."
            first.consequences.append(finding_at(index.recording, op, KIND, "warning", message, ""))
    return findings


def _is_registered(index: DataflowIndex, weight: Weight) -> bool:
    return any(m.name == weight.root and weight.value.name in m.parameters for m in index.recording.models)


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


def _describe_cut(index: DataflowIndex, flow: Downstream, cut: Call, weights: list[Weight]) -> Finding:
    recording, fate = index.recording, flow.cut_fate[cut.id]
    how, hint = _mechanism(recording, cut)
    if cut.id in flow.rewrapped:
        how = f"{op_name(cut)} reads a result that was wrapped anew, as by nn.Parameter(x) or Variable(x)"
        hint = "Use the result itself."
    elif _is_selector(cut, fate):
        hint = "To train them, give their scores a loss of their own, or weigh what they choose by them."
    severity, doubt = _judge(index, cut, fate, weights)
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
    name = facts(cut).name
    if not cut.grad_enabled:
        file, line = _grouping(recording, cut)
        if file and line:
            return f"This runs under no_grad ({os.path.basename(file)}:{line})", "Move it out of the no_grad block."
        hint = "Look for no_grad in the caller. Use rsample(), not sample(), and checkpoint(use_reentrant=False)."
        return f"{op_name(cut)} runs with gradients off", hint
    if is_op(cut, Op.STOP):
        return f"{facts(cut).title} cuts the graph", "Remove it, and stay with torch ops from here on."
    if is_op(cut, Op.ESCAPE):
        taker = "A conversion to Python or NumPy" if cut.name.startswith("__") else f".{name}()"
        return f"{taker} takes the numbers out of the graph", "Keep it a tensor, and use torch ops on it."
    if is_op(cut, Op.FROM_DATA):
        return (
            f"torch.{name} copies the numbers into a tensor with no history",
            "Use torch.stack, torch.cat or .clone().",
        )
    if is_op(cut, Op.RANDOM):
        return f"Sampling with {name} has no derivative", _REPARAMETRISE
    soft = "Use a soft form such as softmax or sigmoid, or a straight-through estimator."
    if is_op(cut, Op.FLAT):
        return f"The derivative of {name} is 0 everywhere", soft
    if is_op(cut, Op.COMPARISON):
        return f"The comparison ({name}) has no derivative", soft
    whole = next((value.layout.dtype for value in cut.outputs() if not value.layout.floating), "")
    return f"The {whole + ' ' if whole else ''}result of {op_name(cut)} has no derivative", soft


def _is_selector(cut: Call, fate: Fate) -> bool:
    """Whether what was cut only chooses indices or a mask, in code that is written to expect no gradient."""
    return Fate.CONTINUOUS not in fate and (is_op(cut, Op.STOP) or not cut.grad_enabled or in_library(cut.file))


def _judge(index: DataflowIndex, cut: Call, fate: Fate, weights: list[Weight]) -> tuple[Severity, str]:
    """How sure it is that the cut is a mistake, and if not sure, why."""
    if not index.passes:
        if index.losses:
            return "error", "The loss has no gradient at all."
        floats = any(value.layout.floating for root in index.roots for value in root.outputs())
        if floats and cut.grad_enabled and not is_op(cut, Op.COMPARISON) and index.roots[0].training:
            return "warning", "No output has a gradient."
        return "note", "No output has a gradient, which is normal for inference."
    if not index.finished and cut.module is None:
        return "note", "Another loss may yet train them."
    if Fate.COMPARED in fate:
        return "note", "That is normal in a discriminator's step."
    if index.root_of[cut.id].training and not any(_is_training(index, weight) for weight in weights):
        return "note", "They are in eval mode, so they are probably frozen on purpose."
    if _is_selector(cut, fate):
        return "note", "They only choose indices or a mask, which would pass no gradient in any case."
    if is_op(cut, Op.ESCAPE | Op.FLAT | Op.FROM_DATA) or fate & (Fate.TRAINS | Fate.JOINS):
        return "warning", ""
    if Fate.PREDICTS in fate and not _is_copy_of_trained(index, weights):
        return "warning", ""
    if index.finished and all(weight.gradient is None for weight in index.weights.values()):
        return "warning", "No parameter has a gradient at all."
    return "note", "That is normal for a target, such as a teacher's or a moving average's."


def _is_training(index: DataflowIndex, weight: Weight) -> bool:
    call = index.recording.module_call(weight.reader)
    return call is None or call.training


def _is_copy_of_trained(index: DataflowIndex, weights: list[Weight]) -> bool:
    """Whether these are a copy of parameters that are being trained, as a momentum encoder's are."""

    def likeness(some: Iterable[Weight]) -> Counter[tuple[str, tuple[int, ...]]]:
        return Counter((facts(weight.reader).name, weight.value.layout.shape) for weight in some)

    return likeness(weights) <= likeness(weight for weight in index.weights.values() if weight.gradient is not None)


def _describe_unused(index: DataflowIndex, weights: list[Weight], dropped: bool) -> Finding:
    last, subject = weights[-1].reader, listing([weight.value.name for weight in weights])
    if not dropped:
        message = f"What is computed from {subject} does not reach the loss, so no gradient comes back."
        return finding_at(index.recording, last, KIND, "note", message, "Add a loss term, if they are to be trained.")
    # Without a real loss, the result may be kept in an attribute for one.
    sure = index.losses and not in_library(last.file) and last.grad_enabled and _is_training(index, weights[-1])
    message = f"What is computed from {subject} is never used, so no gradient comes back."
    hint = "Use the result, as in x = layer(x), or remove the call."
    return finding_at(index.recording, last, KIND, "warning" if sure else "note", message, hint)
