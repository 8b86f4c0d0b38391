"""Moves: through the run, through its history, or through a backward pass from another scalar."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tdebug.agent.evaluate.tensors import TensorProvider
from tdebug.agent.handlers.context import Context, Outcome, RestartRun, ResumeRun, ShowStop, handles
from tdebug.agent.run import Run
from tdebug.agent.target import RestartMethod
from tdebug.agent.views.lookup import check_pattern
from tdebug.engine.control.controller import BACK_MOVES, StopPoint
from tdebug.engine.replay.adhoc import adhoc_backward
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Event
from tdebug.recording.values import Value


@handles
def resume(request: requests.Resume, context: Context) -> Outcome:
    run = context.run
    if request.move == "until":
        check_pattern(run, request.pattern, strict=True)
    stop = run.controller.move(request.move, request.pattern, run.recording, run.here)
    return ShowStop(stop) if stop and request.move in BACK_MOVES else _go_to(run, stop)


def _go_to(run: Run, stop: StopPoint | None) -> Outcome:
    """`stop` is a place in the recording. With none, the program has to run."""
    live = run.live
    if stop is not None and run.controller.leave_history_if_live():
        final = live.finding or live.reason == "exit" or run.past
        return ShowStop(live if final else replace(live, reason=stop.reason, breakpoint=stop.breakpoint))
    if stop is not None:
        return ShowStop(stop)
    if run.saved is not None:
        return ShowStop(StopPoint("end", live.event, message="this is the end of the recording"))
    return ShowStop(live) if live.reason == "exit" or run.past else ResumeRun()


@handles
def restart(request: requests.Restart, context: Context) -> Outcome:
    run, method = context.run, context.target.restart_method()
    if method is RestartMethod.FIRST_EVENT:
        return _go_to(run, run.controller.enter_history(run.recording, run.live))
    run.launch.options = request.options or run.launch.options
    return RestartRun(method)


@handles
def backward_from(request: requests.BackwardFrom, context: Context) -> Outcome:
    run, expression = context.run, request.expression
    run.require_program("backward EXPR")
    scalar = context.scope.evaluate(expression, context.place(request.at), graph="stand-ins")
    if not isinstance(scalar, Tensor) or scalar.numel() != 1:
        found = f"has shape {list(scalar.shape)}" if isinstance(scalar, Tensor) else f"is {type(scalar).__name__}"
        raise Refusal(f"backward needs a tensor with one element, but {expression} {found}; try .sum()")
    if not scalar.requires_grad:
        raise Refusal(f"{expression} does not depend on anything that requires grad")
    with run.engine.isolated():
        events = adhoc_backward(run.engine, expression, _seeds(context.scope.tensors, scalar))
    events.append(Event(events[-1].call if events else run.recording.top_level[-1], "done", "after"))
    run.controller.enter_pass(events)
    return ShowStop(StopPoint("step", events[0], message=f"showing the gradients of {expression}; .grad is untouched"))


def _seeds(tensors: TensorProvider, scalar: Tensor) -> list[tuple[Value, Tensor]]:
    """The scalar's gradient at each stand-in or parameter that its expression read."""
    leaves, functions = [scalar] if scalar.is_leaf else [], {scalar.grad_fn: None}
    waiting: list[Any] = list(filter(None, functions))
    while waiting:
        function = waiting.pop()
        leaves += [function.variable] if hasattr(function, "variable") else []
        fresh = {parent: None for parent, _ in function.next_functions if parent and parent not in functions}
        functions |= fresh
        waiting += fresh
    known = [(leaf, value) for leaf in leaves if (value := tensors.known_value(leaf)) and value.edge]
    if not known:
        raise Refusal("it does not depend on any tensor of the run")
    found = torch.autograd.grad(scalar, [leaf for leaf, _ in known], torch.ones_like(scalar), retain_graph=True)
    return [(value, gradient) for (_, value), gradient in zip(known, found)]
