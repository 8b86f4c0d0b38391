"""Frozen arguments and results as MessagePack data: a scalar is itself, all else a list that starts with a tag."""

from collections.abc import Callable
from typing import Any

import torch

from tdebug.recording.structure import Fields, Opaque
from tdebug.recording.values import Value
from tdebug.recording.variables import Attributes

_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "fields": Fields}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}


def pack(item: Any, number: Callable[[Value], int], keeps_text: bool = True) -> Any:
    kind = type(item)
    if kind is str and not keeps_text:
        return ["opaque", "<str, left out of the file>"]
    if kind is Attributes:
        return ["object", item.class_name, pack(dict(item), number, keeps_text)]
    if kind is Value:
        return ["value", number(item)]
    if item is None or kind in (bool, float, str):
        return item
    if kind is int:
        return item if -(2**63) <= item < 2**63 else ["int", hex(item)]
    if kind in (dict, Fields):
        return [_TAGS[kind], *([pack(key, number), pack(part, number, keeps_text)] for key, part in item.items())]
    if kind in _TAGS:
        return [_TAGS[kind], *(pack(part, number, keeps_text) for part in item)]
    if kind is slice:
        return ["slice", *(pack(part, number) for part in (item.start, item.stop, item.step))]
    if kind is complex:
        return ["complex", item.real, item.imag]
    if kind in _CONSTANTS:
        return ["torch", str(item).removeprefix("torch.")]
    if kind is torch.device:
        return ["device", str(item)]
    if item is ...:
        return ["ellipsis"]
    return ["opaque", str(item) if isinstance(item, Opaque) else f"<{kind.__name__}>"]


def unpack(item: Any, values: list[Value]) -> Any:
    if type(item) is not list:
        return item
    tag, *parts = item
    if tag == "value":
        return values[parts[0]]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([unpack(part, values) for part in parts])
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({unpack(key, values): unpack(part, values) for key, part in parts})
    if tag == "object":
        found = Attributes(unpack(parts[1], values))
        found.class_name = parts[0]
        return found
    if tag == "slice":
        return slice(*(unpack(part, values) for part in parts))
    if tag == "int":
        return int(parts[0], 16)
    if tag == "complex":
        return complex(*parts)
    if tag == "torch":
        constant = vars(torch).get(parts[0])
        return constant if isinstance(constant, _CONSTANTS) else Opaque(f"torch.{parts[0]}")
    if tag == "device":
        try:
            return torch.device(parts[0])
        except RuntimeError:  # A backend that this build has never heard of.
            return Opaque(parts[0])
    if tag == "ellipsis":
        return ...
    return Opaque(parts[0] if tag == "opaque" else f"<{tag}>")
