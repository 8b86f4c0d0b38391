"""Why an op turned its operands into a NaN or Inf, and what usually mends it."""

import math

import torch

from tdebug.diagnosis.dataflow import CASTS, ELEMENTWISE, SOFTMAXES, argument, names, verb
from tdebug.diagnosis.elements import Index, element, softmax_row
from tdebug.diagnosis.wording import count, figure, op_name, shape
from tdebug.recording.log import Call
from tdebug.recording.values import Value

LOGARITHMS = names("log log2 log10 log1p xlogy logit")
MASKED_ROW = "Leave at least one position of every row unmasked, or mask with torch.finfo(dtype).min, not -inf."
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
_DOMAINS = {
    "acos": "[-1, 1]", "asin": "[-1, 1]", "atanh": "(-1, 1)", "erfinv": "(-1, 1)", "acosh": "[1, inf)",
    "logit": "(0, 1)",
}  # fmt: skip


def numbers_at(op: Call, index: Index | None) -> list[float]:
    """An elementwise op's operands at one element, in the order in which they are written."""
    if verb(op) not in ELEMENTWISE:
        return []
    given = [part for part in op.args if isinstance(part, Value | int | float) and not isinstance(part, bool)]
    found = [element(part, index) for part in given]
    known = [number for number in found if number is not None]
    return [] if len(known) < len(found) else known[::-1] if op.name.startswith("__r") else known


def formula(op: Call, numbers: list[float]) -> str:
    name, figures = verb(op), [figure(number) for number in numbers]
    if name in _SIGNS and len(figures) == 2:
        left = f"({figures[0]})" if name == "pow" and numbers[0] < 0 else figures[0]
        return f"{left} {_SIGNS[name]} {figures[1]}"
    return f"{name}({', '.join(figures)})"


def explain(op: Call, result: Value, index: Index | None) -> tuple[str, str]:
    """A reason and a hint. The reason is empty if none is known."""
    name, inputs, numbers = verb(op), op.inputs(), numbers_at(op, index)
    made = element(result, index)
    stated = f"{formula(op, numbers)} = {figure(made)}" if numbers and made is not None else ""
    if name in SOFTMAXES and (row := softmax_row(op, index)) is not None and bool((row == -math.inf).all()):
        return f"all {len(row)} scores of that row are -inf, and their {name} is 0/0", MASKED_ROW
    masked = any(value.layout.dtype == "bool" or not value.finite() for value in inputs[3:])
    if name in ("scaled_dot_product_attention", "multi_head_attention_forward") and masked and result.has_nan():
        return "probably its mask hides every key from some query", MASKED_ROW
    if "empty" in name:
        return "its memory is uninitialised", "Fill it before use, or make it with torch.zeros."
    if inputs and not inputs[0].layout.numel:
        return f"its input {shape(inputs[0])} is empty, so it is 0/0", "Handle the case in which nothing is selected."
    if name in names("std var std_mean var_mean") and inputs[0].layout.numel == result.layout.numel:
        return (
            f"it reduces an axis of size 1 of {shape(inputs[0])}, and the unbiased estimate divides by n - 1 = 0",
            "Give it at least two elements, or pass correction=0.",
        )
    if name in ("cross_entropy", "nll_loss") and (reason := _no_labels(op)):
        return reason, "Skip such a batch, or use reduction='sum' and divide by at least 1."
    if name in ("batch_norm", "instance_norm") and _negative(argument(op, 2, "running_var")):
        return "its running variance is negative", "Look at the checkpoint or the code that sets running_var."
    if name in LOGARITHMS and name != "logit":
        return stated, "Keep the argument positive with clamp_min(eps), or use log_softmax or logsigmoid."
    if name in _DOMAINS:
        return f"{stated}; its domain is {_DOMAINS[name]}".lstrip("; "), "Clamp the argument to just inside the domain."
    if name in ("sqrt", "rsqrt") or (name == "pow" and made is not None and math.isnan(made)):
        return stated, "Keep the argument positive, with clamp_min(eps)."
    if name in ("div", "reciprocal", "remainder", "fmod") and numbers[-1:] == [0]:
        return stated, "Keep the divisor away from 0: add an epsilon or use clamp_min(eps)."
    if name == "pow" and numbers[:1] == [0]:
        return stated, "Keep the base away from 0: add an epsilon or use clamp_min(eps)."
    if not all(value.finite() for value in inputs) or not all(map(math.isfinite, numbers)):
        return stated, "Apply the mask with masked_fill or torch.where, or use torch.finfo(dtype).min, not -inf."
    if not result.has_nan() and result.layout.dtype.startswith(("float", "bfloat")):
        return _overflow(op, result, formula(op, numbers) if numbers and name not in CASTS else "", numbers)
    return stated, f"Look at the operands of {op_name(op)}."


def _overflow(op: Call, result: Value, stated: str, numbers: list[float]) -> tuple[str, str]:
    dtype = result.layout.dtype
    limit = f"{figure(torch.finfo(getattr(torch, dtype)).max)}, the largest {dtype}"
    if dtype == "float16":
        hint = "Compute this part in float32 or bfloat16, or scale its operands down."
    elif verb(op).startswith("exp"):
        hint = "Subtract the maximum first, clamp the argument, or use softmax, logsumexp or softplus."
    else:
        hint = "Find where the operands grew so large: look at the inputs' scale, the weights and the learning rate."
    if numbers:
        return f"{stated or figure(numbers[0])} is beyond {limit}", hint
    return f"probably an overflow beyond {limit}", hint


def _no_labels(op: Call) -> str:
    labels, skipped = argument(op, 1, "target"), (op.kwargs or {}).get("ignore_index", -100)
    stats = labels.summary() if isinstance(labels, Value) else None
    if stats and stats.min == stats.max == skipped:
        return f"it averages over nothing, as ignore_index={skipped} covers its {count(labels.layout.numel, 'label')}"
    return ""


def _negative(value: object) -> bool:
    stats = value.summary() if isinstance(value, Value) else None
    return bool(stats and stats.min is not None and stats.min < 0)
