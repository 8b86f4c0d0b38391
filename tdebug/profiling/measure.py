"""A whole profile."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from tdebug.profiling import memory, table
from tdebug.profiling.census import Census
from tdebug.profiling.step import NoRoom, Probe, Step
from tdebug.profiling.timing import Seconds, timed_runs
from tdebug.protocol.options import Refusal
from tdebug.protocol.profile import Profile
from tdebug.tensors import internals

POINTS = 240
PROFILED_OP_LIMIT = 100_000


def take_census(step: Step, may_write: bool) -> Census:
    try:
        step.run(census := Census(may_write))
    except Refusal as refusal:
        if "saved tensor hooks" not in str(refusal):  # Torch's words: `torch.func` refuses them.
            raise
        step.run(census := Census(may_write, sees_saved=False))
    return census


def measure(
    step: Step,
    module: nn.Module,
    optimizers: Iterable[torch.optim.Optimizer],
    is_own: bool,
    alone: bool,
    report: Callable[[str], None],
) -> Profile:
    """`is_own` says that no program depends on the model, so it may be written to, or run with no data.

    `alone` says that no thread of a script's may call a module meanwhile, so the engine's hooks may be lifted.
    """
    rows, notes = table.parameter_costs(module), list[str]()
    forward: list[Seconds] = []
    backward: list[Seconds] = []
    allocator_peak = None
    report("counting FLOPs and memory")
    try:
        if not step.hollow:
            census = take_census(step, is_own)
            report("timing the model")
            forward, backward = timed_runs(step, census.device, alone)
            allocator_peak = _allocator_peak(step, census) if is_own else None
    except NoRoom:
        if not is_own:
            raise
        step = replace(step, hollow=True)
        notes.append("The step does not fit in memory here.")
    if step.hollow:
        try:
            census = take_census(step, may_write=True)
        except Refusal as refusal:
            notes.append(f"Only its parameters are counted. On meta, with no data, {refusal}")
            return Profile(modules=rows, device="meta", notes=notes)
        notes.append("It was sized on meta, with no data, so there are no times.")
    table.fill(rows, census, forward, backward)
    held, coming = memory.optimizer_bytes(optimizers, module)
    if coming:
        notes.append("The optimizer has yet to make its state, whose size is worked out from its settings.")
    if not census.ran_backward:
        notes.append("There is no backward pass: no output requires grad.")
    peak = memory.peak_of(census, held + coming)
    fixed, used = peak.weights + peak.optimizer + peak.inputs, memory.in_use(census) or [0]
    each = -(-len(used) // POINTS)
    return Profile(
        peak_bytes=peak.total,
        modules=rows,
        device=str(census.device),
        timed_runs=len(forward),
        peak=peak,
        allocator_peak_bytes=None if allocator_peak is None else fixed + allocator_peak,
        memory=[fixed + max(used[start : start + each]) for start in range(0, len(used), each)],
        forward_points=-(-sum(not allocation.backward for allocation in census.allocations) // each),
        notes=notes,
    )


class _AllocatorWatch(Probe):
    """Torch's profiler also hears of the kernels' scratch memory. It changes the process, so a script never gets it."""

    def __init__(self) -> None:
        super().__init__()
        self.profiler = torch.autograd.profiler.profile(profile_memory=True)

    @contextmanager
    def begin(self, module: nn.Module, inputs: Any) -> Iterator[None]:
        with self.profiler:
            yield


def _allocator_peak(step: Step, census: Census) -> int | None:
    """None if the allocator does not report."""
    if census.ops > PROFILED_OP_LIMIT:
        return None
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it prints that it has started and stopped.
    step.run(watch := _AllocatorWatch())
    return max(accumulate(internals.allocator_changes(watch.profiler, census.device)), default=None)
