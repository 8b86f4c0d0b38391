"""Counts one step, op by op: its FLOPs, what autograd saves, and when each tensor's memory is taken and freed."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tdebug.profiling.flops import flops_of
from tdebug.profiling.step import Probe, Stack
from tdebug.protocol.options import Refusal
from tdebug.recording.structure import tensors_in
from tdebug.tensors import devices, internals
from tdebug.tensors.frames import user_frame

OP_LIMIT = 1_000_000
LARGE_BYTES = 1 << 26


@dataclass(slots=True)
class Allocation:
    bytes: int
    stack: Stack
    op: str
    file: str | None
    line: int | None
    backward: bool
    of_batch: bool  # Whether it depends on the inputs, and so grows with the batch.
    kind: Literal["activation", "gradient"] = "activation"
    freed: int | None = None  # How many allocations there had been by then.


def _storages(tensors: Any) -> dict[int, torch.UntypedStorage]:
    dense = (each for each in tensors_in(tensors) if each.layout is torch.strided and internals.has_storage(each))
    return {id(storage): storage for storage in (each.untyped_storage() for each in dense)}


class Census(Probe):
    def __init__(self, may_write: bool, sees_saved: bool = True) -> None:
        """Without `may_write`, an op that would change a tensor of the program's is refused before it runs."""
        super().__init__()
        self._may_write, self.sees_saved = may_write, sees_saved
        self.device = torch.device("cpu")
        self.weights = self.inputs = self.ops = 0
        self.allocations: list[Allocation] = []
        self.flops: Counter[Stack] = Counter()
        self.unknown_ops: defaultdict[Stack, set[str]] = defaultdict(set)
        self.saved: Counter[Stack] = Counter()
        self.calls: Counter[Stack] = Counter()
        self.outputs: Counter[str] = Counter()
        self.ran_backward = False
        self._live: dict[int, tuple[Allocation, weakref.ref[Any]]] = {}
        self._parameters: dict[int, Any] = {}
        self._copies: dict[int, Any] = {}  # The storages of the buffers and inputs, which are this run's own.
        self._given: dict[int, Any] = {}
        self._packed: list[tuple[weakref.ref[Tensor], Stack]] = []
        self._boundary: Any = None

    @contextmanager
    def begin(self, module: nn.Module, inputs: Any) -> Iterator[None]:
        weights = [*module.parameters(), *module.buffers()]
        found = (each.device for each in [*weights, *tensors_in(inputs)] if each.device.type != "cpu")
        self.device = next(found, self.device)
        self._parameters, self._given = _storages(list(module.parameters())), _storages(inputs)
        self._copies = _storages(list(module.buffers())) | self._given
        self.weights, self.inputs = (
            sum(each.nbytes() for each in _storages([t for t in group if t.device.type == self.device.type]).values())
            for group in (weights, tensors_in(inputs))
        )
        self._boundary = internals.current_frame(3)  # That of the step.
        hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, lambda tensor: tensor)
        try:
            with hooks if self.sees_saved else nullcontext(), _Mode(self):
                yield
        finally:
            self._live, self._parameters, self._copies, self._given, self._boundary = {}, {}, {}, {}, None

    def returned(self, output: Any) -> None:
        self.calls[self.stack] += 1
        self.outputs[self.stack[-1]] += sum(each.numel() * each.element_size() for each in tensors_in(output))

    def _pack(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if not self.ran_backward:
            self._packed.append((weakref.ref(tensor), self.stack))
        return tensor

    def _count_saved(self) -> None:
        """What a discarded branch saved has gone by now."""
        seen = set(self._parameters)
        for reference, stack in self._packed:
            for key, storage in _storages(reference()).items():
                self.saved[stack] += 0 if key in seen else storage.nbytes()
                seen.add(key)
        self._packed = []

    def backward_begins(self) -> None:
        self._count_saved()
        self.ran_backward = True

    def ended(self, gradients: list[Tensor]) -> None:
        self._count_saved()
        for key in _storages(gradients).keys() & self._live.keys():
            self._live[key][0].kind, self._live[key][0].of_batch = "gradient", False

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.ops += 1
        if self.ops > OP_LIMIT:
            raise Refusal(f"the step has more than {OP_LIMIT:,} ops, which is the limit")
        if not self._may_write:
            self._require_own(op, internals.written_arguments(op, args, kwargs))
        result = op(*args, **kwargs)
        if not self.ran_backward:
            if (flops := flops_of(op, args, kwargs, result)) is None:
                self.unknown_ops[self.stack].add(op.overloadpacket.__name__)
            self.flops[self.stack] += flops or 0
        read = _storages((args, kwargs))
        of_batch = any(key in self._given or (key in self._live and self._live[key][0].of_batch) for key in read)
        made = [each for each in tensors_in(result) if each.device.type == self.device.type]
        for key, storage in _storages(made).items():
            if key in self._live:
                self._live[key][0].of_batch |= of_batch
            elif key not in read or op is torch.ops.aten.lift_fresh.default:
                self._allocated(storage, op.overloadpacket.__name__, of_batch)
        return result

    def _require_own(self, op: Any, written: list[Any]) -> None:
        if _storages(written).keys() - self._live.keys() - self._copies.keys() - self._elsewhere(written):
            name = op.overloadpacket.__name__
            raise Refusal(f"the model writes to a parameter or an older tensor ({name}), so it was not called again")

    def _elsewhere(self, tensors: list[Any]) -> set[int]:
        """Scratch tensors on the host of a model that is on a device. Their allocations are not followed."""
        others = [each for each in tensors_in(tensors) if each.device.type != self.device.type]
        return _storages(others).keys() - self._parameters.keys()

    def _allocated(self, storage: torch.UntypedStorage, op: str, of_batch: bool) -> None:
        is_large = storage.device.type == "cpu" and storage.nbytes() > LARGE_BYTES
        if is_large and devices.free_host_memory() < 2 * storage.nbytes():  # The host would kill it, and not raise.
            raise MemoryError
        frame, key = user_frame(internals.current_frame(3), self._boundary), id(storage)
        file, line = (frame.f_code.co_filename, frame.f_lineno) if frame else (None, None)
        allocation = Allocation(storage.nbytes(), self.stack, op, file, line, self.ran_backward, of_batch)

        def freed(_: object) -> None:
            allocation.freed = len(self.allocations)
            self._live.pop(key, None)

        self._live[key] = allocation, weakref.ref(storage, freed)
        self.allocations.append(allocation)


class _Mode(internals.TorchDispatchMode):
    def __init__(self, census: Census) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._census = census

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._census.dispatch(func, args, kwargs or {})
