"""How far apart two tensors are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.recording.values import Value
from tdebug.tensors.layout import chunks

Named = Sequence[tuple[str, Value]]


@dataclass
class Gap:
    """Figures are over the elements that are finite on both sides."""

    a: Value | None
    b: Value | None
    max_abs: float = 0.0
    distance: float = 0.0  # The norm of the difference.
    size: float = 0.0  # The norm of A's tensor, or of B's if that is zero.
    spread: float = 0.0  # The same about its mean.
    mismatch: str = ""  # What makes the two incomparable: their shapes, a NaN, or a gradient that one lacks.
    exact: bool = True  # If not, the elements are gone and the figures are lower bounds, from statistics.

    @property
    def relative(self) -> float:
        return math.inf if self.mismatch else self.distance / self.size if self.distance else 0.0

    @property
    def nonfinite(self) -> bool:
        return "NaN or Inf" in self.mismatch

    @property
    def felt(self) -> float:
        """The error as a norm or softmax would feel it, which ignore a common offset."""
        centred = self.distance / self.spread if self.spread > self.size * 1e-6 else 0.0
        return max(self.relative, centred)

    @property
    def typical(self) -> float:
        """The root mean square of an element."""
        return self.size / math.sqrt(max(self.a.layout.numel, 1)) if self.a else 0.0


def paired(left: Named, right: Named, fallback: bool = True) -> list[tuple[str, Value, Value]]:
    """Two calls' tensors, by name and then by shape. With `fallback`, the first two are paired if no others are."""
    others, found = dict(right), {}
    for name, _ in left:
        if name in others:
            found[name] = others.pop(name)
    for number, (name, value) in enumerate(left):
        if name not in found and (value.layout.floating or number == 0):
            like = value.layout.shape, value.layout.floating
            key = next((key for key, b in others.items() if (b.layout.shape, b.layout.floating) == like), None)
            if key is not None:
                found[name] = others.pop(key)
    if fallback and left and right and not found:
        found[left[0][0]] = right[0][1]
    return [(name, value, found[name]) for name, value in left if name in found]


def measure(a: Value | None, b: Value | None, rearrange: bool = False) -> Gap:
    """With `rearrange`, B's tensor may have its axes merged or in another order, as a port's may."""
    if a is None or b is None:
        return Gap(a, b, mismatch=f"no gradient reaches it in {'B' if a else 'A'}")
    shapes = f"its shape is {list(a.layout.shape)} in A and {list(b.layout.shape)} in B"
    if a.layout.shape != b.layout.shape and not (rearrange and a.layout.numel == b.layout.numel):
        return Gap(a, b, mismatch=shapes)
    try:
        first, second = a.read().cpu(), b.read().cpu()
    except Refusal:
        return _from_statistics(a, b)
    if first.numel() != second.numel():  # Nested or sparse, with other parts.
        return Gap(a, b, mismatch=f"it has {first.numel()} elements in A and {second.numel()} in B")
    return _from_elements(Gap(a, b), first, arranged(second, first.shape))


def arranged(tensor: Tensor, shape: torch.Size) -> Tensor:
    if tensor.shape == shape or sorted(tensor.shape) != sorted(shape):
        return tensor.reshape(shape)
    axes = list(range(tensor.dim()))
    return tensor.permute([axes.pop([tensor.shape[axis] for axis in axes].index(size)) for size in shape])


def _widened(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() or other.is_complex() else torch.float64)


def _from_elements(gap: Gap, first: Tensor, second: Tensor) -> Gap:
    other_size, total, count, bad = 0.0, 0.0, 0, [0, 0]
    for part_a, part_b in zip(chunks(first), chunks(second)):
        x, y = _widened(part_a, part_b).reshape(-1), _widened(part_b, part_a).reshape(-1)
        sizes = _norm(x), _norm(y)
        if not (sizes[0] < 1e4 and sizes[1] < 1e4):  # Only then can there be a NaN, an Inf or a mask.
            alike = (x == y) | (x.isnan() & y.isnan())
            masked = _masked(x, part_a.dtype) & _masked(y, part_b.dtype)
            for side, numbers in enumerate((x, y)):
                bad[side] += int((~numbers.isfinite() & ~alike & ~masked).sum())
            usable = x.isfinite() & y.isfinite() & ~masked
            x, y = x[usable], y[usable]
            sizes = _norm(x), _norm(y)
        gap.size, other_size = math.hypot(gap.size, sizes[0]), math.hypot(other_size, sizes[1])
        total, count = total + float(x.sum().real), count + x.numel()
        if distance := _norm(difference := x - y):
            gap.distance = math.hypot(gap.distance, distance)
            gap.max_abs = max(gap.max_abs, float(difference.abs().max()))
    if gap.size:
        gap.spread = gap.size * math.sqrt(max(0.0, 1 - (total / gap.size) ** 2 / count))
    gap.size = gap.size or other_size
    gap.mismatch = _nonfinite(*bad)
    return gap


def _norm(numbers: Tensor) -> float:
    norm = float(torch.linalg.vector_norm(numbers))
    if norm == math.inf and (largest := float(numbers.abs().max())) < math.inf:  # Its squares overflowed.
        return largest * float(torch.linalg.vector_norm(numbers / largest))
    return norm


def _masked(numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """The usual ways to write minus infinity in an attention mask, which change with the dtype."""
    if not dtype.is_floating_point or numbers.is_complex():
        return torch.zeros_like(numbers, dtype=torch.bool)
    stand_ins = torch.tensor([-1e9, -1e4], dtype=torch.float64).to(dtype).double()
    return (numbers <= torch.finfo(dtype).min * 0.99) | torch.isin(numbers, stand_ins)


def _nonfinite(in_a: int, in_b: int) -> str:
    counts = [f"{count:,} in {side}" for count, side in ((in_a, "A"), (in_b, "B")) if count]
    return f"it has NaN or Inf elements that the other run lacks: {' and '.join(counts)}" if counts else ""


def _from_statistics(a: Value, b: Value) -> Gap:
    gap, first, second = Gap(a, b, exact=False), a.summary(), b.summary()
    if first is None or second is None:
        return gap
    if first.nan != second.nan or (first.inf != second.inf and min(first.min or 0, second.min or 0) > -6e4):
        gap.mismatch = f"it has {first.nan + first.inf:,} NaN or Inf elements in A and {second.nan + second.inf:,} in B"
    elif first.finite and second.finite and min(first.min or 0, second.min or 0) > -6e4:  # No mask skews them.
        shift = abs((first.mean or 0) - (second.mean or 0))
        gap.max_abs = max(
            shift, *(abs((x or 0) - (y or 0)) for x, y in ((first.min, second.min), (first.max, second.max)))
        )
        gap.distance = max(abs((first.norm or 0) - (second.norm or 0)), shift * math.sqrt(a.layout.numel), gap.max_abs)
        gap.size = first.norm or second.norm or 0.0
    return gap


def pooled(gaps: list[Gap]) -> Gap:
    """Several tensors as one, shown by the one that differs most.

    A bias before a norm has a gradient that is all rounding, which only its weight's puts in proportion.
    """
    worst = max(gaps, key=lambda gap: (bool(gap.mismatch), gap.distance))
    return Gap(
        worst.a, worst.b, max(gap.max_abs for gap in gaps), math.hypot(*(gap.distance for gap in gaps)),
        math.hypot(*(gap.size for gap in gaps)), 0.0, worst.mismatch, all(gap.exact for gap in gaps),
    )  # fmt: skip
