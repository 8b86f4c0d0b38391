"""Copies of tensors, kept within a budget."""

from collections import deque

from torch import Tensor

from tdebug.protocol.tensors import Layout
from tdebug.recording.values import Value, evicted
from tdebug.tensors import internals

OVERHEAD = 256  # What a tensor costs beyond its elements.
REUSE_BYTES = 1 << 17  # From here up, the system hands out fresh pages, which cost several times the copying.


class Block:
    """One copy, and the values that are views of it."""

    __slots__ = ("nbytes", "position", "tensor", "values")

    def __init__(self, tensor: Tensor, nbytes: int, position: int) -> None:
        self.tensor: Tensor | None = tensor
        self.nbytes = nbytes
        self.position = position  # How many bytes had been kept before it.
        self.values: list[Value] = []


class Store:
    """Once full, it evicts the oldest copy, or one in the older half whose memory fits the new one."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = self._ever = 0
        self._blocks: deque[Block] = deque()
        self._alike: dict[object, deque[Block]] = {}

    def keep(self, value: Value, tensor: Tensor, nbytes: int, on_device: bool = False) -> Block:
        nbytes += OVERHEAD
        alike = room = None
        if nbytes > REUSE_BYTES and not value.layout.kind and not on_device:
            alike = self._alike.setdefault((tensor.shape, tensor.stride(), tensor.dtype), deque())
            room = self._reuse(alike) if self._ever + nbytes > self.budget else None
        while self._blocks and (self.used + nbytes > self.budget or self._blocks[0].tensor is None):
            self._evict(self._blocks.popleft())
        if room is not None:
            value.copy = room.copy_(tensor)
        else:
            value.copy = tensor.clone() if on_device or tensor.is_cpu else tensor.to("cpu")
        block = Block(value.copy, nbytes, self._ever)
        block.values.append(value)
        self._blocks.append(block)
        if alike is not None:
            alike.append(block)
        self.used += nbytes
        self._ever += nbytes
        return block

    def _reuse(self, alike: deque[Block]) -> Tensor | None:
        while alike and alike[0].tensor is None:
            alike.popleft()
        if not alike or self._ever - alike[0].position < self.budget // 2:
            return None
        room = alike[0].tensor
        self._evict(alike.popleft())
        return room if room is not None and not room.is_inference() and internals.is_sole_owner(room) else None

    def _evict(self, block: Block) -> None:
        if block.tensor is not None:
            whole = block.values[0]
            for value in block.values:
                if value.stats is None and _rearranges(value.layout, whole.layout):
                    value.stats = whole.stats
                value.summary()
                value.copy, value.source = None, evicted
            block.tensor = None
            block.values.clear()
            self.used -= block.nbytes


def _rearranges(view: Layout, whole: Layout) -> bool:
    """Whether a view of a dense copy has each of its elements just once."""
    strides = view.stride or ()
    return view.numel == whole.numel and view.packed(sorted(range(len(strides)), key=strides.__getitem__))
