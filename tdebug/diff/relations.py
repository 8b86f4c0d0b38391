"""How a weight of B relates to a weight of A: the same, a transpose, a permutation, or another of A's weights."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from tdebug.diff.precision import lowest_precision
from tdebug.protocol.comparison import Relation
from tdebug.recording.values import Value
from tdebug.tensors.layout import chunks

MAX_AXES = 5  # Every order of the axes is tried, for tensors with up to this many.


class Explanation(NamedTuple):
    relation: Relation
    text: str  # It goes on from "B's weight", as in "is the transpose of A's".


def same_elements(a: Tensor, b: Tensor) -> bool:
    """Whether they are equal, once rounded to the less precise of their dtypes. A NaN equals a NaN."""
    if a.shape != b.shape:
        return False
    for part_a, part_b in zip(chunks(a), chunks(b)):
        x, y = _comparable(part_a, part_b)
        if not (x.equal(y) or ((x == y) | ((x != x) & (y != y))).all()):
            return False
    return True


def _comparable(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one dtype that torch can compare and sort."""
    if a.is_complex() or b.is_complex():
        common = torch.complex64 if torch.complex64 in (a.dtype, b.dtype) else torch.complex128
    elif a.is_floating_point() and b.is_floating_point():
        coarse = max(a.dtype, b.dtype, key=lambda dtype: lowest_precision([str(dtype).removeprefix("torch.")]))
        a, b = a.to(coarse), b.to(coarse)
        common = torch.float64 if coarse == torch.float64 else torch.float32
    else:
        common = torch.float64 if a.is_floating_point() or b.is_floating_point() else torch.int64
    return a.to(common), b.to(common)


def rearrangement(a: Tensor, b: Tensor) -> Explanation | None:
    """How `b` holds the elements of `a`, if it does. They are known to differ."""
    if a.numel() != b.numel() or not a.numel():
        return None
    for axes in _axis_orders(a.shape, b.shape):
        if same_elements(a.permute(axes), b):
            text = "is the transpose of A's" if len(axes) == 2 else f"is a transpose of A's: A's .permute{axes}"
            return Explanation("transpose", text)
    if same_elements(a.reshape(b.shape), b):
        return Explanation("reshape", f"is A's reshaped from {list(a.shape)} to {list(b.shape)}, and not transposed")
    return _permutation(*_comparable(a, b))


def _axis_orders(shape: torch.Size, wanted: torch.Size) -> Iterator[tuple[int, ...]]:
    if len(shape) <= MAX_AXES:
        others = itertools.islice(itertools.permutations(range(len(shape))), 1, None)
        yield from (axes for axes in others if tuple(shape[axis] for axis in axes) == wanted)


def _permutation(a: Tensor, b: Tensor) -> Explanation | None:
    if a.is_complex() or not math.isclose(_sum_of_magnitudes(a), _sum_of_magnitudes(b), rel_tol=1e-9):
        return None  # Sorting is slow, and this rules out nearly every other pair.
    if a.shape == b.shape and a.dim() > 1:
        for axis in range(a.dim()):
            if _same_when_sorted(a, b, axis):
                moved = int((a != b).movedim(axis, 0).flatten(1).any(1).sum())
                parts = ("rows", "columns")[axis] if a.dim() == 2 else f"slices along axis {axis}"
                text = f"is a permutation of A's: {moved:,} of its {a.shape[axis]:,} {parts} have moved"
                return Explanation("permutation", text)
    if _same_when_sorted(a, b, None):
        return Explanation("permutation", "is a permutation of A's: it has the same elements in another order")
    return None


def _same_when_sorted(a: Tensor, b: Tensor, axis: int | None) -> bool:
    """Torch's own sort would also make indices, which take twice the memory of the elements."""
    return bool(numpy.array_equal(numpy.sort(a.numpy(force=True), axis), numpy.sort(b.numpy(force=True), axis)))


def _sum_of_magnitudes(tensor: Tensor) -> float:
    return sum(float(part.double().abs().sum()) for part in chunks(tensor))


class WeightIndex:
    """The weights of one side, to be found by their elements."""

    def __init__(self, weights: Mapping[str, Value]) -> None:
        self._weights = weights

    @cached_property
    def _names(self) -> dict[Hashable, list[str]]:
        names = defaultdict(list)
        for name, value in self._weights.items():
            if not value.missing():
                names[_corners(value.read())].append(name)
        return dict(names)

    def find(self, tensor: Tensor) -> tuple[str, bool] | None:
        """The name of the weight that equals the tensor, and whether it is transposed. A constant could be any."""
        for name in [] if is_constant(tensor) else self._names.get(_corners(tensor), []):
            weight = self._weights[name].read()
            if same_elements(weight, tensor):
                return name, False
            if weight.dim() == 2 and same_elements(weight.T, tensor):
                return name, True
        return None


def _corners(tensor: Tensor) -> Hashable:
    """The size, and the first and last elements. A transpose or a cast to bfloat16 does not change them."""
    if not tensor.numel():
        return None
    corners = torch.stack([tensor[(index,) * tensor.dim()].cpu() for index in (0, -1)])
    return tensor.numel(), *(corners.real if corners.is_complex() else corners).bfloat16().tolist()


def is_constant(tensor: Tensor) -> bool:
    return not tensor.numel() or same_elements(tensor, tensor[(0,) * tensor.dim()].cpu().expand(tensor.shape))


def explain(a: Tensor, b: Tensor, weights_of_a: WeightIndex) -> Explanation | None:
    """Where B's elements came from, if that can be told. The two are known to differ."""
    if found := rearrangement(a, b):
        return found
    if equal := weights_of_a.find(b):
        return Explanation("other_weight", f"equals A's {equal[0]}{', transposed' if equal[1] else ''}")
    if a.shape == b.shape and a.is_floating_point() and b.is_floating_point():
        for name, dtype in (("float16", torch.float16), ("bfloat16", torch.bfloat16)):
            if same_elements(a.to(dtype).to(b.dtype), b):
                return Explanation("rounded", f"is A's rounded to {name}")
    return None
