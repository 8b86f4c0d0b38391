"""The norm of each module's output in one root call: for the timeline, and in case a repeat of the call differs."""

import math
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from tdebug.recording.slab import Packed
from tdebug.recording.store import DEVICE_OVERHEAD
from tdebug.recording.values import Value
from tdebug.tensors import devices, internals
from tdebug.tensors.layout import is_ordinary, small_copy

SMALL_OUTPUT, COPIED_BYTES = 1 << 16, 2 << 20  # What may be copied of one output, and of all.
DEVICE_BYTES = 4 << 20
_DIGESTED = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Digests:
    """The norms are seldom read, and a small output is quicker to copy. So its norm is taken only when it is read."""

    def __init__(self) -> None:
        self._are_taken, self._room = True, COPIED_BYTES
        self._kept: list[tuple[int, Tensor | bytearray | Value, int]] = []
        self.device_bytes = 0

    def __len__(self) -> int:
        return len(self._kept)

    def economize(self, are_taken: bool) -> None:
        """For a step with many root calls: copy no output, and perhaps take no norm either."""
        self._are_taken, self._room = are_taken, 0

    def add(self, module: nn.Module, output: Tensor, recorded: Value | None = None) -> None:
        if not self._are_taken:
            return
        if recorded is not None and type(recorded.copy) is Packed and recorded.layout.dtype == "float32":
            self._kept.append((id(module), recorded, recorded.copy.nbytes // 4))
            return
        with internals.unobserved():
            if self._room > 0 and (elements := small_copy(output, SMALL_OUTPUT)):
                self._room -= len(elements)
                self._kept.append((id(module), elements, len(elements) // 4))
            elif output.dtype in _DIGESTED and is_ordinary(output) and output.numel():
                self._add_norm(module, output.detach())

    def _add_norm(self, module: nn.Module, output: Tensor) -> None:
        if not output.is_cpu:
            self.device_bytes += DEVICE_OVERHEAD
            if self.device_bytes > DEVICE_BYTES or devices.is_capturing():
                return
        with suppress(torch.OutOfMemoryError):  # In 16 bits, a norm overflows by itself.
            norm = vector_norm(output, dtype=torch.float32 if output.itemsize < 4 else None)
            self._kept.append((id(module), norm, output.numel()))

    def read(self) -> Iterator[tuple[int, Tensor | float, int]]:
        """Each module's id, and the norm and size of its output. Call it under `Quiet`."""
        for module, kept, size in self._kept:
            if isinstance(kept, Tensor):
                yield module, kept, size
            elif isinstance(kept, bytearray):
                yield module, vector_norm(torch.frombuffer(kept, dtype=torch.float32)), size
            elif kept.copy is not None:
                yield module, vector_norm(kept.tensor()), size
            elif stats := kept.stats:
                yield module, math.nan if stats.nan else math.inf if stats.inf else stats.norm or 0.0, size
