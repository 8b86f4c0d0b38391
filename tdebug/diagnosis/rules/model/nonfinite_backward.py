"""nonfinite-backward: a NaN or Inf in a gradient, and the autograd node that made it."""

from collections.abc import Iterator, Sequence

from tdebug.diagnosis.analysis.elements import element, first_bad
from tdebug.diagnosis.analysis.nonfinite import find_cause
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import facts, is_op, operands
from tdebug.diagnosis.analysis.rows import bad_sample
from tdebug.diagnosis.arithmetic import formula, numbers_at
from tdebug.diagnosis.messages import (
    about_gradients,
    figure,
    finding_at,
    listing,
    op_name,
    operand_lines,
    place,
    profile,
)
from tdebug.diagnosis.rule import Context, Needs, Rule
from tdebug.diagnosis.rules.model import nonfinite_forward
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Node, Pass, Recording
from tdebug.recording.values import Value

KIND = "nonfinite-backward"
_MASK_FIRST = "Make the operand safe before the op. Masking the result comes too late, as 0 times NaN or Inf is NaN."
_HINTS = {
    Op.ROOT | Op.POWER: "Keep the argument away from 0: add an epsilon under the root, or use clamp_min(eps).",
    Op.LENGTH: "Write it as (sum of squares + eps).sqrt().",
    Op.ANGLE: "Keep the point away from the origin, by adding an epsilon.",
    Op.DIVIDE | Op.LOGARITHM: "Keep the operand away from 0, with clamp_min(eps).",
    Op.DECOMPOSITION: "Equal singular values or eigenvalues have no derivative: add a little noise to the diagonal.",
}


def check(context: Context) -> Iterator[Finding]:
    index, recording = context.index, context.recording
    for backward in index.passes:
        if backward.done and not index.is_scaled(backward) and (finding := trace_gradient(recording, backward)):
            if any(other.kind == nonfinite_forward.KIND and other.step <= finding.step for other in context.found):
                # The cause has been named, so only the effect is news.
                finding.message = _effect(_bad_deliveries(recording, backward)) or finding.message
            yield finding
            break
    context.require_backward()
    if any(map(index.is_scaled, index.passes)):
        raise Refusal("gradients that GradScaler scaled are left to the scaler")


RULE = Rule(KIND, check, needs=Needs.RESULTS, causes=("exploding-gradient", "vanishing-gradient"))


def trace_gradient(recording: Recording, backward: Pass) -> Finding | None:
    """Name the op whose backward made a NaN or Inf that reached a leaf. None if no recorded node made one."""
    bad = _bad_deliveries(recording, backward)
    seen: set[int] = set()
    for node, _ in bad:
        if sender := _first_to_send(recording, node, backward, seen):
            finding = _describe(recording, sender, backward)
            if effect := _effect(bad):
                finding.details.append(effect)
            return about_gradients(recording, backward, finding)
    return None


def _bad_deliveries(recording: Recording, backward: Pass) -> list[tuple[Node, Node]]:
    """Each node that sent a NaN or Inf to a leaf or out of the recording, with its target."""
    return [
        (node, target)
        for node in reversed(recording.nodes.values())
        for target, sent in _deliveries(recording, node, backward)
        if (target.leaf or target.opaque) and not sent.finite()
    ]


def _effect(bad: list[tuple[Node, Node]]) -> str:
    reached = list(dict.fromkeys(target.leaf.name for _, target in bad if target.leaf and target.leaf.name))
    return f"It reaches the gradient of {listing(reached)}." if reached else ""


def _deliveries(recording: Recording, node: Node, backward: Pass) -> list[tuple[Node, Value]]:
    flow = node.flows.get(backward.id)
    pairs = zip(node.inputs, flow.sent) if flow else ()
    return [(recording.nodes[edge[0]], sent) for edge, sent in pairs if edge and sent and edge[0] in recording.nodes]


def _bad(gradients: Sequence[Value | None]) -> Value | None:
    return next((gradient for gradient in gradients if gradient and not gradient.finite()), None)


