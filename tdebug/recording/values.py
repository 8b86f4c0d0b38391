"""A tensor as it was at one moment."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Layout, Stats
from tdebug.tensors.layout import elements
from tdebug.tensors.statistics import extremes, summarize

Edge = tuple[int, int]  # A node of the autograd graph, and which of its outputs.

EVICTED = "evicted to stay within --memory; its statistics remain"
_numbers = itertools.count(1)


class Value:
    """Its elements are in `copy`, or `source` fetches them and raises Refusal when it cannot. Read under `Quiet`."""

    __slots__ = ("copy", "edge", "extremes", "hooked", "id", "layout", "name", "note", "producer", "source", "stats",
                 "storage")  # fmt: skip

    def __init__(self, layout: Layout, storage: int = 0, producer: int | None = None) -> None:
        self.id = next(_numbers)
        self.layout = layout
        self.storage = storage  # Equal for values that shared memory; 0 if unknown.
        self.producer = producer
        self.edge: Edge | None = None
        self.name = ""  # The path of a parameter or buffer.
        self.note = ""
        self.hooked = False  # Whether the user put a tensor hook on it.
        self.copy: Tensor | None = None
        self.source: Callable[[], Tensor] = evicted
        self.stats: Stats | None = None
        self.extremes: Any = None  # The least and greatest element, perhaps still on their device.

    def read(self) -> Tensor:
        """The elements, as an ordinary tensor. Never write to it."""
        return elements(self.tensor())[0]

    def tensor(self) -> Tensor:
        return self.source() if self.copy is None else self.copy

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
                self.stats = summarize(*elements(self.tensor()))
            except Refusal:
                return None
        return self.stats

    def finite(self) -> bool:
        """False only if it is known to hold a NaN or Inf."""
        if self.stats is not None:
            return self.stats.finite
        return all(map(math.isfinite, self._extremes()))

    def has_nan(self) -> bool:
        if self.stats is not None:
            return self.stats.nan > 0
        return any(map(math.isnan, self._extremes()))

    def _extremes(self) -> list[float]:
        if self.extremes is None and self.layout.floating:
            try:
                self.extremes = extremes(self.read())
            except Refusal:
                return []
        return [float(end) for end in self.extremes or ()]


def gone(reason: str) -> Callable[[], Tensor]:
    def refuse() -> Tensor:
        raise Refusal(reason)

    return refuse


evicted = gone(EVICTED)


def loose_value(tensor: Tensor, layout: Layout) -> Value:
    """A value outside the budget, for a tensor that the debugger itself worked out."""
    value = Value(layout)
    value.copy = tensor if torch.nn.parameter.is_lazy(tensor) else tensor.detach()
    return value
