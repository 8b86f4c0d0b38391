"""What it takes to call a root again, and how much of that is kept."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from tdebug.engine.capture.digests import Digests
from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.capture.state_guard import GENERATORS, ModuleStateGuard
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call, Recording
from tdebug.recording.store import DEVICE_OVERHEAD
from tdebug.recording.structure import rebuild, tensors_in
from tdebug.recording.values import Value
from tdebug.tensors import devices, internals
from tdebug.tensors.generators import RngState
from tdebug.tensors.layout import is_ordinary

SMALL_BUFFER = 1 << 16  # In elements.
COUNT_LIMIT = 256
DIGESTED_CALLS = 32
HOST_BYTES = 1 << 28
DEVICE_BYTES = 8 << 20  # For the snapshots before the latest, and again for the latest's own state.
_NOTABLE = GENERATORS | {Tensor}


class HeldTensor:
    """One of the program's tensors, held but not copied until it has to leave its device."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.device = tensor.detach(), tensor.device
        self._version = internals.version(self.tensor)
        self.transfer: devices.HostCopy | None = None
        self._overwritten = False

    @property
    def on_device(self) -> bool:
        return not self.tensor.is_cpu and is_ordinary(self.tensor)

    @property
    def overwritten(self) -> bool:
        return self._overwritten if self.transfer else internals.version(self.tensor) != self._version

    def move_to_host(self) -> None:
        self._overwritten, self.transfer = self.overwritten, devices.HostCopy(self.tensor)
        self.tensor = self.transfer.tensor

    def copy(self, device: torch.device | None = None) -> Tensor:
        if self.transfer is not None:
            self.transfer.wait()
        return self.tensor.to(device or self.device, copy=True)


