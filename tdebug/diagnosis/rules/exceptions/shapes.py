"""Explains an op that refused its operands' shapes: which axis disagrees, and which op gave it that size."""

import itertools
import math
from collections.abc import Callable

from tdebug.diagnosis.analysis.lineage import lineage, sources
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, MOVES, Axes, Op
from tdebug.diagnosis.analysis.ops import (
    argument,
    arguments,
    facts,
    is_op,
    is_reflected,
    operands,
    tensor_argument,
    uses_batch_statistics,
)
from tdebug.diagnosis.analysis.roles import AxisRoles
from tdebug.diagnosis.messages import axis_names, count, op_name, origin, place, shape, size_origin
from tdebug.diagnosis.rules.exceptions.explanation import Explanation
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

_NAME_THE_AXIS = "Give squeeze the axis to drop: with no argument it drops every axis of size 1, a batch of one too."


def explain_shapes(recording: Recording, call: Call) -> Explanation | None:
    if any(value.layout.stride is None for value in call.inputs()):
        return None  # Sparse and nested tensors have rules of their own.
    if call.kind == "module":
        found = _sequence_layer(recording, call)
    else:
        explain = next((explain for kinds, explain in _EXPLAINERS.items() if is_op(call, kinds)), None)
        found = explain(recording, call) if explain else None
    return found and _with_stray_squeeze(recording, call, found)


def explain_axis(recording: Recording, op: Call) -> Explanation | None:
    """An axis that the operand does not have."""
    if op.kind == "module" or op.error != "IndexError":
        return None
    value, named = op.inputs()[0], arguments(op)
    rank = max(1, len(value.layout.shape) + is_op(op, Op.UNSQUEEZE | Op.STACK))
    given = [named.get(name) for name in ("dim", "dims", "dim0", "dim1", "start_dim", "end_dim")]
    axes = [axis for part in given for axis in (part if isinstance(part, tuple | list) else [part])]
    for axis in axes:
        if type(axis) is int and not -rank <= axis < rank:
            message = f"{op_name(op)} was given axis {axis}, but {origin(recording, value, op)} is {shape(value)}."
            found = Explanation(message, "Look for a lost axis.", _rank_origins(recording, value))
            return _with_stray_squeeze(recording, op, found)
    return None


def describe_axes(recording: Recording, op: Call) -> list[str]:
    roles = AxisRoles(list(recording.stack(op))[-1].id).follow(recording)
    known = (value for value in dict.fromkeys(op.inputs()[:4]) if any(roles.names(value)))
    said = " and ".join(f"{shape(value)} is {axis_names(roles, value)}" for value in known)
    return [f"Going by the input's shape and the ops since, {said}."] if said else []


def _rank_origins(recording: Recording, value: Value) -> list[str]:
    """A sentence on the nearest op that changed how many axes a value has, if one did."""
    rank = len(value.layout.shape)

    def keeps_rank(op: Call) -> bool:
        return any(len(operand.layout.shape) == rank and not operand.name for operand in operands(op))

    for end, op in sources(recording, value, keeps_rank):
        if op and operands(op) and len(end.layout.shape) == rank and not operands(op)[0].name:
            change = f"which made {shape(end)} from {shape(operands(op)[0])}"
            return [f"The number of axes of {shape(value)} comes from {place(op)}, {change}."]
    return []


def _with_stray_squeeze(recording: Recording, call: Call, found: Explanation) -> Explanation:
    """A `squeeze()` that drops a batch of one breaks only a later op."""
    history = (op for value in call.inputs() for _, op in lineage(recording, value, lambda op: True))
    for op in history:
        if op and is_op(op, Op.SQUEEZE) and argument(op, "dim") is None and op.inputs()[0].layout.shape[:1] == (1,):
            before, after = op.inputs()[0], op.outputs()[0]
            found.message += f" The likely cause is {place(op)}, which made {shape(after)} from {shape(before)}."
            found.hint = _NAME_THE_AXIS
            break
    return found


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
    value, weight = tensor_argument(op, "input"), tensor_argument(op, "weight")
    if not (value and weight and weight.layout.shape):
        return None
    wanted, sizes = weight.layout.shape[-1], value.layout.shape
    found = _expects(recording, op, value, -1, wanted, "feature")
    if found and len(sizes) > 2 and math.prod(sizes[1:]) == wanted:
        found.hint = f"Flatten it first: x.flatten(1) has {wanted} features."
    return found


