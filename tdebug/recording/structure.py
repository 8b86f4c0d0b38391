"""Nested arguments and results: tuples, lists, dicts, dataclasses and other objects that hold tensors."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from tdebug.recording.values import Value

DEPTH_LIMIT = 8
LENGTH_LIMIT = 256  # For a sequence with no tensor in it.
_SIMPLE = frozenset((type(None), bool, int, float, complex, str, type(...), torch.Size, torch.dtype, torch.device,
                     torch.memory_format, torch.layout))  # fmt: skip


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
    if kind in _SIMPLE:
        return item
    if isinstance(item, Tensor):
        return capture(item)
    depth += 1
    if depth <= DEPTH_LIMIT:
        if kind is tuple or kind is list:
            if len(item) <= LENGTH_LIMIT or type(item[0]) not in _SIMPLE:
                return kind([freeze(part, capture, depth) for part in item])
        elif kind is dict:
            return {_key(key): freeze(part, capture, depth) for key, part in item.items()}
        elif kind is slice:
            return slice(*freeze((item.start, item.stop, item.step), capture, depth))
        elif (fields := _fields(item)) is not None:
            return Fields(freeze(fields, capture, depth))
        elif isinstance(item, Mapping | tuple | list):
            return freeze(dict(item) if isinstance(item, Mapping) else tuple(item), capture, depth)
    return Opaque(f"<{kind.__name__}>")


def _key(key: Any) -> str | int:
    return key if type(key) in (str, int) else str(key)


def _fields(item: Any) -> dict[str, Any] | None:
    if isinstance(item, tuple):
        names = getattr(item, "_fields", None) or getattr(item, "__match_args__", None)
        return dict(zip(names, item)) if names and len(names) == len(item) else None
    if isinstance(item, Mapping | list):
        return dict(item) if dataclasses.is_dataclass(type(item)) else None
    if dataclasses.is_dataclass(type(item)):
        return {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
    if isinstance(item, nn.Module | type) or "__dict__" not in dir(type(item)):
        return None
    return {name: part for name, part in vars(item).items() if isinstance(part, Tensor)} or None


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
    return [value for part in item for value in values_in(part)]


def tensors_in(item: Any) -> list[Tensor]:
    if isinstance(item, Tensor):
        return [item]
    found: list[Tensor] = []
    freeze(item, found.append)  # type: ignore[arg-type]
    return found


def rebuild(item: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """A live or frozen structure with `change` applied to each tensor or Value. Unchanged parts are not copied."""
    if isinstance(item, Tensor | Value):
        return change(item)
    if type(item) in _SIMPLE or depth > DEPTH_LIMIT:
        return item
    if isinstance(item, tuple | list):
        parts = [rebuild(part, change, depth + 1) for part in item]
        if all(new is old for new, old in zip(parts, item)):
            return item
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    before = dict(item) if isinstance(item, Mapping) else _fields(item) or {}
    changed = {key: new for key, old in before.items() if (new := rebuild(old, change, depth + 1)) is not old}
    if not changed:
        return item
    if isinstance(item, Mapping) and not isinstance(item, MutableMapping):
        return before | changed
    result = copy.copy(item)
    for key, new in changed.items():
        if isinstance(result, MutableMapping):
            result[key] = new
        else:
            object.__setattr__(result, key, new)  # A dataclass may be frozen.
    return result
