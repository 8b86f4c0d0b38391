"""Gradients that shrink or grow layer after layer on their way back."""

import itertools
from collections import Counter, defaultdict

from tdebug.diagnosis.dataflow import CASTS, PERMUTES, source_of, verb
from tdebug.diagnosis.survey import Survey, Weight, norm_of
from tdebug.diagnosis.wording import depends_on_input, figure, finding_at
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.log import Call

VANISHED = 1e-5  # The first layers' gradient as a share of the largest.
FADED = 1e-4  # Worth a note.
WIPED_OUT = 1e-9  # Too small for a deliberate scale such as LayerScale's, even in one step.
EXPLODED = 1e4  # Both the gain through the layers, and the norm of the largest parameter gradient.
ENORMOUS = 1e9  # A parameter gradient's norm that is a fault at any depth.
ONSET = 10  # It is said to start where it has changed by this factor.
GRADUAL_STEPS = 3


def gradient_magnitudes(survey: Survey) -> list[Finding]:
    if not survey.passes or not all(this.done for this in survey.passes):
        return []
    by_root: dict[str, list[Weight]] = defaultdict(list)
    for weight in survey.weights.values():
        if weight.norm:
            by_root[weight.root].append(weight)
    found = []
    for weights in by_root.values():
        exploding = None if any(map(survey.scaled, survey.passes)) else _exploding(survey, weights)
        if finding := exploding or _vanishing(survey, [w for w in weights if len(w.value.layout.shape) > 1]):
            if survey.passes[-1].guessed:
                finding.details.append("No loss was given, so backward started from a random gradient.")
            found.append(depends_on_input(survey.recording, finding))
    return found


def _steps(norms: list[float]) -> int:
    """How often a series doubles its record. One step is a scale factor; many are a trend."""
    steps, record = 0, norms[0]
    for norm in norms:
        if norm >= 2 * record:
            steps, record = steps + 1, norm
    return steps


def _vanishing(survey: Survey, layers: list[Weight]) -> Finding | None:
    norms = [layer.norm or 0.0 for layer in layers]
    if len(norms) < 3:
        return None
    # The best gradient at or before each depth, so that one quiet side branch does not count.
    best = list(itertools.accumulate(norms, max))
    share, gradual = best[1 if len(norms) > 4 else 0] / best[-1], _steps(norms) >= GRADUAL_STEPS
    if share > (FADED if gradual else WIPED_OUT):
        return None
    severity: Severity = "warning" if share <= VANISHED else "note"
    peak = norms.index(best[-1])
    onset = max(depth for depth in range(peak) if best[depth] * ONSET <= best[-1])
    message = (
        f"The gradient's norm falls from {figure(norms[peak])} at {layers[peak].value.name} to {figure(norms[0])} at "
        f"{layers[0].value.name}. From layer {onset + 1} of {len(layers)} ({layers[onset].value.name}) down, "
        "it is under a tenth of the largest."
    )
    details = [f"That is a factor of {figure((norms[peak] / norms[0]) ** (1 / peak))} a layer, on average."]
    span = [op for op in survey.ops if layers[0].reader.id < op.id < layers[peak].reader.id]
    squashes = Counter(verb(op) for op in span if verb(op) in ("sigmoid", "tanh"))
    details += [f"It passes through {name} {times} times." for name, times in squashes.items() if times > 1]
    hint = "Add normalisation or residual connections, use ReLU or GELU, or initialise with a larger gain."
    return finding_at(survey.recording, layers[onset].reader, "vanishing-gradient", severity, message, hint, details)


def _exploding(survey: Survey, weights: list[Weight]) -> Finding | None:
    largest = max(weights, key=lambda weight: weight.norm or 0.0)
    size = largest.norm or 0.0
    if size < EXPLODED:
        return None
    message = f"The gradient of {largest.value.name} has norm {figure(size)}."
    hint = "Scale the initial weights by 1/sqrt(fan_in) or add normalisation; clip_grad_norm_ only hides it."
    layers = _layer_gradients(survey, largest.root)
    norms = [norm for _, norm in reversed(layers)]
    if norms and max(norms) >= EXPLODED * norms[0] and _steps(norms) >= GRADUAL_STEPS:
        peak = len(norms) - 1 - norms.index(max(norms))
        onset = len(norms) - 1 - next(back for back, norm in enumerate(norms) if norm >= ONSET * norms[0])
        message += (
            f" On the way back it grows {figure(max(norms) / norms[0])} times, from the output of "
            f"{_title(layers[-1][0])} to that of {_title(layers[peak][0])}. It has grown tenfold by layer "
            f"{onset + 1} of {len(layers)} ({_title(layers[onset][0])})."
        )
        return finding_at(survey.recording, layers[onset][0], "exploding-gradient", "warning", message, hint)
    if size < ENORMOUS:
        return None
    hint = "It does not build up with depth: look at the scale of the data, and for an exp or a small divisor."
    return finding_at(survey.recording, largest.reader, "exploding-gradient", "warning", message, hint)


def _layer_gradients(survey: Survey, root: str) -> list[tuple[Call, float]]:
    """The gradient at the output of each use of a weight matrix, in the latest step that has any."""
    by_step: dict[int, list[tuple[Call, float]]] = defaultdict(list)
    for op in survey.ops:
        read = survey.reads[op.id]
        if len(read) > 1 and op.module and op.module.root == root and op.outputs():
            sources = (source_of(survey.recording, value, PERMUTES | CASTS)[0] for value in read)
            is_layer = any(value.name and value.edge and len(value.layout.shape) > 1 for value in sources)
            if is_layer and (norm := norm_of(survey.gradient(op.outputs()[0]))):
                by_step[op.step].append((op, norm))
    return by_step[max(by_step)] if by_step else []


def _title(op: Call) -> str:
    return op.path or op.title
