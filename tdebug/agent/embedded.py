"""tdebug inside a program that it did not start: `debug`, `check` and `breakpoint`."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn

from tdebug.agent import opened, training
from tdebug.agent.program import Program, Unwind
from tdebug.agent.screen import Screen
from tdebug.agent.session import Session
from tdebug.engine.control import Hit
from tdebug.engine.replay import Dice, Shield
from tdebug.loading import Loaded
from tdebug.protocol.folders import ProgramFolder
from tdebug.protocol.launch import Launch, ScriptOptions
from tdebug.protocol.views import Finding
from tdebug.recording.structure import rebuild
from tdebug.tensors import internals


def as_loaded(
    model: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None, loss_fn: Callable[[Any], Any] | None,
    caller: FrameType,
) -> Loaded:  # fmt: skip
    if not callable(model):
        raise TypeError(f"the model must be a module or a function, not {type(model).__name__}")
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    return Loaded(
        model=model, args=tuple(args) if type(args) in (tuple, list) else (args,), kwargs=dict(kwargs or {}),
        loss_fn=loss_fn, namespace={**caller.f_globals, **caller.f_locals}, autocast=None,
        file=caller.f_code.co_filename, line=caller.f_lineno, notes=[], guessed_inputs=False,
    )  # fmt: skip


@contextmanager
def _borrowed(loaded: Loaded) -> Iterator[Loaded]:
    """The model, with copies of its inputs. Afterwards its state, its gradients and the RNG are as they were."""
    with ExitStack() as stack:
        shield = Shield()
        stack.callback(Dice().restore)
        stack.callback(shield.restore)
        model = opened.as_module(loaded.model)
        with internals.Quiet():
            for part in model.modules():
                shield.cover(part)
            args, kwargs = rebuild((loaded.args, loaded.kwargs), _detached)
        for parameter in model.parameters():
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        stack.enter_context(torch.enable_grad())
        yield Loaded(**{**vars(loaded), "model": model, "args": args, "kwargs": kwargs})


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@contextmanager
def visiting(launch: Launch) -> Iterator[Session]:
    """A session that ends with the block. Any other, as under `tdebug run`, steps aside meanwhile."""
    outer = Program.current
    with outer.session.engine.lifted() if outer and outer.session else ExitStack():
        program = Program(ProgramFolder.create(), launch, supervised=False)
        session = Session(program)
        session.quit = session.leave
        try:
            yield session
        finally:
            session.engine.release()
            program.finish(0)
            session.forget()
            Program.current = outer


def _name(loaded: Loaded) -> str:
    return (
        type(loaded.model).__name__
        if isinstance(loaded.model, nn.Module)
        else getattr(loaded.model, "__name__", "model")
    )


def serve_model(session: Session, loaded: Loaded) -> None:
    """Until the user quits."""
    while not session.leaving:
        try:
            with _borrowed(loaded) as borrowed:
                opened.debug_model(session, borrowed)
        except Unwind:
            session.engine.release()


def debug(loaded: Loaded) -> None:
    with visiting(Launch(kind="model", target=_name(loaded))) as session:
        screen = Screen(session)
        try:
            serve_model(session, loaded)
        finally:
            screen.close()


def check(loaded: Loaded) -> list[Finding]:
    with visiting(Launch(kind="model", target=_name(loaded), catch=False)) as session, _borrowed(loaded) as borrowed:
        session.controller.pause = lambda hit: None
        session.live = opened.run_model(session, borrowed)
        with internals.Quiet():
            return session.findings()


def pause_at(frame: FrameType) -> None:
    program = Program.current
    session = program.session if program and program.pid == os.getpid() else None
    if session is None:
        session = _adopt()
    elif session.server.status.state == "paused" and session.engine.state.blind:
        return  # An expression has called the code that holds the breakpoint.
    engine = session.engine
    if engine.muted or (engine.state.blind and engine.state.watched is None):
        return  # tdebug itself is calling the model again.
    if engine.state.watched is not None:
        engine.modules.open_up(frame)
    stack = engine.state.stack
    event = engine.last_event() if stack or engine.in_loss else None
    try:
        engine.pause(Hit("breakpoint", event, frame=frame))
    except Unwind:
        if not session.leaving:
            raise
        raise SystemExit(1) from None


def _adopt() -> Session:
    """Begin debugging this program, until it is continued with no breakpoint set."""
    launch = Launch(kind="run", target=sys.argv[0] or "python", script=ScriptOptions(argv=[], pause=False))
    program = Program(ProgramFolder.create(), launch, supervised=False)
    session = training.begin(program, threading.get_ident())
    session.engine.seen_module = True
    screen = Screen(session)

    def finish() -> None:
        screen.close()
        session.engine.release()
        program.finish(0)
        session.forget()
        atexit.unregister(finish)

    def resumed() -> None:
        if not session.controller.stepping:
            screen.close()
            if not session.controller.breakpoints and not session.engine.state.stack and not session.engine.walk:
                finish()

    def quit_() -> None:
        if session.server.status.state != "paused":
            os.kill(os.getpid(), signal.SIGTERM)
        session.leave()

    session.after_pause, session.quit = resumed, quit_
    atexit.register(finish)
    return session
