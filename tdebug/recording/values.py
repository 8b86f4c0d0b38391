"""A tensor as it was at one moment."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct, field
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Layout, Stats
from tdebug.recording.slab import Packed
from tdebug.tensors import devices, internals, statistics
from tdebug.tensors.layout import elements, layout_of

Edge = tuple[int, int]  # A node of the autograd graph, and which of its outputs.


def gone(reason: str) -> Callable[[], Tensor]:
    """A source for a value whose elements cannot be had."""

    def refuse() -> Tensor:
        raise Refusal(reason)

    return refuse


evicted = gone("evicted to stay within --memory; its statistics remain")


class Value(Struct, gc=False, eq=False):
    """Its elements are in `copy`, or `source` fetches them and raises Refusal when it cannot. Read under `Quiet`.

    Python's collector does not see it, so nothing that it holds may refer back to it.
    """

    layout: Layout
    storage: int = 0  # Equal for values that shared memory; 0 if unknown.
    producer: int | None = None
    id: int = field(default_factory=itertools.count(1).__next__)
    edge: Edge | None = None
    name: str = ""  # The path of a parameter or buffer.
    hooked: bool = False  # Whether the user put a tensor hook on it.
    copy: Tensor | Packed | None = None
    transfer: devices.HostCopy | None = None  # Fills `copy`, if that comes from a device.
    source: Callable[[], Tensor] = evicted
    stats: Stats | None = None
    pending_stats: Callable[[], Stats] | None = None  # Worked out on a device, and not yet read.
    extremes: Any = None  # The least and greatest element, perhaps still on their device.

    def read(self) -> Tensor:
        """The elements, as an ordinary tensor. Never write to it."""
        return elements(self.tensor())[0]

    def tensor(self) -> Tensor:
        if self.copy is None:
            return self.source()
        if isinstance(self.copy, Packed):
            return self.copy.tensor()
        if self.transfer is not None:
            self.transfer.wait()
        return self.copy

    def missing(self) -> str:
        """Why the elements cannot be read, or nothing if they can."""
        try:
            self.read()
        except Refusal as refusal:
            return str(refusal)
        return ""

    def summary(self) -> Stats | None:
        if self.stats is None:
            try:
                with devices.errors_as_refusals():
                    pending = self.pending_stats
                    self.stats = pending() if pending else statistics.summarize(*elements(self.tensor()))
            except Refusal:
                return None
            self.pending_stats = None
        return self.stats

    def keep_summary(self, tensor: Tensor) -> None:
        """The elements are about to be lost: take their figures cheaply, and without waiting for a device."""
        if self.stats is None and self.pending_stats is None:
            try:
                with internals.Quiet(), devices.errors_as_refusals():
                    tensor, note = elements(tensor)
                    if tensor.is_cpu:
                        self.stats = statistics.quick_summary(tensor, note)
                    else:
                        self.pending_stats = statistics.start_summary(tensor, note)
            except Refusal:
                return

    def start_extremes(self) -> tuple[Any, ...]:
        """The least and greatest element, without waiting for a device. Empty if they are unknown."""
        if self.extremes is None and type(self.copy) is Packed and self.layout.dtype in ("float32", "float64"):
            self.extremes = self.copy.extremes()  # Several times faster than making a tensor of it.
        if self.extremes is None and self.layout.floating:
            try:
                with internals.Quiet(), devices.errors_as_refusals():
                    self.extremes = statistics.extremes(self.read())
            except Refusal:
                return ()
        return self.extremes or ()

    def range(self) -> list[float]:
        """The least and greatest element, which are NaN if any is. Empty if they are unknown."""
        if (ends := list(self.start_extremes())) and type(ends[0]) is float:
            return ends
        try:
            ends = devices.read_numbers(ends)
        except Refusal:
            return []
        self.extremes = tuple(ends) or None
        return ends

    def finite(self) -> bool:
        """False only if it is known to hold a NaN or Inf."""
        stats = self.summary() if self.pending_stats else self.stats
        return stats.finite if stats else all(map(math.isfinite, self.range()))

    def has_nan(self) -> bool:
        stats = self.summary() if self.pending_stats else self.stats
        return stats.nan > 0 if stats else any(map(math.isnan, self.range()))


def loose_value(tensor: Tensor) -> Value:
    """A value outside the budget, for a tensor that the debugger itself worked out."""
    return Value(layout_of(tensor), copy=tensor if torch.nn.parameter.is_lazy(tensor) else tensor.detach())
