"""Wraps the calls with which a script sets up its loop, so that findings can name their lines."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch

from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.tensors import internals


class SetupHooks:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def install(self, undo: ExitStack) -> None:
        self._follow(undo, torch.optim.Optimizer, "add_param_group", lambda to, _, args: to.optimizer_built(args[0]))

    def _follow(
        self, undo: ExitStack, owner: Any, name: str, event: Callable[[Observer, Any, tuple[Any, ...]], None]
    ) -> None:
        """After each call, `event` is given each observer, with the result and the arguments."""
        engine, original = self._engine, getattr(owner, name)

        @wraps(original)
        def followed(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not torch.compiler.is_compiling() and engine.mode is not None:
                with engine.guarded():
                    engine.tell(lambda observer: event(observer, result, (*args, *kwargs.values())))
            return result

        def restore() -> None:
            if getattr(owner, name) is followed:  # Or else somebody has wrapped it in turn.
                setattr(owner, name, original)

        internals.never_compile(followed)
        setattr(owner, name, followed)
        undo.callback(restore)
