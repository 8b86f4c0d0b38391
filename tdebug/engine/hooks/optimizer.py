"""The global hooks around every optimizer's step."""

from typing import Any

import torch

from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.engine.state import RECORD
from tdebug.tensors import devices, internals
from tdebug.tensors.frames import user_frame


class OptimizerHooks:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def before(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        engine = self._engine
        state = engine.threads.state
        if state.capture is not RECORD or state.stack or devices.is_capturing():
            return None
        with engine.guarded():
            frame = user_frame(internals.current_frame(1), state.boundary)
            engine.notify(frame, Observer.optimizer_began, optimizer, frame)
            engine.loop.optimizer_began()
            engine.update_mode()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not (engine.settings.script and callable(closure)):
            self._announce_update(optimizer)
            return None

        def followed(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            if not torch.compiler.is_compiling():
                self._announce_update(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": followed}
        return (args[0], followed, *args[2:]), kwargs

    def _announce_update(self, optimizer: torch.optim.Optimizer) -> None:
        with self._engine.guarded():
            self._engine.tell(Observer.update_due, optimizer)

    def after(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or self._engine.threads.state.capture is not RECORD:
            return
        engine = self._engine
        with engine.guarded():
            engine.weights_changed()
            if not engine.threads.state.stack:
                engine.loop.optimizer_ended(engine.snapshots.awaits_backward(engine.recording))
                engine.update_mode()
                if not devices.is_capturing():
                    frame = user_frame(internals.current_frame(1), engine.threads.state.boundary)
                    engine.notify(frame, Observer.optimizer_ended, optimizer)


internals.never_compile(OptimizerHooks.before, OptimizerHooks.after, OptimizerHooks._announce_update)
