"""Why an op turned its operands into a NaN or Inf, and what usually fixes it."""

import math
from dataclasses import dataclass

import torch

from tdebug.diagnosis.analysis.elements import element, softmax_row
from tdebug.diagnosis.analysis.lineage import lineage, sources
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, MOVES, Op
from tdebug.diagnosis.analysis.ops import argument, facts, is_op, is_reflected, tensor_argument
from tdebug.diagnosis.analysis.reading import Index
from tdebug.diagnosis.messages import count, figure, op_name, place, shape
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

MASKED_ROW = "Leave at least one position of every row unmasked, or mask with torch.finfo(dtype).min, not -inf."
_NO_LABELS = "Check how the labels are masked. Skip such a batch, or use reduction='sum' and divide by at least 1."
_NO_SELECTION = "Handle the case in which nothing is selected."

Advice = tuple[str, str]  # A reason, which is empty if none is known, and a hint.


@dataclass
class BadElement:
    """One NaN or Inf in an op's result."""

    op: Call
    result: Value
    index: Index | None
    numbers: list[float]  # The operands' at that place, if they are known.
    made: float | None

    @property
    def equation(self) -> str:
        known = self.numbers and self.made is not None
        return f"{formula(self.op, self.numbers)} = {figure(self.made)}" if known else ""


def numbers_at(op: Call, index: Index | None) -> list[float]:
    """An elementwise op's operands at one element, in the order in which they are written."""
    if not is_op(op, ELEMENTWISE):
        return []
    given = [part for part in op.args if isinstance(part, Value | int | float) and not isinstance(part, bool)]
    known = [number for part in given if (number := element(part, index)) is not None]
    if len(known) < len(given):
        return []
    return known[::-1] if is_reflected(op) else known


def formula(op: Call, numbers: list[float]) -> str:
    known, figures = facts(op), [figure(number) for number in numbers]
    if known.symbol and len(figures) == 2:
        left = f"({figures[0]})" if is_op(op, Op.POWER) and numbers[0] < 0 else figures[0]
        return f"{left} {known.symbol} {figures[1]}"
    return f"{known.name}({', '.join(figures)})"


def explain(recording: Recording, op: Call, result: Value, index: Index | None) -> Advice:
    bad = BadElement(op, result, index, numbers_at(op, index), element(result, index))
    advice = _masked_row(bad) or _too_few_elements(recording, bad) or _bad_state(op) or _outside_domain(bad)
    if advice:
        return advice
    if not all(value.finite() for value in op.inputs()) or not all(map(math.isfinite, bad.numbers)):
        return bad.equation, "Apply the mask with masked_fill or torch.where, or use torch.finfo(dtype).min, not -inf."
    if not result.has_nan() and result.layout.dtype.startswith(("float", "bfloat")):
        return _overflow(bad)
    return bad.equation, f"Look at the operands of {op_name(op)}."


def _masked_row(bad: BadElement) -> Advice | None:
    op = bad.op
    if is_op(op, Op.SOFTMAX) and (row := softmax_row(op, bad.index)) is not None and bool((row == -math.inf).all()):
        return f"all {len(row)} scores of that row are -inf, and their {facts(op).name} is 0/0", MASKED_ROW
    if is_op(op, Op.ATTENTION) and bad.result.has_nan():
        masks = filter(None, (tensor_argument(op, name) for name in ("attn_mask", "key_padding_mask")))
        if any(mask.layout.dtype == "bool" or not mask.finite() for mask in masks):
            return "probably its mask hides every key from some query", MASKED_ROW
    return None


