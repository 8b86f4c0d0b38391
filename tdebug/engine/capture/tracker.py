"""Turns tensors into Values, and recognises a tensor that has not changed since it was last seen."""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any
from weakref import ref

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn import Parameter

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import DENSE_LIMIT, Layout, Stats
from tdebug.recording.slab import Packed
from tdebug.recording.store import LARGE_BYTES, Block, Store, only_extremes
from tdebug.recording.values import Value, evicted, gone
from tdebug.tensors import devices, internals, statistics
from tdebug.tensors.internals import version_counter, view_base
from tdebug.tensors.layout import layout_and_run, layout_of, ordinary_layout

WATCHED_COPY_LIMIT = 1 << 18  # While only watching, a larger tensor keeps just its extremes.
WATCHED_INDEX_LIMIT = 1 << 24
_INDEX_DTYPES = (torch.int64, torch.int32)

_changed = gone("it has been changed since, and a parameter is not copied")
_deleted = gone("the program has deleted its model")
_too_large = gone("too large to keep within --memory")
_only_layout = gone("no recorded op used it, so only its layout was kept")
_storage_ids = itertools.count(1)


class Memory(Struct, gc=False):
    """One storage. `writes` counts the writes that its tensors' version counters would miss."""

    storage: "ref[Any]"
    id: int
    writes: int = 0
    writer: int | None = None  # The op that wrote to it last.
    block: Block | Packed | None = None  # A dense copy, made at `version` and since the latest of `writes`.
    version: int = 0
    borrowed: tuple[Value, ...] = ()  # Values that read it in place.

    def note_write(self) -> None:
        self.writes += 1
        self.block = None