def _convolution(recording: Recording, op: Call) -> Explanation | None:
    value, weight = op.inputs()[0], tensor_argument(op, "weight")
    if weight is None or len(weight.layout.shape) < 3:
        return None
    kernel, rank = weight.layout.shape, len(value.layout.shape)
    if rank not in (len(kernel), len(kernel) - 1):
        message = f"{op.name} takes {len(kernel)} axes (batch, channels, then space), but its input is {shape(value)}."
        return Explanation(message, "Add or remove an axis, with unsqueeze or flatten.")
    wanted = kernel[0] if is_op(op, Op.TRANSPOSED) else kernel[1] * argument(op, "groups", 1)
    found = _expects(recording, op, value, 1 - len(kernel), wanted, "channel")
    if found and rank < len(kernel) and wanted not in value.layout.shape[1:]:
        found.hint = f"With {rank} axes it is read as one sample. If the channel axis is missing, use x.unsqueeze(1)."
    if found or is_op(op, Op.TRANSPOSED):
        return found
    for axis in range(2 - len(kernel), 0):
        if value.layout.shape[axis] + 2 * _padding(op, axis) < kernel[axis]:
            message = f"Axis {rank + axis} of the input {shape(value)} is shorter than the kernel, {kernel[axis]}."
            hint = "Use a larger input, padding, or fewer strides and pools."
            return Explanation(message, hint, [size_origin(recording, op, value, axis)])
    return None


def _padding(op: Call, axis: int) -> float:
    given = argument(op, "padding", 0)
    if isinstance(given, str):
        return math.inf if given == "same" else 0
    return int(given[max(axis, -len(given))] if isinstance(given, tuple | list) else given)


def _channel_norm(recording: Recording, op: Call) -> Explanation | None:
    value, *state = op.inputs()
    if (
        state
        and state[0].layout.shape
        and (found := _expects(recording, op, value, 1, state[0].layout.numel, "channel"))
    ):
        return found
    sizes = value.layout.shape
    if is_op(op, Op.ACROSS_BATCH) and uses_batch_statistics(op) and len(sizes) > 1 and value.layout.numel == sizes[1]:
        message = f"BatchNorm in training needs two values for each channel, but its input is {shape(value)}."
        hint = "Use a larger batch (drop_last=True), or call model.eval()."
        return Explanation(message, hint, [size_origin(recording, op, value, 0)])
    return None


def _layer_norm(recording: Recording, op: Call) -> Explanation | None:
    wanted = argument(op, "normalized_shape")
    pairs = enumerate(wanted, -len(wanted)) if isinstance(wanted, tuple | list) else ()
    return next(filter(None, (_expects(recording, op, op.inputs()[0], *pair, "feature") for pair in pairs)), None)


def _sequence_layer(recording: Recording, call: Call) -> Explanation | None:
    state = call.state or {}
    weight = state.get("weight_ih_l0") or state.get("weight_ih") or state.get("in_proj_weight")
    if weight is None or not call.inputs():
        return None
    return _expects(recording, call, call.inputs()[0], -1, weight.layout.shape[1], "feature")


def _attention(recording: Recording, op: Call) -> Explanation | None:
    wanted = argument(op, "embed_dim_to_check")
    return _expects(recording, op, op.inputs()[0], -1, wanted, "feature") if wanted else None


def _same_shape(recording: Recording, op: Call) -> Explanation | None:
    scores, target = op.inputs()[0], argument(op, "target")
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
    factors = [value for value in op.inputs() if value.layout.shape]
    if facts(op).axes is not Axes.MULTIPLIED or len(factors) != 2:
        return None
    a, b = factors[::-1] if is_reflected(op) else factors
    inner = -2 if len(b.layout.shape) > 1 else -1
    if a.layout.shape[-1] == b.layout.shape[inner]:
        return _broadcast(recording, op, skip=2)
    flipped = a.layout.shape[-1] == b.layout.shape[-1]
    hint = "Transpose the second, with .transpose(-2, -1)." if flipped else "Make the two inner sizes equal."
    return _disagree(recording, op, a, -1, b, inner, hint)


