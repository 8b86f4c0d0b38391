"""Runs one forward and one backward pass of a model, and then stays for questions."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from tdebug.agent.program import Program, Unwind
from tdebug.agent.session import EAGER, Session
from tdebug.engine.control import Hit, Live
from tdebug.engine.core import Settings
from tdebug.engine.engine import Engine
from tdebug.loading import Loaded, forget_user_modules, load
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Event
from tdebug.recording.structure import tensors_in
from tdebug.tensors import internals

GUESSED_LOSS = "no loss was given, so backward starts from a fixed random gradient (see --loss)"


def open_target(program: Program) -> None:
    session = Session(program)
    launch = program.launch
    while True:
        try:
            assert launch.options is not None
            try:
                if launch.kind == "diff":
                    from tdebug.agent.diffing import open_diff

                    open_diff(session)
                elif launch.kind == "saved":
                    from tdebug.agent.saved import open_saved

                    open_saved(session, launch.options.target)
                else:
                    debug_model(session, load(launch.options, program.report))
            except Refusal as refusal:
                session.refuse(refusal)
        except Unwind:
            session.start(Settings(session.budget))
            program.server.publish(state="loading", activity="starting again", question=None)
            forget_user_modules()


def debug_model(session: Session, loaded: Loaded) -> None:
    """Returns only by Unwind."""
    hit = run_model(session, loaded)
    if session.recording.failure:
        print(session.recording.failure.traceback, end="", file=sys.stderr)
    while True:
        session.engine.pause(hit)


def run_model(session: Session, loaded: Loaded, backward: bool = True) -> Hit:
    """Returns the last stop: the end of backward, or an exception."""
    session.start(Settings(session.budget))
    engine = session.engine
    model = as_module(loaded.model)
    engine.origin = (loaded.file, loaded.line) if loaded.file else None
    engine.outermost = internals.current_frame()
    engine.recording.guessed_inputs = loaded.guessed_inputs
    session.scope.globals, session.scope.model = loaded.namespace, model
    session.controller.last_root = 0
    session.server.publish(
        notes=[*[EAGER] * session.launch.eager, *loaded.notes], guesses=["inputs"] * loaded.guessed_inputs
    )
    first = next(iter([*model.parameters(), *tensors_in((loaded.args, loaded.kwargs))]), torch.empty(0))
    session.program.report("starting the model")
    engine.install()
    try:
        with torch.autocast(first.device.type, loaded.autocast) if loaded.autocast else nullcontext():
            output = model(*loaded.args, **loaded.kwargs)
            root = engine.recording.calls[0]
            session.scope.root = Live(root, model, loaded.args, loaded.kwargs, None)
            session.scope.root.output = output
            engine.in_loss = True
            engine.trace()
            loss = loaded.loss_fn(output) if loaded.loss_fn and backward else _own_loss(output)
        engine.in_loss = False
        engine.trace()
        message = _backward(session, output, loss, given=loaded.loss_fn is not None) if backward else ""
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the model's own, which opens a post-mortem.
        return session.watcher.failed(error)
    event = Event(root.id, "done", "after")
    engine.recording.events.append(event)
    finding = session.watcher.backward_ended(engine.recording.passes[-1]) if not message and backward else None
    return Hit("fault" if finding else "end", event, session.scope.root, finding=finding, message=message)


def _own_loss(output: Any) -> Any:
    if isinstance(output, Tensor):
        return output if not output.is_nested and output.numel() == 1 and output.is_floating_point() else None
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


def _backward(session: Session, output: Any, loss: Any, given: bool) -> str:
    """Says why there was no backward pass, if there was none."""
    engine = session.engine
    if given and not (isinstance(loss, Tensor) and loss.numel() == 1):
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"the loss must be a tensor with one element, but it is {found}")
    seeds = None
    if loss is None:
        ends = [tensor for tensor in tensors_in(output) if tensor.requires_grad and not tensor.is_nested]
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(end.shape, generator=generator).to(end.device, end.dtype) for end in ends]
        session.scope.loss = lambda: sum((end.detach() * seed).sum() for end, seed in zip(ends, seeds))
    else:
        ends = [loss] if loss.requires_grad else []
        session.scope.loss = lambda: loss
    if not ends:
        if loss is not None:
            with internals.Quiet():
                engine.recording.loss = engine.recorder.operand(loss)
        return (
            f"there is no backward pass: {'no output requires' if loss is None else 'the loss does not require'} grad"
        )
    if loss is None:
        status = session.server.status
        engine.guessed_loss = True
        session.server.publish(guesses=[*status.guesses, "loss"], notes=[*status.notes, GUESSED_LOSS])
    torch.autograd.backward(ends, seeds, retain_graph=_can_retain(engine))
    return ""


def _can_retain(engine: Engine) -> bool:
    """A compiled backward reuses its saved tensors' memory, and raises if asked to keep them."""
    return not any(node.name == "CompiledFunctionBackward" for node in engine.recording.nodes.values())


def as_module(function: Callable[..., Any]) -> nn.Module:
    """A plain function as a root call, with the modules that it names as its parts."""
    if isinstance(function, nn.Module):
        return function
    module: nn.Module = type(
        getattr(function, "__name__", "function"), (nn.Module,), {"forward": staticmethod(function)}
    )()
    for name in getattr(getattr(function, "__code__", None), "co_names", ()):
        if isinstance(part := function.__globals__.get(name), nn.Module) and not hasattr(module, name):
            module.add_module(name, part)
    return module
