"""Traces tensor ops with a function mode, which, unlike a dispatch mode, leaves their bits alone."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from tdebug.engine.control import Live
from tdebug.engine.core import Core
from tdebug.engine.recorder import written_by
from tdebug.recording.log import Event
from tdebug.recording.structure import freeze, tensors_in
from tdebug.tensors import internals
from tdebug.tensors.frames import is_distributed_file, user_frame
from tdebug.tensors.internals import Quiet

# These take numbers out of a tensor, so they are recorded though they return none.
ESCAPES = frozenset(
    ["item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__", "equal", "allclose"]
)
_TENSOR_ATTRIBUTES = frozenset(["T", "mT", "H", "mH", "data", "real", "imag"])
_QUESTIONS = frozenset(
    [
        "size",
        "dim",
        "numel",
        "stride",
        "storage_offset",
        "element_size",
        "is_contiguous",
        "is_floating_point",
        "is_complex",
        "ndimension",
        "data_ptr",
        "untyped_storage",
        "__len__",
        "__hash__",
        "__set__",
        "__delete__",
        "__repr__",
        "__format__",
        "__reduce_ex__",
        "__deepcopy__",
        "__setstate__",
        "retain_grad",
        "_set_grad_enabled",
        "_make_subclass",
        "_parse_to",
        "device",
        "_is_view",
        "_record_function_enter_new",
        "_record_function_exit",
    ]
)


class OpTracer(TorchFunctionMode):
    def __init__(self, core: Core) -> None:
        super().__init__()
        self._core, self._state = core, core.state

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "op")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
            if name not in _TENSOR_ATTRIBUTES:
                return func(*args, **kwargs)
        state, core = self._state, self._core
        if name in _QUESTIONS or state.blind or state.hidden or state.in_op:
            return func(*args, **kwargs)
        live = None
        written: list[Tensor] = []
        state.in_op = True
        try:
            try:
                with core.lock:
                    caller = internals.current_frame(1)
                    if not is_distributed_file(caller.f_code.co_filename) and self._wanted(name, args, kwargs):
                        live, written, starts_line = self._begin(name, func, args, kwargs, caller)
                        args, kwargs = live.args, live.kwargs
            except Exception as error:  # noqa: BLE001 - our own fault must not end the user's run.
                core.trouble(error)
            state.blind = name != "backward"
            try:
                result = func(*args, **kwargs)
            except Exception as error:
                if live is not None:
                    live.call.error, live.call.done = type(error).__name__, True
                raise
            finally:
                state.blind = False
            if live is None:
                return result
            live.output = result
            try:
                with core.lock:
                    self._finish(live, written, starts_line)
            except Exception as error:  # noqa: BLE001 - as above.
                core.trouble(error)
            return live.output
        finally:
            state.in_op = False

    def _wanted(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        core = self._core
        if name == "register_hook":
            if value := core.recorder.tracker.last(args[0]):
                value.hooked = True
            return False
        if name == "backward" or internals.is_tracing() or internals.active_transform() is not None:
            return False
        if self._state.stack or core.in_loss:
            return True
        # In a script of bare tensors, whatever adds to a graph is the model.
        unwanted = core.seen_module and not core.graph_waits
        if unwanted or not torch.is_grad_enabled() or name in ESCAPES or name in _TENSOR_ATTRIBUTES:
            return False
        with Quiet():
            operands = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
            return bool(operands) and not any(tensor.is_leaf for tensor in written_by(name, args, kwargs))

    def _begin(
        self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
    ) -> tuple[Live, list[Tensor], bool]:
        core, state = self._core, self._state
        with Quiet() as outside:
            frame = user_frame(caller, core.outermost)
            core.note_line(frame)
            parent = state.stack[-1].call if state.stack else None
            if parent is None:
                core.at_top()
            recorder = core.recorder
            frozen = freeze(args, recorder.operand), freeze(kwargs, recorder.operand) if kwargs else None
            op = recorder.begin("op", name, parent.module if parent else None, parent, frame, outside)
            op.args, op.kwargs = frozen
            recorder.callables[op.id] = func
            if parent is None and caller.f_code.co_filename.endswith("grad_scaler.py"):
                op.scales_loss = True
                op.note("scales the loss")
        live = Live(op, None, args, kwargs, frame)
        starts_line = state.fresh_line == id(frame)
        if starts_line and core.controller.breakpoints and not core.muted:
            event = Event(op.id, "forward", "before", None, True)
            if hit := core.controller.judge(event, op, live):
                core.recording.events.append(event)
                core.pause(hit)
        written = written_by(name, live.args, live.kwargs)
        if written:
            with Quiet():
                for tensor in written:
                    recorder.tracker.before_write(tensor, op.id)
        return live, written, starts_line

    def _finish(self, live: Live, written: list[Tensor], starts_line: bool) -> None:
        core, op = self._core, live.call
        with Quiet():
            core.recorder.finish_op(op, live.output, written)
        op.done = True
        if not (op.name in ESCAPES or op.outputs()):
            events = core.recording.events
            if events and events[-1].call == op.id:
                events.pop()
            core.recording.retract(op)
            return
        if starts_line:
            self._state.fresh_line = None
        core.emit(Event(op.id, "forward", "after", None, starts_line), op, live)


internals.never_compile(OpTracer.__torch_function__)
