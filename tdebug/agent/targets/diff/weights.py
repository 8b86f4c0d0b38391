"""Which weight of one model is which of another, for `diff`."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tdebug.loading import some
from tdebug.recording.gradients import parameters_read
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value
from tdebug.tensors.layout import is_ordinary
from tdebug.tensors.statistics import extremes


class Source(NamedTuple):
    name: str
    transposed: bool = False


Plan = dict[str, Source]


def own_tensors(model: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint would hold, a tied weight once. A buffer that is left out of one is code, not weight."""
    kept = model.state_dict().keys()
    named = [*model.named_parameters(), *((name, buffer) for name, buffer in model.named_buffers() if name in kept)]
    return {name: tensor for name, tensor in named if is_ordinary(tensor)}


def recorded_tensors(recording: Recording) -> dict[str, Value]:
    """The parameters and buffers as the run first found them."""
    found: dict[str, Value] = {}
    for call in recording.calls.values():
        for value in (call.state or {}).values():
            found.setdefault(value.name, value)
    return {name: value for model in recording.models for name, value in model.parameters.items()} | found


def plan_by_calls(
    calls: list[tuple[Call, Call]], lead: Recording, trial: Recording, sources: dict[str, Value],
    targets: dict[str, Tensor],
) -> Plan:  # fmt: skip
    """Within each pair of calls by name and then by shape; what is left likewise, in the order of first use."""
    plan: Plan = {}
    used: set[str] = set()

    def match(theirs: dict[str, str], ours: dict[str, str], flipped: bool) -> None:
        for rule in ("name", "shape", "transposed"):
            groups: defaultdict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
            turn = flipped != (rule == "transposed")
            for local, name in theirs.items():
                if name in sources and name not in used:
                    shape = sources[name].layout.shape
                    groups[local * (rule == "name"), shape[::-1] if turn and len(shape) == 2 else shape][0].append(name)
            for local, name in ours.items():
                if name in targets and name not in plan:
                    groups[local * (rule == "name"), tuple(targets[name].shape)][1].append(name)
            for found, wanted in groups.values():
                if len(found) == len(wanted):
                    plan.update({to: Source(of, turn and targets[to].dim() == 2) for of, to in zip(found, wanted)})
                    used.update(found)

    for first, second in calls:
        names = [{k: v.name for k, v in parameters_read(r, c).items()} for r, c in ((lead, first), (trial, second))]
        match(names[0], names[1], _keeps_transposed(first) != _keeps_transposed(second))
    match(_by_first_use(lead, list(sources)), _by_first_use(trial, list(targets)), False)
    # One that fits nowhere is still reported against the weight of its name.
    return {name: Source(name) for name in targets if name in sources and name not in used} | plan


def _keeps_transposed(call: Call) -> bool:
    """GPT-2's Conv1D is a Linear with its weight transposed, which a square one's shape does not show."""
    return call.module is not None and call.module.classes[0] == "Conv1D"


def _by_first_use(recording: Recording, names: list[str]) -> dict[str, str]:
    read = [value.name for call in recording.calls.values() for value in call.inputs() if value.name]
    return {name: name for name in [*read, *names]}


def already_equal(sources: dict[str, Value], targets: dict[str, Tensor]) -> Plan:
    """Weights that the model's own file has set to the lead's. Constant ones could be any."""
    by_ends: dict[Hashable, str] = {}
    for name, value in sources.items():
        if (stats := value.summary()) and stats.min != stats.max and not value.missing():
            by_ends[value.layout.numel, stats.min, stats.max] = name
    plan = {}
    for name, tensor in targets.items():
        if source := by_ends.get((tensor.numel(), *map(float, extremes(tensor.detach()) or ()))):
            ours, theirs = tensor.detach().cpu(), sources[source].read().to(tensor.dtype)
            if ours.equal(theirs) or (ours.dim() == theirs.dim() == 2 and ours.equal(theirs.T)):
                plan[name] = Source(source, not ours.equal(theirs))
    return plan


def copy(plan: Plan, sources: dict[str, Value], targets: dict[str, Tensor], side: str, other: str) -> list[str]:
    """Returns notes on what was and was not copied."""
    problems, buffers, copied = [], [], []
    for name, target in targets.items():
        if name not in plan:
            problems.append(f"{name} (no partner)")
            continue
        source = sources[plan[name].name]
        shape = source.layout.shape[::-1] if plan[name].transposed else source.layout.shape
        if shape != target.shape:
            problems.append(f"{name} (its shape is {list(target.shape)}, against {list(shape)})")
        elif source.missing():
            problems.append(f"{name} (not in the recording)")
        else:
            tensor = (source.read().T if plan[name].transposed else source.read()).to(target.device, target.dtype)
            if not isinstance(target, nn.Parameter) and not target.equal(tensor):
                buffers.append(name)
            with torch.no_grad():
                target.copy_(tensor)
            copied.append(name)
    renamed = sum(plan[name].name != name for name in copied)
    guess = f", {renamed} of them matched under other names" if renamed else ""
    if problems:
        notes = [f"{side} has {len(copied)} weights of {other}{guess}, and keeps its own {some(problems)}."]
    else:
        notes = [f"Both have the weights of {other} ({len(copied)} tensors{guess})."]
    return notes + [f"That replaced buffers that differed in {side}: {some(buffers)}."] * bool(buffers)
