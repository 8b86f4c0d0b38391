"""A few of a tensor's elements, written out."""

import math

import torch
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Window

WINDOW_LIMIT = 200
PREVIEWED = 8


def write(element: complex) -> str:
    if isinstance(element, complex):
        return f"{element.real:.3g}{element.imag:+.3g}j"
    if isinstance(element, int):
        return str(element)
    if element == 0 or not math.isfinite(element):
        return f"{element:g}"
    if 1e-3 <= abs(element) < 1e5:
        return f"{element:.4f}" if abs(element) < 10 else f"{element:.5g}"
    return f"{element:.0f}" if 1e5 <= abs(element) < 1e7 else f"{element:.2e}"


def plane(tensor: Tensor, index: list[int], axes: list[int | None]) -> Tensor:
    """A view with just these axes, in this order, the others fixed at `index`. An axis of None has size 1."""
    kept = [axis for axis in axes if axis is not None]
    if len(set(kept)) < len(kept) or not all(0 <= axis < tensor.dim() for axis in kept):
        raise Refusal(f"choose different axes from 0 to {tensor.dim() - 1}")
    view = tensor[tuple(slice(None) if axis in kept else index[axis] for axis in range(tensor.dim()))]
    view = view.permute([sorted(kept).index(axis) for axis in kept])
    return view[tuple(None if axis is None else slice(None) for axis in axes)]


def clamp_index(index: list[int], tensor: Tensor) -> list[int]:
    if not tensor.numel():
        raise Refusal("it has no elements")
    padded = [*index, *[0] * tensor.dim()]
    return [max(0, min(place, size - 1)) for place, size in zip(padded, tensor.shape)]


def window(
    tensor: Tensor, corner: list[int], row_axis: int | None, column_axis: int | None, rows: int, columns: int
) -> Window:
    corner = clamp_index(corner, tensor)
    top, left = (0 if axis is None or axis >= len(corner) else corner[axis] for axis in (row_axis, column_axis))
    view = plane(tensor, corner, [row_axis, column_axis])
    part = view[top : top + min(rows, WINDOW_LIMIT), left : left + min(columns, WINDOW_LIMIT)]
    return Window(corner, row_axis, column_axis, [[write(element) for element in row] for row in _list(part)])


def preview(tensor: Tensor) -> str:
    if tensor.dim() == 0:
        return write(_list(tensor.reshape(1, 1))[0][0])
    lengths = [PREVIEWED if tensor.shape[axis + 1 :].numel() < PREVIEWED else 1 for axis in range(tensor.dim())]
    first = tensor[tuple(map(slice, lengths))].cpu()
    shown = [write(element) for element in _list(first.reshape(1, -1)[:, :PREVIEWED])[0]]
    return "[" + ", ".join(shown) + (", ...]" if tensor.numel() > PREVIEWED else "]")


def _list(part: Tensor) -> list[list[complex]]:
    part = part.cpu()  # Before widening it, as MPS has no float64.
    if part.is_complex():
        return part.to(torch.complex128).resolve_conj().tolist()
    return (part.double() if part.is_floating_point() else part).resolve_neg().tolist()
