"""Searches the script's variables for tensors that are part of an autograd graph."""

import inspect
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from tdebug.tensors import internals
from tdebug.tensors.frames import is_user_file

OBJECT_LIMIT = 20_000
DEPTH_LIMIT = 8
ITEM_LIMIT = 64  # Of one container: its last ones.
_SEQUENCES = (list, tuple, deque)
_BARREN = (ModuleType, type(len), Tensor)


@dataclass
class Holder:
    """A variable or attribute."""

    name: str
    read: Callable[[], object]

    def nodes(self) -> list[Any]:
        """The autograd nodes of the tensors in it, through any containers and their records."""
        return _nodes_in(self.read())

    @property
    def bounded(self) -> bool:
        held = self.read()
        return type(held) is deque and held.maxlen is not None


def holders(frames: list[FrameType]) -> Iterator[Holder]:
    """Those that hold a graph and can be reached from these frames, the nearest first."""
    waiting: deque[tuple[str, int, Callable[[], Mapping[str, Any]]]] = deque()
    for frame in frames:
        waiting += [("", 0, partial(_variables, frame)), ("", 0, partial(getattr, frame, "f_globals"))]
    seen: set[int] = set()
    while waiting and len(seen) < OBJECT_LIMIT:
        prefix, depth, names = waiting.popleft()
        for name, held in list(names().items()):
            if type(name) is not str or name.startswith("__") or name == "_parameters":
                continue
            if _nodes_in(held):
                yield Holder(prefix + name, partial(_read, names, name))
            for item in _contents(held) if depth < DEPTH_LIMIT else ():
                if id(item) not in seen and has_attributes(item):
                    seen.add(id(item))
                    path = f"{prefix}{name}{'' if item is held else '[...]'}."
                    waiting.append(
                        ("" if type(item) is FunctionType else path, depth + 1, partial(attributes_of, item))
                    )


def item_name(container: str, key: object) -> str:
    """Only a plain key is shown, as another's `repr` is the user's code."""
    return f"{container}[{repr(key) if type(key) in (int, str) else '...'}]"


def has_attributes(item: object) -> bool:
    return not issubclass(type(item), _BARREN) and bool(type(item).__dictoffset__)


def _nodes_in(held: object) -> list[Any]:
    items = _contents(held)
    records = [
        item for item in items if item is not held and has_attributes(item) and not issubclass(type(item), nn.Module)
    ]
    items += [field for record in records for field in attributes_of(record).values()]
    return [node for item in items if (node := _node_of(item)) is not None]


def _read(names: Callable[[], Mapping[str, Any]], name: str) -> object:
    return names().get(name)


def _closure_of(function: FunctionType) -> dict[str, Any]:
    """Empty unless it is the user's."""
    code, found = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()) if is_user_file(code.co_filename) else ():
        with suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    return found


def _variables(frame: FrameType) -> Mapping[str, Any]:
    names = frame.f_locals
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return names
    copy = dict(names)
    # That dictionary stays with the frame, and would keep its tensors alive. The script may have it from `locals()`.
    if sys.getrefcount(names) <= 3 and frame.f_trace is None:
        names.clear()
    return copy


def attributes_of(item: object) -> Mapping[str, Any]:
    """For one of the user's functions, the variables that it closes over. None of the object's own code runs."""
    if type(item) is FunctionType:
        return _closure_of(item)
    if issubclass(type(item), type):
        own = type.__dict__["__dict__"].__get__(item)
        file = getattr(sys.modules.get(own.get("__module__")), "__dict__", {}).get("__file__")
        return own if type(file) is str and is_user_file(file) else {}
    try:
        names = dict(object.__getattribute__(item, "__dict__"))
    except AttributeError:
        return {}
    if issubclass(type(item), nn.Module):
        names |= {**names.pop("_modules", {}), **names.pop("_buffers", {})}
    return names


def _contents(held: Any, depth: int = 3) -> list[Any]:
    """The object itself, or what is in it if it is a container."""
    kind = type(held)
    if issubclass(kind, dict):
        last = reversed(dict.values(held))
    elif base := next((base for base in _SEQUENCES if issubclass(kind, base)), None):
        last = iter(tuple.__getitem__(held, slice(-ITEM_LIMIT, None))) if base is tuple else base.__reversed__(held)
    else:
        return [held]
    items = list(itertools.islice(last, ITEM_LIMIT)) if depth else []
    if items and type(items[0]) in (int, float, str) and not issubclass(kind, dict | tuple):
        return []
    return list(itertools.islice((part for item in items for part in _contents(item, depth - 1)), 8 * ITEM_LIMIT))


def _node_of(item: Any) -> Any:
    if type(item) is not Tensor or not item.requires_grad:
        return None
    base = internals.view_base(item)  # Reading a stale view's own `grad_fn` would change it.
    return (item if base is None else base).grad_fn
