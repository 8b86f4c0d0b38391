"""Plays a tape, on the program's weights or on earlier ones."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tdebug.engine.capture.state_guard import ModuleStateGuard
from tdebug.engine.capture.training_state import TrainingState, set_buffer
from tdebug.engine.engine import Engine
from tdebug.engine.replay.rerun import apart, saving_on_host, unwrapped
from tdebug.engine.replay.tape import KeptRoot, Tape, TapeCall
from tdebug.protocol.options import Refusal
from tdebug.recording.structure import rebuild, tensors_in
from tdebug.tensors import devices, internals
from tdebug.tensors.statistics import Norms

DELETED = "the program has deleted the model"
NO_ROOM = "there is not enough free memory to call the model again"


@dataclass
class _StandIn:
    parameter: Tensor
    data: Tensor
    requires_grad: bool
    gradient: Tensor | None = None

    def swap(self) -> None:
        """`copy_` would raise the parameter's version, and fail a backward pass that is still to come."""
        parameter, data, gradient = self.parameter, self.parameter.data, self.parameter.grad
        requires_grad, parameter.grad = parameter.requires_grad, None
        parameter.data = self.data
        parameter.requires_grad, parameter.grad = self.requires_grad, self.gradient
        self.data, self.requires_grad, self.gradient = data, requires_grad, gradient


class EarlierWeights:
    """Copies of a kept step's weights, on their devices."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        with internals.Quiet(), torch.inference_mode(False), devices.errors_as_refusals(NO_ROOM):
            self._stand_ins = {
                id(tensor): _StandIn(tensor, weight.copy.fresh() if weight.copy else tensor.data, weight.requires_grad)
                for weight, tensor in state.alive()
                if not weight.slot.is_buffer and tensor.is_leaf and (weight.copy or tensor.requires_grad)
            }

    def covers(self, tensor: Tensor) -> bool:
        return id(tensor) in self._stand_ins

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The parameters have these weights, and a `.grad` of their own."""
        swapped: list[_StandIn] = []
        try:
            with internals.Quiet():
                for stand_in in self._stand_ins.values():
                    stand_in.swap()
                    swapped.append(stand_in)
            yield
        finally:
            with internals.Quiet():
                for stand_in in swapped:
                    stand_in.swap()

    def set_buffers(self, guard: ModuleStateGuard) -> None:
        with internals.Quiet():
            for weight, _ in self._state.alive():
                if weight.slot.is_buffer and weight.copy and (module := weight.slot.owner()) is not None:
                    guard.cover(module)
                    set_buffer(weight.slot, weight.copy.fresh())


