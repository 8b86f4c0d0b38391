"""Weights, buffers and optimizer state as they were at one moment. Call these under `Quiet`.

It refers to modules and optimizers only weakly, and finds each tensor through them, so it keeps no model alive.
"""

import weakref
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tdebug.engine.capture.host_tensor import HostTensor, host_bytes, host_copy, mapped
from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.protocol.options import Refusal
from tdebug.tensors import internals
from tdebug.tensors.layout import is_ordinary
from tdebug.tensors.statistics import all_finite

# A scheduler sets these from a count of its own, which goes on.
_SCHEDULED = frozenset(("params", "lr", "initial_lr", "momentum", "betas", "weight_decay"))


class Slot(NamedTuple):
    """Where a tensor is held: by a module under a name, or else by an optimizer at a place in its groups."""

    owner: "weakref.ref[Any]"
    key: str | int
    name: str
    is_buffer: bool = False

    def tensor(self) -> Tensor | None:
        owner = self.owner()
        if owner is None:
            return None
        if isinstance(self.key, int):
            return next(iter(parameters_of(owner)[self.key :]), None)
        held = internals.own_buffers(owner) if self.is_buffer else internals.own_parameters(owner)
        return held[self.key] if self.key in held else None  # noqa: SIM401 - TorchScript's has no `get`.


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def slots_of(trees: Iterable[ModuleTree], optimizers: Iterable[Optimizer] = ()) -> dict[int, tuple[Slot, Tensor]]:
    """By the id of each tensor, so a tied weight has one."""
    found: dict[int, tuple[Slot, Tensor]] = {}
    for tree in trees:
        for reference, info in tree.members.values():
            if (module := reference()) is not None:
                for is_buffer, held in enumerate((internals.own_parameters(module), internals.own_buffers(module))):
                    for key, tensor in held.items():
                        if tensor is not None and id(tensor) not in found:
                            name = f"{info.path}.{key}" if info.path else key
                            found[id(tensor)] = Slot(reference, key, name, bool(is_buffer)), tensor
    for optimizer in optimizers:
        for place, tensor in enumerate(parameters_of(optimizer)):
            if id(tensor) not in found:
                name = f"parameter {place} of {type(optimizer).__name__}"
                found[id(tensor)] = Slot(weakref.ref(optimizer), place, name), tensor
    return found


@dataclass
class Weight:
    """A parameter or a buffer."""

    slot: Slot
    copy: HostTensor | None  # None for one that is not trained, and was too large to copy.
    version: int
    requires_grad: bool


class OptimizerState:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = weakref.ref(optimizer)
        places = {id(parameter): place for place, parameter in enumerate(parameters_of(optimizer))}
        self._ids = list(places)
        self._groups = host_copy(
            [{key: part for key, part in group.items() if key not in _SCHEDULED} for group in optimizer.param_groups]
        )
        self._state = host_copy(
            {places[id(key)]: dict(held) for key, held in optimizer.state.items() if id(key) in places}
        )
        self._counters = {name: part for name, part in vars(optimizer).items() if type(part) in (int, float)}

    @staticmethod
    def size(optimizer: Optimizer) -> int | None:
        """None if some of it is not plain numbers."""
        tensors: list[Tensor] = []
        mapped(list(optimizer.state.values()), tensors.append)
        return sum(map(host_bytes, tensors)) if all(is_ordinary(each) or each.is_sparse for each in tensors) else None

    def fits(self, optimizer: Optimizer) -> bool:
        return self._ids == list(dict.fromkeys(map(id, parameters_of(optimizer))))

    def restore(self, optimizer: Optimizer) -> None:
        for group, kept in zip(optimizer.param_groups, self._groups):
            group.update(_restored(kept, group))
        for place, parameter in enumerate(parameters_of(optimizer)):
            if place in self._state:
                optimizer.state[parameter] = _restored(self._state[place], optimizer.state.get(parameter, {}))
            else:
                optimizer.state.pop(parameter, None)
        vars(optimizer).update(self._counters)


def _restored(kept: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """In place where it can be, so that it needs no room on a device."""
    return {
        key: _overwrite(now[key], part) if _alike(now.get(key), part) else mapped(part, HostTensor.fresh)
        for key, part in kept.items()
    }


def _alike(tensor: Any, kept: Any) -> bool:
    if not (isinstance(tensor, Tensor) and isinstance(kept, HostTensor) and is_ordinary(tensor)):
        return False
    return (tensor.shape, tensor.dtype) == (kept.tensor.shape, kept.tensor.dtype)


def _overwrite(tensor: Tensor, kept: HostTensor) -> Tensor:
    """Through `.data`: a new version would fail a backward pass that is still to come."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(kept.read())
    return tensor


class TrainingState:
    def __init__(self) -> None:
        self.weights: dict[int, Weight] = {}  # By the id that the tensor had.
        self.optimizers: list[OptimizerState] = []
        self.lacks = ""  # What keeps it from being put back exactly.
        self.nbytes = 0

    def add(self, slots: dict[int, tuple[Slot, Tensor]], copied: Container[int]) -> None:
        copies = host_copy({key: tensor for key, (_, tensor) in slots.items() if key in copied})
        for key, (slot, tensor) in slots.items():
            self.weights[key] = Weight(slot, copies.get(key), internals.version(tensor), tensor.requires_grad)
            self.nbytes += host_bytes(tensor) if key in copied else 0

    def add_optimizer(self, optimizer: Optimizer, nbytes: int) -> None:
        self.optimizers.append(OptimizerState(optimizer))
        self.nbytes += nbytes

    def alive(self) -> Iterator[tuple[Weight, Tensor]]:
        """Each with the tensor that is in its slot now."""
        return ((each, tensor) for each in self.weights.values() if (tensor := each.slot.tensor()) is not None)

    def obstacle(self, optimizers: Iterable[Optimizer]) -> str:
        """Why `restore` would not be exact, or nothing. It reads no element."""
        if self.lacks:
            return self.lacks
        states = {id(state.optimizer()): state for state in self.optimizers}
        for optimizer in optimizers:
            if (state := states.get(id(optimizer))) is None:
                return f"{type(optimizer).__name__} was built after it"
            if not state.fits(optimizer):
                return f"{type(optimizer).__name__} has been given other parameters since"
        for weight, tensor in self.alive():
            if weight.copy is None and internals.version(tensor) != weight.version:
                return f"{weight.slot.name} has changed since, and was not kept because no optimizer trained it"
            if weight.copy is not None and not weight.slot.is_buffer and not _alike(tensor, weight.copy):
                return f"{weight.slot.name} has changed its shape or dtype since"
        return ""

    def require_finite(self) -> None:
        for weight in self.weights.values():
            if weight.copy and weight.requires_grad and not all_finite([weight.copy.read()]):
                raise Refusal(f"{weight.slot.name} already held a NaN or Inf then")

    def restore(self) -> None:
        for weight, tensor in self.alive():
            if weight.copy is None:
                continue
            # A module may replace a buffer, and may have shared the new one with its caller.
            if weight.slot.is_buffer and (id(tensor) not in self.weights or not _alike(tensor, weight.copy)):
                set_buffer(weight.slot, weight.copy.fresh())
            elif 0 not in tensor.stride() or not tensor.numel():
                _overwrite(tensor, weight.copy)
        for state in self.optimizers:
            if (optimizer := state.optimizer()) is not None:
                state.restore(optimizer)
        torch.clear_autocast_cache()


def set_buffer(slot: Slot, tensor: Tensor) -> None:
    module: nn.Module | None = slot.owner()
    if module is not None:
        internals.own_buffers(module)[str(slot.key)] = tensor
