"""Explains an op that refused its operands' shapes: which axis disagrees, and which op gave it that size."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tdebug.diagnosis.dataflow import (
    ARITHMETIC,
    COMPARISONS,
    CONVOLUTIONS,
    ELEMENTWISE,
    argument,
    lineage,
    names,
    operands,
    verb,
)
from tdebug.diagnosis.sizes import MOVES, size_origin
from tdebug.diagnosis.wording import count, op_name, origin, place, shape
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value


@dataclass
class Explanation:
    message: str
    hint: str
    details: list[str] = field(default_factory=list)
    blame: Call | None = None  # Set when the line to mend is not the one that raised.


def explain_shapes(recording: Recording, call: Call) -> Explanation | None:
    if call.kind == "module":
        return _sequence_layer(recording, call)
    name = verb(call)
    rule = next((rule for verbs, rule in _RULES.items() if name in verbs), None)
    return rule(recording, call) if rule and call.inputs() else None


def _expects(recording: Recording, op: Call, value: Value, axis: int, wanted: int, noun: str) -> Explanation | None:
    sizes = value.layout.shape
    if not -len(sizes) <= axis < len(sizes) or sizes[axis] == wanted:
        return None
    axis %= len(sizes)
    layer = op.path if op.module and op.module.builtin and op.path else op_name(op)
    message = f"{layer} expects {count(wanted, noun)}, but axis {axis} of its input {shape(value)} has {sizes[axis]}."
    hint = f"Build {layer} for {count(sizes[axis], noun)}, or change what feeds it."
    if wanted in sizes[1:]:
        other = sizes.index(wanted, 1)
        hint = f"Axis {other} has size {wanted}: if that is the one meant, move it with x.movedim({other}, {axis})."
    return Explanation(message, hint, [size_origin(recording, op, value, axis)])


def _linear(recording: Recording, op: Call) -> Explanation | None:
    value, weight = argument(op, 0, "input"), argument(op, 1, "weight")
    if not (isinstance(value, Value) and isinstance(weight, Value) and weight.layout.shape):
        return None
    wanted, sizes = weight.layout.shape[-1], value.layout.shape
    found = _expects(recording, op, value, -1, wanted, "feature")
    if found and len(sizes) > 2 and math.prod(sizes[1:]) == wanted:
        found.hint = f"Flatten it first: x.flatten(1) has {wanted} features."
    return found


def _convolution(recording: Recording, op: Call) -> Explanation | None:
    value, weight = op.inputs()[0], argument(op, 1, "weight")
    if not isinstance(weight, Value) or len(weight.layout.shape) < 3:
        return None
    kernel, rank = weight.layout.shape, len(value.layout.shape)
    if rank not in (len(kernel), len(kernel) - 1):
        message = f"{op.name} takes {len(kernel)} axes (batch, channels, then space), but its input is {shape(value)}."
        return Explanation(message, "Add or remove an axis, with unsqueeze or flatten.")
    wanted = kernel[0] if "transpose" in op.name else kernel[1] * argument(op, 6, "groups", 1)
    found = _expects(recording, op, value, 1 - len(kernel), wanted, "channel")
    if found and rank < len(kernel) and wanted not in value.layout.shape[1:]:
        found.hint = f"With {rank} axes it is read as one sample. If the channel axis is missing, use x.unsqueeze(1)."
    if found or "transpose" in op.name:
        return found
    for axis in range(2 - len(kernel), 0):
        if value.layout.shape[axis] < kernel[axis]:
            message = f"Axis {rank + axis} of the input {shape(value)} is shorter than the kernel, {kernel[axis]}."
            hint = "Use a larger input, padding, or fewer strides and pools."
            return Explanation(message, hint, [size_origin(recording, op, value, axis)])
    return None


def _channel_norm(recording: Recording, op: Call) -> Explanation | None:
    value, *state = op.inputs()
    if (
        state
        and state[0].layout.shape
        and (found := _expects(recording, op, value, 1, state[0].layout.numel, "channel"))
    ):
        return found
    sizes = value.layout.shape
    if verb(op) == "batch_norm" and len(sizes) > 1 and value.layout.numel == sizes[1]:
        message = f"BatchNorm in training needs two values for each channel, but its input is {shape(value)}."
        hint = "Use a larger batch (drop_last=True), or call model.eval()."
        return Explanation(message, hint, [size_origin(recording, op, value, 0)])
    return None


def _layer_norm(recording: Recording, op: Call) -> Explanation | None:
    wanted = argument(op, 1, "normalized_shape")
    pairs = enumerate(wanted, -len(wanted)) if isinstance(wanted, tuple | list) else ()
    return next(filter(None, (_expects(recording, op, op.inputs()[0], *pair, "feature") for pair in pairs)), None)


def _sequence_layer(recording: Recording, call: Call) -> Explanation | None:
    state = call.state or {}
    weight = state.get("weight_ih_l0") or state.get("weight_ih") or state.get("in_proj_weight")
    if weight is None or not call.inputs():
        return None
    return _expects(recording, call, call.inputs()[0], -1, weight.layout.shape[1], "feature")


def _attention(recording: Recording, op: Call) -> Explanation | None:
    return _expects(recording, op, op.inputs()[0], -1, argument(op, 3, "embed_dim_to_check"), "feature")


def _same_shape(recording: Recording, op: Call) -> Explanation | None:
    scores, target = op.inputs()[0], argument(op, 1, "target")
    if not isinstance(target, Value) or scores.layout.shape == target.layout.shape:
        return None
    message = f"{op.name} needs scores and targets of one shape, but got {shape(scores)} and {shape(target)}."
    details = [f"{shape(value)} is {origin(recording, value, op)}." for value in (scores, target)]
    return Explanation(message, "Squeeze or reshape one of them to match the other.", details)


def _disagree(recording: Recording, op: Call, a: Value, i: int, b: Value, j: int, hint: str) -> Explanation:
    i, j = i % len(a.layout.shape), j % len(b.layout.shape)
    message = (
        f"{op_name(op)} cannot combine {shape(a)} with {shape(b)}: axis {i} of the first is {a.layout.shape[i]}, "
        f"and axis {j} of the second is {b.layout.shape[j]}."
    )
    return Explanation(message, hint, [size_origin(recording, op, a, i), size_origin(recording, op, b, j)])


def _product(recording: Recording, op: Call) -> Explanation | None:
    if len(op.inputs()) < 2 or not all(value.layout.shape for value in op.inputs()):
        return None
    a, b = op.inputs()[:2]
    inner = -2 if len(b.layout.shape) > 1 else -1
    if a.layout.shape[-1] == b.layout.shape[inner]:
        return _broadcast(recording, op, skip=2)
    flipped = a.layout.shape[-1] == b.layout.shape[-1]
    hint = "Transpose the second, with .transpose(-2, -1)." if flipped else "Make the two inner sizes equal."
    return _disagree(recording, op, a, -1, b, inner, hint)


def _broadcast(recording: Recording, op: Call, skip: int = 0) -> Explanation | None:
    for a, b in itertools.combinations(op.inputs()[:3], 2):
        for axis in range(-1 - skip, -1 - min(len(a.layout.shape), len(b.layout.shape)), -1):
            if len({a.layout.shape[axis], b.layout.shape[axis]} - {1}) > 1:
                hint = "Make the sizes equal, or add an axis of size 1: shapes are lined up from the right."
                return _disagree(recording, op, a, axis, b, axis, hint)
    return None


def _join(recording: Recording, op: Call) -> Explanation | None:
    first, *others = op.inputs()
    rank, along = len(first.layout.shape), argument(op, 1, "dim", 0)
    for other in others:
        if len(other.layout.shape) != rank:
            message = f"{op.name} cannot join {shape(first)} and {shape(other)}: they differ in their number of axes."
            return Explanation(message, "Add the missing axis with unsqueeze.")
        for axis in range(rank):
            free = verb(op) == "cat" and along in (axis, axis - rank)
            if first.layout.shape[axis] != other.layout.shape[axis] and not free:
                hint = "Pad or crop them to the same size, or join them along that axis with torch.cat."
                return _disagree(recording, op, first, axis, other, axis, hint)
    return None


def _reshape(recording: Recording, op: Call) -> Explanation | None:
    value = op.inputs()[0]
    asked = op.args[1] if len(op.args) == 2 and isinstance(op.args[1], tuple | list) else op.args[1:]
    if not asked or not all(isinstance(size, int) for size in asked):
        return None
    known, numel = math.prod(size for size in asked if size != -1), value.layout.numel
    if known and (numel % known if -1 in asked else numel != known):
        needs = f"a multiple of {known:,}" if -1 in asked else f"{known:,}"
        message = f"{op.name} cannot make {list(asked)} from {shape(value)}: it needs {needs} elements, not {numel:,}."
        odd = [axis for axis, size in enumerate(value.layout.shape) if size not in asked]
        details = list(dict.fromkeys(size_origin(recording, op, value, axis) for axis in odd))
        return Explanation(message, "Take the sizes from x.shape, or use x.flatten(1).", details)
    if verb(op) != "view" or value.layout.contiguous:
        return None
    chain = lineage(recording, value, MOVES | ELEMENTWISE | names("expand narrow select chunk split"))
    scrambler = next((m for _, m in chain if m and all(v.layout.contiguous for v in operands(m)[:1])), None)
    cause = place(scrambler) if scrambler else origin(recording, value, op)
    message = f"view cannot make {list(asked)} from {shape(value)}, which is not contiguous because of {cause}."
    hint = "Use .reshape(...), or .contiguous().view(...)."
    return Explanation(message, hint, [f"Its strides are {list(value.layout.stride or ())}."])


def _class_loss(recording: Recording, op: Call) -> Explanation | None:
    scores, labels = op.inputs()[0], argument(op, 1, "target")
    sizes = scores.layout.shape
    if not isinstance(labels, Value) or labels.layout.floating or len(sizes) < 2:
        return None
    wanted, given = (sizes[0], *sizes[2:]), labels.layout.shape
    if given == wanted:
        return None
    message = f"{op.name} takes axis 1 of {shape(scores)} as the classes"
    message += f", so it needs labels {list(wanted)}, not {list(given)}."
    if given == sizes[:-1]:
        return Explanation(message, "The classes are last: pass scores.flatten(0, -2) and labels.flatten().")
    if given[:1] != wanted[:1] and given:
        details = [size_origin(recording, op, value, 0) for value in (scores, labels)]
        return Explanation(message, "Give one label for each row of scores.", details)
    return Explanation(message, "Give class indices with no class axis: squeeze them, or take argmax of one-hot rows.")


_RULES: dict[frozenset[str], Callable[[Recording, Call], Explanation | None]] = {
    names("linear"): _linear,
    CONVOLUTIONS: _convolution,
    names("batch_norm instance_norm group_norm"): _channel_norm,
    names("layer_norm rms_norm"): _layer_norm,
    names("matmul mm bmm mv dot"): _product,
    ARITHMETIC | COMPARISONS | names("where masked_fill and or copy mse_loss l1_loss smooth_l1_loss"): _broadcast,
    names("multi_head_attention_forward"): _attention,
    names("binary_cross_entropy binary_cross_entropy_with_logits"): _same_shape,
    names("cat stack"): _join,
    names("view reshape"): _reshape,
    names("cross_entropy nll_loss"): _class_loss,
}
