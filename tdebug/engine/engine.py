"""Installs and removes every hook, and follows backward passes and optimizer steps."""

import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tdebug.engine.backward import Walk
from tdebug.engine.control import Controller, Hit
from tdebug.engine.core import Core, Settings
from tdebug.engine.modules import ModuleHooks
from tdebug.engine.ops import OpTracer
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Event, Failure, Pass
from tdebug.tensors import internals
from tdebug.tensors.frames import is_model_code, is_tdebug_file, user_frame
from tdebug.tensors.internals import Quiet


class Engine(Core):
    def __init__(self, settings: Settings, controller: Controller, trouble: Callable[[Exception], None]) -> None:
        super().__init__(settings, controller, trouble)
        self.modules = ModuleHooks(self)
        self.guessed_loss = False
        self.in_optimizer = False
        self.failed_node: int | None = None
        self._ever_backward = False
        self._installed = ExitStack()

    def install(self) -> None:
        self.mode = OpTracer(self)
        warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
        undo = self._installed.callback
        undo(self._remove_mode)
        undo(internals.add_global_hooks(self.modules.before, self.modules.after))
        undo(internals.wrap_backward(self._backward))
        undo(register_optimizer_step_pre_hook(self._optimizer_steps).remove)
        undo(register_optimizer_step_post_hook(self._optimizer_stepped).remove)
        export = torch.export.export

        @wraps(export)
        def export_unobserved(*args: Any, **kwargs: Any) -> Any:
            with self.lifted():  # Strict export raises if any global hook is installed.
                return export(*args, **kwargs)

        torch.export.export = export_unobserved
        undo(setattr, torch.export, "export", export)
        self.trace()

    def uninstall(self) -> None:
        self._installed.close()
        for live in self.state.stack:
            if live.unhook is not None:
                live.unhook()

    def release(self) -> None:
        """Uninstall, and let go of the program's graph."""
        self.uninstall()
        # The graph's hooks hold this engine, and Python cannot collect a cycle that runs through C++.
        self.recorder.graph.release()
        self.recorder.snapshots.clear()
        self.home_stack.clear()
        self.walk = self.outermost = None

    def _remove_mode(self) -> None:
        if self.mode is not None and self.state.tracing:
            internals.place_mode(self.mode, False)
        self.state.tracing, self.mode = False, None

    @contextmanager
    def lifted(self) -> Iterator[None]:
        if self.mode is None or self.state.in_op:
            yield
            return
        self._installed.close()
        try:
            yield
        finally:
            self.install()

    def _backward(self, original: Callable[..., Any], outputs: Any, seeds: Any, *rest: Any, **options: Any) -> Any:
        state = self.state
        # `autograd.grad`, and a backward inside a forward, are ops of the model. A nested one is part of its outer one.
        if state.blind or state.stack or self.walk or not options.get("accumulate_grad"):
            return original(outputs, seeds, *rest, **options)
        frame = user_frame(internals.current_frame(1), self.outermost)
        with self._guarded():
            this = self.begin_pass("loss", outputs, seeds)
            this.guessed = self.guessed_loss
            this.file, this.line = (frame.f_code.co_filename, frame.f_lineno) if frame else (None, None)
            self.in_loss = self.graph_waits = False
            self.trace()
            self._stop_for(self.watcher.backward_begins(this) if self.watcher else None, frame)
            if self.controller.awaits_parameters:
                self.pause(Hit("step", self.last_event(), frame=frame, message="about to call backward()"))
            self.walk = Walk(self.recorder, this, self.emit)
        walk, self._ever_backward = self.walk, True
        try:
            result = original(outputs, seeds, *rest, **options)
            with self._guarded():
                if walk:
                    walk.finish()
                    walk.this.done = True
        finally:
            self.failed_node = walk.node.id if walk and walk.node else None
            self.walk, self.step_over, self.since = None, self.settings.script, internals.next_sequence_number()
        with self._guarded():
            if walk and self.watcher and self.settings.script:
                self._stop_for(self.watcher.backward_ended(walk.this), frame)
            if self.settings.script and not self.seen_module and self.controller.interrupted:
                self.pause(Hit("interrupt", self.last_event(), frame=frame))
        return result

    def begin_pass(self, label: str, outputs: Any, seeds: Any) -> Pass:
        recorder = self.recorder
        this = Pass(id=len(recorder.recording.passes), label=label)
        with Quiet():
            for output, seed in zip(outputs, seeds):
                if isinstance(output, Tensor) and seed is not None and (value := recorder.operand(output)).edge:
                    this.seeds.append((value.edge, recorder.tracker.capture(seed, None)))
                    if this.loss is None and output.numel() == 1:
                        this.loss = value
        recorder.recording.passes.append(this)
        return this

    def _optimizer_steps(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or self.state.blind or self.state.stack:
            return
        with self._guarded():
            frame = user_frame(internals.current_frame(1), self.outermost)
            self._stop_for(self.watcher.optimizer_steps(optimizer, frame) if self.watcher else None, frame)
            self.in_loss, self.graph_waits, self.in_optimizer = False, False, True
            self.trace()

    def _optimizer_stepped(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or self.state.blind:
            return
        self.in_optimizer = False
        self.recorder.tracker.forget_parameters()
        if self.settings.script and self.seen_module and not self.state.stack:
            self.step_over |= not self._ever_backward  # Its gradients come from `autograd.grad` alone.
            self.graph_waits = self._ever_backward and self.recorder.awaits_backward()
            self.trace()

    def _stop_for(self, finding: Finding | None, frame: Any) -> None:
        if finding is not None:
            self.pause(Hit("fault", self.last_event(), finding=finding, frame=frame))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self.lock:
                yield
        except Exception as error:  # noqa: BLE001 - our own fault must not end the user's run.
            self.trouble(error)

    def note_failure(self, error: BaseException) -> Hit:
        """Record an exception that nothing caught, and return the place for a post-mortem."""
        recording = self.recording
        self.state.blind, self.state.hidden, self.in_loss = False, 0, False
        frames = [
            (frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_model_code(frame.f_code)
        ]
        frame, line = frames[-1] if frames else (None, None)
        failure = Failure(type=type(error).__name__, message=str(error), traceback=format_error(error), line=line)
        failure.file = frame.f_code.co_filename if frame else None
        inside = {step.f_code for step, _ in traceback.walk_tb(error.__traceback__)}
        if self._backward.__code__ in inside and (node := recording.nodes.get(self.failed_node or 0)):
            failure.node, failure.call = node.id, node.call
        elif inside & {internals.MODULE_CALL, OpTracer.__torch_function__.__code__}:
            self._descend(failure, [recording.calls[call] for call in recording.top_level[-1:]])
            last = recording.get(failure.call)
            if last and last.kind == "op" and OpTracer.__torch_function__.__code__ not in inside:
                failure.call = last.parent  # That op's exception was caught, and this is another.
        recording.failure = failure
        return Hit("fault", self._failure_event(failure), frame=frame)

    def refine_failure(self, again: Call) -> bool:
        """Move the failure inside a root that has been called again. False if that call did not fail too."""
        failure = self.recording.failure
        assert failure is not None
        node = self.recording.nodes.get(self.failed_node or 0)
        if failure.node and node and self.recording.within(node.call, again):
            failure.node, failure.call = node.id, node.call
        elif again.error == failure.type:
            self._descend(failure, [again])
        else:
            return False
        self._failure_event(failure)
        return True

    def _descend(self, failure: Failure, calls: list[Call]) -> None:
        while calls and calls[-1].error == failure.type:
            failure.call = calls[-1].id
            calls = self.recording.children(calls[-1])

    def _failure_event(self, failure: Failure) -> Event | None:
        if failure.call is None:
            return None
        self.recording.events.append(
            Event(failure.call, "backward" if failure.node else "forward", "before", failure.node)
        )
        return self.last_event()


def format_error(error: BaseException) -> str:
    """The traceback that a plain run would print."""
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if not is_tdebug_file(frame.filename)]
    while frames and frames[0].filename.endswith(("runpy>", "runpy.py")):
        frames.pop(0)
    report.stack = traceback.StackSummary.from_list(frames)
    return "".join(report.format())


internals.never_compile(Engine._optimizer_steps, Engine._optimizer_stepped)
