"""Times the module calls of a step, forward and backward."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from tdebug.profiling.step import Probe, Stack, Step
from tdebug.tensors import devices, internals
from tdebug.tensors.frames import is_tdebug_file

FEWEST_RUNS, USUAL_RUNS, MOST_RUNS = 3, 7, 31
SECONDS, SLOW_SECONDS = 1, 15  # How long to go on past the usual runs, and past the fewest.
HOOK_SECONDS = 3e-5  # The most that a hook is taken to add. Any more of a difference is noise.
Intervals = list[tuple[Stack, float]]
Seconds = dict[Stack, float]  # The time that was spent with each stack.


class Stopwatch(Probe):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._clock = devices.Clock(device)
        self._forward: list[tuple[Stack, Any]] = []
        self._backward: list[tuple[Stack, Any]] = []

    @contextmanager
    def begin(self, module: nn.Module, inputs: Any) -> Iterator[None]:
        self._clock.wait()  # For the copies of the inputs and buffers.
        yield

    def moved(self) -> None:
        self._forward.append((self.stack, self._clock.mark()))

    def node_begins(self, stack: Stack) -> None:
        if not self._backward or self._backward[-1][0] is not stack:
            self._backward.append((stack, self._clock.mark()))

    def ended(self, gradients: list[Tensor]) -> None:
        self._backward.append(((), self._clock.mark()))
        self._clock.wait()

    def intervals(self) -> tuple[Intervals, Intervals]:
        """Of forward and of backward."""
        forward, backward = (
            [(stack, self._clock.between(start, end)) for (stack, start), (_, end) in pairwise(marks)]
            for marks in (self._forward, self._backward)
        )
        return forward, backward


class _WholeStopwatch(Stopwatch):
    """Times the two passes with no hooks of its own, and with `alone`, none of the engine's."""

    def __init__(self, device: torch.device, alone: bool) -> None:
        super().__init__(device)
        self._alone = alone

    @contextmanager
    def following(self, root: nn.Module) -> Iterator[None]:
        with internals.without_global_hooks(is_tdebug_file) if self._alone else nullcontext():
            self.moved()
            yield
            self.moved()

    def follow_nodes(self, nodes: list[Any]) -> None:
        for node in nodes[:1]:
            node.register_prehook(lambda _: self.node_begins(()))


def timed_runs(step: Step, device: torch.device, alone: bool) -> tuple[list[Seconds], list[Seconds]]:
    """Of forward and of backward, after one run to warm up.

    Where the hooks could matter, runs without them take turns, and the difference is taken off each interval evenly.
    """

    def run(watch: Stopwatch) -> tuple[Intervals, Intervals]:
        step.run(watch)
        return watch.intervals()

    first = [each for side in run(Stopwatch(device)) for each in side]
    hooks_matter = len(first) * HOOK_SECONDS > _total(first) / 20
    runs: list[tuple[Intervals, Intervals]] = []
    wholes, start = [], time.perf_counter()
    while len(runs) < MOST_RUNS:
        allowed = SECONDS if len(runs) >= USUAL_RUNS else SLOW_SECONDS
        if len(runs) >= FEWEST_RUNS and time.perf_counter() - start > allowed:
            break
        runs.append(run(Stopwatch(device)))
        if hooks_matter:
            wholes.append(run(_WholeStopwatch(device, alone)))
    forward, backward = (_by_stack([r[side] for r in runs], [w[side] for w in wholes]) for side in (0, 1))
    return forward, backward


def _total(intervals: Intervals) -> float:
    return sum(seconds for _, seconds in intervals)


def _by_stack(runs: list[Intervals], wholes: list[Intervals]) -> list[Seconds]:
    excess = median(_total(run) - _total(whole) for run, whole in zip(runs, wholes)) if wholes else 0.0
    # An interval that is shorter than its share gives what it has, and the others give the rest.
    ordered, share = sorted(seconds for _, seconds in runs[0]), 0.0
    for number, seconds in enumerate(ordered):
        share = max(0.0, min(excess / (len(ordered) - number), HOOK_SECONDS))
        if seconds >= share:
            break
        excess -= seconds
    found: list[Seconds] = [defaultdict(float) for _ in runs]
    for by_stack, run in zip(found, runs):
        for stack, seconds in run:
            by_stack[stack] += max(0.0, seconds - share)
    return found
