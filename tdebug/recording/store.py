"""Copies of tensors, kept within a budget."""

import math
import mmap
from collections import deque

import torch
from msgspec import Struct
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Layout
from tdebug.recording.slab import ALIGNMENT, Packed, Slab
from tdebug.recording.values import Value, evicted, gone
from tdebug.tensors import devices, internals, statistics
from tdebug.tensors.layout import HOST, in_memory_order

OVERHEAD = 256  # What a tensor costs beyond its elements.
DEVICE_OVERHEAD = 512  # CUDA's smallest allocation.
DEVICE_BUDGET = 8 << 20
REUSE_BYTES = 1 << 17  # From here up, the system hands out fresh pages, which cost several times the copying.
MAPPED_BYTES = 1 << 22
LARGE_BYTES = 1 << 24
SLAB_BYTES = 1 << 20

_evicted_unread = gone("evicted to stay within --memory, after its step; its extremes remain")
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
        self.budget = self._most = budget
        self._largest = 0
        self.used = self._ever = self.on_devices = 0
        self._step_start = 0  # The position at which this step's copies begin.
        self._outlives_steps = False  # Whether the latest copy to be evicted had outlived its step.
        self._slab_bytes = min(SLAB_BYTES, budget // 16)
        self.pack_limit = self._slab_bytes // 16  # The largest tensor that `pack` takes.
        self._slab = Slab(0)  # The one that is being filled.
        self._blocks: deque[Block | Slab] = deque()
        self._device_blocks: deque[Block] = deque()
        self._alike: dict[object, deque[Block]] = {}

    def next_step(self) -> None:
        """What was kept before now is seldom read, so when it is evicted, only its extremes are taken."""
        self._step_start = self._slab.position = self._ever  # That slab will have some of this step's too.

    def pack(self, value: Value, address: int, nbytes: int) -> Packed:
        """Copy a small, dense CPU tensor."""
        slab = self._slab
        start = slab.used
        if start + nbytes > slab.nbytes:
            slab, start = self._add_slab(nbytes), 0
        slab.memory[start : start + nbytes] = HOST[address : address + nbytes]
        slab.used = start + nbytes + -nbytes % ALIGNMENT
        slab.values.append(value)
        packed = value.copy = Packed(slab.memory, start, nbytes, value.layout)
        return packed

    def pack_rearranged(self, value: Value, whole: Packed) -> bool:
        """Give it the bytes of another value that has the same elements, such as its transpose, if that is easy."""
        if self._slab.memory is not whole.memory:
            return False
        value.copy = Packed(whole.memory, whole.start, whole.nbytes, value.layout)
        self._slab.values.append(value)
        return True

    def _add_slab(self, nbytes: int) -> Slab:
        size = min(self._slab_bytes, max(4 * nbytes, self._ever))  # A watched step keeps little, so start small.
        self._make_room(size)
        self._slab = Slab(size, self._ever)
        self._blocks.append(self._slab)
        self.used += size
        self._ever += size
        return self._slab

    def resize(self, budget: int) -> None:
        self.budget, self._most = min(self.budget, budget) if self._largest else budget, budget
        self._make_room(0)

    def leave_room_for(self, nbytes: int) -> None:
        """The program has made a large tensor. Shrink the budget if memory is short: backward needs more like it."""
        self._largest = max(self._largest, nbytes)
        self.budget = max(0, min(self._most, (devices.free_host_memory() + self.used - 4 * self._largest) // 2))
        self._make_room(0)

    def _make_room(self, nbytes: int) -> None:
        blocks = self._blocks
        while blocks and (self.used + nbytes > self.budget or (type(blocks[0]) is Block and blocks[0].tensor is None)):
            oldest = blocks.popleft()
            self.used -= self._evict(oldest) if isinstance(oldest, Block) else self._evict_slab(oldest)

    def keep(self, value: Value, tensor: Tensor, nbytes: int) -> Block:
        """Copy a detached tensor to the host."""
        nbytes += OVERHEAD
        alike = room = None
        if nbytes > REUSE_BYTES and not value.layout.kind:
            alike = self._alike.setdefault((tensor.shape, tensor.stride(), tensor.dtype, tensor.device), deque())
            room = self._reuse(alike) if self._ever + nbytes > self.budget else None
        self._make_room(nbytes)
        if tensor.is_cpu:
            if room is None and nbytes > MAPPED_BYTES and not value.layout.kind:
                room = _mapped_like(tensor)
            copy = tensor.clone() if room is None else room.copy_(tensor)
            if self._outlives_steps and value.layout.dtype == "float32" and alike is not None:
                # Its turn will come, and now it is in the processor's cache, which halves the cost.
                value.extremes = tuple(map(float, in_memory_order(copy).aminmax()))
        elif value.layout.kind and value.layout.stride is None:  # Sparse or nested, and so not one run of bytes.
            copy = tensor.cpu()
        else:
            value.transfer = devices.HostCopy(tensor, room)
            copy = value.transfer.tensor
        value.copy = copy
        block = Block(copy, nbytes, self._ever, value)
        self._blocks.append(block)
        if alike is not None:
            alike.append(block)
        self.used += nbytes
        self._ever += nbytes
        return block

    def keep_on_device(self, value: Value, tensor: Tensor, nbytes: int) -> Block:
        """For watching, where a small copy is seldom read and a transfer would cost more than it saves."""
        nbytes += DEVICE_OVERHEAD
        while self._device_blocks and self.on_devices + nbytes > DEVICE_BUDGET:
            self.on_devices -= self._evict(self._device_blocks.popleft())
        value.copy = copy = tensor.clone()
        self._device_blocks.append(Block(copy, nbytes, 0, value))
        self.on_devices += nbytes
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
        self._outlives_steps = block.position < self._step_start
        for value in (whole, *(block.views or ())):
            if not tensor.is_cpu:
                value.start_extremes()
                value.source = only_extremes
            elif value.stats is None and value is not whole and _rearranges(value.layout, whole.layout):
                value.stats, value.extremes, value.source = whole.stats, whole.extremes, whole.source
            elif not (self._outlives_steps and _take_extremes(value)):
                _summarize(value)
            value.copy = value.transfer = None
        block.tensor = block.whole = block.views = None
        return block.nbytes

    def _evict_slab(self, slab: Slab) -> int:
        unread = [value for value in slab.values if value.stats is None and value.layout.dtype == "float32"]
        runs = [(value.copy.start // 4, value.layout.numel) for value in unread if isinstance(value.copy, Packed)]
        if slab.position < self._step_start:
            for value, ends in zip(unread, statistics.extremes_of_runs(slab.memory, runs)):
                if math.isfinite(ends[1] - ends[0]):
                    value.copy, value.extremes, value.source = None, ends, _evicted_unread
        else:
            for value, stats in zip(unread, statistics.summarize_runs(slab.memory, runs)):
                value.stats = stats
        for value in slab.values:
            if value.copy is not None and value.stats is None:
                _summarize(value)
            elif value.copy is not None:
                value.source = evicted
            value.copy = None
        if slab is self._slab:
            self._slab = Slab(0)
        return slab.nbytes


def _mapped_like(tensor: Tensor) -> Tensor:
    """Memory that goes back to the system when it is evicted. In the heap, it would stay between the program's own."""
    storage = torch.frombuffer(mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE), dtype=torch.uint8).untyped_storage()
    stride = torch.empty_like(tensor, device="meta").stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, 0, tensor.shape, stride)


def _take_extremes(value: Value) -> bool:
    """False if they will not do: it has no floats, or it has a NaN or Inf, which should be counted."""
    if value.stats is not None or not (ends := value.range()) or not all(map(math.isfinite, ends)):
        return False
    value.source = _evicted_unread
    return True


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
