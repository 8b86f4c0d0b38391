"""`set`: which tensor a statement names, and whether it can be changed at this stop."""

import ast
import dis
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tdebug.agent.evaluate.place import Place
from tdebug.agent.evaluate.scope import Scope
from tdebug.agent.handlers.context import Context, handles
from tdebug.engine.control import edit
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Evaluation
from tdebug.recording.gradients import grad_out
from tdebug.recording.log import Call
from tdebug.recording.structure import rebuild, tensors_in

USAGE = "write {0} NAME = EXPR or {0} NAME[INDEX] = EXPR, where NAME is x, out, grad_out or a parameter"


@handles
def assign(request: requests.Assign, context: Context) -> Evaluation:
    run, scope, place = context.run, context.scope, context.place(request.at)
    run.require_program("set")
    if run.past:
        raise Refusal("this is the past, which cannot be changed; to return, type: rewind now")
    if run.controller.in_history:
        raise Refusal("this is history, which cannot be changed; step forward to the live stop, or restart")
    if run.live.reason == "exit":
        raise Refusal("the program has ended, so nothing can be changed")
    name, old, index, source = split_assignment(scope, request.statement, place, "set")

    def edited_copy(differentiable: bool = False) -> Tensor:
        replacement = scope.evaluate(source, place, graph="live" if differentiable else None)
        with torch.set_grad_enabled(differentiable):
            return edit.edited_copy(old, index, replacement)

    call, event, model = place.call, run.live.event, run.model
    if isinstance(old, torch.nn.Parameter) or (model is not None and any(old is each for each in model.buffers())):
        edit.replace_parameter(run.engine.recorder, call, old, edited_copy())
        new = old
    elif place.at_line:
        raise Refusal("at a line only parameters can be changed; stepi goes to the next op, where set out works")
    elif call is None or event is None or event.call != call.id or event.phase == "done" or run.recording.failure:
        raise Refusal("only the tensors of the call at the live stop, and parameters, can be changed")
    elif event.phase == "backward":
        new = _edit_gradient(context, call, old, edited_copy, before=event.when == "before")
    else:
        new = _edit_activation(context, call, name, old, edited_copy, is_output=event.when == "after")
    run.changed(tensors=True)
    return scope.describe(name, new)


def split_assignment(scope: Scope, statement: str, place: Place, command: str) -> tuple[str, Tensor, Any, str]:
    """The tensor to edit and its name, the index into it, and the source of the new value."""
    try:
        (parsed,) = ast.parse(statement.strip()).body
    except (SyntaxError, ValueError):
        raise Refusal(USAGE.format(command)) from None
    if isinstance(parsed, ast.AugAssign):
        target, source = parsed.target, ast.unparse(ast.BinOp(parsed.target, parsed.op, parsed.value))
    elif isinstance(parsed, ast.Assign) and len(parsed.targets) == 1:
        target, source = parsed.targets[0], ast.unparse(parsed.value)  # type: ignore[assignment]
    else:
        raise Refusal(USAGE.format(command))
    if isinstance(target, ast.Subscript):
        name = ast.unparse(target.value)
        if isinstance(tensor := scope.evaluate(name, place), Tensor):
            subscript = ast.Subscript(ast.Name("__import__('numpy').s_"), target.slice)
            index = scope.evaluate(ast.unparse(subscript), place)
            return name, tensor, index, source
    name = ast.unparse(target)
    if not isinstance(tensor := scope.evaluate(name, place), Tensor):
        raise Refusal(f"{name} is not a tensor here; {USAGE.format(command)}")
    return name, tensor, edit.WHOLE, source


def _edit_gradient(
    context: Context, call: Call, old: Tensor, edited_copy: Callable[[], Tensor], before: bool
) -> Tensor:
    tracer, shown = context.run.engine.loop.backward, context.scope.tensors.known_value(old)
    outputs = (value for value in call.outputs() if shown and grad_out(context.run.recording, call, value) is shown)
    output = next(outputs, None)
    if tracer is None or output is None or not before:
        raise Refusal("in backward only grad_out can be changed, before a module (break --before --backward)")
    new = edited_copy()
    edit.replace_gradient(tracer, call, output, new)
    return new


def _edit_activation(
    context: Context, call: Call, name: str, old: Tensor, edited_copy: Callable[[bool], Tensor], is_output: bool
) -> Tensor:
    active = context.run.live.active
    held = None if active is None else active.output if is_output else (active.args, active.kwargs)
    if active is None or not any(old is tensor for tensor in tensors_in(held)):
        if is_output:
            raise Refusal(
                f"{call.title} has already run, so only its output can be changed (to change x, stop before it)"
            )
        raise Refusal(f"{name} is not an input of {call.title}")
    if is_output and call.in_place and _drops_result(active.frame):
        raise Refusal(f"{call.title} wrote in place and this line drops its result: set it where it is next used")
    new = edited_copy(call.grad_enabled)
    edit.replace_activation(context.run.engine.recorder, active, old, new, is_output, _position(name, held, is_output))
    return new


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
