"""Installs and removes every hook."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tdebug.engine.engine import Engine
from tdebug.engine.hooks.backward import BackwardHook
from tdebug.engine.hooks.lines import LineTracer
from tdebug.engine.hooks.loaders import LoaderHooks
from tdebug.engine.hooks.modules import ModuleHooks
from tdebug.engine.hooks.ops import OpTracer
from tdebug.engine.hooks.optimizer import OptimizerHooks
from tdebug.engine.hooks.setup import SetupHooks
from tdebug.tensors import internals


class Hooks:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.modules, self.backward = ModuleHooks(engine), BackwardHook(engine)
        self._optimizer, self._ops = OptimizerHooks(engine), OpTracer(engine)
        self.loaders = LoaderHooks(engine)
        engine.lines = self._lines = LineTracer(engine)
        self._installed = ExitStack()

    def install(self) -> None:
        warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
        undo = self._installed.callback
        undo(internals.add_global_hooks(self.modules.before, self.modules.after))
        undo(internals.wrap_backward(self.backward.run))
        undo(register_optimizer_step_pre_hook(self._optimizer.before).remove)
        undo(register_optimizer_step_post_hook(self._optimizer.after).remove)
        if self._engine.settings.script:
            self.loaders.install(self._installed)
            SetupHooks(self._engine, self._installed).install()
        export = torch.export.export

        @wraps(export)
        def export_unobserved(*args: Any, **kwargs: Any) -> Any:
            with self.removed():  # Strict export raises if any global hook is installed.
                return export(*args, **kwargs)

        torch.export.export = export_unobserved
        undo(setattr, torch.export, "export", export)
        self._engine.mode = self._ops
        undo(setattr, self._engine, "mode", None)
        undo(internals.place_mode, self._ops, False)
        undo(self._lines.stop)
        self._engine.update_mode()
        self._lines.update()

    def remove(self) -> None:
        self._installed.close()
        for active in self._engine.threads.state.stack:
            if active.remove_hook is not None:
                active.remove_hook()

    @contextmanager
    def removed(self) -> Iterator[None]:
        if self._engine.mode is None:
            yield
            return
        traced = internals.has_mode(self._ops)
        self._installed.close()
        try:
            yield
        finally:
            self.install()
            internals.place_mode(self._ops, traced)
