"""Small CPU tensors, copied as bytes into one buffer. A clone of each would cost more than the op that made it."""

import mmap
from typing import Any

import numpy
import torch
from msgspec import Struct
from torch import Tensor

from tdebug.protocol.tensors import Layout

ALIGNMENT = 16
MAPPED_BYTES = 1 << 20  # From here up, all the pages are asked for at once, which is cheaper than a fault for each.
_FLAGS = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)


class Packed(Struct, gc=False):
    """One tensor's bytes. Its layout is dense, though its axes may be in any order."""

    memory: memoryview
    start: int
    nbytes: int
    layout: Layout

    def tensor(self) -> Tensor:
        layout = self.layout
        flat = torch.frombuffer(self.memory, dtype=getattr(torch, layout.dtype), count=layout.numel, offset=self.start)
        return flat.as_strided(layout.shape, layout.stride or ())

    def extremes(self) -> tuple[float, float]:
        """For a dtype that NumPy has. A NaN propagates."""
        numbers = numpy.frombuffer(self.memory, self.layout.dtype, self.layout.numel, self.start)
        return (numbers.item(),) * 2 if len(numbers) == 1 else (float(numbers.min()), float(numbers.max()))


class Slab:
    """A buffer, and the values whose copies are in it."""

    def __init__(self, nbytes: int, position: int = 0) -> None:
        size = nbytes + ALIGNMENT
        self.memory = memoryview(mmap.mmap(-1, size, _FLAGS) if nbytes >= MAPPED_BYTES else bytearray(size))
        self.nbytes, self.used, self.position = nbytes, 0, position
        self.values: list[Any] = []