class Sighting(Struct, gc=False):
    """A tensor's latest Value, and the counts of writes at that moment."""

    tensor: Callable[[], Tensor | None]
    value: Value
    memory: Memory | None = None
    version: int = -1  # Negative if it has no counter that can be read.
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
        self._variables: dict[int, Sighting] = {}  # Tensors that only a variable has shown us.

    def last(self, tensor: Tensor) -> Value | None:
        """The tensor's latest Value, even if it has been written since."""
        seen = self._seen.get(id(tensor))
        return seen.value if seen is not None and seen.tensor() is tensor else None

    def current(self, tensor: Tensor) -> Value | None:
        seen = self._seen.get(id(tensor))
        if seen is None or seen.tensor() is not tensor:
            return None
        if seen.version >= 0 and seen.version != version_counter(tensor):
            return None
        memory = seen.memory
        if memory is None:
            return seen.value
        storage = tensor.untyped_storage()
        if memory.storage() is not storage or seen.writes != memory.writes:
            return None
        if storage.resizable() or not _written_by_numpy(seen.value, tensor):
            return seen.value
        memory.note_write()
        return None

    def capture(self, tensor: Tensor, producer: int | None, keep: Callable[[Value], None] | None = None) -> Value:
        """A new Value for the tensor as it is now. `keep`, if given, looks after its elements."""
        layout, run = layout_and_run(tensor)
        if layout is None:
            return self._capture_unusual(tensor, producer)
        storage, key, version = tensor.untyped_storage(), id(tensor), internals.version(tensor)
        memory = self._memories.get(id(storage))
        if memory is None or memory.storage() is not storage:
            memory = self._memories[id(storage)] = Memory(ref(storage), next(_storage_ids), 0, None, None, version)
        value = Value(layout, memory.id, memory.writer if producer is None else producer)
        earlier = self._seen.get(key)
        if earlier is not None and earlier.value.name and earlier.tensor() is tensor:
            value.name = earlier.value.name
        if type(tensor) is not Tensor and (type(tensor) is Parameter or isinstance(tensor, Parameter)):
            # A weak reference to a Parameter would break `swap_tensors`.
            seen = self._seen[key] = Sighting(itertools.repeat(tensor).__next__, value, memory, version, memory.writes)
            value.source = _InPlace(seen.tensor, memory.storage, version, _changed)
            memory.borrowed += (value,)
            self._parameters.append((key, seen))
            return value
        self._seen[key] = Sighting(ref(tensor), value, memory, version, memory.writes)
        if keep is not None:
            keep(value)
            return value
        if memory.version != version:
            memory.block, memory.version = None, version
        elif memory.block is not None and storage.resizable() and self._share(value, tensor, run, memory.block):
            return value
        # FSDP frees a tensor's storage, and a negated view's bytes are not its elements.
        small = 0 < run <= self._store.pack_limit
        if small and storage.nbytes() >= layout.offset * layout.itemsize + run and not tensor.is_neg():
            memory.block = self._store.pack(value, tensor.data_ptr(), run)
            return value
        block = self.keep(value, tensor, memory)
        if block and block.tensor is not None and block.tensor is value.copy and block.tensor.stride() == layout.stride:
            memory.block = block
        return value

    def gradient(self, tensor: Tensor, alike: Sequence[Tensor | None] = ()) -> Value:
        """As `current` or else `capture`, but a small one's storage is not followed: only autograd will use it.

        It may be a view of the first of `alike`, as a transposed gradient is, and then shares that one's copy.
        """
        if value := self.current(tensor):
            return value
        layout, run = layout_and_run(tensor)
        if not (layout and 0 < run <= self._store.pack_limit) or layout.requires_grad or tensor.is_neg():
            return self.capture(tensor, None)
        if not (address := tensor.data_ptr()):  # Torch's zero tensors have no memory.
            return self.capture(tensor, None)
        whole = self.current(alike[0]) if alike and alike[0] is not None and view_base(tensor) is not None else None
        if whole and type(copy := whole.copy) is Packed and alike[0].data_ptr() == address:  # type: ignore[union-attr]
            value = Value(layout, whole.storage)
            if not self._share(value, tensor, run, copy):
                self._store.pack(value, address, run)
        else:
            self._store.pack(value := Value(layout, next(_storage_ids)), address, run)
        self._seen[id(tensor)] = Sighting(ref(tensor), value, None, internals.version(tensor))
        return value

    def _share(self, value: Value, tensor: Tensor, run: int, copy: Block | Packed) -> bool:
        """Make the value a view of the copy that its storage already has, if that covers it."""
        layout = value.layout
        if isinstance(copy, Packed):
            old = copy.layout
            alike = run == copy.nbytes and layout.offset == old.offset and layout.dtype == old.dtype
            return alike and not tensor.is_neg() and self._store.pack_rearranged(value, copy)
        whole = copy.tensor
        if whole is None or copy.whole is None or whole.dtype != tensor.dtype:
            return False
        if tensor.is_neg() or tensor.is_complex() or layout.stride is None or 0 in layout.shape:
            return False
        start = layout.offset - copy.whole.layout.offset
        end = start + sum((size - 1) * step for size, step in zip(layout.shape, layout.stride))
        if start < 0 or end >= whole.numel():
            return False
        value.copy, value.transfer = whole.as_strided(layout.shape, layout.stride, start), copy.whole.transfer
        if copy.views is None:
            copy.views = []
        copy.views.append(value)
        return True

    def variable(self, tensor: Tensor, copies: bool) -> Value:
        """Without `copies`, only a small tensor on the host gets its elements kept.

        One that no call has used stays unknown to `current`. Ops may be writing to it unseen, through `.data`.
        """
        if value := self.current(tensor):
            return value
        seen, version = self._variables.get(id(tensor)), internals.version(tensor)
        if seen is not None and seen.tensor() is tensor and seen.version == version:
            return seen.value
        value, is_parameter = Value(layout_of(tensor), source=_only_layout), isinstance(tensor, Parameter)
        held = itertools.repeat(tensor).__next__ if is_parameter else ref(tensor)
        self._variables[id(tensor)] = Sighting(held, value, None, version)
        limit = min(self._copy_limit(tensor), math.inf if copies else WATCHED_COPY_LIMIT * tensor.is_cpu)
        if ordinary_layout(tensor) and tensor.nbytes <= limit and tensor.untyped_storage().nbytes():
            value.source = evicted
            self.keep(value, tensor)
        return value

    def capture_parameter_gradient(self, gradient: Tensor, fetch: Callable[[], Tensor | None]) -> Value:
        """A gradient that is on its way into `.grad`, from which `fetch` can read it. So it is not copied."""

        def keep(value: Value) -> None:
            same = self._gradient_figures.setdefault(value.storage, value)  # Such as its transpose.
            value.stats, value.pending_stats = same.stats, same.pending_stats
            value.keep_summary(gradient)
            value.source = _from_grad(ref(gradient), fetch, value.stats, value.pending_stats)

        return self.capture(gradient, None, keep)

    def keep(self, value: Value, tensor: Tensor, memory: Memory | None = None) -> Block | None:
        """Give the value these elements: a copy if there is room, or else the tensor itself while it lasts."""
        layout = value.layout
        compact = tensor.detach() if layout.requires_grad else tensor
        broadcast = 0 in compact.stride()
        if broadcast:
            compact = compact[tuple(slice(None if step else 1) for step in compact.stride())]
        if compact.nbytes >= LARGE_BYTES and not self.watching:
            self._store.leave_room_for(compact.nbytes if tensor.is_cpu else 0)
        if compact.nbytes > self._copy_limit(tensor) or not tensor.untyped_storage().nbytes() and tensor.numel():
            self._leave(value, tensor, memory)
            return None
        block = (
            self._store.keep(value, compact, compact.nbytes)
            if tensor.is_cpu
            else self._keep_from_device(value, compact)
        )
        if broadcast and isinstance(value.copy, Tensor):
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
        storage = ref(tensor.untyped_storage())
        value.source = _InPlace(ref(tensor), storage, internals.version(tensor), refuse)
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
        memory.note_write()
        memory.writer = writer

    def forget_parameters(self, only: Container[int] | None = None) -> None:
        """Call this when weights may have been written in ways that leave no trace, or are to be freed."""
        kept = []
        for key, seen in self._parameters:
            if only is not None and key not in only:
                kept.append((key, seen))
                continue
            seen.value.source = _changed if only is None else _deleted
            self._seen.pop(key, None)
            if seen.memory is not None:
                seen.memory.borrowed = ()
                seen.memory.note_write()
        self._parameters, self._variables = kept, {}

    def forget_freed_tensors(self) -> None:
        self._seen = {key: seen for key, seen in self._seen.items() if seen.tensor() is not None}
        self._memories = {key: memory for key, memory in self._memories.items() if memory.storage() is not None}
        self._gradient_figures = {}

    def _capture_unusual(self, tensor: Tensor, producer: int | None) -> Value:
        with internals.Quiet():
            layout = layout_of(tensor)
            value = Value(layout, 0, producer, source=lambda: tensor)
            seen = Sighting((lambda: tensor) if isinstance(tensor, Parameter) else ref(tensor), value)
            if layout.kind != "uninitialised":  # It becomes an ordinary tensor with no sign of having changed.
                self._seen[id(tensor)] = seen
            if isinstance(tensor, Parameter):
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


class _InPlace(Struct, gc=False):
    """A source that reads the program's own tensor, for as long as that is unchanged."""

    tensor: Callable[[], Tensor | None]
    storage: Callable[[], Any]
    version: int
    refuse: Callable[[], Tensor]

    def __call__(self) -> Tensor:
        found = self.tensor()
        if found is None or internals.version(found) != self.version or found.untyped_storage() is not self.storage():
            return self.refuse()
        return found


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
    if value.copy is None or not tensor.is_cpu or value.layout.shape != tensor.shape or value.transfer:
        return False
    with internals.Quiet():
        copy = value.tensor()
        return not (copy.equal(tensor) or ((copy == tensor) | ((copy != copy) & (tensor != tensor))).all())
