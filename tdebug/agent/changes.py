"""The commands that act on the run: `set`, `backward EXPR` and `dump`."""

import ast
import dis
import io
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch import Tensor

from tdebug.agent.showing import show
from tdebug.engine import edit
from tdebug.engine.again import backward_aside
from tdebug.engine.control import Hit
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Evaluation
from tdebug.recording.gradients import grad_out
from tdebug.recording.log import Event
from tdebug.recording.structure import rebuild, tensors_in
from tdebug.recording.values import Value

if TYPE_CHECKING:
    from tdebug.agent.session import Session

USAGE = "write set NAME = EXPR or set NAME[INDEX] = EXPR, where NAME is x, out, grad_out or a parameter"


def need_live(session: "Session", what: str) -> None:
    if session.launch.kind in ("saved", "diff"):
        raise Refusal(f"{what} needs a live program, and this is a recording")


def _split(session: "Session", statement: str, at: int | None) -> tuple[str, Tensor, Any, str]:
    """The tensor to edit and its name, the index into it, and the source of the new value."""
    try:
        (parsed,) = ast.parse(statement.strip()).body
    except (SyntaxError, ValueError):
        raise Refusal(USAGE) from None
    if isinstance(parsed, ast.AugAssign):
        target, source = parsed.target, ast.unparse(ast.BinOp(parsed.target, parsed.op, parsed.value))
    elif isinstance(parsed, ast.Assign) and len(parsed.targets) == 1:
        target, source = parsed.targets[0], ast.unparse(parsed.value)  # type: ignore[assignment]
    else:
        raise Refusal(USAGE)
    scope, place = session.scope, session.scope.place(at)
    if isinstance(target, ast.Subscript):
        name = ast.unparse(target.value)
        if isinstance(tensor := scope.evaluate(name, place), Tensor):
            subscript = ast.Subscript(ast.Name("__import__('numpy').s_"), target.slice)
            index = scope.evaluate(ast.unparse(subscript), place)
            return name, tensor, index, source
    name = ast.unparse(target)
    if not isinstance(tensor := scope.evaluate(name, place), Tensor):
        raise Refusal(f"{name} is not a tensor here; {USAGE}")
    return name, tensor, edit.WHOLE, source


def assign(session: "Session", statement: str, at: int | None) -> Evaluation:
    need_live(session, "set")
    if session.controller.index is not None:
        raise Refusal("this is history, which cannot be changed; step forward to the live stop, or restart")
    scope, recorder, hit = session.scope, session.engine.recorder, session.live
    name, old, index, source = _split(session, statement, at)
    call, live, event = session.call(at), hit.live, hit.event
    model = scope.current_model()
    state = [*model.parameters(), *model.buffers()] if model is not None else []
    if isinstance(old, torch.nn.Parameter) or any(old is tensor for tensor in state):
        new = edit.edited_copy(old, index, scope.evaluate(source, scope.place(at)))
        edit.replace_parameter(recorder, call, old, new)
        return _edited(session, name, old)
    if call is None or event is None or event.call != call.id or event.phase == "done" or session.recording.failure:
        raise Refusal("only the tensors of the call at the live stop, and parameters, can be changed")
    if event.phase == "backward":
        walk, shown = session.engine.walk, scope.tensors.known_value(old)
        output = next((v for v in call.outputs() if shown and grad_out(session.recording, call, v) is shown), None)
        if walk is None or output is None or event.when != "before":
            raise Refusal("in backward only grad_out can be changed, before a module (break --before --backward)")
        new = edit.edited_copy(old, index, scope.evaluate(source, scope.place(at)))
        edit.replace_gradient(walk, call, output, new)
        return _edited(session, name, new)
    is_output = event.when == "after"
    held = None if live is None else live.output if is_output else (live.args, live.kwargs)
    if live is None or not any(old is tensor for tensor in tensors_in(held)):
        raise Refusal(
            f"{call.title} has already run, so only its output can be changed (to change x, stop before it)"
            if is_output
            else f"{name} is not an input of {call.title}"
        )
    if is_output and call.in_place and _drops_result(live.frame):
        raise Refusal(f"{call.title} wrote in place and this line drops its result: set it where it is next used")
    replacement = scope.evaluate(source, scope.place(at), graph="live" if call.grad_enabled else None)
    with torch.set_grad_enabled(call.grad_enabled):
        new = edit.edited_copy(old, index, replacement)
    edit.replace_activation(recorder, live, old, new, is_output, _position(name, held, is_output))
    return _edited(session, name, new)


