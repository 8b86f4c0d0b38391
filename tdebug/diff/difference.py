"""The result of a diff: what the front end is told, and the tensors behind each of its rows."""

from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from tdebug.diff.deviation import with_shape
from tdebug.protocol.comparison import Comparison
from tdebug.protocol.options import Refusal
from tdebug.recording.values import Value


class Difference:
    def __init__(self, comparison: Comparison, values: Sequence[tuple[Value | None, Value | None]]) -> None:
        """`values` holds A's tensor and B's for each entry of `comparison.calls`."""
        self.comparison, self._values = comparison, values

    def tensors(self, index: int) -> list[tuple[str, Value]]:
        """A's tensor, B's and their difference, for one entry of `comparison.calls`: as many of them as exist."""
        if not 0 <= index < len(self._values):
            raise Refusal(f"there is no pair {index}")
        name, (a, b) = self.comparison.calls[index].tensor, self._values[index]
        found = [(f"{side}: {name}", value) for side, value in (("A", a), ("B", b)) if value]
        if a and b and not (a.missing() or b.missing()) and a.read().numel() == b.read().numel():
            found.append(("B - A", _subtracted(a, b)))
        return found


def _subtracted(a: Value, b: Value) -> Value:
    dtype = torch.float32
    if "complex" in a.layout.dtype + b.layout.dtype:
        dtype = torch.complex128
    elif {a.layout.dtype, b.layout.dtype} & {"float64", "int64", "int32"}:
        dtype = torch.float64

    def subtract() -> Tensor:
        first = a.read().cpu()
        second = with_shape(b.read().cpu(), first.shape)
        return (second.to(dtype) - first.to(dtype)).contiguous()

    shape = tuple(a.read().shape)
    layout = replace(
        a.layout,
        shape=shape,
        dtype=str(dtype).removeprefix("torch."),
        itemsize=dtype.itemsize,
        device="cpu",
        stride=torch.empty(shape, device="meta").stride(),
        offset=0,
        requires_grad=False,
        kind="",
    )
    return Value(layout, source=subtract)
