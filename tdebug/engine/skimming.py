"""Chooses the root calls that are skimmed: not logged, unless they raise or return something that is not finite.

An RL rollout or an evaluation makes the same small call many times, and logging it would cost more than the call.
Calls are skimmed only after one that left no trace, so that a snapshot taken after a call can stand for one before.
"""

import math
from collections import Counter
from types import FrameType
from typing import Any

from torch import Tensor, nn

from tdebug.engine.capture.snapshot import Snapshot
from tdebug.engine.state import ActiveCall
from tdebug.recording.log import Call
from tdebug.recording.structure import tensors_in
from tdebug.tensors import internals
from tdebug.tensors.layout import is_ordinary

LOGGED_CALLS = 8  # From each line, since the program last did anything else.
SKIMMED = "later calls from this line, without gradients, were skimmed and are not listed"
Site = tuple[int, bool, str, int]  # A module's id and mode, and the file and line that call it.


class Skimming:
    def __init__(self) -> None:
        self._counts = Counter[Site]()
        self.examples: dict[Site, Call] = {}  # For each site that is skimmed, its last call that was logged.
        self._breakpoints: object = None

    def stop(self) -> None:
        """The program has done something else, and the observers must see its next calls."""
        if self._counts:
            self._counts, self.examples = Counter(), {}

    def consider(self, root: ActiveCall, snapshot: Snapshot | None, breakpoints: object) -> None:
        """A watched call without gradients has returned. None of these breakpoints could stop it."""
        if breakpoints is not self._breakpoints:
            self.stop()
        self._breakpoints, site = breakpoints, _site(root.module, root.frame)
        if site is not None:
            self._counts[site] += 1
            if self._counts[site] == LOGGED_CALLS and (snapshot is None or _is_harmless(snapshot, root.output)):
                self.examples[site] = root.call

    def example(self, module: nn.Module, frame: FrameType | None, breakpoints: object) -> Call | None:
        """None if this call is not to be skimmed."""
        if breakpoints is not self._breakpoints or internals.user_hooks(module):
            return None
        call = self.examples.get(_site(module, frame))  # type: ignore[arg-type]
        if call and not call.skimmed_after:
            call.skimmed_after = True
            call.note(SKIMMED)
        return call


def _site(module: nn.Module, frame: FrameType | None) -> Site | None:
    return frame and (id(module), module.training, frame.f_code.co_filename, frame.f_lineno)


def _is_harmless(snapshot: Snapshot, output: Any) -> bool:
    with internals.Quiet():
        return is_finite(output) and snapshot.left_no_trace()


def is_finite(output: Any) -> bool:
    """False if that cannot be told at once, as for a tensor on a device."""
    with internals.unobserved():
        return all(map(_is_finite, tensors_in(output)))


def _is_finite(tensor: Tensor) -> bool:
    if not (tensor.is_cpu and is_ordinary(tensor)) or tensor.is_complex():
        return False
    return not tensor.is_floating_point() or (tensor.itemsize > 1 and math.isfinite(tensor.sum().item()))