def _drops_result(frame: FrameType | None) -> bool:
    """Whether the call that this frame is making is a statement of its own."""
    if frame is None:
        return False
    ahead = (step.opname for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return next((name for name in ahead if name != "CALL"), "") == "POP_TOP"  # Python 3.11 may call in PRECALL.


def _position(name: str, held: Any, is_output: bool) -> int | None:
    """Which of a call's tensors the name stands for. None if it is a variable of the user's, and so means them all."""
    distinct = rebuild(held, Tensor.detach)
    tensors = tensors_in(distinct)
    names = {"out": distinct} if is_output else {"x": tensors[0], "args": distinct[0], "kwargs": distinct[1]}
    try:
        chosen = eval(name, names)
    except NameError:
        return None
    return next((position for position, tensor in enumerate(tensors) if tensor is chosen), None)


def _edited(session: "Session", name: str, tensor: Tensor) -> Evaluation:
    session.cache.clear()
    session.changed()
    return show(session, name, tensor)


def backward_from(session: "Session", expression: str, at: int | None) -> Hit:
    need_live(session, "backward EXPR")
    scope, engine = session.scope, session.engine
    scalar = scope.evaluate(expression, scope.place(at), graph="stand-ins")
    if not isinstance(scalar, Tensor) or scalar.numel() != 1:
        found = f"has shape {list(scalar.shape)}" if isinstance(scalar, Tensor) else f"is {type(scalar).__name__}"
        raise Refusal(f"backward needs a tensor with one element, but {expression} {found}; try .sum()")
    if not scalar.requires_grad:
        raise Refusal(f"{expression} does not depend on anything that requires grad")
    with engine.harmless():
        events = backward_aside(engine, expression, _seeds(session, scalar))
    root = session.recording.top_level[-1]
    session.controller.events = [*events, Event(events[-1].call if events else root, "done", "after")]
    session.controller.index = 0
    message = f"showing the gradients of {expression}; .grad is untouched"
    return Hit("step", session.controller.events[0], message=message)


def _seeds(session: "Session", scalar: Tensor) -> list[tuple[Value, Tensor]]:
    """The scalar's gradient at each stand-in or parameter that its expression read."""
    leaves, functions = [scalar] if scalar.is_leaf else [], {scalar.grad_fn: None}
    waiting: list[Any] = list(filter(None, functions))
    while waiting:
        function = waiting.pop()
        leaves += [function.variable] if hasattr(function, "variable") else []
        fresh = {parent: None for parent, _ in function.next_functions if parent and parent not in functions}
        functions |= fresh
        waiting += fresh
    known = [(leaf, value) for leaf in leaves if (value := session.scope.tensors.known_value(leaf)) and value.edge]
    if not known:
        raise Refusal("it does not depend on any tensor of the run")
    found = torch.autograd.grad(scalar, [leaf for leaf, _ in known], torch.ones_like(scalar), retain_graph=True)
    return [(value, gradient) for (_, value), gradient in zip(known, found)]


def dump(session: "Session", expression: str, path: Path, at: int | None) -> str:
    tensor = session.scope.tensor_value(expression, at).read().cpu().resolve_conj().resolve_neg().contiguous().clone()
    kind, note, buffer = path.suffix.lower(), "", io.BytesIO()
    if kind == ".npy":
        if tensor.dtype == torch.bfloat16 or "float8" in str(tensor.dtype):
            tensor, note = tensor.float(), " as float32, since NumPy has no such dtype"
        numpy.save(buffer, tensor.numpy())
    elif kind in (".pt", ".pth"):
        torch.save(tensor, buffer)
    elif kind == ".safetensors":
        from safetensors.torch import save

        buffer.write(save({expression: tensor}))
    else:
        raise Refusal(f"cannot tell a format from {path.name!r}: end it with .npy, .pt or .safetensors")
    path.write_bytes(buffer.getbuffer())
    return f"wrote {path}{note}"
