"""`set`: the run goes on as if a hook had returned an edited copy."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from tdebug.engine.capture.backward import BackwardTracer
from tdebug.engine.capture.recorder import Recorder
from tdebug.engine.state import ActiveCall
from tdebug.protocol.options import Refusal
from tdebug.recording.gradients import grad_out
from tdebug.recording.log import Call
from tdebug.recording.structure import freeze, rebuild
from tdebug.recording.values import Value

WHOLE: Any = object()  # In place of an index.


def edited_copy(old: Tensor, index: Any, new: Any) -> Tensor:
    """Differentiable if gradients are enabled."""
    if index is WHOLE and isinstance(new, Tensor) and new.dim():
        if new.shape != old.shape:
            raise Refusal(f"the shape is {list(old.shape)}, but the new value's is {list(new.shape)}")
        return new.to(old.device, old.dtype).clone()
    copy = old.clone()
    try:
        copy[... if index is WHOLE else index] = new
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise Refusal(f"cannot write that into a tensor of shape {list(old.shape)}: {error}") from None
    return copy


def replace_activation(
    recorder: Recorder, active: ActiveCall, old: Tensor, new: Tensor, output: bool, position: int | None
) -> None:
    """A tensor may be there several times. `position` chooses one, counting all the call's tensors."""
    call = active.call
    # The copy belongs to the call that was edited if it is the output, and to the caller if it is an input.
    parent = call if output and call.kind == "module" else recorder.recording.get(call.parent)
    source = recorder.operand(old)
    op = recorder.begin("op", "set", parent.module if parent else None, parent, active.frame)
    op.args, op.done, op.edited, op.grad_enabled = (source,), True, True, call.grad_enabled
    recorder.finish_op(op, new, [])
    if not output:
        siblings = (parent.children or []) if parent else recorder.recording.top_level
        siblings.insert(siblings.index(call.id), siblings.pop())
    recorder.recording.structure_version += 1

    positions = itertools.count()

    def swap(tensor: Tensor) -> Tensor:
        return new if position in (next(positions), None) and tensor is old else tensor

    if output:
        active.output = rebuild(active.output, swap)
        call.result = freeze(active.output, recorder.passing)
    else:
        active.args = rebuild(active.args, swap)
        active.kwargs.update(rebuild(active.kwargs, swap))  # Torch's own dict, as a pre-hook cannot return one.
        call.args, call.kwargs = freeze((active.args, active.kwargs), recorder.passing)
        recorder.graph.mark(call if call.kind == "module" else parent)
    _mark(call, "the output" if output else "an input")
    if call.kind == "op" and parent is not None:  # The op's own row may be folded away.
        _mark(parent, f"its {call.name}")


def replace_gradient(tracer: BackwardTracer, call: Call, output: Value, new: Tensor) -> None:
    node, shown = tracer.node, grad_out(tracer.recording, call, output)
    if node is None or shown is None or output.edge is None or output.edge[0] != node.id or not tracer.arriving:
        raise Refusal("that gradient does not pass through the autograd node that is about to run")
    slot, flow = output.edge[1], node.flows[tracer.backward_pass.id]
    arriving = tracer.arriving[slot]
    assert arriving is not None
    new = new.to(arriving.device)
    if shown is not flow.arrived[slot]:  # The call's share is only part of what arrives.
        new = arriving + (new - shown.read().to(arriving.device))
    tracer.arriving = (*tracer.arriving[:slot], new, *tracer.arriving[slot + 1 :])
    flow.arrived = (*flow.arrived[:slot], tracer.keep(new), *flow.arrived[slot + 1 :])
    _mark(call, "grad_out")


def replace_parameter(recorder: Recorder, call: Call | None, parameter: Tensor, new: Tensor) -> None:
    old = recorder.tracker.last(parameter)
    recorder.tracker.before_write(parameter, None)
    parameter.data.copy_(new)  # Through `.data`, so that a backward that saved the parameter does not raise.
    torch.clear_autocast_cache()
    if call is not None:
        for name, value in (call.state or {}).items():
            if value is old and not call.done:
                call.state[name] = recorder.operand(parameter)
        kind = "a parameter" if isinstance(parameter, nn.Parameter) else "a buffer"
        _mark(call, old.name if old and old.name else kind)


def _mark(call: Call, what: str) -> None:
    call.edited = True
    call.note(f"you edited {what}")
