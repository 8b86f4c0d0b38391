"""Errors that autograd raises. They all have one type and no operands, so only torch's text tells them apart."""

import re

from tdebug.diagnosis.analysis.lineage import input_name, sources
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, MOVES
from tdebug.diagnosis.analysis.ops import is_op, operands, writes_in_place
from tdebug.diagnosis.messages import op_name, origin, place, shape
from tdebug.diagnosis.rules.exceptions.explanation import Explanation
from tdebug.recording.gradients import node_of
from tdebug.recording.log import Call, Failure, Recording

_NO_GRAPH = "does not require grad and does not have a grad_fn"
_FREED = "a second time"
_OVERWRITTEN = re.compile(r"modified by an inplace operation: \[\S+ \[([\d, ]*)\]")


def explain_write_to_leaf(recording: Recording, op: Call) -> Explanation | None:
    if not (op.grad_enabled and writes_in_place(op)):
        return None
    written = op.inputs()[0]
    base = sources(recording, written, MOVES)[0][0]
    node = node_of(recording, base)
    if node is None or node.leaf is None or base.storage != written.storage:
        return None
    message = f"{op_name(op)} writes in place to {origin(recording, base, op)}, a leaf that requires grad."
    return Explanation(message, "Make a new tensor, or do the write under torch.no_grad().")


def explain_no_graph(recording: Recording, failure: Failure) -> Explanation | None:
    for op in reversed(recording.calls.values()) if _NO_GRAPH in failure.message else ():
        if any(value.edge for value in op.outputs()):
            return None
        if op.kind == "op" and not op.error and any(value.edge for value in operands(op)):
            message = f"The loss has no gradient. The graph probably ends at {place(op)}, the last op to read from it."
            return Explanation(message, "Compute the loss with differentiable torch ops, outside no_grad.", blame=op)
    return None


def met_freed_graph(failure: Failure) -> bool:
    return _FREED in failure.message


def explain_carried_state(recording: Recording, failure: Failure) -> Explanation | None:
    """Finds the call through which this step's graph leads into one that backward has already been through."""
    latest = recording.latest_pass()
    if not met_freed_graph(failure) or latest is None:
        return None
    originals = {call.repeat: call.id for call in recording.calls.values() if call.repeat is not None}
    # A watched root's own arguments come before the ops of its repeat, and a recorded module's after its ops.
    for call in recording.calls.values():
        if (
            call.step != latest.step
            or not (call.kind == "op" or call.opaque)
            or not any(v.edge for v in call.outputs())
        ):
            continue
        original = originals.get([*recording.stack(call)][-1].id)
        for value in call.inputs():
            node = node_of(recording, value)
            if node and not node.leaf and (node.step < call.step or (node.opaque and node.call in (None, original))):
                name = input_name(recording, value, call)
                what = f"its input {name}, {shape(value)}," if name else f"a tensor {shape(value)}"
                message = (
                    f"{op_name(call)} reads {what} that is carried over from before the previous backward(), with "
                    "its graph. So this backward runs into that graph, whose saved tensors have been freed."
                )
                hint = "Call .detach() on the state where it is carried over, or compute it again in each step."
                return Explanation(message, hint, blame=call)
    return None


def explain_backward(recording: Recording, failure: Failure, saver: Call) -> Explanation | None:
    if met_freed_graph(failure):
        message = f"Backward reached {place(saver)}, whose saved tensors an earlier backward has freed."
        return Explanation(message, "Detach what is carried between steps, such as a hidden state, or sum the losses.")
    stated = _OVERWRITTEN.search(failure.message)
    if stated is None:
        return None
    sizes = sorted(int(size) for size in re.findall(r"\d+", stated[1]))
    held = [value for value in [*saver.outputs(), *saver.inputs()] if value.storage]
    saved = [value for value in held if sorted(value.layout.shape) == sizes] or held
    # An elementwise op keeps either its input or its result, and the message names the node that made that one.
    node = recording.nodes.get(failure.node or 0)
    if is_op(saver, ELEMENTWISE) and node and f" of {node.name.partition('Backward')[0]}" in failure.message:
        saved = [value for value in saved if value in saver.outputs()] or saved
    storages = {value.storage: value for value in saved}
    writers = (op for op in recording.calls.values() if op.kind == "op" and op.id > saver.id and op.in_place)
    for op in writers:
        if op.outputs() and (lost := storages.get(op.outputs()[0].storage)):
            message = f"{op_name(op)} overwrote a tensor {shape(lost)} that {place(saver)} had saved for backward."
            lines = [("Saved", saver), ("Overwritten", op)]
            details = [f"{what} at {place(by)}: {recording.source(by.file, by.line)}" for what, by in lines]
            return Explanation(message, "Make a new tensor: x = x + y, inplace=False, or .clone() first.", details, op)
    subject = next((value.name for value in saved if value.name), "a tensor")
    message = f"{place(saver)} saved {subject} for backward, and code outside the recorded ops overwrote it."
    hint = "If an optimizer.step() comes between this forward and its backward, move it after both."
    return Explanation(message, hint)
