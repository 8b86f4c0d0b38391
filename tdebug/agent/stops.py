"""A reason to stop, put into words for the front end."""

from typing import TYPE_CHECKING

from msgspec.structs import replace
from torch import nn

from tdebug.agent.describe import named_gradients, named_results, tensor_info
from tdebug.engine.control import Hit
from tdebug.protocol.views import ModelSummary, Stop
from tdebug.recording.values import Value

if TYPE_CHECKING:
    from tdebug.agent.session import Session

SHOWN_TENSORS = 3


def stop_of(session: "Session", hit: Hit) -> Stop:
    recording, event, rank = session.recording, hit.event, session.server.status.rank
    stop = Stop(
        reason=hit.reason, phase="forward", step=session.engine.step, rank=rank, breakpoint=hit.breakpoint,
        message=hit.message, history=session.controller.index is not None,
    )  # fmt: skip
    stop.ran_backward = any(not backward_pass.adhoc for backward_pass in recording.passes)
    if hit.finding is not None:
        stop.finding = replace(hit.finding, rank=rank if hit.finding.severity == "error" else None)
    if event is not None and (call := recording.get(event.call)):
        stop.phase, stop.when, stop.call = event.phase, event.when, call.id
        stop.module, stop.root = call.path, call.module.root if call.module else None
        stop.file, stop.line = call.file, call.line
        stop.step = call.step if stop.history else stop.step
        node = recording.nodes.get(event.node or 0)
        stop.op = node.name if node else call.name if call.kind != "module" else None
        if hit.reason != "fault" and event.phase != "done":
            if event.phase == "backward":
                named = named_gradients(recording, call, "grad_out" if event.when == "before" else "grad_in")
            else:
                named = call.named_arguments() if event.when == "before" else named_results(call)
            values = [(name, value) for name, value in named if isinstance(value, Value)]
            stop.outputs = [tensor_info(session, value, name, "expr") for name, value in values[:SHOWN_TENSORS]]
    if hit.frame is not None:
        stop.file, stop.line = hit.frame.f_code.co_filename, hit.frame.f_lineno
    if hit.reason == "fault" and recording.failure and recording.failure.file and not stop.history:
        stop.file, stop.line = recording.failure.file, recording.failure.line
    stop.source = recording.source(stop.file, stop.line)
    stop.displays = session.scope.displays()
    return stop


def describe_model(session: "Session") -> ModelSummary:
    model = session.scope.current_model()
    if not isinstance(model, nn.Module):
        return session.server.status.model
    first = next(iter(session.engine.names.family(model, None).parameters), None)
    where = [] if first is None else [str(first.device), str(first.dtype).removeprefix("torch.")]
    return ModelSummary(type(model).__name__, "train" if model.training else "eval", *where)
