"""exploding-gradient: a gradient that grows layer after layer on its way back, or in a norm that divides by little."""

from collections import defaultdict
from collections.abc import Iterator

from tdebug.diagnosis.analysis.dataflow import DataflowIndex, Weight
from tdebug.diagnosis.analysis.lineage import lineage, sources
from tdebug.diagnosis.analysis.magnitudes import ONSET, Suspect, is_gradual, suspects_behind, weights_by_root
from tdebug.diagnosis.analysis.norms import count_constant, eps_of, groups_of
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, MOVES, Op
from tdebug.diagnosis.analysis.ops import is_op, operands
from tdebug.diagnosis.analysis.reading import norm_of
from tdebug.diagnosis.messages import MORE_VALUES, about_gradients, few_values, figure, finding_at, norm_finding, shape
from tdebug.diagnosis.rule import Context, Rule
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call

KIND = "exploding-gradient"
EXPLODED = 1e4  # Both the gain through the layers, and the norm of the largest parameter gradient.
ENORMOUS = 1e9  # A parameter gradient's norm that is a fault at any depth.
FEW_VALUES = 4  # So few are often nearly equal by chance.
LARGE_GAIN = 100  # More than a norm gives to any input of ordinary scale.
_LARGER_EPS = "Use a larger eps, or keep its input from being constant: initialise tokens and embeddings with noise."


def check(context: Context) -> Iterator[Finding]:
    index = context.index
    context.require_backward()
    if any(map(index.is_scaled, index.passes)):
        raise Refusal("GradScaler scaled the gradients")
    for weights in weights_by_root(index):
        if finding := _exploding(index, max(weights, key=lambda weight: weight.norm or 0.0)):
            yield about_gradients(index.recording, index.passes[-1], finding)


RULE = Rule(KIND, check, causes=("vanishing-gradient",))


def _exploding(index: DataflowIndex, largest: Weight) -> Finding | None:
    size = largest.norm or 0.0
    if size < EXPLODED:
        return None
    layers = _layer_gradients(index, largest.root)
    norms = [norm for _, norm in reversed(layers)]
    growth = max(norms) / norms[0] if norms else 1.0
    builds_up = growth >= EXPLODED and is_gradual(norms)
    if not builds_up and size < ENORMOUS:
        return None
    message = f"The gradient of {largest.value.name} has norm {figure(size)}."
    if suspects := suspects_behind(index, largest.root, max(growth, EXPLODED), _amplifies):
        return norm_finding(index.recording, KIND, "warning", message, suspects)
    if not builds_up:
        hint = "It does not build up with depth: look at the scale of the data, and for an exp or a small divisor."
        return finding_at(index.recording, largest.reader, KIND, "warning", message, hint)
    titles = [op.path or op.title for op, _ in layers]
    peak = len(norms) - 1 - norms.index(max(norms))
    onset = len(norms) - 1 - next(back for back, norm in enumerate(norms) if norm >= ONSET * norms[0])
    message += (
        f" On the way back it grows {figure(growth)} times, from the output of {titles[-1]} to that of "
        f"{titles[peak]}. It has grown tenfold by layer {onset + 1} of {len(layers)} ({titles[onset]})."
    )
    hint = "Scale the initial weights by 1/sqrt(fan_in) or add normalisation; clip_grad_norm_ only hides it."
    return finding_at(index.recording, layers[onset][0], KIND, "warning", message, hint)


def _layer_gradients(index: DataflowIndex, root: str) -> list[tuple[Call, float]]:
    """The gradient at the output of each use of a weight matrix, in the latest step that has any."""
    by_step: dict[int, list[tuple[Call, float]]] = defaultdict(list)
    for op in index.ops:
        read = index.reads[op.id]
        if len(read) > 1 and op.module and op.module.root == root and op.outputs():
            origins = (found for value in read for found, _ in sources(index.recording, value, Op.PERMUTE | Op.COPY))
            is_layer = any(value.name and value.edge and len(value.layout.shape) > 1 for value in origins)
            if is_layer and (norm := norm_of(index.gradient(op.outputs()[0]))):
                by_step[op.step].append((op, norm))
    return by_step[max(by_step)] if by_step else []


def _amplifies(index: DataflowIndex, op: Call) -> Suspect | None:
    if not (is_op(op, Op.NORM | Op.DIVIDE | Op.MULTIPLY) and op.outputs() and op.inputs()):
        return None
    if not is_op(op, Op.NORM):
        return _handwritten_norm(index, op)
    groups, gain = groups_of(op), index.gain(op, op.inputs()[0])
    if groups is None or gain is None or gain < 2:
        return None
    if groups.size <= FEW_VALUES and is_op(op, Op.CENTRES):
        return Suspect(
            op, gain, f"{few_values(op, groups.size)}, and divides by their spread, which can be tiny", MORE_VALUES
        )
    constant = count_constant(op, groups) if gain >= ONSET else 0
    ending = f"so that only eps={figure(eps_of(op))} keeps its divisor from 0"
    if constant:
        state = "constant" if is_op(op, Op.CENTRES) else "0"
        rows = f"{constant:,} of the {groups.count:,} {'channels' if is_op(op, Op.ACROSS_BATCH) else 'rows'}"
        reason = f"gets {shape(op.inputs()[0])} with {rows} {state} or nearly so, {ending}"
        return Suspect(op, gain, reason, _LARGER_EPS)
    if constant is None and gain >= LARGE_GAIN:
        return Suspect(op, gain, f"probably gets a constant row, {ending}", _LARGER_EPS)
    return None


def _handwritten_norm(index: DataflowIndex, op: Call) -> Suspect | None:
    """A tensor that is scaled by the root of a statistic."""
    if len(operands(op)) != 2:
        return None
    scale, data = sorted(operands(op), key=lambda value: value.layout.numel)
    steps = [step for _, step in lineage(index.recording, scale, ELEMENTWISE | MOVES)]
    has_root = any(is_op(step, Op.ROOT | Op.POWER | Op.LENGTH) for step in steps)
    if scale.layout.numel == data.layout.numel or not (has_root and any(is_op(step, Op.REDUCTION) for step in steps)):
        return None
    gain, stats = index.gain(op, data), scale.summary()
    if gain is None or gain < LARGE_GAIN or stats is None or not stats.max:
        return None
    least = stats.min if is_op(op, Op.DIVIDE) else 1 / stats.max
    return Suspect(op, gain, f"normalises {shape(data)} by a spread as small as {figure(least)}", _LARGER_EPS)
