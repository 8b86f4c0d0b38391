"""A tensor's layout, and a safe way to its elements, for every kind of tensor."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import DENSE_LIMIT, Layout
from tdebug.tensors import devices, internals

CHUNK = 1 << 18
TRANSFER_CHUNK = 1 << 24  # Each transfer from a device waits for it.
LAYOUT_LIMIT = 4096
# The process's memory, by address. Copying a slice of it takes a third of the time of `ctypes.memmove`.
HOST = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")
_ORDINARY = (Tensor, nn.Parameter)
_PLAIN_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)
_layouts: dict[object, tuple[Layout, int]] = {}


@cache
def _name(dtype_or_device: object) -> str:
    return str(dtype_or_device).removeprefix("torch.")


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is plain strided memory that can be read."""
    return (
        (type(tensor) in _ORDINARY or not (internals.has_own_dispatch(tensor) or nn.parameter.is_lazy(tensor)))
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized or internals.is_wrapped(tensor))
        and internals.has_storage(tensor)
    )


def ordinary_layout(tensor: Tensor) -> Layout | None:
    """None unless `is_ordinary`. Tensors that are alike share one Layout, so never change it."""
    return layout_and_run(tensor)[0]


def layout_and_run(tensor: Tensor) -> tuple[Layout | None, int]:
    """Its `ordinary_layout`; and if its elements are one run of the host's memory, how many bytes that has."""
    if type(tensor) not in _ORDINARY and not is_ordinary(tensor):
        return None, 0
    if not internals.has_storage(tensor) or tensor.is_nested or internals.is_wrapped(tensor):
        return None, 0
    place = tensor.is_cpu or tensor.device  # A device is slow to make and to compare.
    key = tensor.shape, tensor.dtype, place, tensor.stride(), tensor.storage_offset(), tensor.requires_grad
    if known := _layouts.get(key):
        return known
    if not is_ordinary(tensor):
        return None, 0
    if len(_layouts) > LAYOUT_LIMIT:
        _layouts.clear()
    (shape, dtype, _, stride, offset, requires_grad), device = key, tensor.device
    layout = Layout(tuple(shape), _name(dtype), _name(device), stride, int(offset), dtype.itemsize, requires_grad)
    is_run = (
        tensor.is_cpu and dtype in _PLAIN_DTYPES and layout.packed(sorted(range(len(shape)), key=stride.__getitem__))
    )
    known = _layouts[key] = layout, tensor.nbytes if is_run else 0
    return known


def small_copy(tensor: Tensor, limit: int) -> bytearray | None:
    """The bytes of a dense float32 tensor on the host, up to `limit`. None for any that is not so quick to copy."""
    if tensor.dtype is not torch.float32 or not tensor.is_cpu or not internals.has_storage(tensor) or tensor.is_nested:
        return None
    if (size := tensor.nbytes) > limit or internals.is_wrapped(tensor) or not tensor.is_contiguous():
        return None
    start = 0 if tensor.storage_offset() else tensor.data_ptr()  # Then it is 0 if the storage has been freed.
    return bytearray(HOST[start : start + size]) if start else None


def layout_of(tensor: Tensor) -> Layout:
    if layout := ordinary_layout(tensor):
        return layout
    if (shard := internals.local_shard(tensor)) is not None:
        placements = ", ".join(map(repr, getattr(tensor, "placements", ())))
        kind = f"local shard of {list(tensor.shape)}, {placements}"
        return replace(layout_of(shard), kind=kind, requires_grad=tensor.requires_grad)
    kind = _kind(tensor)
    if kind == "uninitialised":
        shape: tuple[int, ...] = ()
    elif tensor.is_nested:
        shape = (tensor.size(0),)
    else:
        shape = tuple(size if isinstance(size, int) else -1 for size in tensor.shape)
    stride, offset = (tensor.stride(), int(tensor.storage_offset())) if kind in ("meta", "quantized") else (None, 0)
    dtype = tensor.dtype
    return Layout(shape, _name(dtype), _name(tensor.device), stride, offset, dtype.itemsize, tensor.requires_grad, kind)


