"""Calling a module again without leaving a mark on the run."""

import copy
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call
from tdebug.recording.structure import rebuild
from tdebug.recording.values import Value
from tdebug.tensors import internals
from tdebug.tensors.layout import is_ordinary

SMALL_BUFFER = 1 << 16
_GENERATORS = frozenset((torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState))
_DIGESTED = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Dice:
    """The state of every random generator that a model is likely to use."""

    def __init__(self) -> None:
        self._cpu = torch.get_rng_state()
        self._gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        self._python, self._numpy = random.getstate(), numpy.random.get_state()

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        if self._gpu is not None:
            torch.cuda.set_rng_state(self._gpu)
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)


class Shield:
    """Lends modules copies of their attributes and buffers, and gives the originals back.

    Copying the old numbers back instead would raise version counters, and the run's own backward would then fail.
    """

    def __init__(self) -> None:
        self._covered: set[int] = set()
        self._undo = ExitStack()

    def cover(self, module: nn.Module) -> None:
        if id(module) in self._covered:
            return
        self._covered.add(id(module))
        state = module.__dict__.copy()
        if isinstance(module, torch.jit.ScriptModule):  # Its buffers live in C++, behind a proxy.
            for name, buffer in module.named_buffers(recurse=False):
                self._undo.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.detach().clone())
            return
        self._undo.callback(module.__dict__.update, state)
        self._undo.callback(module.__dict__.clear)
        _lend(module, state)

    def visit(self, module: nn.Module, args: tuple[Any, ...]) -> Any:
        if id(module) in self._covered:
            return None
        with internals.Quiet():
            if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
                raise Refusal("calling a lazy module before the program does would initialise it")
            for part in module.modules():
                self.cover(part)
        return rebuild(args, torch.clone)  # It may work in place.

    def restore(self) -> None:
        self._undo.close()


def _with_own_generators(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a module's attributes, in which its random generators are copies too."""
    if _GENERATORS.isdisjoint(map(type, state.values())):
        return state.copy()
    return {name: copy.deepcopy(held) if type(held) in _GENERATORS else held for name, held in state.items()}


def _lend(module: nn.Module, state: dict[str, Any], buffers: dict[str, Tensor] | None = None) -> None:
    lent = {name: copy.copy(held) if type(held) in (list, dict, set) else held for name, held in state.items()}
    module.__dict__.update(_with_own_generators(lent))
    own = internals.own_buffers(module)
    for name, buffer in (buffers or own).items():
        if buffer is not None and is_ordinary(buffer):
            own[name] = buffer.detach().clone()


class Snapshot:
    """What it takes to repeat a root call. It holds its inputs but does not copy them."""

    def __init__(self, call: Call, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.call, self.module = call, module
        self.watched = False  # Whether the first call went unrecorded inside.
        self.dice = Dice()
        self.autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")} if call.autocast else {}
        self.sources: dict[int, tuple[Value, int]] = {}
        values = iter(call.inputs())

        def hold(tensor: Tensor) -> Tensor:
            alias = tensor.detach()
            self.sources[id(alias)] = next(values), internals.version(alias)
            return alias

        self._inputs = rebuild((args, kwargs), hold)
        self.nbytes = sum(value.layout.numel * value.layout.itemsize for value in call.inputs())
        self._states: list[tuple[nn.Module, dict[str, Any], dict[str, Tensor] | None]] = []
        self.trail: list[tuple[nn.Module, Tensor]] = []  # A digest of each output, in case a repeat differs.

    def visit(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Note a module's state as the call finds it."""
        state = _with_own_generators(module.__dict__)
        buffers = None
        if internals.own_buffers(module) and module.training:
            with internals.Quiet():
                buffers = {
                    name: buffer.clone()
                    for name, buffer in internals.own_buffers(module).items()
                    if buffer is not None and is_ordinary(buffer) and buffer.numel() <= SMALL_BUFFER
                }
        self._states.append((module, state, buffers))

    def passed(self, module: nn.Module, output: Tensor) -> None:
        if output.dtype in _DIGESTED and is_ordinary(output) and output.numel():
            with internals.Quiet():  # A sum is the cheapest sign of a NaN, but in float16 it overflows by itself.
                self.trail.append((module, output.amax() if output.dtype.itemsize < 4 else output.sum()))

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any], list[tuple[Tensor, Value]]]:
        """Fresh copies of the arguments, and the Value that each tensor among them stands for."""
        origins = []

        def fresh(held: Tensor) -> Tensor:
            value, version = self.sources[id(held)]
            if version != internals.version(held) and value.missing():
                raise Refusal("the model overwrote its input, which was too large to keep")
            tensor = (held if version == internals.version(held) else value.read().to(held.device)).clone()
            origins.append((tensor, value))
            return tensor

        with internals.Quiet():
            args, kwargs = rebuild(self._inputs, fresh)
        return args, dict(kwargs), origins

    @contextmanager
    def restored(self) -> Iterator[nn.Module]:
        """The module to call, as the first call found it. Afterwards all is as it was before this."""
        shield, now = Shield(), Dice()
        with ExitStack() as stack:
            stack.callback(now.restore)
            stack.callback(shield.restore)
            with internals.Quiet():
                for part in self.module.modules():
                    shield.cover(part)
                for module, state, buffers in reversed(self._states):
                    if not isinstance(module, torch.jit.ScriptModule):
                        shield.cover(module)
                        _lend(module, state, buffers)
            self.dice.restore()
            for kind in ("cpu", "cuda") if torch.cuda.is_initialized() else ("cpu",):
                dtype = self.autocast.get(kind)
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False))
            stack.enter_context(torch.set_grad_enabled(self.call.grad_enabled))
            stack.enter_context(internals.optimized_execution(False))
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # DistributedDataParallel would wait for the other ranks.
            yield self.module.module if isinstance(self.module, nn.parallel.DistributedDataParallel) else self.module
