"""How far a tensor of B is from a tensor of A."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.recording.values import Value
from tdebug.tensors.layout import chunks

NamedValues = Sequence[tuple[str, Value]]

_MASK_NUMBERS = [-1e9, -1e4]  # The usual ways to write minus infinity in a mask, beside the dtype's least number.
_MASK_BELOW = -6e4  # A tensor whose minimum is lower probably holds a mask, which skews its statistics.


@dataclass
class Deviation:
    """The figures cover the elements that are finite on both sides."""

    a: Value | None
    b: Value | None
    max_abs: float = 0.0
    error_norm: float = 0.0  # The norm of B - A.
    norm: float = 0.0  # Of A's tensor, or of B's if A's is zero.
    centred_norm: float = 0.0  # Of A's tensor, less its mean.
    mismatch: str = ""  # A sentence on why the figures do not apply: the shapes, a NaN, or a missing gradient.
    nonfinite: bool = False  # Whether the mismatch is a NaN or Inf.
    exact: bool = True  # If not, the elements are gone, and the figures are lower bounds from statistics.

    @property
    def relative(self) -> float:
        if self.mismatch:
            return math.inf
        return self.error_norm / self.norm if self.error_norm else 0.0

    @property
    def centred_relative(self) -> float:
        """The relative error as a norm layer or softmax would pass it on, since they remove a common offset."""
        centred = self.error_norm / self.centred_norm if self.centred_norm > self.norm * 1e-6 else 0.0
        return max(self.relative, centred)

    @property
    def figures(self) -> tuple[float | None, float | None]:
        """The largest and the relative error, as they are reported."""
        if self.nonfinite:
            return math.inf, math.inf
        return (None, None) if self.mismatch else (self.max_abs, self.relative)

    @property
    def rms(self) -> float:
        """The size of a typical element."""
        return self.norm / math.sqrt(max(self.a.layout.numel, 1)) if self.a else 0.0


def pair_tensors(left: NamedValues, right: NamedValues, fallback: bool = True) -> list[tuple[str, Value, Value]]:
    """Two calls' tensors, by name and then by shape. With `fallback`, the first two are paired if no others are."""
    unpaired, partners = dict(right), {}
    for name, _ in left:
        if name in unpaired:
            partners[name] = unpaired.pop(name)
    for number, (name, value) in enumerate(left):
        if name not in partners and (value.layout.floating or number == 0):
            wanted = value.layout.shape, value.layout.floating
            key = next((key for key, b in unpaired.items() if (b.layout.shape, b.layout.floating) == wanted), None)
            if key is not None:
                partners[name] = unpaired.pop(key)
    if fallback and left and right and not partners:
        partners[left[0][0]] = right[0][1]
    return [(name, value, partners[name]) for name, value in left if name in partners]


def measure(a: Value | None, b: Value | None, rearrange: bool = False) -> Deviation:
    """With `rearrange`, B's tensor may have its axes merged or in another order, as a port's may."""
    if a is None or b is None:
        return Deviation(a, b, mismatch=f"No gradient reaches it in {'B' if a else 'A'}.")
    if a.layout.shape != b.layout.shape and not (rearrange and a.layout.numel == b.layout.numel):
        return Deviation(a, b, mismatch=f"Its shape is {list(a.layout.shape)} in A and {list(b.layout.shape)} in B.")
    try:
        first, second = a.read().cpu(), b.read().cpu()
    except Refusal:
        return _from_statistics(a, b)
    if first.numel() != second.numel():  # Nested or sparse, with other parts.
        return Deviation(a, b, mismatch=f"It has {first.numel()} elements in A and {second.numel()} in B.")
    return _from_elements(Deviation(a, b), first, with_shape(second, first.shape))


def with_shape(tensor: Tensor, shape: torch.Size) -> Tensor:
    """By permuting its axes if that can give the shape, and otherwise by reshaping."""
    if tensor.shape == shape or sorted(tensor.shape) != sorted(shape):
        return tensor.reshape(shape)
    axes = list(range(tensor.dim()))
    return tensor.permute([axes.pop([tensor.shape[axis] for axis in axes].index(size)) for size in shape])