def _first_to_send(recording: Recording, node: Node, backward: Pass, seen: set[int]) -> Node | None:
    """Go towards the loss for as long as the gradient that arrived was bad already."""
    while node.id not in seen:
        seen.add(node.id)
        if not _bad(node.flows[backward.id].arrived):
            return node
        senders = ((recording.nodes.get(use.node), use.slot) for use in reversed(node.uses))
        sender = next(
            (
                s
                for s, slot in senders
                if s and backward.id in s.flows and _bad(s.flows[backward.id].sent[slot : slot + 1])
            ),
            None,
        )
        if sender is None:
            seeded = any(edge[0] == node.id and not seed.finite() for edge, seed in backward.seeds)
            return None if seeded else node
        node = sender
    return None


def _describe(recording: Recording, node: Node, backward: Pass) -> Finding:
    flow, op = node.flows[backward.id], recording.get(node.call)
    name = op_name(op) if op else node.name
    if arrived := _bad(flow.arrived):
        message = f"The gradient of the result of {name} is not finite, though each term of it was."
        hint = "Their sum overflowed, or a tensor hook changed it. In float16, lower the loss scale."
        return finding_at(recording, op, KIND, "error", message, hint, [f"{profile(arrived)}: that gradient"])
    sent = _bad(flow.sent)
    assert sent is not None
    index = first_bad(sent)
    incoming = next(filter(None, flow.arrived), None)
    message = f"The backward of {name} made {'NaN' if sent.has_nan() else 'Inf'}{f' at {list(index)}' if index else ''}"
    details = [f"{profile(sent)}: the gradient that {node.name} sent"]
    details += [f"{profile(incoming)}: the gradient that it received"] if incoming else []
    if op is None:
        return finding_at(recording, op, KIND, "error", message + ".", "Run with --record to find its line.", details)
    details = operand_lines(recording, op) + details
    aligned = incoming is not None and incoming.layout.shape == sent.layout.shape
    numbers = numbers_at(op, index) if aligned else []
    upstream = element(incoming, index) if numbers else None
    if upstream is not None:
        message += f": the derivative of {formula(op, numbers)} times a gradient of {figure(upstream)}"
    hint = next((hint for kinds, hint in _HINTS.items() if is_op(op, kinds) and not is_op(op, Op.SOFTMAX)), "")
    if domain := facts(op).domain:
        hint = f"Clamp the argument strictly inside {domain}, by a margin such as 1e-6."
    if not hint and sent.layout.dtype == "float16":
        hint = "The gradient probably overflowed float16: use GradScaler, bfloat16 or float32."
    finding = finding_at(
        recording, op, KIND, "error", message + ".", hint or f"Look at the operands of {name}.", details
    )
    shaped = [value for value in operands(op) if value.layout.shape == sent.layout.shape]
    if not any(value.name for value in shaped):  # Or else it may be a weight's gradient.
        finding.sample = bad_sample(recording, [(sent, value) for value in shaped[:1]])
    return _from_forward(recording, op, finding)


def _from_forward(recording: Recording, op: Call, finding: Finding) -> Finding:
    """A NaN or Inf that forward made and then masked out comes back in backward. Blame the line that made it."""
    for value in [*operands(op), *op.outputs()]:
        link, mask = find_cause(recording, [value])
        if link is not None and link.producer is op:
            finding.message += f" Its own result holds {'NaN' if link.nan else 'Inf'}, which backward still meets."
        elif link is not None:
            cause = nonfinite_forward.describe(recording, link, mask)
            cause.kind, cause.hint, cause.sample = KIND, _MASK_FIRST, nonfinite_forward.sample_of(recording, link)
            cause.message += f" That comes back in the backward of {place(op)}."
            return cause
        elif mask is not None:
            finding.message += " It works on a mask's Inf."
        else:
            continue
        finding.hint = _MASK_FIRST
        break
    return finding
