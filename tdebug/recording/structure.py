"""Nested arguments and results: tuples, lists, dicts, dataclasses and other objects that hold tensors.

Objects are read and copied through the built-in types alone. The user's `__getitem__`, `__iter__` or property may load
data or draw random numbers, and so change the run.
"""

import dataclasses
import inspect
import operator
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from tdebug.recording.values import Value

DEPTH_LIMIT = 8
LENGTH_LIMIT = 256  # For a sequence with no tensor in it.
_PYTHON_SCALARS = (type(None), bool, int, float, complex, str, type(...))
SIMPLE = frozenset((*_PYTHON_SCALARS, torch.Size, torch.dtype, torch.device, torch.memory_format, torch.layout))
_TENSORS = frozenset((Tensor, nn.Parameter))


class Fields(dict[str, Any]):
    """A dataclass, named tuple or other object as recorded. It is read by attribute, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return list(self.values())[key] if isinstance(key, int | slice) else super().__getitem__(key)


class Opaque(str):
    """Stands for an object that is not recorded."""

    def __repr__(self) -> str:
        return str(self)


def freeze(item: Any, capture: Callable[[Tensor], Value], depth: int = 0) -> Any:
    """The same nesting in plain containers, with a Value for each tensor."""
    kind = type(item)
    if kind in _TENSORS:
        return capture(item)
    if kind is tuple and len(item) <= LENGTH_LIMIT and depth < DEPTH_LIMIT:  # Arguments: the commonest case by far.
        frozen = []
        for part in item:
            frozen.append(capture(part) if type(part) in _TENSORS else freeze(part, capture, depth + 1))
        return tuple(frozen)
    if kind in SIMPLE:
        return item
    if issubclass(kind, Tensor):
        return capture(item)
    if issubclass(kind, numpy.number | numpy.bool_):
        return item.item() if type(item.item()) in SIMPLE else Opaque(f"<{kind.__name__}>")
    if kind is slice:
        return slice(*freeze((item.start, item.stop, item.step), capture, depth))
    form, parts = parts_of(item) if depth < DEPTH_LIMIT else (None, {})
    if form is None:
        return Opaque(f"<{kind.__name__}>")
    if form in (tuple, list):
        return form([freeze(part, capture, depth + 1) for part in parts.values()])
    return form(
        {key if type(key) in (str, int) else str(key): freeze(part, capture, depth + 1) for key, part in parts.items()}
    )


def parts_of(item: Any) -> tuple[type | None, dict[Any, Any]]:
    """The plain container that stands for an object, and its parts by key. None if it is not looked into."""
    kind = type(item)
    if issubclass(kind, tuple | list):
        parts = list(tuple.__iter__(item) if issubclass(kind, tuple) else list.__iter__(item))
        if len(parts) > LENGTH_LIMIT and type(parts[0]) in SIMPLE:
            return None, {}
        names = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", ())
        if issubclass(kind, tuple) and isinstance(names, tuple) and names and len(names) == len(parts):
            return Fields, dict(zip(names, parts))
        return list if kind is list else tuple, dict(enumerate(parts))
    if issubclass(kind, dict):
        items = OrderedDict.items(item) if issubclass(kind, OrderedDict) else dict.items(item)
        return Fields if kind is Fields or dataclasses.is_dataclass(kind) else dict, dict(items)
    if issubclass(kind, nn.Module | type):
        return None, {}
    attributes = attributes_of(item)
    if issubclass(kind, UserDict) and type(attributes.get("data")) is dict:
        return dict, dict(attributes["data"])
    if dataclasses.is_dataclass(kind):
        return Fields, {field.name: attributes.get(field.name) for field in dataclasses.fields(kind)}
    wanted = (Tensor, dict) if issubclass(kind, Mapping) else Tensor  # A mapping of the user's often wraps a dict.
    held = {name: part for name, part in attributes.items() if issubclass(type(part), wanted)}
    return (Fields, held) if held else (None, {})


def attributes_of(item: Any) -> dict[str, Any]:
    """What an object stores, in its `__dict__` or its slots."""
    kind = type(item)
    found = dict(object.__getattribute__(item, "__dict__")) if kind.__dictoffset__ else {}
    for base in kind.__mro__ if hasattr(kind, "__slots__") else ():
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # It has not been set.
                    found[name] = slot.__get__(item)
    return found


def leaves(item: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each part of a frozen structure under the expression that reaches it. A part with no Value stays whole."""
    if isinstance(item, Value) or not values_in(item):
        yield name, item
    elif isinstance(item, Fields):
        for field, part in item.items():
            yield from leaves(part, f"{name}.{field}")
    elif not isinstance(item, slice):
        for key, part in item.items() if isinstance(item, dict) else enumerate(item):
            yield from leaves(part, f"{name}[{key!r}]")


def values_in(item: Any) -> list[Value]:
    if type(item) is Value:
        return [item]
    if isinstance(item, dict):
        item = item.values()
    elif not isinstance(item, tuple | list):
        return []
    found = []
    for part in item:
        if type(part) is Value:
            found.append(part)
        elif type(part) not in SIMPLE:
            found += values_in(part)
    return found


def tensors_in(item: Any) -> list[Tensor]:
    if type(item) in _TENSORS:
        return [item]
    found: list[Tensor] = []
    freeze(item, found.append)  # type: ignore[arg-type]
    return found


def rebuild(item: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """A live or frozen structure with `change` applied to each tensor or Value. Unchanged parts are not copied."""
    kind = type(item)
    if kind in SIMPLE:
        return item
    if issubclass(kind, Tensor | Value):
        return change(item)
    if kind is tuple and len(item) <= LENGTH_LIMIT and depth < DEPTH_LIMIT:  # As in `freeze`.
        new = tuple([rebuild(part, change, depth + 1) for part in item])
        return item if all(map(operator.is_, new, item)) else new
    if kind is dict and not item:
        return item
    parts = parts_of(item)[1] if depth < DEPTH_LIMIT else {}
    rebuilt = {key: rebuild(part, change, depth + 1) for key, part in parts.items()}
    changed = {key: new for key, new in rebuilt.items() if new is not parts[key]}
    if not changed:
        return item
    if issubclass(kind, tuple):  # Torch's named results are built in C, and `tuple.__new__` refuses them.
        return kind(rebuilt.values()) if hasattr(kind, "n_fields") else tuple.__new__(kind, rebuilt.values())
    attributes = attributes_of(item)
    if issubclass(kind, list | dict):
        result = _container_like(item, rebuilt)
        # Transformers' outputs hold each item as an attribute too.
        attributes |= {key: new for key, new in changed.items() if attributes.get(key) is parts[key]}
    else:
        try:
            result = object.__new__(kind)
        except TypeError:  # A class built in C, such as SimpleNamespace.
            result = kind.__new__(kind)  # type: ignore[call-overload]
        attributes |= {"data": rebuilt} if issubclass(kind, UserDict) else changed
    for name, part in attributes.items():
        if isinstance(slot := inspect.getattr_static(kind, name, None), MemberDescriptorType):
            slot.__set__(result, part)
        else:
            object.__getattribute__(result, "__dict__")[name] = part
    return result


def _container_like(item: Any, parts: dict[Any, Any]) -> Any:
    base: Any = next(base for base in (list, OrderedDict, defaultdict, dict) if issubclass(type(item), base))
    result = base.__new__(type(item))
    if base is list:
        list.extend(result, parts.values())
        return result
    for key, part in parts.items():
        base.__setitem__(result, key, part)
    if base is defaultdict:
        result.default_factory = item.default_factory
    return result
