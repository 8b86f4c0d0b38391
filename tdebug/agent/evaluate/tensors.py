"""Recorded values as tensors for an expression, and an expression's tensors as values."""

import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tdebug.agent.run import Run
from tdebug.protocol.options import Refusal
from tdebug.recording.structure import tensors_in
from tdebug.recording.values import Value, loose_value
from tdebug.tensors import devices, internals
from tdebug.tensors.layout import is_ordinary

CLONE_LIMIT = 1 << 22


class _Unavailable(Tensor):
    """Stands for a tensor whose elements are gone, so that `info` and `.shape` still work on it."""

    reason = ""

    @classmethod
    def of(cls, value: Value, reason: str) -> Tensor:
        tensor = internals.hollow(
            cls, [max(size, 0) for size in value.layout.shape], getattr(torch, value.layout.dtype)
        )
        vars(tensor)["reason"] = reason
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        found = next(tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, cls))
        raise Refusal(f"that tensor cannot be read: {found.reason}")


class TensorProvider:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._handed: dict[int, tuple[weakref.ref[Tensor], Value]] = {}

    def known_value(self, tensor: Tensor) -> Value | None:
        handed = self._handed.get(id(tensor))
        if handed and handed[0]() is tensor:
            return handed[1]
        return self._run.engine.recorder.tracker.current(tensor)

    def value_of(self, tensor: Tensor) -> Value:
        known = self.known_value(tensor)
        unmarked_write = known is not None and known.name and not known.edge  # As BatchNorm's to its buffers.
        if known is None or ((unmarked_write or known.missing()) and id(tensor) not in self._handed):
            value = loose_value(tensor)
            if known is not None:
                value.edge, value.producer, value.name = known.edge, known.producer, known.name
            return value
        return known

    def tensor_of(self, value: Value) -> Tensor:
        """A recorded value for an expression. A small one is cloned, so that the expression cannot change history."""
        try:
            tensor = value.tensor()
        except Refusal as refusal:
            tensor = _Unavailable.of(value, str(refusal))
        else:
            if is_ordinary(tensor):
                tensor = tensor.detach()
                tensor = self._placed(tensor, value.layout.device)
                tensor.requires_grad_(value.edge is not None and not tensor.is_inference())
        key, handed = id(tensor), self._handed
        if not isinstance(tensor, torch.nn.Parameter):
            handed[key] = weakref.ref(tensor, lambda _: handed.pop(key, None)), value
        return tensor

    def _placed(self, tensor: Tensor, device: str) -> Tensor:
        """On the device that it came from, unless that has failed or is full."""
        small = tensor.numel() <= CLONE_LIMIT
        if self._run.saved is None:
            with suppress(Refusal), devices.errors_as_refusals():
                return tensor.to(device, copy=small)
        return tensor.clone() if small and tensor.is_cpu else tensor

    def stand_in(self, tensor: Tensor) -> Tensor:
        value = self.known_value(tensor)
        return self.tensor_of(value) if value and value.edge else tensor
