"""Turns tensors into Values, and recognises a tensor that has not changed since it was last seen."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import DENSE_LIMIT, Layout
from tdebug.recording.store import Block, Store
from tdebug.recording.values import EVICTED, Value, gone
from tdebug.tensors import internals
from tdebug.tensors.layout import is_ordinary, layout_of, ordinary_layout
from tdebug.tensors.statistics import extremes

WATCHED_COPY_LIMIT = 1 << 18  # While only watching, a larger tensor keeps just its extremes.
CHANGED = "it has been changed since, and a parameter is not copied"
_storages = itertools.count(1)


class Memory:
    """One storage. `writes` counts the writes that its tensors' version counters would miss."""

    __slots__ = ("block", "borrowed", "id", "offset", "owner", "stamp", "writer", "writes")

    def __init__(self, storage: Any) -> None:
        self.owner = weakref.ref(storage)
        self.id = next(_storages)
        self.writes = 0
        self.writer: int | None = None  # The op that wrote to it last.
        self.block: Block | None = None  # The latest dense copy, which starts at `offset` and dates from `stamp`.
        self.offset = 0
        self.stamp = (0, 0)
        self.borrowed: list[Value] = []


class Sighting:
    __slots__ = ("memory", "stamp", "tensor", "value")

    def __init__(self, tensor: Tensor, value: Value, memory: Memory | None, stamp: tuple[int, int]) -> None:
        # A weak reference to a Parameter would break `swap_tensors`.
        self.tensor: Callable[[], Tensor | None] = (lambda: tensor) if _is_parameter(tensor) else weakref.ref(tensor)
        self.value, self.memory, self.stamp = value, memory, stamp


