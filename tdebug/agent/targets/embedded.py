"""tdebug inside a program that it did not start: `debug`, `check` and `breakpoint`."""

import atexit
import dataclasses
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn

from tdebug.agent.process.program import Program, Unwind
from tdebug.agent.process.screen import Screen
from tdebug.agent.session import Session
from tdebug.agent.target import RestartMethod, Target
from tdebug.agent.targets.model import as_module, debug_model, run_model
from tdebug.agent.targets.script import ScriptTarget
from tdebug.engine.capture.state_guard import ModuleStateGuard
from tdebug.engine.control.controller import StopPoint
from tdebug.engine.state import SKIM, SUSPENDED, WATCH, LoopPhase
from tdebug.loading import Loaded
from tdebug.protocol.folders import ProgramFolder
from tdebug.protocol.launch import Launch, ScriptOptions, seconds_to_wait
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Diagnosis
from tdebug.recording.structure import rebuild
from tdebug.tensors import devices, internals
from tdebug.tensors.generators import RngState

AnyTarget = TypeVar("AnyTarget", bound=Target)


def as_loaded(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None,
    loss_fn: Callable[[Any], Any] | None,
    caller: FrameType,
) -> Loaded:
    if not callable(model):
        raise TypeError(f"the model must be a module or a function, not {type(model).__name__}")
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    return Loaded(
        model=model,
        args=tuple(args) if type(args) in (tuple, list) else (args,),
        kwargs=dict(kwargs or {}),
        loss_fn=loss_fn,
        namespace={**caller.f_globals, **caller.f_locals},
        autocast=None,
        file=caller.f_code.co_filename,
        line=caller.f_lineno,
        notes=[],
        guessed_inputs=False,
    )


@contextmanager
def _borrowed(loaded: Loaded) -> Iterator[Loaded]:
    """The model, with copies of its inputs. Afterwards its state, its gradients and the RNG are as they were."""
    with ExitStack() as stack:
        guard, model = ModuleStateGuard(), as_module(loaded.model)
        stack.callback(RngState().restore)
        stack.callback(guard.restore)
        stack.enter_context(internals.own_saved_tensors())
        stack.enter_context(devices.autocast(devices.autocast_state()))
        guard.cover(model)
        with internals.Quiet():
            args, kwargs = rebuild((loaded.args, loaded.kwargs), _detached)
        for parameter in model.parameters():
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        stack.enter_context(torch.enable_grad())
        yield dataclasses.replace(loaded, model=model, args=args, kwargs=kwargs)


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class BorrowedModel(Target):
    """A model that the program has passed in. The program goes on after the session."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.session, self.screen = Session(self), Screen(program)

    def paused(self) -> None:
        if not self.screen.open():
            super().paused()

    def nobody_came(self, stop: StopPoint) -> None:
        self.session.leave()
        raise Unwind

    def restart_method(self) -> RestartMethod:
        if devices.any_failed():
            raise Refusal("the device has failed, and only a new process can use it: quit, and run your program again")
        return RestartMethod.UNWIND

    def quit(self) -> None:
        self.session.leave()


@contextmanager
def visiting(launch: Launch, kind: Callable[[Program], AnyTarget]) -> Iterator[AnyTarget]:
    """A session that ends with the block. Any other, as under `tdebug run`, steps aside meanwhile."""
    outer_program, outer = Program.current, Session.current
    with outer.run.hooks.removed() if outer else ExitStack():
        program = Program(ProgramFolder.create(), launch, supervised=False)
        target = kind(program)
        session = Session.current
        assert session is not None
        try:
            yield target
        finally:
            session.close()
            program.finish(0)
            Program.current, Session.current = outer_program, outer


def _name(loaded: Loaded) -> str:
    model = loaded.model
    return type(model).__name__ if isinstance(model, nn.Module) else getattr(model, "__name__", "model")


def debug(loaded: Loaded) -> None:
    with visiting(Launch(kind="model", target=_name(loaded), wait=seconds_to_wait()), BorrowedModel) as target:
        try:
            while not target.session.leaving:
                with suppress(Unwind), _borrowed(loaded) as borrowed:
                    try:
                        target.session.stay_at(debug_model(target.session, borrowed))
                    finally:  # Or putting the model back could stop too.
                        target.session.run.hooks.remove()
        finally:
            target.screen.close()


class Unattended(Target):
    """Nobody is there, so the model runs to its end."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.session = Session(self)

    def will_pause(self, stop: StopPoint) -> bool:
        return False


def check(loaded: Loaded) -> Diagnosis:
    launch = Launch(kind="model", target=_name(loaded), catch=False, interactive=False)
    with visiting(launch, Unattended) as target, _borrowed(loaded) as borrowed:
        stop = run_model(target.session, borrowed)
        target.session.run.stop_at(stop)
        with internals.Quiet():
            return target.session.run.diagnosis()


class AdoptedProgram(ScriptTarget):
    """A program that has called `breakpoint`. It is debugged until it is continued with no breakpoint set."""

    def __init__(self) -> None:
        launch = Launch(kind="run", target=sys.argv[0] or "python", script=ScriptOptions(argv=[], pause=False))
        launch.wait = seconds_to_wait()
        super().__init__(Program(ProgramFolder.create(), launch, supervised=False))
        self._screen = Screen(self.program)
        self.begin(threading.get_ident())
        # Its ops before the next module are no model of bare tensors.
        self.session.run.engine.loop.root_began(has_gradients=True)
        atexit.register(self._finish)

    def paused(self) -> None:
        if not self._screen.open():
            super().paused()

    def resumed(self) -> None:
        controller, engine = self.session.controller, self.session.run.engine
        if not controller.stepping:
            self._screen.close()
            if not (controller.breakpoints or engine.main_stack or engine.loop.backward):
                self._finish()

    def quit(self) -> None:
        if self.session.server.status.state != "paused":
            os.kill(os.getpid(), signal.SIGTERM)
        self.session.leave()

    def _finish(self) -> None:
        self._screen.close()
        self.session.close()
        self.program.finish(0)
        atexit.unregister(self._finish)


def pause_at(frame: FrameType) -> None:
    session = Session.current
    if session is None or session.program.pid != os.getpid():
        session = AdoptedProgram().session
    engine = session.run.engine
    state = engine.threads.state
    if engine.extra_run is not None or state.capture is SUSPENDED:
        return  # tdebug itself has called the code that holds the breakpoint.
    if state.capture in (WATCH, SKIM):
        session.run.hooks.modules.start_recording(frame)
    event = engine.last_event() if state.stack or engine.loop.phase is LoopPhase.LOSS else None
    try:
        engine.pause(StopPoint("breakpoint", event, frame=frame))
    except Unwind:
        if not session.leaving:
            raise
        raise SystemExit(1) from None
