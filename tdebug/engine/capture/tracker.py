"""Turns tensors into Values, and recognises a tensor that has not changed since it was last seen."""

import itertools
import math
import weakref
from collections.abc import Callable, Container
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import DENSE_LIMIT, Layout, Stats
from tdebug.recording.store import Block, Store, only_extremes
from tdebug.recording.values import Value, evicted, gone
from tdebug.tensors import devices, internals, statistics
from tdebug.tensors.layout import layout_of, ordinary_layout

WATCHED_COPY_LIMIT = 1 << 18  # While only watching, a larger tensor keeps just its extremes.
WATCHED_INDEX_LIMIT = 1 << 24
_INDEX_DTYPES = (torch.int64, torch.int32)

_changed = gone("it has been changed since, and a parameter is not copied")
_too_large = gone("too large to keep within --memory")
_storage_ids = itertools.count(1)


class Memory(Struct, gc=False):
    """One storage. `writes` counts the writes that its tensors' version counters would miss."""

    storage: "weakref.ref[Any]"
    id: int
    writes: int = 0
    writer: int | None = None  # The op that wrote to it last.
    block: Block | None = None  # The latest dense copy, which starts at `offset` and dates from `stamp`.
    offset: int = 0
    stamp: tuple[int, int] | None = None
    borrowed: tuple[Value, ...] = ()  # Values that read it in place.


class Sighting(Struct, gc=False):
    """A tensor's latest Value, and the counts of writes at that moment."""

    tensor: Callable[[], Tensor | None]
    value: Value
    memory: Memory | None = None
    version: int = 0
    writes: int = 0


