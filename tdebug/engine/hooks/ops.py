"""Traces tensor ops with a function mode, which, unlike a dispatch mode, leaves their bits alone."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from tdebug.engine.control.op_lines import QUERIES, TENSOR_ATTRIBUTES, TO_PYTHON
from tdebug.engine.engine import Engine
from tdebug.engine.state import RECORD, ActiveCall, LoopPhase, ThreadState
from tdebug.recording.log import Event
from tdebug.recording.structure import freeze, tensors_in, values_in
from tdebug.tensors import devices, internals
from tdebug.tensors.frames import is_distributed_file, user_frame

_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_WRITING_METHODS = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())}
_TRANSFERS = {"to", "copy_", "type"}


class OpTracer(TorchFunctionMode):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "op")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
            if name not in TENSOR_ATTRIBUTES:
                return func(*args, **kwargs)
        engine = self._engine
        state = engine.threads.state
        if name in QUERIES or state.capture is not RECORD or state.unrecorded_depth or state.in_op or not engine.mode:
            return func(*args, **kwargs)
        active = None
        written: list[Tensor] = []
        state.enter_op(runs_modules=name == "backward")
        try:
            try:
                with engine.lock:
                    caller = internals.current_frame(1)
                    if self._wanted(state, name, args, kwargs, caller):
                        active, written = self._begin(state, name, func, args, kwargs, caller)
                        args, kwargs = active.args, active.kwargs
            except Exception as error:  # noqa: BLE001 - our own fault must not end the user's run.
                engine.report(error)
            if active is None:
                return func(*args, **kwargs)
            try:
                active.output = func(*args, **kwargs)
            except Exception as error:
                active.call.error, active.call.done = type(error).__name__, True
                engine.raised(error, active.call.id)
                raise
            try:
                with engine.lock:
                    self._finish(state, active, written)
            except Exception as error:  # noqa: BLE001 - as above.
                engine.report(error)
            return active.output
        finally:
            state.leave_op()

    def _wanted(
        self, state: ThreadState, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
    ) -> bool:
        if name == "backward" or is_distributed_file(caller.f_code.co_filename):
            return False
        if name == "register_hook":
            if value := self._engine.recorder.tracker.last(args[0]):
                value.hooked = True
                if function := args[0].grad_fn:  # Or an exception in the user's hook would be put down to the node.
                    self._engine.announce(function)
            return False
        if internals.is_tracing() or internals.active_transform() is not None:
            return False
        if state.stack:
            return True
        loop = self._engine.loop
        if loop.phase is not LoopPhase.LOSS:
            may_add = not loop.has_modules or loop.phase is LoopPhase.GRAPH_PENDING
            # In a script of bare tensors, whatever adds to a graph is the model.
            if not (may_add and _adds_to_graph(name, args, kwargs)):
                return False
        return not devices.is_capturing()

    def _begin(
        self, state: ThreadState, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
    ) -> tuple[ActiveCall, list[Tensor]]:
        engine = self._engine
        outer = state.stack[-1] if state.stack else None
        if outer is None:
            frame, parent, info = user_frame(caller, state.boundary), None, None
            engine.begin_top_level(frame)
        else:
            frame, parent, info = user_frame(caller, outer.hook_frame) or outer.frame, outer.call, outer.call.module
        state.note_line(frame)
        recorder = engine.recorder
        with internals.unobserved():
            operands = freeze(args, recorder.operand), freeze(kwargs, recorder.operand) if kwargs else None
        op = recorder.begin("op", name, info, parent, frame, func)
        op.args, op.kwargs, op.grad_enabled = *operands, torch.is_grad_enabled()
        if outer is None:
            op.autocast = bool(devices.autocast_state())
            if caller.f_code.co_filename.endswith("grad_scaler.py"):
                op.scales_loss, op.notes = True, ("scales the loss",)
        active = ActiveCall(op, None, args, kwargs, frame)
        if engine.lines.on:
            engine.lines.call_began(op, frame)
        may_break = engine.controller.breakpoints and engine.extra_run is None
        if may_break and engine.lines.starts_line(frame, state.starts_line(frame), has_run=False):
            event = Event(op.id, "forward", "before", None, True)
            if stop := engine.controller.judge(event, op, active):
                engine.recording.events.append(event)
                engine.pause(stop)
        written = _written_by(name, active.args, active.kwargs)
        if written:
            with internals.unobserved():
                for tensor in written:
                    recorder.tracker.before_write(tensor, op.id)
        return active, written

    def _finish(self, state: ThreadState, active: ActiveCall, written: list[Tensor]) -> None:
        engine, op = self._engine, active.call
        with internals.unobserved():
            source = _source_in_flight(active) if op.name in _TRANSFERS else None
            engine.recorder.finish_op(op, active.output, written, source)
        op.done = True
        if not (values_in(op.result) or op.name in TO_PYTHON):
            engine.recording.retract(op)
            return
        if starts_line := state.starts_line(active.frame):
            state.line_started()
        if engine.lines.on:
            starts_line = engine.lines.starts_line(active.frame, starts_line, has_run=True)
        engine.emit(Event(op.id, "forward", "after", None, starts_line), op, active)


def _adds_to_graph(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not torch.is_grad_enabled() or name in TO_PYTHON or name in TENSOR_ATTRIBUTES:
        return False
    with internals.unobserved():
        differentiable = any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))
        return differentiable and not any(tensor.is_leaf for tensor in _written_by(name, args, kwargs))


def _written_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an op writes in place."""
    if name[-1] == "_":
        if name in _WRITING_METHODS or not (name.endswith("__") or name in ("requires_grad_", "share_memory_")):
            return tensors_in(args[0] if args else next(iter(kwargs.values()), None))
    elif kwargs:
        if kwargs.get("inplace") and args:
            return tensors_in(args[0])
        if "out" in kwargs:
            return tensors_in(kwargs["out"])
    return []


def _source_in_flight(active: ActiveCall) -> Tensor | None:
    """The device's tensor behind a `non_blocking` copy to the host, whose result cannot be read yet."""
    non_blocking = active.kwargs.get("non_blocking") or any(argument is True for argument in active.args)
    if not (non_blocking and isinstance(active.output, Tensor) and active.output.is_cpu):
        return None
    return next((tensor for tensor in tensors_in((active.args, active.kwargs)) if not tensor.is_cpu), None)


internals.never_compile(OpTracer.__torch_function__)
