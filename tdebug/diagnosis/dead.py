"""Units that pass no gradient: ReLUs that are zero for every input, and saturated sigmoids and tanhs."""

from tdebug.diagnosis.dataflow import CONVOLUTIONS, COPIES, PRODUCTS, RESHAPES, lineage, names, read, source_of, verb
from tdebug.diagnosis.survey import Survey, in_library
from tdebug.diagnosis.wording import count, depends_on_input, figure, finding_at, listing, place, profile
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.graph import behind
from tdebug.recording.log import Call
from tdebug.recording.values import Value

KIND = "dead-units"
DEAD_SHARE = 0.9
MANY_UNITS = 16  # Fewer can all be off by chance.
MANY_ROWS = 32
MARGIN = 4  # Standard deviations between a unit's mean input and 0.
SATURATED_SHARE = 0.95
_FLAT_BEYOND = {"sigmoid": 8.4, "tanh": 4.2}  # Here the slope is under a thousandth of its greatest.
_CHANNELS_FIRST = CONVOLUTIONS | names("batch_norm group_norm instance_norm")
_LAYERS = _CHANNELS_FIRST | PRODUCTS | names("linear layer_norm")
_BETWEEN = COPIES | names("add dropout max_pool1d max_pool2d avg_pool2d")


def dead_units(survey: Survey) -> list[Finding]:
    found: dict[tuple[str, int | None], Finding] = {}
    alive: set[tuple[str, int | None]] = set()
    for op in survey.ops:
        if verb(op) in ("relu", "relu6", "hardtanh", *_FLAT_BEYOND) and op.module and op.inputs() and op.outputs():
            # A hinge in a loss is meant to be zero, so only what follows a layer counts.
            layer = source_of(survey.recording, op.inputs()[0], _BETWEEN)[1]
            if layer is None or verb(layer) not in _LAYERS or not any(v.name for v in layer.inputs()):
                continue
            key = layer.path, layer.line  # A layer that fires in any of its calls is not dead.
            examine = _saturated if verb(op) in _FLAT_BEYOND else _silent
            if key not in alive and (finding := examine(survey, op, layer)):
                found.setdefault(key, finding)
            else:
                alive.add(key)
    findings = [finding for key, finding in found.items() if key not in alive]
    if first := next((finding for finding in findings if finding.severity == "warning"), None):
        first.consequences += starved_by(survey, survey.recording.calls[first.call or 0])
    return findings


def _saturated(survey: Survey, op: Call, layer: Call) -> Finding | None:
    """Only a hidden layer counts: an output is often rightly sure of itself."""
    before = read(op.inputs()[0])
    hidden = any(verb(user) in _LAYERS for user in survey.users.get(op.outputs()[0].id, ()))
    if before is None or not hidden or before.numel() < MANY_UNITS * 4 or not op.inputs()[0].edge:
        return None
    edge = _FLAT_BEYOND[verb(op)]
    flat = int((before.abs() > edge).sum())
    if flat < SATURATED_SHARE * before.numel():
        return None
    message = (
        f"{op.name} after {place(layer)} is saturated: {flat:,} of {before.numel():,} inputs are further than {edge} "
        "from 0, where almost no gradient passes."
    )
    hint = "Normalise the data, or make that layer's initial weights smaller."
    details = [f"{profile(op.inputs()[0])}: the input of {op.name}"]
    return depends_on_input(survey.recording, finding_at(survey.recording, op, KIND, "warning", message, hint, details))


def _silent(survey: Survey, op: Call, layer: Call) -> Finding | None:
    before, after = op.inputs()[0], read(op.outputs()[0])
    if after is None or not after.dim() or not after.numel():
        return None
    axis = 1 if verb(layer) in _CHANNELS_FIRST and after.dim() > 1 else after.dim() - 1
    units = after.shape[axis]
    if int(after.count_nonzero()) > (1 - DEAD_SHARE) * after.numel():
        return None
    rows = after.numel() // units
    off = ~after.movedim(axis, 0).reshape(units, rows).bool().any(1)
    dead, stats = int(off.sum()), before.summary()
    if (
        dead < DEAD_SHARE * units or stats is None or stats.min == stats.max == 0
    ):  # The last is a zero-initialised layer.
        return None
    if dead == units:
        sure = units >= MANY_UNITS or (rows >= MANY_ROWS // 4 and _is_only_output(survey, op))
        sure = sure or (units >= MANY_UNITS // 2 and rows >= MANY_ROWS and _far_below(before, axis) == units)
    elif rows >= MANY_ROWS:
        sure = units >= MANY_UNITS and _far_below(before, axis) >= DEAD_SHARE * units
    else:
        return None
    if in_library(layer.file):  # Trained layers can be very sparse: over 90% of T5's units are off on a short text.
        sure = sure and dead == units and rows >= MANY_ROWS
    severity: Severity = "warning" if sure else "note"
    message = f"{dead} of {count(units, 'unit')} after {place(layer)} gave 0 for all {count(rows, 'value')} each"
    message += ", and pass no gradient back." if sure else ". One batch cannot tell whether they ever fire."
    details = [f"{profile(before)}: the input of {op.name}"]
    bias = next((value for value in layer.inputs() if value.name.endswith("bias")), None)
    if bias and (biases := bias.summary()) and (biases.mean or 0) < 0:
        details.append(f"The mean of {bias.name} is {figure(biases.mean)}.")
    hint = "Look at that layer's bias and initialisation and at the learning rate, or use LeakyReLU or GELU."
    return depends_on_input(survey.recording, finding_at(survey.recording, op, KIND, severity, message, hint, details))


def _far_below(before: Value, axis: int) -> int:
    tensor = read(before)
    if tensor is None:
        return 0
    table = tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1).float()
    return int((table.mean(1) + MARGIN * table.std(1) < 0).sum())


def _is_only_output(survey: Survey, op: Call) -> bool:
    outputs = survey.root_of[op.id].outputs()
    return len(outputs) == 1 and any(m is op for _, m in lineage(survey.recording, outputs[0], COPIES | RESHAPES))


def starved_by(survey: Survey, op: Call) -> list[Finding]:
    """The consequence of an op that passes no gradient back."""
    ends = [value.edge[0] for value in op.inputs()[:1] if value.edge]
    upstream = {node.leaf.name for node in behind(survey.recording, ends) if node.leaf}
    starved = [w.value.name for w in survey.weights.values() if w.value.name in upstream and w.norm == 0]
    message = f"The gradient of {listing(starved)} is exactly 0."
    return [finding_at(survey.recording, op, "no-gradient", "warning", message, "")] if starved else []
