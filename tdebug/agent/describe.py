"""A call's tensors by their real names, and what can be said about each."""

from typing import TYPE_CHECKING, Any

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Role, TensorInfo
from tdebug.protocol.views import CallDetail, CallLink, Origin
from tdebug.recording import gradients
from tdebug.recording.log import Call, Recording
from tdebug.recording.structure import leaves
from tdebug.recording.values import Value

if TYPE_CHECKING:
    from tdebug.agent.session import Session

TENSOR_LIMIT = 100
CONSUMER_LIMIT = 20
_PREPARING = ("sub", "div", "mul", "add", "to", "float", "half", "permute", "contiguous", "interpolate")


class Handles:
    """The values that the front end has been told of at this stop."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Value, TensorInfo]] = {}

    def add(self, value: Value, info: TensorInfo) -> None:
        self._known[value.id] = value, info

    def __getitem__(self, handle: int) -> tuple[Value, TensorInfo]:
        if handle not in self._known:
            raise Refusal("that tensor belongs to an earlier stop")
        return self._known[handle]

    def clear(self) -> None:
        self._known.clear()


def tensor_info(session: "Session", value: Value, name: str, role: Role, call: Call | None = None) -> TensorInfo:
    recording = session.recording
    node = gradients.node_of(recording, value)
    info = TensorInfo(
        handle=value.id, name=name, role=role, layout=value.layout, stats=value.summary(), missing=value.missing(),
        grad_fn=node.name if node and not node.leaf else "",
        hint="" if name.startswith("grad") else _hint(recording, value),
    )  # fmt: skip
    if value.stats is None and value.extremes is not None:
        info.notes.append(f"its extremes were {float(value.extremes[0]):.4g} and {float(value.extremes[1]):.4g}")
    if gradients.replaced_by_hook(recording, value):
        info.notes.append("your tensor hook replaced its gradient")
    elif value.hooked:
        info.notes.append("it has a tensor hook of yours")
    if call is not None and any(value is output for output in call.outputs()):
        info.relation = _relation(recording, call, value)
    if call is not None and value.storage:
        named = [*call.named_arguments(), *named_results(call), *(call.state or {}).items()]
        info.shares = [n for n, v in named if isinstance(v, Value) and v.storage == value.storage and n != name]
        maker = recording.get(value.producer)
        if maker and not recording.within(maker.id, call) and any(v.storage == value.storage for v in maker.inputs()):
            info.shares.append(f"the operand of {maker.name} (call {maker.id})")
    if gradient := gradients.gradient_of(recording, value):
        info.gradient = gradient.id
        beside = TensorInfo(handle=gradient.id, name=f"grad {name}", role="grad", layout=gradient.layout, stats=None)
        beside.hint = "" if info.hint == "image" else info.hint
        session.handles.add(gradient, beside)
    session.handles.add(value, info)
    return info


def _relation(recording: Recording, call: Call, output: Value) -> str:
    inputs = call.inputs()
    if any(output is value for value in inputs):
        return "its input, unchanged"
    shared = next((value for value in inputs if value.storage and value.storage == output.storage), None)
    if shared is None:
        if any(value.storage == output.storage for value in (call.state or {}).values()):
            return "a view of a parameter or buffer"
        return "a new tensor" if output.storage else ""
    value: Value | None = output
    while value and (maker := recording.get(value.producer)) and recording.within(maker.id, call):
        if maker.in_place or (maker.opaque and value.layout.stride == shared.layout.stride):
            return "written in place over its input"
        value = next((v for v in maker.inputs() if v.storage == output.storage and v is not value), None)
    return "a view of its input"


def _hint(recording: Recording, value: Value) -> str:
    rank = len(value.layout.shape)
    if value.name:
        return "kernel" if rank > 2 else ""
    maker = recording.get(value.producer)
    if rank == 3:
        for _ in range(4):  # Activations and norms keep a convolution's axes.
            if maker is None or maker.name.endswith("1d"):
                break
            maker = next(
                (recording.get(v.producer) for v in maker.inputs() if v.layout.shape == value.layout.shape), None
            )
        return "signal" if maker and maker.name.endswith("1d") else ""
    for _ in range(4):  # An input may be scaled or normalised first.
        if maker is not None and maker.name in _PREPARING and maker.inputs():
            maker = recording.get(maker.inputs()[0].producer)
    return "image" if rank == 4 and maker is None else ""


def named_results(call: Call) -> list[tuple[str, Any]]:
    return list(leaves(call.result, "out")) if call.done and not call.error else []


def _names_by_value(named: list[tuple[str, Any]]) -> dict[Value, list[str]]:
    found: dict[Value, list[str]] = {}
    for name, part in named:
        if isinstance(part, Value):
            found.setdefault(part, []).append(name)
    return found


def named_gradients(recording: Recording, call: Call, which: str) -> list[tuple[str, Value]]:
    """`grad_out` for each output, or `grad_in` for each input. The first goes by the plain name."""
    named = named_results(call) if which == "grad_out" else call.named_arguments()
    share = gradients.grad_out if which == "grad_out" else gradients.grad_in
    found = [(names[0], share(recording, call, value)) for value, names in _names_by_value(named).items()]
    present = [(name, gradient) for name, gradient in found if gradient]
    return [(f"{which} of {name}" if n else which, gradient) for n, (name, gradient) in enumerate(present)]


def call_detail(session: "Session", call: Call) -> CallDetail:
    recording = session.recording
    state = gradients.parameters_read(recording, call) if call.kind == "module" else {}
    groups: list[tuple[Role, list[tuple[str, Any]]]] = [("in", call.named_arguments())]
    if call.received is not None:
        groups.append(("in", list(leaves(call.received[0] if len(call.received) == 1 else call.received, "received"))))
    groups.append(("out", named_results(call) if session.scope.has_returned(call) else []))
    for name, value in state.items():
        is_parameter = value.edge or any(value.name in model.parameters for model in recording.models)
        groups.append(("param" if is_parameter else "buffer", [(name, value)]))
    groups += [("grad", list(named_gradients(recording, call, which))) for which in ("grad_out", "grad_in")]
    shares = [(f"{name}.grad", gradients.grad_in(recording, call, value)) for name, value in state.items()]
    groups.append(("grad", [(name, share) for name, share in shares if share]))
    module = call.module if call.kind == "module" else None
    detail = CallDetail(call=call.id, title=call.title, notes=list(call.notes))
    detail.settings = f"{module.classes[0]}({module.settings})" if module and (call.name or module.settings) else ""
    if call.error:
        detail.notes.append(f"raised {call.error}")
    if call.kind == "module" and any(v.edge and v.edge == w.edge for v in call.inputs() for w in call.outputs()):
        detail.notes += ["it returns its input, so its gradient includes other later uses of that"] * bool(
            recording.passes
        )
    for value, names in _names_by_value(call.named_arguments()).items():
        if len(names) > 1 and gradients.grad_in(recording, call, value):
            detail.notes.append(f"{', '.join(names)} are one tensor, so its grad_in is the sum for them all")
    hidden = 0
    for role, named in groups:
        for name, part in named:
            if not isinstance(part, Value):
                detail.others.append(f"{name}={part!r}"[:80])
            elif len(detail.tensors) < TENSOR_LIMIT:
                label = part.name if call.kind != "module" and part.name else name
                detail.tensors.append(tensor_info(session, part, label, role, call))
            else:
                hidden += 1
    if hidden:
        detail.notes.append(f"{hidden} more tensors are not listed; reach them with info EXPR")
    return detail


def link(recording: Recording, call: Call) -> CallLink:
    label = (
        f"{call.title} ({call.module.classes[0]})"
        if call.kind == "module" and call.name and call.module
        else call.title
    )
    return CallLink(
        call=call.id,
        label=label,
        module=call.path if call.module else None,
        file=call.file,
        line=call.line,
        source=recording.source(call.file, call.line),
    )


def origin(session: "Session", value: Value) -> Origin:
    recording = session.recording

    def made_by(of: Value) -> CallLink:
        if maker := recording.get(of.producer):
            return link(recording, maker)
        if of.producer is not None:
            return CallLink(call=None, label="a call that is no longer in the recording")
        if of.name:
            return CallLink(call=None, label=f"the parameter or buffer {of.name}")
        entered = next(
            (c for c in map(recording.get, recording.top_level) if c and c.kind == "module" and of in c.inputs()), None
        )
        return CallLink(call=None, label=f"an input of {entered.title}" if entered else "made outside the recording")

    maker = recording.get(value.producer)
    named = [(name, part) for name, part in maker.named_arguments() if isinstance(part, Value)] if maker else []
    operands = [(tensor_info(session, part, part.name or name, "in"), made_by(part)) for name, part in named]
    consumers = []
    for call in recording.calls.values():
        if (call.kind == "op" or call.opaque) and any(value is operand for operand in call.inputs()):
            consumers.append(link(recording, call))
            if len(consumers) == CONSUMER_LIMIT:
                break
    return Origin(made_by(value), operands[:CONSUMER_LIMIT], consumers)