def _broadcast(recording: Recording, op: Call, skip: int = 0) -> Explanation | None:
    for a, b in itertools.combinations([] if is_op(op, Op.CAST) else op.inputs()[:3], 2):
        for axis in range(-1 - skip, -1 - min(len(a.layout.shape), len(b.layout.shape)), -1):
            if len({a.layout.shape[axis], b.layout.shape[axis]} - {1}) > 1:
                hint = "Make the sizes equal, or add an axis of size 1: shapes are lined up from the right."
                return _disagree(recording, op, a, axis, b, axis, hint)
    return None


def _join(recording: Recording, op: Call) -> Explanation | None:
    first, *others = op.inputs()
    rank, along = len(first.layout.shape), argument(op, "dim", 0)
    for other in others if facts(op).axes is not Axes.UNKNOWN else ():
        if len(other.layout.shape) != rank:
            message = f"{op.name} cannot join {shape(first)} and {shape(other)}: they differ in their number of axes."
            details = [line for value in (first, other) for line in _rank_origins(recording, value)]
            return Explanation(message, "Keep the lost axis, or add the missing one with unsqueeze.", details)
        for axis in range(rank):
            free = not is_op(op, Op.STACK) and along in (axis, axis - rank)
            if first.layout.shape[axis] != other.layout.shape[axis] and not free:
                hint = "Pad or crop them to the same size, or join them along that axis with torch.cat."
                return _disagree(recording, op, first, axis, other, axis, hint)
    return None


def _reshape(recording: Recording, op: Call) -> Explanation | None:
    value = op.inputs()[0]
    like = tensor_argument(op, "other")
    asked = like.layout.shape if like else argument(op, "size") or argument(op, "shape")
    if not isinstance(asked, tuple | list) or not all(isinstance(size, int) for size in asked):
        return None
    known, numel = math.prod(size for size in asked if size != -1), value.layout.numel
    if known and (numel % known if -1 in asked else numel != known):
        needs = f"a multiple of {known:,}" if -1 in asked else f"{known:,}"
        message = f"{op.name} cannot make {list(asked)} from {shape(value)}: it needs {needs} elements, not {numel:,}."
        odd = [axis for axis, size in enumerate(value.layout.shape) if size not in asked]
        details = list(dict.fromkeys(size_origin(recording, op, value, axis) for axis in odd))
        return Explanation(message, "Take the sizes from x.shape, or use x.flatten(1).", details)
    if not is_op(op, Op.VIEW_ONLY) or value.layout.contiguous:
        return None
    chain = lineage(recording, value, MOVES | ELEMENTWISE)
    strided = (step for made, step in chain if step and not made.layout.contiguous)
    first = next((step for step in strided if all(source.layout.contiguous for source in operands(step)[:1])), None)
    cause = place(first) if first else origin(recording, value, op)
    message = f"view cannot make {list(asked)} from {shape(value)}, which is not contiguous because of {cause}."
    hint = "Use .reshape(...), or .contiguous().view(...)."
    return Explanation(message, hint, [f"Its strides are {list(value.layout.stride or ())}."])


def _class_loss(recording: Recording, op: Call) -> Explanation | None:
    scores, labels = op.inputs()[0], argument(op, "target")
    sizes = scores.layout.shape
    if not isinstance(labels, Value) or len(sizes) < 2:
        return None
    if labels.layout.floating:
        return _same_shape(recording, op)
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


# The first that fits is used.
_EXPLAINERS: dict[Op, Callable[[Recording, Call], Explanation | None]] = {
    Op.LINEAR: _linear,
    Op.CONVOLUTION: _convolution,
    Op.CHANNELS_FIRST: _channel_norm,
    Op.NORM: _layer_norm,
    Op.PRODUCT: _product,
    ELEMENTWISE | Op.PAIRED: _broadcast,
    Op.ATTENTION: _attention,
    Op.SAME_SHAPE: _same_shape,
    Op.JOIN: _join,
    Op.RESHAPE: _reshape,
    Op.CLASS_LOSS: _class_loss,
}
