"""A copy of a tensor that lasts, in host memory. Call these under `Quiet`."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.recording.store import OVERHEAD
from tdebug.tensors import devices, internals
from tdebug.tensors.layout import is_ordinary

GATHERED_BYTES = 1 << 20  # Of small tensors that share a transfer. Gathering them takes that much of the device.


class HostTensor(Struct, gc=False, eq=False):
    tensor: Tensor
    device: torch.device  # Where it came from.
    transfer: devices.HostCopy | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> "HostTensor":
        """It does not wait for a device, unless the tensor is sparse or the like. Raises Refusal."""
        if tensor.is_meta or (internals.has_own_dispatch(tensor) and not is_ordinary(tensor)):
            raise Refusal(f"a {'meta tensor' if tensor.is_meta else type(tensor).__name__} cannot be copied")
        tensor = tensor.detach()
        if tensor.is_cpu or not is_ordinary(tensor):
            return cls(tensor.clone() if tensor.is_cpu else tensor.cpu(), tensor.device)
        transfer = devices.HostCopy(tensor)
        return cls(transfer.tensor, tensor.device, transfer)

    def read(self) -> Tensor:
        """Never write to it."""
        if self.transfer is not None:
            self.transfer.wait()
        return self.tensor

    def fresh(self) -> Tensor:
        """Another copy, on its own device."""
        return self.read().to(self.device, copy=True)


def host_copy(item: Any) -> Any:
    """Some state, with a HostTensor for each tensor. Small ones share a transfer, which costs more than their bytes."""
    tensors: list[Tensor] = []
    mapped(item, tensors.append)
    copies: dict[int, HostTensor] = {}
    for group in _small_groups(tensors):
        with suppress(torch.OutOfMemoryError):  # Then they go one by one, which needs no room.
            whole, start = HostTensor.of(internals.end_to_end([each.detach() for each in group])), 0
            for each in group:
                part = whole.tensor.as_strided(each.shape, each.stride(), start)
                copies[id(each)] = HostTensor(part, whole.device, whole.transfer)
                start += each.numel()
    return mapped(item, lambda tensor: copies.get(id(tensor)) or HostTensor.of(tensor))


def _small_groups(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Dense floats of one device and dtype, up to `GATHERED_BYTES` at a time."""
    alike: dict[object, list[Tensor]] = {}
    for each in tensors:
        dense = not each.is_cpu and is_ordinary(each) and each.is_contiguous()
        if dense and each.is_floating_point() and each.itemsize > 1 and 0 < each.nbytes <= GATHERED_BYTES:
            alike.setdefault((each.device, each.dtype), []).append(each)
    for members in alike.values():
        first = nbytes = 0
        for place, each in enumerate(members):
            if nbytes + each.nbytes > GATHERED_BYTES:
                yield members[first:place]
                first, nbytes = place, 0
            nbytes += each.nbytes
        yield members[first:]


def host_bytes(tensor: Tensor) -> int:
    return internals.dense_bytes(tensor) + OVERHEAD


def mapped(item: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of some state, such as an optimizer's, with `change` applied to each Tensor or HostTensor in it."""
    kind = type(item)
    if isinstance(item, Tensor | HostTensor):
        return change(item)
    if kind is dict:
        return {key: mapped(part, change) for key, part in item.items()}
    if kind in (list, tuple):
        return kind(mapped(part, change) for part in item)
    if kind is deque:
        return deque((mapped(part, change) for part in item), item.maxlen)
    return copy.copy(item)