def _from_elements(result: Deviation, first: Tensor, second: Tensor) -> Deviation:
    wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    b_norm, total, count, nonfinite = 0.0, 0.0, 0, {"A": 0, "B": 0}
    for part_a, part_b in zip(chunks(first), chunks(second)):
        x, y = part_a.to(wide).reshape(-1), part_b.to(wide).reshape(-1)
        norms = _norm(x), _norm(y)
        if not (norms[0] < 1e4 and norms[1] < 1e4):  # Only then can there be a NaN, an Inf or a mask.
            alike = (x == y) | (x.isnan() & y.isnan())
            masked = _is_mask(x, part_a.dtype) & _is_mask(y, part_b.dtype)
            for side, numbers in (("A", x), ("B", y)):
                nonfinite[side] += int((~numbers.isfinite() & ~alike & ~masked).sum())
            usable = x.isfinite() & y.isfinite() & ~masked
            x, y = x[usable], y[usable]
            norms = _norm(x), _norm(y)
        result.norm, b_norm = math.hypot(result.norm, norms[0]), math.hypot(b_norm, norms[1])
        total, count = total + float(x.sum().real), count + x.numel()
        if error_norm := _norm(error := x - y):
            result.error_norm = math.hypot(result.error_norm, error_norm)
            result.max_abs = max(result.max_abs, float(error.abs().max()))
    if result.norm:
        result.centred_norm = result.norm * math.sqrt(max(0.0, 1 - (total / result.norm) ** 2 / count))
    result.norm = result.norm or b_norm
    if counts := [f"{number:,} in {side}" for side, number in nonfinite.items() if number]:
        result.mismatch = f"It has NaN or Inf elements that the other side lacks: {' and '.join(counts)}."
        result.nonfinite = True
    return result


def _norm(numbers: Tensor) -> float:
    norm = float(torch.linalg.vector_norm(numbers))
    if norm == math.inf and (largest := float(numbers.abs().max())) < math.inf:  # Its squares overflowed.
        return largest * float(torch.linalg.vector_norm(numbers / largest))
    return norm


def _is_mask(numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """Which elements stand for minus infinity. That number changes with the dtype."""
    if not dtype.is_floating_point or numbers.is_complex():
        return torch.zeros_like(numbers, dtype=torch.bool)
    usual = torch.tensor(_MASK_NUMBERS, dtype=torch.float64).to(dtype).double()
    return (numbers <= torch.finfo(dtype).min * 0.99) | torch.isin(numbers, usual)


def _from_statistics(a: Value, b: Value) -> Deviation:
    result, first, second = Deviation(a, b, exact=False), a.summary(), b.summary()
    if first is None or second is None:
        return result
    has_mask = min(first.min or 0, second.min or 0) <= _MASK_BELOW
    if first.nan != second.nan or (first.inf != second.inf and not has_mask):
        counts = f"{first.nan + first.inf:,} NaN or Inf elements in A and {second.nan + second.inf:,} in B"
        result.mismatch, result.nonfinite = f"It has {counts}.", True
    elif first.finite and second.finite and not has_mask:
        shift = _apart(first.mean, second.mean)
        result.max_abs = max(shift, _apart(first.min, second.min), _apart(first.max, second.max))
        result.error_norm = max(_apart(first.norm, second.norm), shift * math.sqrt(a.layout.numel), result.max_abs)
        result.norm = first.norm or second.norm or 0.0
    return result


def _apart(a: float | None, b: float | None) -> float:
    return abs((a or 0) - (b or 0))


def combined(deviations: list[Deviation]) -> Deviation:
    """Several tensors as one. Its `a` and `b` are those that differ most."""
    return replace(
        max(deviations, key=lambda each: (bool(each.mismatch), each.error_norm)),
        max_abs=max(each.max_abs for each in deviations),
        error_norm=math.hypot(*(each.error_norm for each in deviations)),
        norm=math.hypot(*(each.norm for each in deviations)),
        centred_norm=0.0,
        exact=all(each.exact for each in deviations),
    )
