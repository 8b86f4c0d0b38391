"""A tensor's layout, and a safe way to its elements, for every kind of tensor."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor, nn

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import DENSE_LIMIT, Layout
from tdebug.tensors import internals

CHUNK = 1 << 18
_ORDINARY = (Tensor, nn.Parameter)


@cache
def _name(dtype_or_device: object) -> str:
    return str(dtype_or_device).removeprefix("torch.")


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is plain strided memory that can be read."""
    return (
        (type(tensor) in _ORDINARY or not (internals.has_own_dispatch(tensor) or nn.parameter.is_lazy(tensor)))
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized or internals.is_wrapped(tensor))
    )


def ordinary_layout(tensor: Tensor) -> Layout:
    dtype = tensor.dtype
    return Layout(
        tuple(tensor.shape), _name(dtype), _name(tensor.device), tensor.stride(), int(tensor.storage_offset()),
        dtype.itemsize, tensor.requires_grad,
    )  # fmt: skip


def layout_of(tensor: Tensor) -> Layout:
    if is_ordinary(tensor):
        return ordinary_layout(tensor)
    if (shard := internals.local_shard(tensor)) is not None:
        layout = layout_of(shard)
        placements = ", ".join(map(repr, getattr(tensor, "placements", ())))
        layout.kind = f"local shard of {list(tensor.shape)}, {placements}"
        layout.requires_grad = tensor.requires_grad
        return layout
    kind = _kind(tensor)
    if kind == "uninitialised":
        shape: tuple[int, ...] = ()
    elif tensor.is_nested:
        shape = (tensor.size(0),)
    else:
        shape = tuple(size if isinstance(size, int) else -1 for size in tensor.shape)
    strided = kind in ("meta", "quantized")
    return Layout(
        shape, _name(tensor.dtype), _name(tensor.device), tensor.stride() if strided else None,
        int(tensor.storage_offset()) if strided else 0, tensor.dtype.itemsize, tensor.requires_grad, kind,
    )  # fmt: skip


def _kind(tensor: Tensor) -> str:
    if nn.parameter.is_lazy(tensor):
        return "uninitialised"
    if internals.is_wrapped(tensor):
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


def as_real(tensor: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Numbers that any reduction accepts; magnitudes, for a complex tensor."""
    if tensor.device.type == "mps":  # It has no float64.
        tensor = tensor.cpu()
    return (tensor.to(torch.complex128).abs() if tensor.is_complex() else tensor).to(dtype)


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Views that cover the tensor in index order, each small enough to convert."""
    if tensor.numel() <= CHUNK:
        if tensor.numel():
            yield tensor
    elif tensor.shape[0] == 1:
        yield from chunks(tensor[0])
    else:
        for part in tensor.split(max(1, CHUNK // (tensor.numel() // tensor.shape[0]))):
            yield from chunks(part)
