"""A copy of a model that can be run freely, and that takes no memory on an accelerator."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tdebug.loading.memory import bytes_of
from tdebug.tensors import devices


class ModelCopy:
    """Tensors on the CPU are copied. Those on a device are shared, with a backup on the host.

    If the host has no room, the copy is on `meta`. That comes last, since most operations on `meta` tensors
    import the compiler, which takes seconds.
    """

    def __init__(self, original: Callable[..., Any]) -> None:
        self._backups: dict[tuple[torch.device, int], tuple[Tensor, Tensor]] = {}
        self.on_meta = isinstance(original, nn.Module) and bytes_of(original) > devices.free_host_memory() // 2
        self.model = self._copy_module(original) if isinstance(original, nn.Module) else original

    def restore_original(self) -> None:
        """Undo what forward wrote into shared tensors, such as running statistics."""
        for shared, backup in self._backups.values():
            shared.copy_(backup)

    def _copy_module(self, model: nn.Module) -> nn.Module:
        attributes = [value for module in model.modules() for value in vars(module).values()]
        memo: dict[int, Any] = {}
        for tensor in (*model.parameters(), *model.buffers(), *attributes):
            if isinstance(tensor, Tensor) and id(tensor) not in memo and not nn.parameter.is_lazy(tensor):
                self._add_stand_in(tensor, memo)
        for value in attributes:
            if not isinstance(value, dict | list | set | tuple | nn.Module | Tensor) and not callable(value):
                try:
                    copy.deepcopy(value, memo)
                except (TypeError, RuntimeError):  # a lock, a file or a process group: share it
                    memo[id(value)] = value
        return copy.deepcopy(model, memo)

    def _add_stand_in(self, tensor: Tensor, memo: dict[int, Any]) -> None:
        """Tell deepcopy what to use for a tensor that it should not copy itself."""
        if self.on_meta:
            data = tensor.detach().to("meta")
        elif not tensor.is_cpu and _is_plain(tensor):
            data = self._shared(tensor)
        elif not tensor.is_leaf:  # deepcopy refuses these, such as the weight that weight_norm computes
            data = tensor.detach().clone()
        else:
            return
        stand_in = nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
        if _is_plain(tensor):
            vars(stand_in).update(vars(tensor))
        memo[id(tensor)] = stand_in

    def _shared(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        key = tensor.device, storage.data_ptr()
        if key not in self._backups:
            # All the storage as bytes, since an expanded tensor cannot be written to.
            shared = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            self._backups[key] = shared, shared.cpu()
        return tensor.data  # unlike detach(), it has a version counter of its own


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
    return type(tensor) in (Tensor, nn.Parameter) and is_dense
