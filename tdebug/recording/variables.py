"""A frame's variables as frozen structures. These look deeper into objects than a call's arguments do."""

import weakref
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
from torch import Tensor, nn

from tdebug.recording.structure import SIMPLE, Fields, Opaque, attributes_of, freeze, parts_of, values_in
from tdebug.recording.values import Value

DEPTH_LIMIT = 5
LENGTH_LIMIT = 128
PART_LIMIT = 1024  # For one variable.
_DEFINITIONS = (ModuleType, type, FunctionType, BuiltinFunctionType)


class Attributes(Fields):
    """An object that holds tensors, such as a key-value cache."""

    class_name = ""


class Reference(Opaque):
    """An object that is not recorded, but may still be alive."""

    target: "weakref.ref[Any]"


class NotKept:
    """What an expression gets for an object that was not recorded, so that any use of it raises."""

    def __init__(self, description: str) -> None:
        self._description = description

    def __repr__(self) -> str:
        return self._description

    def __bool__(self) -> bool:
        raise TypeError(f"{self._description} was not recorded")


def own_variables(names: Mapping[str, Any], is_top_level: bool) -> dict[str, Any]:
    """Without Python's own, and without what the top level of a file imports or defines."""
    return {
        name: item
        for name, item in list(names.items())
        if type(name) is str
        and name.isidentifier()
        and not name.startswith("__")
        and not (is_top_level and issubclass(type(item), _DEFINITIONS))
    }


def attribute(item: Any, name: str, default: Any) -> Any:
    """What an object stores under this name. None of its own code runs."""
    stored = attributes_of(item)
    if issubclass(type(item), nn.Module):
        for part in ("_parameters", "_buffers", "_modules"):
            stored |= stored[part] if type(stored.get(part)) is dict else {}
    return stored.get(name, default)


def freeze_variable(variable: Any, capture: Callable[[Tensor], Value]) -> Any:
    return _Freezer(capture).frozen(variable, 0)


class _Freezer:
    def __init__(self, capture: Callable[[Tensor], Value]) -> None:
        self._capture, self._room = capture, PART_LIMIT

    def frozen(self, item: Any, depth: int) -> Any:
        kind = type(item)
        if kind in SIMPLE or issubclass(kind, Tensor | numpy.generic | slice):
            return freeze(item, self._capture)
        if kind is numpy.ndarray:
            return Opaque(f"<ndarray {item.dtype}{list(item.shape)}>")
        container: Any = next((base for base in (list, tuple, dict) if issubclass(kind, base)), None)
        if container and container.__len__(item) > min(LENGTH_LIMIT, self._room):
            return Opaque(f"<{kind.__name__} of {container.__len__(item):,}>")
        if depth == DEPTH_LIMIT or self._room <= 0 or not (container or _may_hold_tensors(kind)):
            return _reference(item)
        form, parts = parts_of(item)
        form = list if form is tuple and container is list else form
        if not (container or form is dict or hasattr(kind, "__dataclass_fields__")):
            form, parts = Attributes, attributes_of(item)
        if form is None or len(parts) > LENGTH_LIMIT or any(type(key) not in (str, int) for key in parts):
            return _reference(item)
        self._room -= len(parts)
        parts = {key: self.frozen(part, depth + 1) for key, part in parts.items()}
        result = form(parts.values() if form in (tuple, list) else parts)
        if form is Attributes:
            result.class_name = kind.__name__
        return result if form is not Attributes or values_in(result) else _reference(item)


def _may_hold_tensors(kind: type) -> bool:
    """Torch's own objects, such as an optimizer, are large and have panes of their own."""
    return not issubclass(kind, (nn.Module, MethodType, *_DEFINITIONS)) and not any(
        str(base.__module__).startswith("torch.") for base in kind.__mro__
    )


def _reference(item: Any) -> Opaque:
    reference = Reference(f"<function {item.__name__}>" if type(item) is FunctionType else f"<{type(item).__name__}>")
    try:
        reference.target = weakref.ref(item)
    except TypeError:
        return Opaque(reference)
    return reference


def is_same(old: Any, new: Any) -> bool:
    if isinstance(old, Reference) and isinstance(new, Reference):
        return old.target() is new.target()
    return old is new or (type(old) is type(new) and bool(old == new))


def thaw(item: Any, tensor_of: Callable[[Value], Tensor], keeps_opaque: bool = False) -> Any:
    """A frozen structure as an expression sees it."""
    if isinstance(item, Value):
        return tensor_of(item)
    if isinstance(item, Opaque) and not keeps_opaque:
        target = item.target() if isinstance(item, Reference) else None
        return NotKept(str(item)) if target is None else target
    if isinstance(item, dict):
        parts = {key: thaw(part, tensor_of, keeps_opaque) for key, part in item.items()}
        return SimpleNamespace(**parts) if isinstance(item, Attributes) else type(item)(parts)
    return type(item)(thaw(part, tensor_of, keeps_opaque) for part in item) if type(item) in (tuple, list) else item
