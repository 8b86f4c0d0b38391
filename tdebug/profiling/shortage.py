"""What a step that ran out of memory needs, and what would fit."""

import re
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn

from tdebug.profiling import memory
from tdebug.profiling.census import Census
from tdebug.profiling.measure import take_census
from tdebug.profiling.step import Step
from tdebug.profiling.table import Totals
from tdebug.protocol.profile import Shortage
from tdebug.recording.log import Failure
from tdebug.tensors import devices

MARGIN = 0.9  # Of the room for activations. The rest is for fragments and the kernels' scratch memory.


def size_up(
    step: Step, module: nn.Module, optimizers: Iterable[torch.optim.Optimizer], failure: Failure, path: str | None
) -> Shortage:
    """`path` is that of the module in which it failed, if it failed in one. Raises Refusal."""
    census, (held, coming) = take_census(step, may_write=True), memory.optimizer_bytes(optimizers, module)
    found = Shortage(peak=memory.peak_of(census, held + coming))
    found.checkpoint, found.checkpoint_bytes = _block_to_checkpoint(census, module)
    shapes = [value.layout.shape for value in step.rerun.call.inputs() if value.layout.shape]
    found.batch = shapes[0][0] if shapes else None
    if (moment := _moment_of(census, failure, path)) is not None:
        found.use = memory.use_at(census, moment, held, made=False)
        free = min(
            devices.free_memory(census.device) or devices.largest_block(census.device, failure.asked or 0),
            census.allocations[moment].bytes,
        )
        room = found.use.total + free - census.weights - held - coming
        found.fitting_batch = _fitting_batch(census, found.batch, room) if found.batch else None
    return found


def _moment_of(census: Census, failure: Failure, path: str | None) -> int | None:
    """The allocation that failed. Of several that are alike it is the first, which makes the room seem smaller."""
    in_module = [
        (number, each)
        for number, each in enumerate(census.allocations)
        if each.backward == bool(failure.node) and (path in each.stack if path is not None else not each.stack)
    ]
    on_line = [pair for pair in in_module if (pair[1].file, pair[1].line) == (failure.file, failure.line)]
    candidates, asked = on_line or in_module, failure.asked or 0
    # CUDA's message rounds the size up to its blocks of 2 or 20 MiB.
    alike = [number for number, each in candidates if 0.98 * each.bytes <= asked <= 1.02 * each.bytes + (2 << 20)]
    best = max(alike, key=lambda number: census.allocations[number].bytes, default=None)
    return best if best is not None else candidates[0][0] if candidates else None


def _fitting_batch(census: Census, batch: int, room: int) -> int | None:
    """What depends on the inputs is taken to grow in step with them. None if this batch should have fitted."""
    growing, fixed = (memory.in_use(census, lambda each, side=side: each.of_batch is side) for side in (True, False))  # type: ignore[misc]
    share = min((room - other) / max(1, grows + census.inputs) for grows, other in zip(growing, fixed))
    return None if share >= 1 else max(int(share * batch >= 1), int(share * batch * MARGIN))


def _block_to_checkpoint(census: Census, root: nn.Module) -> tuple[str, int]:
    """Of each family of siblings, backward would then keep their inputs, and the insides of one at a time."""
    totals, families = Totals(census), defaultdict(list)
    saved = totals.of(census.saved)[0]
    for path, module in root.named_modules():
        if path and totals.calls[path]:
            families[re.sub(r"(?<![^.])\d+(?![^.])", "*", path), type(module).__name__].append(path)

    def freed(paths: list[str]) -> int:
        largest = max(saved[path] // totals.calls[path] for path in paths)
        return sum(saved[path] - census.outputs[path] for path in paths) - largest

    (_, kind), paths = max(families.items(), key=lambda pair: freed(pair[1]), default=(("", ""), []))
    if not paths or freed(paths) <= 0:
        return "", 0
    family = f"the {len(paths)} {kind} modules ({paths[0]} to {paths[-1]})"
    return family if paths[1:] else f"each call of {paths[0]}", freed(paths)
