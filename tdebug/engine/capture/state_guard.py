"""Lets an extra run use the program's modules, and puts them back as they were."""

import copy
import random
from contextlib import ExitStack
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from tdebug.protocol.options import Refusal
from tdebug.recording.structure import rebuild
from tdebug.tensors import internals
from tdebug.tensors.layout import is_ordinary

GENERATORS = frozenset((torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState))


class ModuleStateGuard:
    """Gives modules copies of their attributes and buffers, and gives the originals back.

    Copying the old numbers back instead would raise version counters, and the run's own backward would then fail.
    """

    def __init__(self) -> None:
        self._covered: set[int] = set()
        self._undo = ExitStack()

    def cover(self, root: nn.Module) -> None:
        """A module and all those under it."""
        with internals.Quiet():
            for module in root.modules():
                self._cover(module)

    def _cover(self, module: nn.Module) -> None:
        if id(module) in self._covered:
            return
        self._covered.add(id(module))
        if isinstance(module, torch.jit.ScriptModule):  # Its buffers live in C++, behind a proxy.
            for name, buffer in module.named_buffers(recurse=False):
                self._undo.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.detach().clone())
            return
        attributes = module.__dict__.copy()
        self._undo.callback(module.__dict__.update, attributes)
        self._undo.callback(module.__dict__.clear)
        self.set_state(module, attributes, None)

    def set_state(self, module: nn.Module, attributes: dict[str, Any], buffers: dict[str, Tensor] | None) -> None:
        """Give a module copies of these, until `restore`."""
        if isinstance(module, torch.jit.ScriptModule):
            return
        self._cover(module)
        for name, held in attributes.items():
            kind = type(held)
            copier = copy.deepcopy if kind in GENERATORS else copy.copy if kind in (list, dict, set) else None
            module.__dict__[name] = copier(held) if copier else held
        own = internals.own_buffers(module)
        for name, buffer in (own | (buffers or {})).items():
            if buffer is not None and is_ordinary(buffer):
                own[name] = buffer.detach().clone()

    def visit(self, module: nn.Module, args: tuple[Any, ...]) -> Any:
        """For a module that an expression calls."""
        if id(module) in self._covered:
            return None
        with internals.Quiet():
            if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
                raise Refusal("calling a lazy module before the program does would initialise it")
        self.cover(module)
        return rebuild(args, torch.clone)  # It may work in place.

    def restore(self) -> None:
        self._undo.close()
