"""Wraps the calls with which a script sets up its loop, so that observers can tell the line and the order of each."""

import random
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader

from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.engine.state import SUSPENDED
from tdebug.tensors import internals

Event = Callable[[list[Any]], tuple[Any, ...]]  # From the arguments and any result, to what `Engine.tell` takes.


class SetupHooks:
    def __init__(self, engine: Engine, undo: ExitStack) -> None:
        self._engine, self._undo = engine, undo

    def install(self) -> None:
        follow = self._follow
        follow(torch.optim.Optimizer, "add_param_group", after=lambda given: (Observer.optimizer_built, given[0]))
        follow(*internals.SCHEDULER_STEP, before=lambda given: (Observer.scheduler_stepped, given[0].o))
        follow(*internals.PLATEAU_STEP, before=lambda given: (Observer.scheduler_stepped, given[0]))
        follow(nn.Module, "load_state_dict", after=lambda given: (Observer.weights_loaded, given[0], given[1]))
        follow(nn.Module, "__setstate__", after=lambda given: (Observer.module_copied, given[0]))
        follow(nn.Module, "train", after=lambda given: (Observer.mode_set, given[0]))
        follow(
            nn.parallel.DistributedDataParallel, "__init__", after=lambda given: (Observer.model_replicated, given[0])
        )
        follow(DataLoader, "__init__", after=lambda given: (Observer.loader_built, given[0]))
        follow(
            DataLoader,
            "__iter__",
            before=lambda given: (Observer.loader_starting, given[0]),
            after=lambda given: (Observer.loader_started, given[-1]),
        )
        follow(*internals.TORCH_SEEDING, after=lambda given: (Observer.seeding, "torch", given[0]))
        follow(numpy.random, "seed", before=lambda given: (Observer.seeding, "numpy", next(iter(given), None)))
        follow(random, "seed", before=lambda given: (Observer.seeding, "python", next(iter(given), None)))

    def _follow(self, owner: Any, name: str, before: Event | None = None, after: Event | None = None) -> None:
        original = getattr(owner, name)
        code = getattr(original, "__code__", None)

        @wraps(original)
        def followed(*args: Any, **kwargs: Any) -> Any:
            # `train` calls itself for each child.
            if torch.compiler.is_compiling() or internals.current_frame(1).f_code is code:
                return original(*args, **kwargs)
            self._tell(before, [*args, *kwargs.values()])
            result = original(*args, **kwargs)
            self._tell(after, [*args, *kwargs.values(), result])
            return result

        def restore() -> None:
            if getattr(owner, name) is followed:  # Or else somebody has wrapped it in turn.
                setattr(owner, name, original)

        if isinstance(owner, ModuleType):  # So that it can be pickled, as a `worker_init_fn` is.
            followed.__module__, followed.__qualname__ = owner.__name__, name
        internals.never_compile(followed)
        setattr(owner, name, followed)
        self._undo.callback(restore)

    def _tell(self, event: Event | None, given: list[Any]) -> None:
        engine = self._engine
        if event and engine.mode is not None and engine.threads.state.capture is not SUSPENDED:
            with engine.guarded():
                engine.tell(*event(given))
