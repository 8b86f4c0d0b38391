"""The events of a run, for those that watch it. Each finding that an observer yields stops the program."""

from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Pass


class Observer:
    """Its methods run under `Quiet`, with the engine's lock held."""

    def root_returned(self, call: Call) -> Iterable[Finding]:
        return ()

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        return ()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        return ()

    def optimizer_began(self, optimizer: torch.optim.Optimizer, frame: FrameType | None) -> Iterable[Finding]:
        """No weight has changed yet."""
        return ()

    def history_expires(self) -> Iterable[Finding]:
        """The last chance to call the earlier roots again: a step or the program ends, or they take too much room."""
        return ()

    def optimizer_ended(self, optimizer: torch.optim.Optimizer) -> Iterable[Finding]:
        return ()

    def script_ended(self) -> Iterable[Finding]:
        """It has run to its end, without an exception."""
        return ()

    # The program cannot stop at these.

    def root_began(self, call: Call, tree: ModuleTree) -> None:
        pass

    def root_skimmed(self, began: float) -> None:
        """In place of `root_began` and `root_returned`, for a call that is just like an earlier one."""

    def update_due(self, optimizer: torch.optim.Optimizer) -> None:
        """Every stop before its step is over, and its closure, if it has one, has returned."""

    def step_ended(self) -> None:
        """Its recording is still the engine's."""

    def step_began(self) -> None:
        pass

    def optimizer_built(self, optimizer: torch.optim.Optimizer) -> None:
        """Also when it is given another group."""

    def scheduler_stepped(self, scheduler: torch.optim.lr_scheduler.LRScheduler) -> None:
        """Also when it is built. The new rate has yet to be set."""

    def weights_loaded(self, module: torch.nn.Module, state: Mapping[str, Any]) -> None:
        pass

    def module_copied(self, module: torch.nn.Module) -> None:
        """It was made by unpickling or copying another."""

    def model_replicated(self, wrapper: torch.nn.parallel.DistributedDataParallel) -> None:
        pass

    def mode_set(self, module: torch.nn.Module) -> None:
        """The script has called its `train()` or `eval()`."""

    def loader_built(self, loader: DataLoader[Any]) -> None:
        pass

    def loader_starting(self, loader: DataLoader[Any]) -> None:
        """An epoch is about to begin. Its workers have yet to be started."""

    def loader_started(self, iterator: Any) -> None:
        pass

    def seeding(self, library: str, seed: object) -> None:
        """The global generator of "torch", "numpy" or "python" is about to be seeded."""

    def released(self) -> None:
        """The run is over. Undo any change to the process."""