class Snapshot:
    """A root call's inputs and random state and, if it is only watched, its modules' state. Make it under `Quiet`."""

    def __init__(
        self,
        call: Call,
        tree: ModuleTree,
        module: nn.Module,
        inputs: tuple[tuple[Any, ...], dict[str, Any]],
        autocast: dict[str, torch.dtype],
        watched: bool,
    ) -> None:
        self.call, self.tree, self.autocast = call, tree, autocast
        self.watched = watched  # Whether the call went unrecorded inside.
        self.rng, self.default_device = RngState(), internals.default_device()
        self.nbytes = sum(value.layout.numel * value.layout.itemsize for value in call.inputs())
        self.digests = Digests()
        self.lookups: list[tuple[nn.Module, Value, str | None, int | None]] = []  # Embeddings' indices, on a device.
        self._module = tree.handle_on(module)
        self._held: list[HeldTensor] = []
        self._states: list[tuple[Any, dict[str, Any], dict[str, HeldTensor] | None]] = []
        self._state_bytes = 0  # What `_states` holds on devices.
        self.arguments = rebuild(inputs, self._hold)
        self._input_count = len(self._held)
        if watched:
            self.visit(module, self._module)

    def _hold(self, tensor: Tensor) -> Tensor:
        """Returns a placeholder, so that the structure itself keeps nothing on a device."""
        self._held.append(HeldTensor(tensor))
        return PLACEHOLDER

    @property
    def module(self) -> nn.Module | None:
        return self.tree.module_behind(self._module)

    @property
    def held_inputs(self) -> list[HeldTensor]:
        """One for each placeholder in `arguments`."""
        return self._held[: self._input_count]

    def visit(self, module: nn.Module, handle: Any = None) -> None:
        """Note a module's state as the call finds it."""
        attributes, buffers = module.__dict__.copy(), None
        if not _NOTABLE.isdisjoint(map(type, attributes.values())):
            self._detach_attributes(attributes)
        if internals.own_buffers(module) and module.training:
            buffers = self._copy_buffers(module)
        self._states.append((module if handle is None else handle, attributes, buffers))

    def _detach_attributes(self, attributes: dict[str, Any]) -> None:
        with internals.unobserved():
            for name, held in list(attributes.items()):
                if type(held) in GENERATORS:
                    attributes[name] = copy.deepcopy(held)
                elif type(held) is Tensor and not held.is_cpu and not (held.is_leaf and self._has_room_for(held)):
                    del attributes[name]  # The call may replace it, and then only we would be holding it.

    def _copy_buffers(self, module: nn.Module) -> dict[str, HeldTensor]:
        copies = {}
        with internals.unobserved(), suppress(torch.OutOfMemoryError):
            for name, buffer in internals.own_buffers(module).items():
                if buffer is not None and is_ordinary(buffer) and self._has_room_for(buffer):
                    copies[name] = HeldTensor(buffer.detach().clone())
        self._held += copies.values()
        return copies

    def _has_room_for(self, tensor: Tensor) -> bool:
        if tensor.numel() > SMALL_BUFFER or tensor.is_cpu:
            return tensor.numel() <= SMALL_BUFFER
        self._state_bytes += internals.dense_bytes(tensor) + DEVICE_OVERHEAD
        return self._state_bytes <= DEVICE_BYTES

    def note_lookup(self, module: nn.Module, indices: Value, frame: FrameType | None) -> None:
        file, line = (frame.f_code.co_filename, frame.f_lineno) if frame else (None, None)
        self.lookups.append((module, indices, file, line))

    def device_bytes(self, shared: set[int]) -> int:
        """What it holds on devices, leaving out the storages with these ids."""
        storages = [held.tensor.untyped_storage() for held in self.held_inputs if held.on_device]
        return self.own_device_bytes + sum(s.nbytes() for s in storages if id(s) not in shared)

    @property
    def own_device_bytes(self) -> int:
        """Without the batch."""
        return min(self._state_bytes + self.digests.device_bytes, DEVICE_BYTES)

    def move_to_host(self) -> None:
        with suppress(Refusal), devices.errors_as_refusals():
            for held in self._held:
                if held.on_device:
                    held.move_to_host()
        for _, attributes, _ in self._states if self._state_bytes else ():
            for name in [name for name, held in attributes.items() if type(held) is Tensor and not held.is_cpu]:
                del attributes[name]
        self.digests, self._state_bytes = Digests(), 0

    def inputs(self, device: torch.device | None = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Fresh copies of the arguments. Their tensors are in the order of `call.inputs()`."""
        originals = iter(zip(self._held, self.call.inputs()))

        def fresh(_: Tensor) -> Tensor:
            held, value = next(originals)
            if not held.overwritten:
                return held.copy(device)
            if value.missing():
                raise Refusal("the model overwrote its input, which was too large to keep")
            return value.read().to(device or held.device, copy=True)

        with internals.Quiet(), torch.inference_mode(False), devices.errors_as_refusals():
            args, kwargs = rebuild(self.arguments, fresh)
        return args, dict(kwargs)

    def module_states(self) -> Iterator[tuple[nn.Module, dict[str, Any], dict[str, HeldTensor] | None]]:
        """Latest first, so that of a module's visits the first is the one that stands."""
        for handle, attributes, buffers in reversed(self._states):
            if (module := self.tree.module_behind(handle)) is not None:
                yield module, attributes, buffers

    def left_no_trace(self) -> bool:
        """Just after the call: whether its inputs, its modules and the generators are as it found them."""
        for module, attributes, buffers in self.module_states():
            now = vars(module)
            if buffers is not None or now.keys() != attributes.keys():
                return False
            if any(now[name] is not held for name, held in attributes.items()):
                return False
        return not any(held.overwritten for held in self._held) and self.rng.digests() == RngState().digests()

    def restore_modules(self, guard: ModuleStateGuard) -> None:
        """Put the modules in the state that the call found them in, until the guard restores them."""
        with internals.Quiet():
            for module, attributes, buffers in self.module_states():
                guard.set_state(module, attributes, {name: held.copy() for name, held in (buffers or {}).items()})


PLACEHOLDER = torch.empty(0, device="cpu")


class Snapshots:
    """Those of one recording, oldest first."""

    def __init__(self) -> None:
        self._kept: list[Snapshot] = []
        self._on_device: list[Snapshot] = []
        self._device_bytes = self._nbytes = 0

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(self._kept)

    def of(self, root: Call) -> Snapshot | None:
        """That of a root call, if it is the latest."""
        return self._kept[-1] if self._kept and self._kept[-1].call is root else None

    def behind(self, root: Call | None) -> Snapshot | None:
        """That of any root call, or of the call that this one repeated."""
        return next((each for each in self._kept if root and root.id in (each.call.id, each.call.repeat)), None)

    def of_model(self, root: Call | None) -> Snapshot | None:
        """As `behind`, or else that of the latest call of a model that still exists."""
        models = (each for each in reversed(self._kept) if each.tree.parameters)
        return next((each for each in (self.behind(root), *models) if each and each.module is not None), None)

    def watched(self) -> list[Snapshot]:
        """Those whose insides have not been recorded."""
        return [snapshot for snapshot in self._kept if snapshot.watched and snapshot.call.repeat is None]

    def add(self, snapshot: Snapshot) -> None:
        # Without gradients, digests only name a NaN's module if the call does not repeat.
        if len(self._kept) >= DIGESTED_CALLS:
            snapshot.digests.economize(are_taken=snapshot.call.grad_enabled)
        self._kept.append(snapshot)
        self._nbytes += snapshot.nbytes

    def make_room(self, module: nn.Module, inputs: Any) -> list[Snapshot]:
        """Before another root call: move older ones off their devices, and return those that are to be dropped."""
        if not self._kept:
            return []
        with internals.Quiet():
            doomed = self._free_devices(module, inputs)
        # Several go at once, because their checks must be read first, and that waits for the device.
        excess = len(self._kept) - COUNT_LIMIT if len(self._kept) >= 2 * COUNT_LIMIT else 0
        nbytes = self._nbytes
        for number, snapshot in enumerate(self._kept):
            if number >= excess and nbytes <= HOST_BYTES:
                break
            doomed.append(snapshot)
            nbytes -= snapshot.nbytes
        return doomed

    def _free_devices(self, module: nn.Module, inputs: Any) -> list[Snapshot]:
        latest = self._kept[-1]
        if not (self._on_device and self._on_device[-1] is latest) and (held := latest.device_bytes(set())):
            batch = {id(each.untyped_storage()) for each in tensors_in(inputs) if not each.is_cpu and is_ordinary(each)}
            self._on_device.append(latest)
            self._device_bytes += latest.device_bytes(batch) or min(held, DEVICE_OVERHEAD)
        if self._device_bytes <= DEVICE_BYTES:
            return []
        leaving, self._on_device, self._device_bytes = self._on_device, [], 0
        # An evaluation loop's earlier batches are not worth moving.
        doomed = [each for each in leaving if each.module is module and not each.call.grad_enabled]
        for snapshot in leaving:
            if snapshot not in doomed:
                snapshot.move_to_host()
        return doomed

    def drop(self, doomed: list[Snapshot]) -> None:
        gone = set(doomed)
        self._kept = [snapshot for snapshot in self._kept if snapshot not in gone]
        self._on_device = [snapshot for snapshot in self._on_device if snapshot not in gone]
        self._nbytes = sum(snapshot.nbytes for snapshot in self._kept)

    def forget(self, tree: ModuleTree) -> None:
        self.drop([snapshot for snapshot in self._kept if snapshot.tree is tree])

    def awaits_backward(self, recording: Recording) -> bool:
        """Whether some root's graph is still to be used, as a generator's is after its discriminator's step."""
        nodes = recording.nodes
        for snapshot in self._kept:
            ends = [nodes[value.edge[0]] for value in snapshot.call.outputs() if value.edge and value.edge[0] in nodes]
            if ends and not any(node.flows for node in ends):
                return True
        return False
