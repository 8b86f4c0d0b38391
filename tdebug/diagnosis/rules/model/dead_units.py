"""dead-units: ReLUs that give 0 for every input, and saturated sigmoids and tanhs."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tdebug.diagnosis.analysis.dataflow import DataflowIndex, in_library
from tdebug.diagnosis.analysis.lineage import lineage, sources
from tdebug.diagnosis.analysis.op_table import LAYERS, Op
from tdebug.diagnosis.analysis.ops import argument, facts, is_op, tensor_argument
from tdebug.diagnosis.analysis.reading import blocks, count_where, read, widened
from tdebug.diagnosis.messages import count, depends_on_input, figure, finding_at, place, profile
from tdebug.diagnosis.rule import Context, Rule, if_downstream
from tdebug.diagnosis.rules.model.no_gradient import add_zero_gradients
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

KIND = "dead-units"
DEAD_SHARE = 0.9
MANY_UNITS = 16  # Fewer can all be off by chance.
MANY_ROWS = 32
MARGIN = 4  # Standard deviations between a unit's mean input and 0.
SATURATED_SHARE = 0.95
_BETWEEN = Op.COPY | Op.ADD | Op.DROPOUT | Op.POOL


def check(context: Context) -> Iterator[Finding]:
    index, unread = context.index, ""
    found: dict[tuple[str, int | None], Finding | None] = {}
    for op in index.ops:
        # A hinge in a loss is meant to be zero, so only what follows a layer counts.
        layer = _layer_before(index.recording, op) if _is_activation(index, op) else None
        if layer is None or found.get((layer.path, layer.line), True) is None:
            continue
        try:
            finding = (_saturated if facts(op).saturation else _switched_off)(index, op, layer)
        except Refusal as refusal:
            finding, unread = None, f"the values at {place(op)} cannot be read: {refusal}"
        # A layer that fires in any of its calls is not dead.
        found[layer.path, layer.line] = finding and found.get((layer.path, layer.line), finding)
    yield from add_zero_gradients(index, [finding for finding in found.values() if finding])
    if unread:
        raise Refusal(unread)


RULE = Rule(KIND, check, causes=(KIND, "vanishing-gradient"), follows=if_downstream, several_per_line=True)


def _is_activation(index: DataflowIndex, op: Call) -> bool:
    if not (facts(op).saturation or is_op(op, Op.RECTIFIER | Op.CLAMP)):
        return False
    if not (op.module and op.inputs() and op.outputs()) or op.inputs()[0].layout.kind:
        return False
    # `clamp(min=0)` is a ReLU, unless it is one term among several, as in a hand-written loss.
    return not is_op(op, Op.CLAMP) or (argument(op, "min") == 0 and len(index.users[op.inputs()[0].id]) == 1)


def _layer_before(recording: Recording, op: Call) -> Call | None:
    def passes(step: Call) -> bool:
        return is_op(step, _BETWEEN) and not is_op(step, LAYERS)

    layers = (end for _, end in sources(recording, op.inputs()[0], passes) if end and is_op(end, LAYERS))
    return next((layer for layer in layers if any(value.name for value in layer.inputs())), None)


def _saturated(index: DataflowIndex, op: Call, layer: Call) -> Finding | None:
    """Only a hidden layer counts: an output is often rightly close to its limit."""
    before, edge = op.inputs()[0], facts(op).saturation
    total = before.layout.numel
    hidden = any(is_op(user, LAYERS) for user in index.users.get(op.outputs()[0].id, ()))
    if not hidden or total < MANY_UNITS * 4 or not before.edge:
        return None
    if before.stats and (before.stats.norm or 0) ** 2 < SATURATED_SHARE * total * edge**2:
        return None
    flat = count_where(before.read(), lambda block: block.abs() > edge)
    if flat < SATURATED_SHARE * total:
        return None
    message = (
        f"{op.name} after {place(layer)} is saturated: {flat:,} of {total:,} inputs are further than {edge} "
        "from 0, where almost no gradient passes."
    )
    hint = "Normalise the data, or make that layer's initial weights smaller."
    details = [f"{profile(before)}: the input of {op.name}"]
    return depends_on_input(index.recording, finding_at(index.recording, op, KIND, "warning", message, hint, details))


def _switched_off(index: DataflowIndex, op: Call, layer: Call) -> Finding | None:
    before, after = op.inputs()[0], op.outputs()[0]
    sizes, total = after.layout.shape, after.layout.numel
    if not sizes or not total:
        return None
    zeros = after.stats.zeros if after.stats else count_where(after.read(), torch.logical_not)
    if zeros < DEAD_SHARE * total:
        return None
    axis = 1 if is_op(layer, Op.CHANNELS_FIRST) and len(sizes) > 1 else len(sizes) - 1
    units, rows = sizes[axis], total // sizes[axis]
    dead = units if zeros == total else int((_unit_sums(after.read(), axis, torch.abs) == 0).sum())
    stats = before.summary()
    zero_initialised = stats is None or stats.min == stats.max == 0
    if dead < DEAD_SHARE * units or zero_initialised or (dead < units and rows < MANY_ROWS):
        return None
    sure = _is_sure(index, op, axis, dead)
    if in_library(layer.file):  # Trained layers can be very sparse: over 90% of T5's units are off on a short text.
        sure = sure and dead == units and rows >= MANY_ROWS
    severity: Severity = "warning" if sure else "note"
    message = f"{dead} of {count(units, 'unit')} after {place(layer)} gave 0 for all {count(rows, 'value')} each"
    message += ", and pass no gradient back." if sure else ". One batch cannot tell whether they ever fire."
    details = [f"{profile(before)}: the input of {op.name}"]
    bias = tensor_argument(layer, "bias")
    if bias and bias.name and (biases := bias.summary()) and (biases.mean or 0) < 0:
        details.append(f"The mean of {bias.name} is {figure(biases.mean)}.")
    hint = "Look at that layer's bias and initialisation and at the learning rate, or use LeakyReLU or GELU."
    return depends_on_input(index.recording, finding_at(index.recording, op, KIND, severity, message, hint, details))


def _is_sure(index: DataflowIndex, op: Call, axis: int, dead: int) -> bool:
    before = op.inputs()[0]
    units = before.layout.shape[axis]
    rows = before.layout.numel // units
    if dead < units:
        return units >= MANY_UNITS and _far_below(before, axis) >= DEAD_SHARE * units
    if units >= MANY_UNITS or (rows >= MANY_ROWS // 4 and _is_only_output(index, op)):
        return True
    return units >= MANY_UNITS // 2 and rows >= MANY_ROWS and _far_below(before, axis) == units


def _unit_sums(tensor: Tensor, axis: int, term: Callable[[Tensor], Tensor]) -> Tensor:
    """For each unit, the sum of a function of its values. `term` gets the units on its last axis."""
    total = torch.zeros(tensor.shape[axis], device=tensor.device)
    for block in blocks(tensor.movedim(axis, -1), whole_axes=1):
        total = total + term(widened(block)).reshape(-1, len(total)).sum(0)
    return total


def _far_below(before: Value, axis: int) -> int:
    tensor = read(before)
    if tensor is None:
        return 0
    rows = tensor.numel() // tensor.shape[axis]
    mean = _unit_sums(tensor, axis, lambda block: block / rows)
    variance = _unit_sums(tensor, axis, lambda block: (block - mean).square()) / (rows - 1)
    return int((mean + MARGIN * variance.sqrt() < 0).sum())


def _is_only_output(index: DataflowIndex, op: Call) -> bool:
    outputs = index.root_of[op.id].outputs()
    return len(outputs) == 1 and any(
        step is op for _, step in lineage(index.recording, outputs[0], Op.COPY | Op.RESHAPE)
    )