class Player:
    """Use it inside `apart`. `edit` may change each tensor that came from outside the model."""

    def __init__(self, engine: Engine, tape: Tape, guard: ModuleStateGuard, edit: Callable[[Tensor], Tensor] | None):
        self._engine, self._tape, self._guard = engine, tape, guard
        self.tensors: dict[int, Tensor] = {}  # By the id of the value that each one stands for.
        self.modules: dict[int, nn.Module] = {}
        self._leaves: dict[int, Tensor] = {}
        with internals.Quiet():
            for key, kept in tape.constants.items():
                self.tensors[key] = edit(kept.fresh()) if edit else kept.fresh()
            self._make_leaves(tape.constants)
            for key, slot in tape.parameters.items():
                if (parameter := slot.tensor()) is None:
                    raise Refusal(DELETED)
                self.tensors[key] = self._leaves[id(parameter)] = parameter

    def _make_leaves(self, keys: Iterable[int]) -> None:
        for key in self._tape.leaves.intersection(keys):
            with internals.Quiet():
                self._leaves[id(self.tensors[key])] = self.tensors[key].requires_grad_()

    def forward(self, with_graph: bool = True) -> None:
        with_graph |= any(call.target is torch.autograd.grad for call in self._tape.calls)
        engine, recording = self._engine, self._engine.recording
        for call in self._tape.calls:
            first = len(recording.top_level)
            engine.threads.state.start_at(internals.current_frame(), call.file, call.line)
            with devices.autocast(call.autocast), torch.set_grad_enabled(call.grad_enabled and with_graph):
                self._play(call)
            for made in (recording.calls[number] for number in recording.top_level[first:]):
                made.file, made.line, made.scales_loss = call.file, call.line, call.scales_loss

    def _play(self, call: TapeCall) -> None:
        inputs = iter(call.inputs)
        with internals.Quiet():
            args, kwargs = rebuild(call.arguments, lambda _: self.tensors[next(inputs)])
        if isinstance(root := call.target, KeptRoot):
            if (module := root.module()) is None:
                raise Refusal(DELETED)
            with internals.Quiet():
                self.modules[id(module)] = module
                self._guard.cover(module)
                root.restore_modules(self._guard)
                root.rng.restore()
            with root.default_device or nullcontext():
                result = unwrapped(module)(*args, **kwargs)
        else:
            result = root(*args, **kwargs)
            result = args[0] if result is None else result  # As `__setitem__` is recorded.
        outputs = tensors_in(result)
        if len(outputs) != len(call.outputs):
            raise Refusal(f"line {call.line} now gives {len(outputs)} tensors, and gave {len(call.outputs)} then")
        for key, tensor in zip(call.outputs, outputs):
            self.tensors.setdefault(key, tensor)
        self._make_leaves(call.outputs)

    def ends(self) -> tuple[list[Tensor], list[Tensor]]:
        """Where backward starts, and the gradient of each."""
        seeds = {key: seed for key, seed in self._tape.seeds.items() if self.tensors[key].requires_grad}
        return [self.tensors[key] for key in seeds], [seed.fresh() for seed in seeds.values()]

    def leaves(self) -> list[Tensor]:
        parameters = {id(each): each for module in self.modules.values() for each in module.parameters()}
        return [leaf for leaf in (parameters | self._leaves).values() if leaf.requires_grad]

    def figure(self, key: int | None, default: float = math.nan) -> float:
        with internals.Quiet():
            return default if key is None else float(self.tensors[key].reshape(-1)[0])


def saving(tape: Tape) -> AbstractContextManager[Any]:
    """The program may have left no room on its device for a second set of activations."""
    return saving_on_host(None) if any(seed.device.type != "cpu" for seed in tape.seeds.values()) else nullcontext()


@contextmanager
def errors_of_playing() -> Iterator[None]:
    try:
        with devices.errors_as_refusals(NO_ROOM):
            yield
    except Refusal:
        raise
    except Exception as error:  # noqa: BLE001 - it is the user's model, and may raise anything.
        said = str(error).partition("\n")[0]
        raise Refusal(f"calling the model again raised {type(error).__name__}: {said}") from None


def measure(
    engine: Engine,
    tape: Tape,
    weights: EarlierWeights | None,
    gradient: bool,
    edit: Callable[[Tensor], Tensor] | None = None,
) -> float:
    """The tape's loss, or the norm of its gradient, with no scale. With no `weights`, on those of now."""
    if tape.cut and not any(tape.loss in call.outputs for call in tape.calls):
        raise Refusal("its loss cannot be computed again")
    with ExitStack() as stack:
        stack.enter_context(errors_of_playing())
        guard = stack.enter_context(apart(engine, recorded=False))
        if weights is not None:
            stack.enter_context(weights.in_place())
            weights.set_buffers(guard)
        player = Player(engine, tape, guard, edit)
        with saving(tape):
            player.forward(with_graph=gradient)
        if not gradient:
            return player.figure(tape.unscaled_loss)
        ends, seeds = player.ends()
        parameters = [leaf for leaf in player.leaves() if isinstance(leaf, nn.Parameter)]
        found = torch.autograd.grad(ends, parameters, seeds, allow_unused=True)
        return norm_of([each for each in found if each is not None]) / player.figure(tape.scale, 1.0)


def norm_of(gradients: list[Tensor]) -> float:
    with internals.Quiet():
        return math.hypot(*devices.read_numbers(Norms(enumerate(gradients)).totals()))
