"""A stop, as the front end is told of it."""

from msgspec.structs import replace
from torch.nn.parameter import is_lazy

from tdebug.agent.run import Run
from tdebug.agent.views.tensors import named_gradients, named_results, tensor_info
from tdebug.diagnosis.analysis.naming import class_axis_of, logits_of
from tdebug.engine.control.controller import StopPoint
from tdebug.protocol.tensors import TensorInfo
from tdebug.protocol.views import Finding, ModelSummary, Remedies, Stop
from tdebug.recording.log import Call, Event
from tdebug.recording.values import Value

SHOWN_TENSORS = 3
NO_OP = "this line made no traced op to stop at, so it has already run"


def describe_stop(run: Run, place: StopPoint, rank: int | None) -> Stop:
    recording, event, history = run.recording, place.event, run.controller.in_history
    stop = Stop(reason=place.reason, phase="forward", step=run.engine.loop.step, rank=rank, history=history)
    stop.breakpoint, stop.message, stop.ran_backward = place.breakpoint, place.message, bool(recording.latest_pass())
    stop.past, stop.history = run.past, history or run.past is not None
    if place.reason == "exit":
        return replace(stop, phase="done", status=place.status, call=event.call if event else None)
    if place.finding is not None:
        stop.finding = replace(place.finding, rank=rank if place.finding.severity == "error" else None)
        stop.remedies = _remedies(run, place.finding)
    if event is not None and (call := recording.get(event.call)):
        stop.phase, stop.when, stop.call = event.phase, event.when, call.id
        stop.module, stop.root = call.path, call.module.root if call.module else None
        stop.file, stop.line, stop.step = call.file, call.line, call.step if history else stop.step
        node = recording.nodes.get(event.node or 0)
        stop.op = node.name if node else call.name if call.kind != "module" else None
        if place.reason != "fault" and event.phase != "done" and place.visit is None:
            stop.outputs = _tensors_at(run, event, call)
    if place.frame is not None:
        stop.file, stop.line = place.frame.f_code.co_filename, place.frame.f_lineno
    if visit := recording.lines.visits.get(place.visit or 0):
        activation = recording.lines.activation_of(visit)
        stop.when, stop.visit, stop.function = "line", visit.id, activation.function
        stop.file, stop.line = activation.file, visit.line
        stop.message = stop.message or (NO_OP if place.line_ended else recording.lines.why_cut_short if history else "")
        stop.phase = "backward" if run.engine.loop.backward and not history else "forward"
    if place.reason == "fault" and recording.failure and recording.failure.file and not history:
        stop.file, stop.line = recording.failure.file, recording.failure.line
    stop.source = recording.source(stop.file, stop.line)
    return stop


def labels_mismatch(run: Run, place: StopPoint) -> str:
    """Said as the model returns, which is when its number of classes is known."""
    call, count = run.recording.get(place.event.call if place.event else None), len(run.launch.labels)
    logits = logits_of(call) if count and call and call.kind == "module" and call.parent is None else None
    if logits is None or count in logits.layout.shape[1:] or place.reason != "end":
        return ""
    classes = logits.layout.shape[class_axis_of(logits.layout.shape)]
    return f"--labels has {count:,} names, but the model has {classes:,} classes, so they are not used"


def _remedies(run: Run, fault: Finding) -> Remedies | None:
    settings = run.engine.settings
    if run.saved or not (settings.script and settings.watch) or run.recording.failure or run.recovery.ordered:
        return None
    if not (nonfinite := fault.kind.startswith("nonfinite")) and fault.kind not in ("loss-spike", "divergence"):
        return None
    state = run.recovery.describe()
    skip = not (state.applied or state.skip_obstacle) and fault.kind not in ("nonfinite-update", "divergence")
    usable = [step for step, obstacle in state.obstacles.items() if not obstacle]
    rollback = max((step for step in usable if step < fault.step), default=min(usable, default=None))
    return Remedies(skip, rollback, urgent=nonfinite and not (state.applied and fault.kind == "nonfinite-forward"))


def _tensors_at(run: Run, event: Event, call: Call) -> list[TensorInfo]:
    if event.phase == "backward":
        named = named_gradients(run.recording, call, "grad_out" if event.when == "before" else "grad_in")
    else:
        named = call.named_arguments() if event.when == "before" else named_results(call)
    values = [(name, value) for name, value in named if isinstance(value, Value)]
    return [tensor_info(run, value, name, "expr") for name, value in values[:SHOWN_TENSORS]]


def describe_model(run: Run) -> ModelSummary | None:
    if (model := run.model) is None:
        return None
    parameters = run.engine.modules.tree_of(model, None).parameters
    device, dtype = (str(parameters[0].device), str(parameters[0].dtype)) if parameters else ("", "")
    count = 0 if any(map(is_lazy, parameters)) else sum(each.numel() for each in parameters)
    mode = "train" if model.training else "eval"
    return ModelSummary(type(model).__name__, mode, device, dtype.removeprefix("torch."), count)
