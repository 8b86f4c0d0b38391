"""Small CPU tensors, copied as bytes into one buffer. A clone of each would cost more than the op that made it."""

import ctypes

import torch
from msgspec import Struct
from torch import Tensor

from tdebug.protocol.tensors import Layout

ALIGNMENT = 16


class Packed(Struct, gc=False):
    """One tensor's bytes. Its layout is dense, though its axes may be in any order."""

    memory: bytearray
    start: int
    layout: Layout

    def tensor(self) -> Tensor:
        layout = self.layout
        flat = torch.frombuffer(self.memory, dtype=getattr(torch, layout.dtype), count=layout.numel, offset=self.start)
        return flat.as_strided(layout.shape, layout.stride or ())


class Slab:
    def __init__(self, nbytes: int) -> None:
        self.memory = bytearray(nbytes + ALIGNMENT)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.room = self._size = nbytes

    def add(self, address: int, nbytes: int, layout: Layout) -> Packed:
        start = self._size - self.room
        ctypes.memmove(self._address + start, address, nbytes)
        self.room -= nbytes + -nbytes % ALIGNMENT
        return Packed(self.memory, start, layout)