class Tracker:
    """Every method needs `Quiet`."""

    def __init__(self, store: Store, watching: bool) -> None:
        self._store = store
        self.watching = watching
        self._seen: dict[int, Sighting] = {}
        self._memories: dict[int, Memory] = {}
        self._borrowed: list[Value] = []

    def last(self, tensor: Tensor) -> Value | None:
        """The tensor's latest Value, even if it has been written since."""
        seen = self._seen.get(id(tensor))
        return seen.value if seen is not None and seen.tensor() is tensor else None

    def current(self, tensor: Tensor) -> Value | None:
        seen = self._seen.get(id(tensor))
        if seen is None or seen.tensor() is not tensor:
            return None
        memory = seen.memory
        if memory is None:
            return seen.value
        storage = tensor.untyped_storage()
        if memory.owner() is not storage or seen.stamp != (internals.version(tensor), memory.writes):
            return None
        if not (storage.resizable() or _is_parameter(tensor)):  # NumPy shares it, and writes unseen.
            copy = seen.value.copy
            if copy is not None and copy.shape == tensor.shape and tensor.is_cpu and not _same_bits(copy, tensor):
                memory.writes += 1
                return None
        return seen.value

    def capture(self, tensor: Tensor, producer: int | None) -> Value:
        """A new Value for the tensor as it is now."""
        if not is_ordinary(tensor):
            return self._capture_unusual(tensor, producer)
        layout = ordinary_layout(tensor)
        storage = tensor.untyped_storage()
        memory = self._memories.get(id(storage))
        if memory is None or memory.owner() is not storage:
            memory = self._memories[id(storage)] = Memory(storage)
        value = Value(layout, memory.id, memory.writer if producer is None else producer)
        stamp = internals.version(tensor), memory.writes
        earlier = self._seen.get(id(tensor))
        if earlier is not None and earlier.value.name and earlier.tensor() is tensor:
            value.name = earlier.value.name
        self._seen[id(tensor)] = Sighting(tensor, value, memory, stamp)
        if _is_parameter(tensor):
            self._borrow(value, tensor, memory, stamp)
        elif not (memory.stamp == stamp and storage.resizable() and _share(value, tensor, memory)):
            self._copy(value, tensor, memory, stamp)
        return value

    def before_write(self, tensor: Tensor, writer: int | None) -> None:
        """Call this before an op writes to the tensor."""
        memory = self._memories.get(id(tensor.untyped_storage())) if is_ordinary(tensor) else None
        if memory is None:
            self._seen.pop(id(tensor), None)
            return
        for value in memory.borrowed:
            nbytes = value.layout.numel * value.layout.itemsize
            if nbytes <= self._copy_limit() and not value.missing():
                self._store.keep(value, value.read(), nbytes, self.watching)
            else:
                value.summary()
        memory.borrowed = []
        memory.writes += 1
        memory.writer = writer

    def forget_parameters(self) -> None:
        """Call this when weights may have been written in ways that leave no trace, as by an optimizer."""
        changed = gone(CHANGED)
        for value in self._borrowed:
            value.source = changed
        self._borrowed = []
        for memory in self._memories.values():
            if memory.borrowed:
                memory.borrowed = []
                memory.writes += 1

    def forget_the_dead(self) -> None:
        self._seen = {key: seen for key, seen in self._seen.items() if seen.tensor() is not None}
        self._memories = {key: memory for key, memory in self._memories.items() if memory.owner() is not None}

    def _copy_limit(self) -> int:
        """One tensor may not push most of the history out."""
        return WATCHED_COPY_LIMIT if self.watching else self._store.budget // 3

    def _borrow(self, value: Value, tensor: Tensor, memory: Memory, stamp: tuple[int, int]) -> None:
        def read() -> Tensor:
            if stamp != (internals.version(tensor), memory.writes) or memory.owner() is not tensor.untyped_storage():
                raise Refusal(CHANGED)
            return tensor

        value.source = read
        memory.borrowed.append(value)
        self._borrowed.append(value)

    def _copy(self, value: Value, tensor: Tensor, memory: Memory, stamp: tuple[int, int]) -> None:
        layout = value.layout
        compact = tensor
        if layout.stride and 0 in layout.stride:
            compact = tensor[tuple(slice(None if step else 1) for step in layout.stride)]
        nbytes = compact.numel() * layout.itemsize
        if nbytes > self._copy_limit() or (nbytes and not tensor.untyped_storage().nbytes()):
            self._leave(value, tensor, memory, stamp)
            return
        block = self._store.keep(value, compact, nbytes, self.watching)
        assert value.copy is not None
        if compact is not tensor:
            value.copy = value.copy.expand(layout.shape)
        elif value.copy.stride() == layout.stride and not tensor.is_complex():
            memory.block, memory.offset, memory.stamp = block, layout.offset, stamp

    def _leave(self, value: Value, tensor: Tensor, memory: Memory, stamp: tuple[int, int]) -> None:
        """Too large to copy: it can be read only while the program still has it."""
        alive, watching = weakref.ref(tensor), self.watching

        def read() -> Tensor:
            found = alive()
            if found is None or stamp != (internals.version(found), memory.writes):
                why = "only its extremes were kept (see --record)" if watching else "too large to keep within --memory"
                raise Refusal(why)
            return found

        value.source = read
        if not watching:
            value.summary()
        elif not value.missing():
            value.extremes = extremes(tensor)

    def _capture_unusual(self, tensor: Tensor, producer: int | None) -> Value:
        layout = layout_of(tensor)
        value = Value(layout, 0, producer)
        if layout.kind != "uninitialised":  # It becomes an ordinary tensor with no sign of having changed.
            self._seen[id(tensor)] = Sighting(tensor, value, None, (0, 0))
        value.source = lambda: tensor
        if _is_parameter(tensor):
            self._borrowed.append(value)
        elif reason := _unreadable(value, layout):
            value.source = gone(reason)
        else:
            shard = internals.local_shard(tensor)
            nbytes = min(tensor.numel(), DENSE_LIMIT) * layout.itemsize
            self._store.keep(value, tensor if shard is None else shard, nbytes, on_device=shard is None)
            value.source = gone(EVICTED)
        return value


def _is_parameter(tensor: Tensor) -> bool:
    kind = type(tensor)  # Parameter's own `isinstance` is slow.
    return kind is nn.Parameter or (kind is not Tensor and isinstance(tensor, nn.Parameter))


def _unreadable(value: Value, layout: Layout) -> str:
    return "" if layout.kind.startswith("sparse") else value.missing()


def _same_bits(copy: Tensor, tensor: Tensor) -> bool:
    return copy.equal(tensor) or bool(((copy == tensor) | ((copy != copy) & (tensor != tensor))).all())


def _share(value: Value, tensor: Tensor, memory: Memory) -> bool:
    """Make the value a view of the copy that its storage already has, if that covers it."""
    block, layout = memory.block, value.layout
    if block is None or block.tensor is None or block.tensor.dtype != tensor.dtype or layout.stride is None:
        return False
    start = layout.offset - memory.offset
    end = start + sum((size - 1) * step for size, step in zip(layout.shape, layout.stride))
    if start < 0 or end >= block.tensor.numel() or 0 in layout.shape or tensor.is_neg():
        return False
    value.copy = block.tensor.as_strided(layout.shape, layout.stride, start)
    block.values.append(value)
    return True