class Tracker:
    """Every method needs `unobserved` or `Quiet`."""

    def __init__(self, store: Store, watching: bool) -> None:
        self._store = store
        self.watching = watching  # Keep only what is cheap to keep.
        self._seen: dict[int, Sighting] = {}
        self._memories: dict[int, Memory] = {}
        self._parameters: list[tuple[int, Sighting]] = []  # Those whose values read the live tensor, by its id.
        self._gradient_figures: dict[int, Value] = {}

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
        if memory.storage() is not storage or seen.writes != memory.writes or seen.version != internals.version(tensor):
            return None
        if not storage.resizable() and _written_by_numpy(seen.value, tensor):
            memory.writes += 1
            return None
        return seen.value

    def capture(self, tensor: Tensor, producer: int | None, keep: Callable[[Value], None] | None = None) -> Value:
        """A new Value for the tensor as it is now. `keep`, if given, looks after its elements."""
        layout = ordinary_layout(tensor)
        if layout is None:
            return self._capture_unusual(tensor, producer)
        storage, key = tensor.untyped_storage(), id(tensor)
        memory = self._memories.get(id(storage))
        if memory is None or memory.storage() is not storage:
            memory = self._memories[id(storage)] = Memory(weakref.ref(storage), next(_storage_ids))
        value = Value(layout, memory.id, memory.writer if producer is None else producer)
        earlier, version = self._seen.get(key), internals.version(tensor)
        if earlier is not None and earlier.value.name and earlier.tensor() is tensor:
            value.name = earlier.value.name
        if type(tensor) is not Tensor and _is_parameter(tensor):
            # A weak reference to a Parameter would break `swap_tensors`.
            seen = self._seen[key] = Sighting(lambda: tensor, value, memory, version, memory.writes)
            value.source = _in_place(seen.tensor, memory.storage, version, _changed)
            memory.borrowed += (value,)
            self._parameters.append((key, seen))
            return value
        self._seen[key] = Sighting(weakref.ref(tensor), value, memory, version, memory.writes)
        stamp = version, memory.writes
        if keep is not None:
            keep(value)
        elif not (memory.stamp == stamp and storage.resizable() and _share(value, tensor, memory)):
            block = self.keep(value, tensor, memory)
            if block and value.copy is block.tensor and value.copy.stride() == layout.stride:  # type: ignore[union-attr]
                memory.block, memory.offset, memory.stamp = block, layout.offset, stamp
        return value

    def capture_parameter_gradient(self, gradient: Tensor, fetch: Callable[[], Tensor | None]) -> Value:
        """A gradient that is on its way into `.grad`, from which `fetch` can read it. So it is not copied."""

        def keep(value: Value) -> None:
            same = self._gradient_figures.setdefault(value.storage, value)  # Such as its transpose.
            value.stats, value.pending_stats = same.stats, same.pending_stats
            value.keep_summary(gradient)
            value.source = _from_grad(weakref.ref(gradient), fetch, value.stats, value.pending_stats)

        return self.capture(gradient, None, keep)

    def keep(self, value: Value, tensor: Tensor, memory: Memory | None = None) -> Block | None:
        """Give the value these elements: a copy if there is room, or else the tensor itself while it lasts."""
        layout = value.layout
        compact = tensor.detach() if layout.requires_grad else tensor
        broadcast = 0 in compact.stride()
        if broadcast:
            compact = compact[tuple(slice(None if step else 1) for step in compact.stride())]
        if compact.nbytes > self._copy_limit(tensor) or not tensor.untyped_storage().nbytes() and tensor.numel():
            self._leave(value, tensor, memory)
            return None
        block = (
            self._store.keep(value, compact, compact.nbytes)
            if tensor.is_cpu
            else self._keep_from_device(value, compact)
        )
        if broadcast and value.copy is not None:
            value.copy = value.copy.expand(layout.shape)
        return block

    def _keep_from_device(self, value: Value, tensor: Tensor) -> Block | None:
        try:
            devices.require_readable(tensor.device)
            with devices.errors_as_refusals():
                # An index goes to the host, where it can be read after it has failed the device.
                stays = self.watching and tensor.dtype not in _INDEX_DTYPES and not value.layout.kind
                return (self._store.keep_on_device if stays else self._store.keep)(value, tensor, tensor.nbytes)
        except Refusal as refusal:
            value.source = gone(f"it could not be copied: {refusal}")
            return None

    def _copy_limit(self, tensor: Tensor) -> int:
        """One tensor may not push most of the history out."""
        if not self.watching:
            return self._store.budget // 3
        return WATCHED_COPY_LIMIT if tensor.is_cpu or tensor.dtype not in _INDEX_DTYPES else WATCHED_INDEX_LIMIT

    def _leave(self, value: Value, tensor: Tensor, memory: Memory | None) -> None:
        refuse = only_extremes if self.watching else _too_large
        storage = weakref.ref(tensor.untyped_storage())
        value.source = _in_place(weakref.ref(tensor), storage, internals.version(tensor), refuse)
        if self.watching:
            value.start_extremes()
        else:
            value.keep_summary(tensor)
        if memory is not None:
            memory.borrowed += (value,)

    def before_write(self, tensor: Tensor, writer: int | None) -> None:
        """Call this before an op writes to the tensor."""
        memory = self._memories.get(id(tensor.untyped_storage())) if ordinary_layout(tensor) else None
        if memory is None:
            self._seen.pop(id(tensor), None)
            return
        borrowed, memory.borrowed = memory.borrowed, ()
        for value in borrowed:
            if value.copy is None and not value.missing():
                self.keep(value, value.read())
                if value.copy is None:
                    value.source = _changed if value.name else only_extremes if self.watching else _too_large
        memory.writes += 1
        memory.writer = writer

    def forget_parameters(self, only: Container[int] | None = None) -> None:
        """Call this when weights may have been written in ways that leave no trace, or are to be freed."""
        kept = []
        for key, seen in self._parameters:
            if only is not None and key not in only:
                kept.append((key, seen))
                continue
            seen.value.source = _changed
            self._seen.pop(key, None)
            if seen.memory is not None:
                seen.memory.borrowed = ()
                seen.memory.writes += 1
        self._parameters = kept

    def forget_freed_tensors(self) -> None:
        self._seen = {key: seen for key, seen in self._seen.items() if seen.tensor() is not None}
        self._memories = {key: memory for key, memory in self._memories.items() if memory.storage() is not None}
        self._gradient_figures = {}

    def _capture_unusual(self, tensor: Tensor, producer: int | None) -> Value:
        with internals.Quiet():
            layout = layout_of(tensor)
            value = Value(layout, 0, producer, source=lambda: tensor)
            seen = Sighting((lambda: tensor) if _is_parameter(tensor) else weakref.ref(tensor), value)
            if layout.kind != "uninitialised":  # It becomes an ordinary tensor with no sign of having changed.
                self._seen[id(tensor)] = seen
            if _is_parameter(tensor):
                self._parameters.append((id(tensor), seen))
            elif reason := _unreadable(value, layout):
                value.source = gone(reason)
            else:
                value.source = evicted
                self._keep_unusual(value, tensor)
            return value

    def _keep_unusual(self, value: Value, tensor: Tensor) -> None:
        nbytes = min(tensor.numel(), DENSE_LIMIT) * value.layout.itemsize
        if (shard := internals.local_shard(tensor)) is not None:
            if shard.is_cpu:
                self._store.keep(value, shard, nbytes)
            elif self.watching and shard.nbytes > WATCHED_COPY_LIMIT:
                value.source = only_extremes
            else:
                self._keep_from_device(value, shard)
        elif self.watching and not tensor.is_cpu:  # Copying it would wait for the device.
            value.source = gone("it was only watched (see --record)")
        else:
            self._store.keep(value, tensor, nbytes)


