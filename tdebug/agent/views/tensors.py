"""A call's tensors by their real names, and what can be said about each."""

from typing import Any

from tdebug.agent.run import Run
from tdebug.agent.views.naming import call_near, labels_of, roles_near, root_of
from tdebug.diagnosis.analysis.naming import class_axis_of, logits_of
from tdebug.protocol.tensors import Role, TensorInfo
from tdebug.recording import gradients
from tdebug.recording.log import Call, Recording
from tdebug.recording.structure import leaves
from tdebug.recording.values import Value

_PREPARING = ("sub", "div", "mul", "add", "to", "float", "half", "permute", "contiguous", "interpolate")


def tensor_info(run: Run, value: Value, name: str, role: Role, call: Call | None = None) -> TensorInfo:
    recording = run.recording
    node = gradients.node_of(recording, value)
    info = TensorInfo(
        handle=value.id,
        name=name,
        role=role,
        layout=value.layout,
        stats=value.summary(),
        missing=value.missing(),
        grad_fn=node.name if node and not node.leaf else "",
        hint="" if name.startswith("grad") else _hint(recording, value),
    )
    near = call_near(run, value, call)
    names = [] if value.name else roles_near(run, near).names(value)
    info.axes, info.call = names if any(names) else [], near.id if near else None
    info.predicts = _predicts(run, value, near)
    info.notes += filter(None, [run.cache.get(("note", value.id))])
    if value.stats is None and value.extremes is not None and (ends := value.range()):
        info.notes.append(f"its extremes were {ends[0]:.4g} and {ends[-1]:.4g}")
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
        beside.axes, beside.call = info.axes, info.call
        run.handles.add(gradient, beside)
    run.handles.add(value, info)
    return info


def _predicts(run: Run, value: Value, near: Call | None) -> bool:
    labels, shape = labels_of(run), value.layout.shape
    if not (labels.classes or labels.has_tokens) or not 0 < len(shape) <= 3:
        return False
    root, size = root_of(run.recording, near), shape[class_axis_of(shape)]
    return bool(root and root.done and logits_of(root) is value) and (
        size == len(labels.classes) or labels.is_vocabulary(size)
    )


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


def names_by_value(named: list[tuple[str, Any]]) -> dict[Value, list[str]]:
    found: dict[Value, list[str]] = {}
    for name, part in named:
        if isinstance(part, Value):
            found.setdefault(part, []).append(name)
    return found


def named_gradients(recording: Recording, call: Call, which: str) -> list[tuple[str, Value]]:
    """`grad_out` for each output, or `grad_in` for each input. The first goes by the plain name."""
    named = named_results(call) if which == "grad_out" else call.named_arguments()
    share = gradients.grad_out if which == "grad_out" else gradients.grad_in
    found = [(names[0], share(recording, call, value)) for value, names in names_by_value(named).items()]
    present = [(name, gradient) for name, gradient in found if gradient]
    return [(f"{which} of {name}" if n else which, gradient) for n, (name, gradient) in enumerate(present)]
