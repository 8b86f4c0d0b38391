"""Shows the ATen calls inside an op or a TorchScript module, by running it again on copies."""

from typing import Any

import torch
from torch import Tensor

from tdebug.engine.capture.recorder import Recorder
from tdebug.engine.capture.state_guard import ModuleStateGuard
from tdebug.engine.engine import Engine
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call
from tdebug.recording.structure import freeze, rebuild
from tdebug.recording.values import Value
from tdebug.tensors import devices, internals


class _AtenTracer(internals.TorchDispatchMode):
    def __init__(self, recorder: Recorder, outer: Call) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder, self._outer = recorder, outer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracker, outer, kwargs = self._recorder.tracker, self._outer, kwargs or {}
        call = self._recorder.begin("aten", str(func).removesuffix(".default"), outer.module, outer, None)
        call.step, call.done, call.grad_enabled = outer.step, True, False
        call.note("seen by running the op again on copies")
        call.args, call.kwargs = freeze((args, kwargs), lambda t: tracker.current(t) or tracker.capture(t, None))
        result = func(*args, **kwargs)
        call.result = freeze(result, lambda tensor: tracker.capture(tensor, call.id))
        return result


def unfold_aten(engine: Engine, call: Call) -> None:
    function = engine.recorder.callable_of(call)
    if function is None:
        raise Refusal("its ATen calls cannot be shown: only a traced op or a module can be run again")
    with engine.isolated(guard=ModuleStateGuard()):
        args, kwargs = rebuild((call.args, call.kwargs or {}), _operand)
        engine.recording.structure_version += 1
        try:
            with devices.autocast(_autocast_of(call)), _AtenTracer(engine.recorder, call):
                function(*args, **kwargs)
        except Exception as error:  # noqa: BLE001 - any op may refuse its recorded arguments; the user is told.
            raise Refusal(f"running it again raised {type(error).__name__}: {error}") from None


def _autocast_of(call: Call) -> dict[str, torch.dtype]:
    """An op's autocast is not recorded. But if it took float32 and gave a half type, autocast was on or is harmless."""
    if not any(value.layout.dtype == "float32" for value in [*call.inputs(), *(call.state or {}).values()]):
        return {}
    halves = [value.layout for value in call.outputs() if value.layout.dtype in ("float16", "bfloat16")]
    return {torch.device(layout.device).type: getattr(torch, layout.dtype) for layout in halves}


def _operand(value: Value) -> Tensor:
    """A copy on the original device, with the original strides."""
    tensor, layout = value.read(), value.layout
    if not layout.stride or 0 in layout.stride:
        return tensor.to(layout.device, copy=True)
    return torch.empty_strided(tensor.shape, layout.stride, dtype=tensor.dtype, device=layout.device).copy_(tensor)