def _is_parameter(tensor: Tensor) -> bool:
    kind = type(tensor)  # Parameter's own `isinstance` is slow.
    return kind is nn.Parameter or (kind is not Tensor and isinstance(tensor, nn.Parameter))


def _in_place(
    tensor: Callable[[], Tensor | None], storage: Callable[[], Any], version: int, refuse: Callable[[], Tensor]
) -> Callable[[], Tensor]:
    """A source that reads the program's own tensor, for as long as that is unchanged."""

    def read() -> Tensor:
        found = tensor()
        same = found is not None and internals.version(found) == version and found.untyped_storage() is storage()
        return found if same and found is not None else refuse()

    return read


def _from_grad(
    original: Callable[[], Tensor | None],
    fetch: Callable[[], Tensor | None],
    stats: Stats | None,
    pending: Callable[[], Stats] | None,
) -> Callable[[], Tensor]:
    """Clipping, all-reduce and `.data` change `.grad` with no sign, so its figures are compared with the first ones."""

    def read() -> Tensor:
        for tensor in (original(), fetch()):
            if tensor is not None:
                devices.require_readable(tensor.device)
                with devices.errors_as_refusals():
                    then = pending() if pending else stats
                    if then and _same_figures(statistics.quick_summary(tensor.detach()), then):
                        return tensor
        raise Refusal("it was not copied, and .grad no longer holds it; its statistics remain")

    return read


def _same_figures(a: Stats, b: Stats) -> bool:
    counts_match = (a.min, a.max, a.zeros, a.nan, a.inf) == (b.min, b.max, b.zeros, b.nan, b.inf)
    return counts_match and math.isclose(a.norm or 0, b.norm or 0, rel_tol=1e-5)


def _unreadable(value: Value, layout: Layout) -> str:
    return "" if layout.kind.startswith("sparse") else value.missing()


def _written_by_numpy(value: Value, tensor: Tensor) -> bool:
    """A storage that NumPy shares cannot be resized, and NumPy's writes raise no version counter."""
    copy = value.copy
    if copy is None or not tensor.is_cpu or copy.shape != tensor.shape or value.transfer or _is_parameter(tensor):
        return False
    with internals.Quiet():
        return not (copy.equal(tensor) or ((copy == tensor) | ((copy != copy) & (tensor != tensor))).all())


def _share(value: Value, tensor: Tensor, memory: Memory) -> bool:
    """Make the value a view of the copy that its storage already has, if that covers it."""
    block, layout = memory.block, value.layout
    if block is None or block.tensor is None or block.whole is None or layout.stride is None:
        return False
    if block.tensor.dtype != tensor.dtype or tensor.is_neg() or tensor.is_complex() or 0 in layout.shape:
        return False
    start = end = layout.offset - memory.offset
    for size, step in zip(layout.shape, layout.stride):
        end += (size - 1) * step
    if start < 0 or end >= block.tensor.numel():
        return False
    value.copy, value.transfer = block.tensor.as_strided(layout.shape, layout.stride, start), block.whole.transfer
    if block.views is None:
        block.views = []
    block.views.append(value)
    return True
