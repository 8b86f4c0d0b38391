"""For a root that is called again: reaches the call that repeats a recorded one, to see or replace its tensors."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tdebug.engine.engine import Engine
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call, Recording
from tdebug.recording.structure import rebuild
from tdebug.tensors import internals

Change = Callable[[Any], Any]  # Of a call's result, or of its arguments and keywords.


def replacing(position: int, new: Callable[[Tensor], Tensor]) -> Change:
    """Changes one of the tensors in a structure."""

    def change(structure: Any) -> Any:
        positions = itertools.count()
        return rebuild(structure, lambda tensor: new(tensor) if next(positions) == position else tensor)

    return change


def _earlier(recording: Recording, call: Call, is_alike: Callable[[Call], bool]) -> int:
    root = list(recording.stack(call))[-1]
    return sum(is_alike(each) for each in map(recording.get, range(root.id, call.id)) if each)


@contextmanager
def tapped(engine: Engine, call: Call, change: Change, before: bool = False) -> Iterator[list[bool]]:
    """The list gets an item when the call is reached."""
    reached: list[bool] = []
    if call.kind != "module":
        if _earlier(engine.recording, call, lambda each: each.opaque):  # Its ops would be counted only now.
            raise Refusal("an op after a fused or compiled module cannot be found again; name a module")
        skip = _earlier(engine.recording, call, lambda each: each.kind == "op" and each.name == call.name)
        with _OpTap(call, skip, change, before, reached):
            yield reached
        return
    module = engine.recorder.callable_of(call)
    if not isinstance(module, nn.Module) or internals.is_compiled(module):
        raise Refusal(f"{call.title} cannot be reached when the model is called again")
    earlier = _earlier(engine.recording, call, lambda each: each.kind == "module" and each.module is call.module)
    turns = itertools.count(-earlier)

    def hook(_: nn.Module, *given: Any) -> Any:
        if next(turns) == 0:
            reached.append(True)
            return change(given if before else given[-1])
        return None

    with module.register_forward_pre_hook(hook, with_kwargs=True) if before else module.register_forward_hook(hook):
        yield reached


class _OpTap(TorchFunctionMode):
    def __init__(self, op: Call, skip: int, change: Change, before: bool, reached: list[bool]) -> None:
        super().__init__()
        self._op, self._skip, self._change, self._before, self._reached = op, skip, change, before, reached

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        is_there = name == self._op.name
        self._skip -= is_there
        if not is_there or self._skip != -1:
            return func(*args, **kwargs)
        self._reached.append(True)
        if self._before:
            args, kwargs = self._change((args, kwargs))
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        changed = self._change(result)
        return result.copy_(changed) if self._op.in_place and isinstance(result, Tensor) else changed
