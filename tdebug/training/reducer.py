"""Which parameters DistributedDataParallel was still waiting for when it refused the next forward."""

import traceback
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from torch.nn.parallel import DistributedDataParallel

from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call
from tdebug.tensors import internals


@dataclass
class _Reducer:
    names: list[str]  # As it was built: a parameter that is frozen later is still waited for.
    times: list[int]  # Of each one's latest gradient, as the latest forward left them.


_reducers: weakref.WeakKeyDictionary[DistributedDataParallel, _Reducer] = weakref.WeakKeyDictionary()


class ReducerWatch(Observer):
    """DDP notes when each gradient arrives, so a time that backward leaves unchanged is one that never came."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def model_replicated(self, wrapper: DistributedDataParallel) -> None:
        times, ignored = internals.gradient_arrival_times(wrapper), wrapper.parameters_to_ignore
        names = [name for name, each in wrapper.module.named_parameters() if each.requires_grad and name not in ignored]
        if len(names) == len(times):
            _reducers[wrapper] = _Reducer(names, times)

    def root_returned(self, call: Call) -> Iterable[Finding]:
        if _reducers and call.grad_enabled and (root := self._engine.returning) and root.tree:
            for model, reducer in _reducers.items():
                if root.tree.info(model):
                    reducer.times = internals.gradient_arrival_times(model)
        return ()


def unreduced_parameters(error: BaseException) -> list[str]:
    """Their names, if that is what this error is about."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    model = internals.ddp_preparing_in(frames[-1]) if frames and type(error) is RuntimeError else None
    if model is None or (reducer := _reducers.get(model)) is None:
        return []
    now = internals.gradient_arrival_times(model)
    missing = [name for name, before, after in zip(reducer.names, reducer.times, now) if before == after]
    return missing if len(missing) < len(now) else []  # With no gradient at all, no reduction had begun.
