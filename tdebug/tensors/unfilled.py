"""Notes the memory that `torch.empty` and its like hand out, until something writes to it."""

import weakref
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from tdebug.tensors import internals
from tdebug.tensors.frames import user_frame
from tdebug.tensors.layout import is_ordinary

_ALLOCATES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_PASSES_ON = set(
    [
        "to",
        "type",
        "float",
        "double",
        "half",
        "bfloat16",
        "cpu",
        "cuda",
        "clone",
        "contiguous",
        "reshape",
        "mul",
        "div",
        "add",
        "sub",
    ]
)
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
# After these, code that cannot be seen may write to it.
_LENDS = set(
    [
        "numpy",
        "__array__",
        "__dlpack__",
        "data_ptr",
        "untyped_storage",
        "storage",
        "broadcast",
        "recv",
        "irecv",
        "scatter",
    ]
)


class Allocation(NamedTuple):
    file: str
    line: int
    op: str


_memories: "weakref.WeakKeyDictionary[Any, Allocation | None]" = weakref.WeakKeyDictionary()  # None once it is filled.


def _storage(tensor: Any) -> Any:
    return tensor.untyped_storage() if isinstance(tensor, Tensor) and is_ordinary(tensor) else None


def allocation_of(tensor: Tensor) -> Allocation | None:
    """Where its memory came from, if nothing has filled that. A version shows a write that came after the watch."""
    storage = _storage(tensor)
    return None if storage is None or internals.version(tensor) else _memories.get(storage)


def was_seen(tensor: Tensor) -> bool:
    return (storage := _storage(tensor)) is None or storage in _memories


class AllocationWatch(TorchFunctionMode):
    """For while a model is being built."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        first = args[0] if args else next(iter(kwargs.values()), None)
        writes = name in _WRITES or (name.endswith("_") and not name.endswith(("__", "requires_grad_")))
        if writes or name in _LENDS or "out" in kwargs:
            targets = kwargs.get("out", first)
            with internals.Quiet():
                for storage in map(_storage, targets if isinstance(targets, list | tuple) else [targets]):
                    _note(storage, None)
        elif name in _ALLOCATES:
            frame = user_frame(internals.current_frame(1))
            file, line = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
            with internals.Quiet():
                _note(_storage(result), Allocation(file, line, name))
        elif name in _PASSES_ON and not any(type(part) in (int, float) and part == 0 for part in args):
            with internals.Quiet():
                if isinstance(first, Tensor) and (allocation := allocation_of(first)):
                    _note(_storage(result), allocation)
        return result


def _note(storage: Any, allocation: Allocation | None) -> None:
    if storage is not None:
        _memories[storage] = allocation


internals.never_compile(AllocationWatch.__torch_function__)