def _too_few_elements(recording: Recording, bad: BadElement) -> Advice | None:
    op = bad.op
    if not op.inputs() or is_op(op, Op.FACTORY):
        return None
    first = op.inputs()[0]
    if not first.layout.numel:
        return f"its input {shape(first)} is empty, so it is 0/0", _NO_SELECTION
    if is_op(op, Op.VARIANCE) and first.layout.numel == bad.result.layout.numel:
        reason = f"it reduces an axis of size 1 of {shape(first)}, and the unbiased estimate divides by n - 1 = 0"
        return reason, "Give it at least two elements, or pass correction=0."
    if ignored := _ignored_labels(op):
        return f"it averages over nothing, as {ignored}", _NO_LABELS
    return _mean_of_nothing(recording, bad) if is_op(op, Op.DIVIDE) and bad.numbers in ([0, 0], []) else None


def _mean_of_nothing(recording: Recording, bad: BadElement) -> Advice | None:
    """A sum that is divided by a count of 0. An epsilon would only hide that there was nothing to average."""
    dividend, *divisor = bad.op.inputs()
    for _, op in lineage(recording, dividend, ELEMENTWISE | MOVES | Op.REDUCTION | Op.JOIN):
        if op and (ignored := _ignored_labels(op)) and bad.result.has_nan():
            return f"0 / 0 is a mean over nothing, as in {place(op)} {ignored}", _NO_LABELS
    counted = [found for value in divisor for found, _ in sources(recording, value, Op.COPY | Op.SUM | MOVES)]
    if bad.numbers and counted and all(value.layout.dtype == "bool" for value in counted):
        return "0 / 0 is a mean over nothing, as its mask selects no element", _NO_SELECTION
    return None


def _ignored_labels(op: Call) -> str:
    labels = tensor_argument(op, "target") if is_op(op, Op.CLASS_LOSS) else None
    stats = labels.summary() if labels else None
    if labels and stats and stats.min == stats.max == (skipped := argument(op, "ignore_index", -100)):
        return f"ignore_index={skipped} covers its {count(labels.layout.numel, 'label')}"
    return ""


def _bad_state(op: Call) -> Advice | None:
    if is_op(op, Op.UNINITIALISED):
        return "its memory is uninitialised", "Fill it before use, or make it with torch.zeros."
    variance = tensor_argument(op, "running_var")
    if variance and (stats := variance.summary()) and (stats.min or 0) < 0:
        return "its running variance is negative", "Look at the checkpoint or the code that sets running_var."
    return None


def _outside_domain(bad: BadElement) -> Advice | None:
    op, equation = bad.op, bad.equation
    if is_op(op, Op.LOGARITHM) and not is_op(op, Op.SOFTMAX):
        return equation, "Keep the argument positive with clamp_min(eps), or use log_softmax or logsigmoid."
    if domain := facts(op).domain:
        return f"{equation}; its domain is {domain}".lstrip("; "), "Clamp the argument to just inside the domain."
    if is_op(op, Op.ROOT) or (is_op(op, Op.POWER) and bad.made is not None and math.isnan(bad.made)):
        return equation, "Keep the argument positive, with clamp_min(eps)."
    if is_op(op, Op.DIVIDE) and bad.numbers[-1:] == [0]:
        return equation, "Keep the divisor away from 0: add an epsilon or use clamp_min(eps)."
    if is_op(op, Op.POWER) and bad.numbers[:1] == [0]:
        return equation, "Keep the base away from 0: add an epsilon or use clamp_min(eps)."
    return None


def _overflow(bad: BadElement) -> Advice:
    dtype = bad.result.layout.dtype
    limit = f"{figure(torch.finfo(getattr(torch, dtype)).max)}, the largest {dtype}"
    if dtype == "float16":
        hint = "Compute this part in float32 or bfloat16, or scale its operands down."
    elif is_op(bad.op, Op.EXPONENTIAL):
        hint = "Subtract the maximum first, clamp the argument, or use softmax, logsumexp or softplus."
    else:
        hint = "Find where the operands grew so large: look at the inputs' scale, the weights and the learning rate."
    if not bad.numbers:
        return f"probably an overflow beyond {limit}", hint
    subject = figure(bad.numbers[0]) if is_op(bad.op, Op.COPY) else formula(bad.op, bad.numbers)
    return f"{subject} is beyond {limit}", hint
