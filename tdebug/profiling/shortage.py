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
    step: Step,
    module: nn.Module,
    optimizers: Iterable[torch.optim.Optimizer],
    failure: Failure,
    path: str | None,
    earlier: int,
) -> Shortage:
    """`path` is that of the module in which it failed, if any. The op is known to have run there `earlier` times."""
    census, (held, coming) = take_census(step, may_write=True), memory.optimizer_bytes(optimizers, module)
    found = Shortage(peak=memory.peak_of(census, held + coming))
    found.checkpoint, found.checkpoint_bytes = _block_to_checkpoint(census, module)
    shapes = [value.layout.shape for value in step.rerun.call.inputs() if value.layout.shape]
    found.batch = shapes[0][0] if shapes else None
    if moments := _like_the_failure(census, failure, path):
        moment = moments[min(earlier, len(moments) - 1)]  # If it is too early, the room only seems smaller.
        use = memory.use_at(census, moment, held, made=False)
        found.use = use if len(moments) == 1 else None
        free = devices.free_memory(census.device) or devices.largest_block(census.device, failure.asked or 0)
        room = use.total + min(free, census.allocations[moment].bytes) - census.weights - held - coming
        found.fitting_batch = _fitting_batch(census, found.batch, room) if found.batch else None
        if found.fitting_batch == 0 and len(moments) > 1 and not _has_only_fixed_sizes(census, moments):
            found.fitting_batch = None  # There may be more room than it seems.
    return found


def _has_only_fixed_sizes(census: Census, moments: list[int]) -> bool:
    """Whether the batch has next to no part in the memory up to these allocations."""
    growing = memory.in_use(census, lambda each: each.of_batch)
    return 10 * growing[moments[-1]] < memory.in_use(census)[moments[-1]]


def _like_the_failure(census: Census, failure: Failure, path: str | None) -> list[int]:
    """The allocations that may be the one that failed."""
    in_module = {
        number: each
        for number, each in enumerate(census.allocations)
        if each.backward == bool(failure.node) and (path in each.stack if path is not None else not each.stack)
    }
    on_line = {n: each for n, each in in_module.items() if (each.file, each.line) == (failure.file, failure.line)}
    candidates, asked = on_line or in_module, failure.asked or 0
    # CUDA's message may round the size up to its blocks of 2 MiB.
    sizes = [each.bytes for each in candidates.values() if 0.98 * each.bytes <= asked <= 1.02 * each.bytes + (2 << 20)]
    size = max(sizes, default=None)
    return [number for number, each in candidates.items() if size in (each.bytes, None)]


def _fitting_batch(census: Census, batch: int, room: int) -> int | None:
    """What depends on the inputs is taken to grow in step with them. None if this batch should have fitted."""
    growing = memory.in_use(census, lambda each: each.of_batch)
    fixed = memory.in_use(census, lambda each: not each.of_batch)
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
