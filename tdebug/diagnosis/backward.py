"""Traces a non-finite gradient to the autograd node that made it."""

from tdebug.diagnosis import nonfinite
from tdebug.diagnosis.arithmetic import formula, numbers_at
from tdebug.diagnosis.dataflow import names, operands, verb
from tdebug.diagnosis.elements import element, first_bad
from tdebug.diagnosis.wording import (
    depends_on_input,
    figure,
    finding_at,
    listing,
    op_name,
    operand_lines,
    place,
    profile,
)
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Node, Pass, Recording
from tdebug.recording.values import Value

KIND = "nonfinite-backward"
_MASK_FIRST = "Make the operand safe before the op. Masking the result comes too late, as 0 times NaN or Inf is NaN."
_HINTS = {
    names("sqrt rsqrt pow"): "Keep the argument away from 0: add an epsilon under the root, or use clamp_min(eps).",
    names("acos asin acosh atanh"): "Clamp the argument strictly inside the domain, such as to 1 - 1e-6.",
    names("std std_mean norm linalg_norm linalg_vector_norm hypot"): "Write it as (sum of squares + eps).sqrt().",
    names("atan2 angle"): "Keep the point away from the origin, by adding an epsilon.",
    names("div reciprocal log log2 log10"): "Keep the operand away from 0, with clamp_min(eps).",
    names("svd linalg_svd linalg_eigh linalg_eig"): "Equal singular values or eigenvalues have no derivative: "
    "add a little noise to the diagonal.",
}


def trace_gradient(recording: Recording, this: Pass) -> Finding | None:
    """Name the op whose backward made a NaN or Inf that reached a leaf. None if no recorded node made one."""
    spoilt = [
        (node, target)
        for node in reversed(recording.nodes.values())
        for target, sent in _deliveries(recording, node, this)
        if (target.leaf or target.opaque) and not sent.finite()
    ]
    reached = list(dict.fromkeys(target.leaf.name for _, target in spoilt if target.leaf and target.leaf.name))
    seen: set[int] = set()
    for node, _ in spoilt:
        if maker := _first_to_send(recording, node, this, seen):
            finding = _describe(recording, maker, this)
            if reached:
                finding.details.append(f"It reaches the gradient of {listing(reached)}.")
            if this.guessed:
                finding.details.append("No loss was given, so backward started from a random gradient.")
            return depends_on_input(recording, finding)
    return None


def _deliveries(recording: Recording, node: Node, this: Pass) -> list[tuple[Node, Value]]:
    flow = node.flows.get(this.id)
    pairs = zip(node.inputs, flow.sent) if flow else ()
    return [(recording.nodes[edge[0]], sent) for edge, sent in pairs if edge and sent and edge[0] in recording.nodes]


def _bad(gradients: list[Value | None]) -> Value | None:
    return next((gradient for gradient in gradients if gradient and not gradient.finite()), None)


def _first_to_send(recording: Recording, node: Node, this: Pass, seen: set[int]) -> Node | None:
    """Go towards the loss for as long as the gradient that arrived was bad already."""
    while node.id not in seen:
        seen.add(node.id)
        if not _bad(node.flows[this.id].arrived):
            return node
        senders = ((recording.nodes.get(use.node), use.slot) for use in reversed(node.uses))
        sender = next(
            (s for s, slot in senders if s and this.id in s.flows and _bad(s.flows[this.id].sent[slot : slot + 1])),
            None,
        )
        if sender is None:
            seeded = any(edge[0] == node.id and not seed.finite() for edge, seed in this.seeds)
            return None if seeded else node
        node = sender
    return None


def _describe(recording: Recording, node: Node, this: Pass) -> Finding:
    flow, op = node.flows[this.id], recording.get(node.call)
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
    hint = next((hint for verbs, hint in _HINTS.items() if verb(op) in verbs), "")
    if not hint and sent.layout.dtype == "float16":
        hint = "The gradient probably overflowed float16: use GradScaler, bfloat16 or float32."
    finding = finding_at(
        recording, op, KIND, "error", message + ".", hint or f"Look at the operands of {name}.", details
    )
    return _from_forward(recording, op, finding)


def _from_forward(recording: Recording, op: Call, finding: Finding) -> Finding:
    """A NaN or Inf that forward made and then masked out comes back in backward. Blame the line that made it."""
    for value in [*operands(op), *op.outputs()]:
        link, mask = nonfinite.find_cause(recording, value)
        if link is not None and link.maker is op:
            finding.message += f" Its own result holds {'NaN' if link.nan else 'Inf'}, which backward still meets."
        elif link is not None:
            cause = nonfinite.describe(recording, link, mask)
            cause.kind, cause.hint = KIND, _MASK_FIRST
            cause.message += f" That comes back in the backward of {place(op)}."
            return cause
        elif mask is not None:
            finding.message += " It works on a mask's Inf."
        else:
            continue
        finding.hint = _MASK_FIRST
        break
    return finding