def _kind(tensor: Tensor) -> str:
    if nn.parameter.is_lazy(tensor):
        return "uninitialised"
    if internals.is_wrapped(tensor) or internals.is_legacy_batched(tensor):
        return "torch.func wrapper"
    if tensor.is_nested:
        return "nested"
    if internals.has_own_dispatch(tensor):
        return type(tensor).__name__
    if tensor.is_meta:
        return "meta"
    return "quantized" if tensor.is_quantized else _name(tensor.layout).lstrip("_")


def elements(tensor: Tensor) -> tuple[Tensor, str]:
    """An ordinary tensor with these elements, and a note if they are not simply its own."""
    if is_ordinary(tensor):
        if "float4" in _name(tensor.dtype) or _name(tensor.dtype).startswith("bits"):
            raise Refusal(f"torch cannot convert packed {_name(tensor.dtype)} elements to numbers")
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise Refusal("its storage has been freed")
        if not tensor.is_cpu:
            devices.require_readable(tensor.device)
        return tensor.detach(), ""
    if (shard := internals.local_shard(tensor)) is not None:
        return elements(shard)[0], "this rank's shard only"
    kind = _kind(tensor)
    if kind == "quantized":
        return tensor.dequantize(), "dequantized"
    if kind == "mkldnn":
        return tensor.detach().to_dense(), ""
    if kind == "nested":
        if tensor.layout is torch.jagged and tensor.lengths() is None:  # type: ignore[attr-defined]
            return elements(tensor.detach().values())[0].reshape(-1), "its components, end to end"
        parts = [part.reshape(-1) for part in tensor.detach().unbind()]
        return torch.cat(parts) if parts else torch.empty(0), "its components, end to end"
    if kind.startswith("sparse"):
        if tensor.numel() <= DENSE_LIMIT:
            return tensor.detach().to_dense(), ""
        stored = tensor.detach().coalesce() if tensor.is_sparse else tensor.detach()
        return stored.values(), "stored elements only: too large to make dense"
    raise Refusal(
        {
            "meta": "a meta tensor has no elements",
            "uninitialised": "a lazy module has not initialised it yet",
        }.get(kind, f"the elements of a {kind} cannot be read from outside")
    )


def dense_parts(tensors: list[Tensor]) -> list[Tensor]:
    """Ordinary tensors that hold what this process has of these. A sparse one counts by its stored values."""
    parts = []
    for tensor in tensors:
        if is_ordinary(tensor):
            parts.append(tensor)
        elif tensor.is_sparse:
            parts.append(tensor.coalesce().values())
        elif inner := internals.wrapped_tensors(tensor):
            parts += dense_parts([part for part in inner if part.is_floating_point() or part.is_complex()])
        else:
            with suppress(Refusal):  # It has no elements, as a meta or fake tensor has none.
                parts.append(elements(tensor)[0])
    return parts


def as_real(tensor: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Numbers on the host that any reduction accepts; magnitudes, for a complex tensor."""
    tensor = tensor.cpu()
    return (tensor.to(torch.complex128).abs() if tensor.is_complex() else tensor).to(dtype)


def in_memory_order(tensor: Tensor) -> Tensor:
    """The same elements, with the axes in the order that is quickest to read."""
    return (
        tensor
        if tensor.is_contiguous()
        else tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    )


def views(tensor: Tensor, limit: int, whole_axes: int = 0) -> Iterator[Tensor]:
    """Views that cover the tensor in index order, of up to `limit` elements. Its last `whole_axes` are never cut."""
    if tensor.numel() <= limit or tensor.dim() <= whole_axes:
        if tensor.numel():
            yield tensor
    elif tensor.shape[0] == 1:
        yield from views(tensor[0], limit, whole_axes)
    else:
        for part in tensor.split(max(1, limit // (tensor.numel() // tensor.shape[0]))):
            yield from views(part, limit, whole_axes)


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Pieces on the host that cover the tensor in index order, each small enough to convert."""
    for piece in views(tensor, TRANSFER_CHUNK):
        yield from views(piece.cpu(), CHUNK)
