"""Measures how far weights move, while holding only a small copy of them."""

import math

from torch import Tensor

from tdebug.tensors import internals
from tdebug.tensors.layout import in_memory_order, is_ordinary
from tdebug.tensors.statistics import Norms

COPIED_ELEMENTS = 1 << 20


def own_elements(parameter: Tensor) -> Tensor | None:
    """What this process holds of a parameter. None if that is not plain numbers, or has been freed by sharding."""
    shard = internals.local_shard(parameter)
    tensor = parameter if shard is None else shard
    readable = is_ordinary(tensor) and (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1
    return tensor if readable and tensor.numel() and tensor.untyped_storage().nbytes() else None


class WeightCopy:
    """Small weights whole, and evenly spaced elements of large ones. It keeps none of the originals alive."""

    def __init__(self, weights: dict[int, Tensor]) -> None:
        limit = _share([weight.numel() for weight in weights.values()])
        self._strides = {key: _stride(weight, limit) for key, weight in weights.items()}
        self._copies = {key: part.clone() for key, part in self._parts(weights).items()}
        # What turns the norm of a part into an estimate of the whole's.
        self.factors = {key: math.sqrt(weights[key].numel() / copy.numel()) for key, copy in self._copies.items()}

    def _parts(self, weights: dict[int, Tensor]) -> dict[int, Tensor]:
        parts = {}
        for key, stride in self._strides.items():
            if (weight := weights.get(key)) is None:
                continue
            if stride == 1:
                parts[key] = weight
            elif (ordered := in_memory_order(weight)).is_contiguous():
                parts[key] = ordered.view(-1)[::stride]
        return parts

    def changes(self, weights: dict[int, Tensor]) -> Norms:
        """The norm of each part's change. A weight that has since been moved or resized is left out."""
        copies = self._copies
        parts = {key: part for key, part in self._parts(weights).items() if key in copies and _alike(part, copies[key])}
        if not parts:
            return Norms(())
        return Norms(zip(parts, internals.differences([*parts.values()], [copies[key] for key in parts])))


def _alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.device == second.device


def _share(sizes: list[int]) -> int:
    """The most elements that one weight may give, so that all together fit."""
    room = COPIED_ELEMENTS
    for done, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - done)):
            return max(1, share)
        room -= size
    return COPIED_ELEMENTS


def _stride(weight: Tensor, limit: int) -> int:
    """It shares no factor with the size of any axis, or it would keep to the same few columns."""
    stride = math.ceil(weight.numel() / limit)
    while math.gcd(stride, weight.numel()) > 1:
        stride += 1
    return stride
