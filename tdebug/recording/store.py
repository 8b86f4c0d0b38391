"""Copies of tensors, kept within a budget."""

from collections import deque

from msgspec import Struct
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Layout
from tdebug.recording.values import Value, evicted, gone
from tdebug.tensors import devices, internals

OVERHEAD = 256  # What a tensor costs beyond its elements.
DEVICE_OVERHEAD = 512  # CUDA's smallest allocation.
DEVICE_BUDGET = 8 << 20
REUSE_BYTES = 1 << 17  # From here up, the system hands out fresh pages, which cost several times the copying.

only_extremes = gone("only its extremes were kept (see --record)")


class Block(Struct, gc=False):
    """One copy: the value that it was made for, and the others that are views of it."""

    tensor: Tensor | None
    nbytes: int
    position: int  # How many bytes had been kept before it.
    whole: Value | None
    views: list[Value] | None = None


class Store:
    """Once full, it evicts the oldest copy, or one in the older half whose memory fits the new one."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = self._ever = self._device_used = 0
        self._blocks: deque[Block] = deque()
        self._device_blocks: deque[Block] = deque()
        self._alike: dict[object, deque[Block]] = {}

    def keep(self, value: Value, tensor: Tensor, nbytes: int) -> Block:
        """Copy a detached tensor to the host."""
        nbytes += OVERHEAD
        alike = room = None
        if nbytes > REUSE_BYTES and not value.layout.kind:
            alike = self._alike.setdefault((tensor.shape, tensor.stride(), tensor.dtype, tensor.device), deque())
            room = self._reuse(alike) if self._ever + nbytes > self.budget else None
        blocks = self._blocks
        while blocks and (self.used + nbytes > self.budget or blocks[0].tensor is None):
            self.used -= self._evict(blocks.popleft())
        if tensor.is_cpu:
            copy = tensor.clone() if room is None else room.copy_(tensor)
        elif value.layout.kind and value.layout.stride is None:  # Sparse or nested, and so not one run of bytes.
            copy = tensor.cpu()
        else:
            value.transfer = devices.HostCopy(tensor, room)
            copy = value.transfer.tensor
        value.copy = copy
        block = Block(copy, nbytes, self._ever, value)
        blocks.append(block)
        if alike is not None:
            alike.append(block)
        self.used += nbytes
        self._ever += nbytes
        return block

    def keep_on_device(self, value: Value, tensor: Tensor, nbytes: int) -> Block:
        """For watching, where a small copy is seldom read and a transfer would cost more than it saves."""
        nbytes += DEVICE_OVERHEAD
        while self._device_blocks and self._device_used + nbytes > DEVICE_BUDGET:
            self._device_used -= self._evict(self._device_blocks.popleft())
        value.copy = tensor.clone()
        self._device_blocks.append(Block(value.copy, nbytes, 0, value))
        self._device_used += nbytes
        return self._device_blocks[-1]

    def _reuse(self, alike: deque[Block]) -> Tensor | None:
        while alike and alike[0].tensor is None:
            alike.popleft()
        if not alike or self._ever - alike[0].position < self.budget // 2:
            return None
        room = alike[0].tensor
        self.used -= self._evict(alike.popleft())
        return room if room is not None and not room.is_inference() and internals.is_sole_owner(room) else None

    def _evict(self, block: Block) -> int:
        """Returns the bytes that it freed."""
        tensor, whole = block.tensor, block.whole
        if tensor is None or whole is None:
            return 0
        for value in (whole, *(block.views or ())):
            if not tensor.is_cpu:
                value.start_extremes()
                value.source = only_extremes
            elif value.stats is None and whole.stats is not None and _rearranges(value.layout, whole.layout):
                value.stats, value.source = whole.stats, evicted
            else:
                _summarize(value)
            value.copy = value.transfer = None
        block.tensor = block.whole = block.views = None
        return block.nbytes


def _summarize(value: Value) -> None:
    try:
        value.keep_summary(value.tensor())
        value.source = evicted
    except Refusal as refusal:  # Its device failed before the copy arrived.
        value.source = gone(str(refusal))


def _rearranges(view: Layout, whole: Layout) -> bool:
    """Whether a view of a dense copy has each of its elements just once."""
    strides = view.stride or ()
    return view.numel == whole.numel and view.packed(sorted(range(len(strides)), key=strides.__getitem__))
