"""Gradients of values and calls, worked out from what each autograd node received and sent.

A call's own share is the sum of what the nodes inside it sent, which is right for residuals and shared modules.
"""

from collections.abc import Callable
from functools import reduce

import torch
from msgspec.structs import replace
from torch import Tensor

from tdebug.recording.log import Call, Node, Pass, Projection, Recording, Use
from tdebug.recording.values import Value

Share = tuple[Value, Projection | None]


def gradient_of(recording: Recording, value: Value) -> Value | None:
    """The whole gradient, as a tensor hook would see it."""
    node = node_of(recording, value)
    if node is None or value.edge is None:
        return None
    latest = _latest_pass(recording, node, value.edge[1])
    if flow := node.flows.get(latest):
        arrived = flow.arrived[value.edge[1]] if value.edge[1] < len(flow.arrived) else None
        shares = _shares(recording, value, lambda use: use.projection is not None, seeds=False)
        return _total(recording, value, ([(arrived, None)] if arrived else []) + shares)
    return _total(recording, value, _shares(recording, value, lambda use: True, seeds=True))


def grad_out(recording: Recording, call: Call, value: Value) -> Value | None:
    """The gradient of an output, from its uses after the call."""
    node = node_of(recording, value)
    if node is None:
        return None

    def later(use: Use) -> bool:
        user = recording.nodes[use.node].call
        return user is not None and user > call.id and not recording.within(user, call)

    if all(later(use) for use in _uses(recording, value)):
        return gradient_of(recording, value)
    return _total(recording, value, _shares(recording, value, later, seeds=True))


def grad_in(recording: Recording, call: Call, value: Value) -> Value | None:
    """What this call alone sends to one of its inputs or parameters."""
    shares = _shares(recording, value, lambda use: recording.within(recording.nodes[use.node].call, call), seeds=False)
    handed_on = next((output for output in call.outputs() if output.edge and output.edge == value.edge), None)
    if handed_on and (through := grad_out(recording, call, handed_on)):
        shares.append((through, None))
    return _total(recording, value, shares)


def node_gradient(recording: Recording, node: Node) -> Value | None:
    """The gradient of a node's first output."""
    if node.leaf:
        return gradient_of(recording, node.leaf)
    flow = node.flows.get(_latest_pass(recording, node, 0))
    return next(filter(None, flow.arrived), None) if flow else None


def parameters_read(recording: Recording, call: Call) -> dict[str, Value]:
    """A module's own parameters and buffers, and any others that its own ops read."""
    found: dict[str, Value] = dict(call.state or {})
    prefix = call.path + "." if call.path else ""
    known = {value.name for value in found.values()}
    for child in recording.children(call):
        for value in child.inputs() if child.kind == "op" else ():
            if value.name and value.name not in known:
                known.add(value.name)
                found[value.name.removeprefix(prefix)] = value
    return found


def node_of(recording: Recording, value: Value) -> Node | None:
    return recording.nodes.get(value.edge[0]) if value.edge else None


def was_reached(recording: Recording, call: Call, backward_pass: Pass) -> bool:
    nodes = (node_of(recording, value) for value in call.outputs())
    return any(node and backward_pass.id in node.flows for node in nodes)


def was_backpropagated(recording: Recording, values: list[Value]) -> bool:
    return any(node and node.flows for node in (node_of(recording, value) for value in values))


def replaced_by_hook(recording: Recording, value: Value) -> bool:
    """Whether the user's tensor hook changed this value's gradient."""
    if not value.hooked:
        return False
    seen = gradient_of(recording, value)
    sent = _total(recording, value, _shares(recording, value, lambda use: True, seeds=True))
    if seen is None or sent is None or seen.missing() or sent.missing():
        return False
    return not torch.allclose(seen.read().cpu(), sent.read().cpu(), atol=0, equal_nan=True)


def _uses(recording: Recording, value: Value) -> list[Use]:
    node = node_of(recording, value)
    if node is None or value.edge is None:
        return []
    return [use for use in node.uses if use.output == value.edge[1] and use.node in recording.nodes]


def _latest_pass(recording: Recording, node: Node, output: int) -> int:
    """The pass to show for an output. Shares from different passes are never added up."""
    if recording.adhoc_pass:
        return recording.adhoc_pass.id
    users = [recording.nodes.get(use.node) for use in node.uses if use.output == output]
    ran = {number for other in [node, *users] if other for number in other.flows}
    for candidate in reversed(recording.passes):
        if not candidate.adhoc and (candidate.id in ran or any(edge[0] == node.id for edge, _ in candidate.seeds)):
            return candidate.id
    return -1


def _shares(recording: Recording, value: Value, wanted: Callable[[Use], bool], seeds: bool) -> list[Share]:
    node = node_of(recording, value)
    if node is None or value.edge is None:
        return []
    latest = _latest_pass(recording, node, value.edge[1])
    shares: list[Share] = []
    if seeds and latest >= 0:
        shares += [(seed, None) for edge, seed in recording.passes[latest].seeds if edge == value.edge]
    for use in reversed(_uses(recording, value)):  # Autograd's own order, so that the sum has the same bits.
        flow = recording.nodes[use.node].flows.get(latest)
        if flow and use.slot < len(flow.sent) and flow.sent[use.slot] and wanted(use):
            shares.append((flow.sent[use.slot], use.projection))
    return shares


def _total(recording: Recording, of: Value, shares: list[Share]) -> Value | None:
    if not shares:
        return None
    if len(shares) == 1 and shares[0][1] is None:
        return shares[0][0]
    key = tuple((share.id, projection) for share, projection in shares)
    if key not in recording.sums:
        layout = replace(of.layout, stride=torch.empty(of.layout.shape, device="meta").stride(), offset=0)
        total = recording.sums[key] = Value(replace(layout, requires_grad=False))
        total.source = lambda: reduce(torch.add, (_project(*share) for share in shares)).contiguous()
    return recording.sums[key]


def _project(share: Value, projection: Projection | None) -> Tensor:
    gradient = share.read().cpu()
    if projection is None:
        return gradient
    base = torch.empty_strided(gradient.shape, projection.base_stride, dtype=gradient.dtype).copy_(gradient)
    return base.as_strided(projection.shape, projection.stride, projection.offset)
