"""Reads the elements of values, which may be gone, huge or on any device.

A whole tensor is never converted or compared at once, and float64 is used only on the host, as MPS has none.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.recording.values import Value
from tdebug.tensors.layout import views
from tdebug.tensors.statistics import unravel

Index = tuple[int, ...]
BLOCK = 1 << 20  # Elements.


def read(value: Value) -> Tensor | None:
    """The elements, if they were kept and lie as the layout says."""
    try:
        tensor = value.read()
    except Refusal:
        return None
    return tensor if tuple(tensor.shape) == value.layout.shape else None


def nbytes(value: Value) -> int:
    return value.layout.numel * value.layout.itemsize


def finiteness_known(value: Value) -> bool:
    """`Value.finite()` is also true when nothing is known."""
    return not value.layout.floating or value.stats is not None or bool(value.range()) or value.summary() is not None


def norm_of(value: Value | None) -> float | None:
    """None if it is unknown or not finite."""
    if value is None:
        return None
    if value.stats is None and value.layout.dtype == "float32" and (tensor := read(value)) is not None:
        quick = float(torch.linalg.vector_norm(tensor))
        if 1e-15 < quick < math.inf:  # Outside this range its squares leave float32.
            return quick
    stats = value.summary()
    return stats.norm if stats and stats.finite else None


def blocks(tensor: Tensor, whole_axes: int = 0) -> Iterator[Tensor]:
    """Views that cover a tensor in index order. Its last `whole_axes` axes are never cut."""
    return views(tensor, BLOCK, whole_axes)


def widened(block: Tensor) -> Tensor:
    """In a dtype that every op takes. Few take float8, and a small integer dtype wraps what it is compared with."""
    if block.is_floating_point():
        return block.float() if block.element_size() < 4 else block
    return block if block.is_complex() else block.long()


def count_where(tensor: Tensor, test: Callable[[Tensor], Tensor]) -> int:
    """It waits for the device once."""
    return int(sum(test(widened(block)).count_nonzero() for block in blocks(tensor)))


@dataclass
class Match:
    """The first element that passes a test, and how many do."""

    index: Index
    number: float
    count: int


def find_where(tensor: Tensor, test: Callable[[Tensor], Tensor]) -> Match | None:
    total, passed = count_where(tensor, test), 0
    for block in blocks(tensor) if total else ():
        numbers = widened(block.cpu()).reshape(-1)
        if (hits := test(numbers)).any():
            at = int(hits.byte().argmax())
            return Match(tuple(unravel(passed + at, tuple(tensor.shape))), numbers[at].item(), total)
        passed += block.numel()
    return None
